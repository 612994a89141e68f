"""Exports a network as an ONNX file, with jax2onnx."""

import contextlib
import functools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jaxsr import backend
from jaxsr._utils.errors import UserError
from jaxsr._utils.files import write_atomically
from jaxsr._utils.types import PyTree
from jaxsr.layers import PReLU, unstack
from jaxsr.models import Generator
from jaxsr.models.generator import apply_model, get_image_channels, set_compute_dtype
from jaxsr.models.registry import get_model_config
from jaxsr.ops import portable
from jaxsr.weights.variables import get_random_state
from jaxsr.weights.verification import Verification, compare_outputs

_OPSET = 18
_ORIGINAL_CUMSUM = jnp.cumsum
# (batch, height, width). A graph with a free size must be right for more than one of each.
_TEST_SHAPES = ((1, 21, 30), (2, 32, 11))
# The operations from which JAX computes the constant indices of a crop or a lookup.
_INDEX_PRIMITIVES = (
    *(lax.broadcast_in_dim_p, lax.reshape_p, lax.squeeze_p, lax.transpose_p, lax.rev_p),
    *(lax.slice_p, lax.dynamic_slice_p, lax.concatenate_p, lax.convert_element_type_p),
    *(lax.add_p, lax.sub_p, lax.mul_p, lax.min_p, lax.max_p),
)


def export_onnx(
    model: Generator, path: str | os.PathLike[str], *, size: tuple[int, int] | None = None
) -> Verification:
    """Writes a graph from `lr` to `sr`: float32 (batch, channels, height, width) in [0, 1].

    Args:
        model: the network. It is exported in `eval()` mode.
        path: the file, which is written only if ONNX Runtime agrees with jaxsr.
        size: the (height, width) of the input, for a graph that takes one image of that size. By
            default the batch size, height and width are free.

    Returns:
        The comparison with ONNX Runtime.
    """
    try:
        import jax2onnx  # noqa: F401
        import onnxruntime  # noqa: F401
    except ModuleNotFoundError:
        raise UserError("Export to ONNX needs: pip install 'jax-superres[onnx]'") from None
    input_shape: tuple[Any, ...] = ("batch", "height", "width")
    test_shapes: Sequence[tuple[int, ...]] = _TEST_SHAPES
    if size is not None:
        if np.shape(size) != (2,) or min(size) < 1:
            raise UserError(f"`size` must be a positive (height, width), not {size!r}.")
        input_shape = (1, *size)
        test_shapes = [input_shape]
    name = type(model).__name__
    config = get_model_config(model)
    model = nnx.clone(model)
    model.eval()
    set_compute_dtype(model, jnp.float32)
    try:
        graph = _convert_model(model, input_shape)
        graph.metadata_props.add(key="jaxsr", value=json.dumps(config))
        content = graph.SerializeToString()
        result = _compare_with_runtime(model, content, test_shapes)
    except UserError:
        raise
    except Exception as error:  # The exporter and the runtime raise errors of many types.
        cause = str(error).partition("\n")[0]
        if size is not None:
            raise UserError(f"This {name} does not export: {cause}") from error
        raise UserError(
            f"This {name} does not export with a free size: {cause}\nExport it for one input size "
            "with `--size WxH` or `size=(height, width)`. If it only pads its input to a multiple, "
            "declare `size_multiple` in place of that padding."
        ) from error
    if not result.ok:
        raise UserError(f"The export of this {name} is wrong, and was not written. {result}")
    write_atomically(Path(path).expanduser(), content)
    return result


def _convert_model(model: Generator, input_shape: tuple[Any, ...]) -> Any:
    """Returns the ONNX model for inputs of (batch, height, width), which may be symbols."""
    from jax2onnx import to_onnx

    _register_gather_plugin()
    simplified = _simplify_model(model)
    evaluate_constants: Any = contextlib.nullcontext
    if get_random_state(model):  # ONNX lacks JAX's generators, so random values become constants.
        evaluate_constants = jax.ensure_compile_time_eval

    def run_model(lr: Array) -> Array:
        # A copy in the exporter's trace may advance its random streams.
        with evaluate_constants():
            sr = apply_model(nnx.clone(simplified), lr.transpose(0, 2, 3, 1))
        return sr.transpose(0, 3, 1, 2)

    batch_size, height, width = input_shape
    try:
        with portable.use_portable_ops(), backend.use_backend(backend.PLAIN):
            return to_onnx(
                run_model,
                [(batch_size, get_image_channels(model), height, width)],
                model_name=type(model).__name__,
                opset=_OPSET,
                input_names=["lr"],
                output_names=["sr"],
            )
    finally:
        # jax2onnx leaves its replacement installed, which takes different arguments.
        jnp.cumsum = _ORIGINAL_CUMSUM


@functools.cache
def _register_gather_plugin() -> None:
    """Makes jax2onnx fold constant gather indices in every export, not only in its first."""
    from jax2onnx.plugins.jax.lax.gather import GatherPlugin
    from jax2onnx.plugins.plugin_system import register_primitive

    @register_primitive(jaxpr_primitive=lax.gather_p.name)
    class ConstantFoldingGatherPlugin(GatherPlugin):
        def lower(self, ctx: Any, eqn: Any) -> None:
            for primitive in _INDEX_PRIMITIVES:
                ctx.register_constant_evaluator(primitive)
            super().lower(ctx, eqn)


def _compare_with_runtime(
    model: Generator, content: bytes, shapes: Sequence[tuple[int, ...]]
) -> Verification:
    """Returns the worst comparison of `model` with the ONNX file `content` on these shapes."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Errors are raised too.
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    graph, state = nnx.split(model)

    @jax.jit
    def run_model(state: PyTree, lr: Array) -> Array:
        return apply_model(nnx.merge(graph, state), lr)

    rng = np.random.default_rng(0)
    results = []
    for shape in shapes:
        lr = rng.uniform(0.25, 0.75, (*shape, get_image_channels(model))).astype(np.float32)
        with jax.default_matmul_precision("highest"):
            sr = np.asarray(run_model(state, lr))
        (onnx_sr,) = session.run(None, {"lr": lr.transpose(0, 3, 1, 2)})
        results.append(compare_outputs(sr, onnx_sr.transpose(0, 2, 3, 1), "ONNX Runtime"))
    return max(results, key=lambda result: (not result.ok, result.difference))


class _ExportablePReLU(PReLU):
    """PReLU without `leaky_relu`, which the exporter supports only with one fixed slope."""

    def __call__(self, x: Array) -> Array:
        return nnx.relu(x) - self.slope[...].reshape(1, 1, 1, -1) * nnx.relu(-x)


def _simplify_model(model: Generator) -> Generator:
    """Returns a copy of `model` with only the operations that the exporter translates well."""

    def convert_to_constant(array: Any) -> Any:
        if isinstance(array, Array) and not jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            return np.asarray(array)  # NumPy arrays become the graph's constants.
        return array

    model = nnx.clone(model)
    for _, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState):
            node.set_raw_value(jax.tree.map(convert_to_constant, node.get_raw_value()))
    unstack(model)  # Runtimes optimize a plain sequence of layers far better than a loop.
    model.set_attributes(fold=False, remat=False, raise_if_not_found=False)
    for _, layer in nnx.iter_modules(model):
        if type(layer) is PReLU:
            layer.__class__ = _ExportablePReLU
    return model
