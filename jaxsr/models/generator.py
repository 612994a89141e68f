"""The base class of image-to-image networks, and functions that apply to any such network."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxsr import backend
from jaxsr._utils.errors import UserError, suggest_name
from jaxsr.layers.base import BaseLayer
from jaxsr.layers.recording import is_recording
from jaxsr.models.padding import call_padded, check_output_shape, get_output_image
from jaxsr.models.types import Model


class Generator(BaseLayer):
    """The base class of networks that map low-resolution images to high-resolution images.

    A subclass implements `forward`, in which it passes the input of its layers through `cast`.

    Args:
        scale: the upsampling factor.
        image_channels: 3 for RGB, 1 for grayscale.
        dtype: the dtype that the layers compute in. None means that of the input. Weights stay
            float32.

    Attributes:
        presets: the constructor arguments of the published configurations, by name.
        any_scale: whether the same weights work at every scale.
        size_multiple: the input of `forward` is padded to a multiple of this by reflection.
        pads_input: whether `forward` pads to `size_multiple` itself instead.
    """

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    any_scale: ClassVar[bool] = False
    size_multiple = 1
    pads_input: ClassVar[bool] = False
    _arguments_json: str  # The constructor's arguments, which `register` records.

    def __init__(self, scale: int, image_channels: int = 3, dtype: DTypeLike | None = None) -> None:
        self.scale = scale
        self.image_channels = image_channels
        self.dtype = dtype

    @classmethod
    def preset(cls, name: str, **arguments: Any) -> Self:
        """Builds a published configuration, as in `EDSR.preset("large", scale=2, rngs=rngs)`.

        Args:
            name: a key of `presets`.
            **arguments: `rngs`, and any constructor arguments that override the preset.

        Returns:
            A new network.
        """
        return cls(**{**cls.get_preset_config(name), **arguments})

    @classmethod
    def get_preset_config(cls, name: str) -> Mapping[str, Any]:
        """Returns the constructor arguments of the preset `name`, or raises a `UserError`."""
        if name in cls.presets:
            return cls.presets[name]
        hint = "It has only one size."
        if cls.presets:
            hint = suggest_name(name, cls.presets)
        raise UserError(f"{cls.__name__} has no preset '{name}'. {hint}")

    @property
    def receptive_radius(self) -> int | None:
        """The number of input pixels that an output pixel reads in each direction.

        None means the whole image. With a radius, tiled inference equals whole-image inference.
        """
        return None

    def __call__(self, lr: ArrayLike) -> Array:
        """Upscales a batch. The call is compiled, unless it updates the state of the network.

        Args:
            lr: floats in [0, 1], (N, H, W, C), of any height and width.

        Returns:
            The batch (N, H * scale, W * scale, C), which is not clipped. If `forward` returns a
            tuple, so does the call.
        """
        lr = jnp.asarray(lr)
        self._check_input(lr)
        layers = [layer for _, layer in nnx.iter_modules(self)]
        if is_recording(self) or any(map(_has_mutable_state, layers)):
            # `jax.jit` would discard the changes to the module.
            return call_padded(_call_forward, self, lr)
        return _call_compiled(self, _describe_containers(layers), lr)

    def forward(self, lr: Array) -> Array:
        """Computes the output, without the input checks, padding and compilation of a call.

        Args:
            lr: floats in [0, 1], (N, H, W, C).

        Returns:
            The batch (N, H * scale, W * scale, C), or a tuple that starts with it.
        """
        raise NotImplementedError

    def cast(self, x: Array) -> Array:
        """Returns `x` in the dtype that the layers compute in."""
        if self.dtype is None:
            return x
        return x.astype(self.dtype)

    def _check_input(self, lr: Array) -> None:
        """Raises a `UserError` unless `lr` is a nonempty float batch with `image_channels`."""
        name = type(self).__name__
        channels = self.image_channels
        if not jnp.issubdtype(lr.dtype, jnp.floating):
            raise UserError(
                f"{name} takes floats in [0, 1], not {lr.dtype}. "
                "Pass jaxsr.ops.to_float(batch), or pass the image to jaxsr.upscale."
            )
        if lr.ndim == 4 and lr.shape[-1] == channels and lr.size:
            return
        hint = ""
        if lr.ndim == 3:
            hint = " For one image, pass image[None]."
        elif lr.ndim == 4 and lr.shape[1] == channels:
            hint = " The channel axis must be last: pass batch.transpose(0, 2, 3, 1)."
        elif lr.ndim == 4 and lr.size:
            hint = f" Pass {channels} channels, or build it with another `image_channels`."
        raise UserError(f"{name} takes a batch (N, H, W, {channels}), not {lr.shape}.{hint}")


def apply_model(model: Model, lr: Array) -> Array:
    """Runs a `Generator`, or any module with a `scale`, without the `jit` of `Generator.__call__`.

    Args:
        model: the network. The input is padded to its `size_multiple`, if it has one.
        lr: a batch (N, H, W, C).

    Returns:
        The batch (N, H * scale, W * scale, C), without any further outputs of `model`.
    """
    output = call_padded(_call_uncompiled, model, lr)
    sr = get_output_image(model, output)
    check_output_shape(_call_uncompiled, model, lr, sr)
    return sr


def get_image_channels(model: Model | nnx.Module) -> int:
    """Returns the number of channels of a network's input and output images.

    Args:
        model: any network.

    Returns:
        Its attribute `image_channels`, or 3 if it has none.
    """
    return getattr(model, "image_channels", 3)


def set_compute_dtype(model: nnx.Module, dtype: DTypeLike) -> None:
    """Sets the dtype that the layers of a module compute in. Weights and norms stay float32.

    Args:
        model: any module, which is modified in place.
        dtype: the new value of every attribute `dtype` outside normalization layers.
    """
    norm_types = (nnx.BatchNorm, nnx.GroupNorm, nnx.LayerNorm)
    model.set_attributes(nnx.Not(norm_types), dtype=dtype, raise_if_not_found=False)


def _has_mutable_state(module: nnx.Module) -> bool:
    """Returns whether a call may update batch statistics, random streams or other state."""
    if getattr(module, "use_running_average", False):
        return False
    if isinstance(module, nnx.Dropout) and module.deterministic:
        return False
    for value in vars(module).values():
        is_state = isinstance(value, nnx.Variable | nnx.Rngs | nnx.RngStream)
        if is_state and not isinstance(value, nnx.Param):
            return True
    return False


def _call_compiled(model: Generator, cache_key: Hashable, lr: Array) -> Array:
    """Runs `model.forward` under `jax.jit`, so that its stacks do not recompile on every call."""
    weights, treedef = jax.tree.flatten(model)
    structure = (treedef, cache_key)
    # Inside a caller's `jit`, `device_put` turns even a constant into a tracer.
    arrays = [jax.device_put(lr), *weights]
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        return _jit_forward(())(structure, weights, lr)
    devices = _get_execution_devices(arrays)
    compiler_options = tuple(backend.get_compiler_options(devices, training=False).items())
    with backend.use_backend(backend.select_backend(devices)):
        return _jit_forward(compiler_options)(structure, weights, lr)


def _get_execution_devices(arrays: list[Array]) -> list[Any]:
    """Returns the devices of the first committed array, or else those of the first array."""
    for array in arrays:
        if getattr(array, "committed", False):
            return list(array.devices())
    return list(arrays[0].devices())


@functools.cache
def _jit_forward(compiler_options: tuple[tuple[str, Any], ...]) -> Callable[..., Array]:
    return jax.jit(_run_forward, static_argnums=0, compiler_options=dict(compiler_options))


def _run_forward(structure: Any, weights: list[Array], lr: Array) -> Array:
    treedef, _ = structure
    return call_padded(_call_forward, jax.tree.unflatten(treedef, weights), lr)


def _describe_containers(layers: list[nnx.Module]) -> tuple[str, ...]:
    """Returns the contents of static lists and dicts, whose edits `jit` would not detect."""
    containers = []
    for layer in layers:
        containers += [value for value in vars(layer).values() if type(value) in (list, dict)]
    descriptions = []
    for item in jax.tree.leaves(containers, is_leaf=nnx.is_data):
        if not (nnx.is_data(item) or isinstance(item, Array)):
            descriptions.append(repr(item))
    return tuple(descriptions)


def _call_forward(model: Generator, lr: Array) -> Array:
    return model.forward(lr)


def _call_uncompiled(model: Any, lr: Array) -> Any:
    if type(model).__call__ is Generator.__call__:
        return model.forward(lr)
    return model(lr)
