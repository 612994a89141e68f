"""The forward and backward pass of a network whose batch is sharded over devices."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
from flax import nnx
from jax import Array
from jax.extend import core

from jaxsr import backend
from jaxsr._utils.types import PyTree
from jaxsr.models import Model
from jaxsr.ops import to_float
from jaxsr.training import data_parallel
from jaxsr.training.data_parallel import REPLICATED, SHARDED, DataParallel

ModuleCall = Callable[[Any, Array], Array]
"""Returns the output of a module for a batch."""

_PRIME_BATCH_SIZE = 10_007
# The operations that keep the length of an axis although they mix or number its entries, and the
# parameter that gives the axis.
_AXIS_PARAMETERS = {
    "rev": "dimensions",
    "sort": "dimension",
    "iota": "dimension",
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis"),
}


class TrainableNetwork:
    """A module in training mode, split into its structure and its weights.

    On several devices it runs under `shard_map`, where `nnx.BatchNorm` averages its statistics
    over the devices. A module that mixes samples in any other way, or draws random numbers for
    each, is left to XLA's partitioner, which keeps its results but adds collectives.

    Args:
        module: it is copied, and not modified.
        parallel: the mesh over which batches are sharded.
        call_module: returns the output of the module for a batch.

    Attributes:
        graph: the structure.
        params, buffers: the weights that training starts from.
    """

    def __init__(
        self,
        module: nnx.Module | Model,
        parallel: DataParallel,
        call_module: ModuleCall = operator.call,
    ) -> None:
        self._apply_graph = functools.partial(_apply_graph, call_module)
        module = cast(nnx.Module, nnx.clone(module))
        module.train()
        self.graph: nnx.GraphDef[Any] = nnx.graphdef(module)
        self.params: PyTree = nnx.state(module, nnx.Param)
        self.buffers: PyTree = nnx.state(module, nnx.Not(nnx.Param))
        self._parallel = parallel
        self._is_built_in = all(_is_built_in(layer) for _, layer in nnx.iter_modules(module))
        self._sharded_graph = _configure_batch_norm(module, axis_name=parallel.axis_name)
        self._frozen_norm_graph = _configure_batch_norm(module, use_running_average=True)

    def mixes_samples(self, batch: Array) -> bool:
        """Returns whether an output depends on the rest of `batch`, other than by batch norm."""
        if self._is_built_in:  # Saves a trace.
            return False

        def apply_network(weights: PyTree, batch: Array) -> Any:
            params, buffers = weights
            return self._apply_graph(self._frozen_norm_graph, params, buffers, [batch])

        return mixes_samples(apply_network, (self.params, self.buffers), batch)

    def compute_vjp(
        self, params: PyTree, buffers: PyTree, constant_batches: Sequence[Array], *batches: Array
    ) -> tuple[list[Array], Callable[[Sequence[Array]], Any], Any]:
        """Calls the network on each of `constant_batches` and then on each of `batches`.

        Args:
            params, buffers: the replicated weights.
            constant_batches: (N, H, W, C) inputs whose gradients are not needed.
            batches: (N, H, W, C) inputs to differentiate in.

        Returns:
            The outputs; a function from their cotangents to the gradients in `params` and in each
            of `batches`; and the updated buffers. Under `shard_map`, the gradient in `params` is
            `PerDevice`.
        """
        parallel = self._parallel
        all_batches = [*constant_batches, *batches]
        if parallel.device_count > 1 and not self.mixes_samples(all_batches[0]):
            network_backend = parallel.backend
            params = parallel.add_device_axis(params)
            apply_network = parallel.map_devices(
                self._apply_to_shard, (SHARDED, REPLICATED, SHARDED), (SHARDED, REPLICATED)
            )
        else:
            network_backend = parallel.partitioned_backend
            apply_network = functools.partial(self._apply_graph, self.graph)

        def run_forward(params: PyTree, *batches: Array) -> Any:
            return apply_network(params, buffers, [*constant_batches, *batches])

        with backend.use_backend(network_backend):
            outputs, pullback, new_buffers = jax.vjp(run_forward, params, *batches, has_aux=True)

        def run_backward(cotangents: Sequence[Array]) -> Any:
            with backend.use_backend(network_backend):
                return pullback(list(cotangents))

        return outputs, run_backward, new_buffers

    def _apply_to_shard(
        self, params: data_parallel.PerDevice, buffers: PyTree, batches: Sequence[Array]
    ) -> tuple[list[Array], Any]:
        local_params = data_parallel.remove_device_axis(params.tree)
        return self._apply_graph(self._sharded_graph, local_params, buffers, batches)


def _apply_graph(
    call_module: ModuleCall,
    graph: nnx.GraphDef[Any],
    params: PyTree,
    buffers: PyTree,
    batches: Sequence[Array],
) -> tuple[list[Array], Any]:
    module = nnx.merge(graph, params, buffers, copy=True)
    outputs = [to_float(call_module(module, batch)) for batch in batches]
    return outputs, nnx.state(module, nnx.Not(nnx.Param))


def _is_built_in(layer: nnx.Module) -> bool:
    return type(layer) is nnx.List or type(layer).__module__.startswith("jaxsr.")


def _configure_batch_norm(module: nnx.Module, **attributes: Any) -> nnx.GraphDef[Any]:
    """Returns the structure of `module` with these attributes on every `nnx.BatchNorm`."""
    module = nnx.clone(module)
    module.set_attributes(nnx.BatchNorm, **attributes, raise_if_not_found=False)
    return nnx.graphdef(module)


def mixes_samples(function: Callable[[Any, Any], Any], weights: PyTree, batch: PyTree) -> bool:
    """Returns whether sharding a batch could change the results of `function`.

    That is so for statistics over the batch, and for random numbers drawn for each sample. The
    function is only traced, with a prime batch size that identifies the batch axis of every array.

    Args:
        function: `function(weights, batch)` returns the outputs and the updated buffers.
        weights: a tree of arrays.
        batch: gives the shape and dtype of a sample.

    Returns:
        False only if every operation is known to treat the samples independently.
    """
    batch_type = jax.ShapeDtypeStruct((_PRIME_BATCH_SIZE, *batch.shape[1:]), batch.dtype)
    try:
        with backend.use_backend(backend.PLAIN):
            jaxpr, (_, buffers) = jax.make_jaxpr(function, return_shape=True)(weights, batch_type)
    except Exception:  # It needs a certain batch size. Any other error recurs in the real trace.
        return True
    if any(_get_batch_axes(array) for array in jax.tree.leaves(buffers)):
        return True
    return _jaxpr_mixes_samples(jaxpr.jaxpr)


def _jaxpr_mixes_samples(jaxpr: core.Jaxpr) -> bool:
    if any(_get_batch_axes(constant.aval) for constant in jaxpr.constvars):
        return True
    return any(_equation_mixes_samples(equation) for equation in jaxpr.eqns)


def _equation_mixes_samples(equation: core.JaxprEqn) -> bool:
    name = equation.primitive.name
    if name == "scan" and equation.params["length"] % _PRIME_BATCH_SIZE == 0:
        return True
    literals = [operand for operand in equation.invars if isinstance(operand, core.Literal)]
    if any(_get_batch_axes(literal.aval) for literal in literals):
        return True
    inner_jaxprs = list(core.jaxprs_in_params(equation.params))
    if inner_jaxprs and not name.startswith(("scatter", "reduce")):
        return any(_jaxpr_mixes_samples(jaxpr) for jaxpr in inner_jaxprs)

    output_axes = [_get_batch_axes(output.aval) for output in equation.outvars]
    if name in _AXIS_PARAMETERS:
        operation_axes = jax.tree.leaves(equation.params[_AXIS_PARAMETERS[name]])
        return any(axis in operation_axes for axis in output_axes[0])
    if name == "reshape" and any(output_axes):
        input_size = _get_size_before_batch_axis(equation.invars[0].aval)
        return input_size != _get_size_before_batch_axis(equation.outvars[0].aval)
    if any(_get_batch_axes(operand.aval) for operand in equation.invars):
        return any(len(axes) != 1 for axes in output_axes)
    return name != "broadcast_in_dim" and any(output_axes)


def _get_size_before_batch_axis(array: Any) -> int:
    """Returns the product of the axes before the batch axis, which a reshape must not change."""
    batch_axis = min(_get_batch_axes(array), default=0)
    return math.prod(array.shape[:batch_axis])


def _get_batch_axes(array: Any) -> list[int]:
    shape = getattr(array, "shape", ())
    return [axis for axis, size in enumerate(shape) if size and size % _PRIME_BATCH_SIZE == 0]
