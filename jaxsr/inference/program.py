"""The XLA program that runs a model on a batch of tiles, and the cache of its executables."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxsr import backend
from jaxsr._utils.errors import UserError, suggest_name
from jaxsr._utils.types import PyTree
from jaxsr.inference.padding import call_on_padded_batch
from jaxsr.memory import estimate_program_bytes
from jaxsr.models import Model, apply_model, get_image_channels, set_compute_dtype
from jaxsr.ops import from_float, portable, rgb_to_gray, to_float

Precision = Literal["highest", "float32", "bfloat16"]

MAX_PROGRAM_COUNT = 64
"""A CPU executable holds up to about 300 memory maps, and Linux allows a process 65,530."""


@dataclasses.dataclass(frozen=True, eq=False)
class ModelStructure:
    """A model without its weight values. `split_model` interns it, so it compares by identity."""

    graph: Any
    tree: PyTree
    weight_types: tuple[jax.ShapeDtypeStruct, ...]


class ProgramSpec(NamedTuple):
    """Everything that determines a program. With `is_padded`, it takes each image's size too."""

    structure: ModelStructure
    ensemble: bool
    precision: Precision | None
    matmul_precision: str | None
    device: jax.Device
    backend: backend.Backend
    batch_shape: tuple[int, ...]
    batch_dtype: np.dtype
    is_padded: bool = False


class Program(NamedTuple):
    """An executable, and the device memory that one call needs besides the weights."""

    executable: jax.stages.Compiled
    memory_bytes: int


_intern_structure = functools.lru_cache(MAX_PROGRAM_COUNT)(ModelStructure)


def check_precision(precision: str | None) -> None:
    """Raises a `UserError` unless `precision` is None or a `Precision`."""
    names = get_args(Precision)
    if precision is not None and precision not in names:
        raise UserError(f"Unknown precision {precision!r}. {suggest_name(str(precision), names)}")


def split_model(model: Model | nnx.Module) -> tuple[ModelStructure, list[Any]]:
    """Returns the structure and the weights of `model`."""
    graph, state = nnx.split(model)
    weights, tree = jax.tree.flatten(state)
    weight_types = tuple(jax.ShapeDtypeStruct(np.shape(x), jax.typeof(x).dtype) for x in weights)
    try:
        return _intern_structure(graph, tree, weight_types), weights
    except TypeError:  # A mutable attribute, such as a list, may change what a program computes.
        return ModelStructure(graph, tree, weight_types), weights


def get_sharding(device: jax.Device) -> jax.NamedSharding:
    """Returns the sharding of the arguments of a program on `device`."""
    mesh = jax.sharding.Mesh([device], ("batch",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.NamedSharding(mesh, jax.P())


@functools.lru_cache(MAX_PROGRAM_COUNT)
def compile_program(spec: ProgramSpec) -> Program:
    """Returns the program of `spec`. Eviction from this cache frees the executable."""
    return compile_lowered(lower_program(spec), spec.device)


def compile_lowered(lowered: jax.stages.Lowered, device: jax.Device) -> Program:
    """Compiles `lowered`, and estimates its memory on `device`."""
    executable = lowered.compile()
    return Program(executable, estimate_program_bytes(lowered, executable, device))


def lower_program(spec: ProgramSpec) -> jax.stages.Lowered:
    """Lowers a function from (weights, batch) to (output batch, whether each output is finite).

    The batch of a padded program is a pair of the buffers and their (N, 2) valid sizes.
    """
    function = functools.partial(_upscale_batch, spec)
    input_type: Any = jax.ShapeDtypeStruct(spec.batch_shape, spec.batch_dtype)
    if spec.is_padded:
        function = functools.partial(_upscale_padded_batch, spec)
        input_type = (input_type, jax.ShapeDtypeStruct((spec.batch_shape[0], 2), np.int32))
    with backend.use_backend(spec.backend), jax.default_matmul_precision(spec.matmul_precision):
        return lower_function(function, spec.structure, input_type, spec.device)


def lower_function(
    function: Callable[[Any, Any], Any],
    structure: ModelStructure,
    input_type: Any,
    device: jax.Device,
) -> jax.stages.Lowered:
    """Lowers `function(model, x)` for `device`, as a program of the model's weights and `x`."""

    # JAX's caches refer to this closure weakly, so their entries are freed together with it.
    def run_inference(weights: list[Array], x: Any) -> Any:
        state = jax.tree.unflatten(structure.tree, weights)
        return function(nnx.merge(structure.graph, state), x)

    options = backend.get_compiler_options([device], training=False)
    jitted = jax.jit(run_inference, in_shardings=get_sharding(device), compiler_options=options)
    with jax.set_mesh(None):  # The caller's mesh may have other devices.
        return jitted.lower(list(structure.weight_types), input_type)


def _apply_precision(model: nnx.Module, precision: Precision | None) -> None:
    """Sets the dtype that the layers of `model` compute in, in place. None keeps their own."""
    if precision == "bfloat16":
        set_compute_dtype(model, jnp.bfloat16)
    elif precision is not None:
        # Unlike `set_compute_dtype`, this includes the normalization layers.
        model.set_attributes(dtype=jnp.float32, raise_if_not_found=False)


def _upscale_batch(spec: ProgramSpec, model: nnx.Module, batch: Array) -> tuple[Array, Array]:
    """Returns the outputs in the dtype of `batch`, and whether each was finite before clipping."""
    _apply_precision(model, spec.precision)
    upscale = functools.partial(_apply_to_any_channels, cast(Model, model))
    if spec.ensemble:
        sr = _apply_self_ensemble(upscale, to_float(batch))
    else:
        sr = upscale(to_float(batch))
    return from_float(sr, batch.dtype), jnp.isfinite(sr).all((1, 2, 3))


def _upscale_padded_batch(
    spec: ProgramSpec, model: nnx.Module, batch: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Applies `_upscale_batch` to a pair of padded buffers and their (N, 2) valid sizes."""
    model.set_attributes(fold=False, raise_if_not_found=False)  # Folding branches on the size.
    graph, state = nnx.split(model)

    def upscale_image(state: PyTree, image: Array) -> tuple[Array, Array]:
        with portable.use_portable_ops():
            return _upscale_batch(spec, nnx.merge(graph, state, copy=True), image)

    return call_on_padded_batch(upscale_image, state, *batch)


def _apply_to_any_channels(model: Model, lr: Array) -> Array:
    """Runs an RGB model on a grayscale batch, or a grayscale model on each channel, if needed."""
    batch_size, height, width, channel_count = lr.shape
    model_channel_count = get_image_channels(model)
    if model_channel_count == channel_count:
        sr = apply_model(model, lr)
    elif model_channel_count == 1:
        lr_planes = jnp.moveaxis(lr, -1, 1).reshape(-1, height, width, 1)
        sr_planes = apply_model(model, lr_planes)
        sr = jnp.moveaxis(sr_planes.reshape(batch_size, -1, *sr_planes.shape[1:3]), 1, -1)
    elif (model_channel_count, channel_count) == (3, 1):
        sr = rgb_to_gray(apply_model(model, lr.repeat(3, -1)))
    else:
        raise UserError(
            f"The network takes {model_channel_count} channels, but the image has {channel_count}."
        )
    return sr


def _apply_self_ensemble(upscale: Callable[[Array], Array], lr: Array) -> Array:
    """Averages over the eight flips and rotations (Lim et al., 2017), one at a time."""

    def average_over_flips(batch: Array) -> Array:
        flip_axes = [(), (1,), (2,), (1, 2)]
        flipped_batches = jnp.stack([jnp.flip(batch, axes) for axes in flip_axes])
        outputs = lax.map(upscale, flipped_batches)
        restored = [jnp.flip(sr, axes) for sr, axes in zip(outputs, flip_axes, strict=True)]
        return jnp.stack(restored).mean(0)

    transposed = average_over_flips(lr.swapaxes(1, 2)).swapaxes(1, 2)
    return (average_over_flips(lr) + transposed) / 2
