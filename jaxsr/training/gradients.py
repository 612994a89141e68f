"""Operations on gradients between the backward pass and the optimizer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxsr._utils.types import PyTree
from jaxsr.backend import Backend
from jaxsr.training.data_parallel import DataParallel

# A CPU is fastest on as many pixels as keep a layer's activations in its cache.
_MAX_CPU_PIXEL_COUNT = 10_000


def choose_micro_batch_count(batch: Array, parallel: DataParallel) -> int:
    """Returns the fastest count for an (N, H, W, C) batch of the activations' height and width."""
    if not parallel.backend.cpu_rewrites:
        return 1
    sample_count = len(batch) // parallel.device_count
    pixel_count = sample_count * batch.shape[1] * batch.shape[2]
    for count in range(1, sample_count):
        if sample_count % count == 0 and pixel_count // count <= _MAX_CPU_PIXEL_COUNT:
            return count
    return sample_count


def accumulate_gradients(
    compute_gradients: Callable[[Any, Any], tuple[Any, Any]],
    buffers: PyTree,
    batch: PyTree,
    micro_batch_count: int,
) -> tuple[Any, Any]:
    """Averages the results of `compute_gradients` over a sequence of micro-batches.

    Args:
        compute_gradients: maps `(buffers, micro_batch)` to the new buffers and a tree of arrays.
        buffers: passed from each micro-batch to the next.
        batch: a tree of arrays whose first axis is divisible by `micro_batch_count`.
        micro_batch_count: the number of calls.

    Returns:
        The final buffers, and the mean of the trees.
    """
    if micro_batch_count == 1:
        return compute_gradients(buffers, batch)
    jitted_function = jax.jit(compute_gradients)  # `eval_shape` and `scan` share one trace.

    def split_array(array: Array) -> Array:
        # With strided samples, each micro-batch spans all devices, so no sample moves.
        return array.reshape(-1, micro_batch_count, *array.shape[1:]).swapaxes(0, 1)

    def add_micro_batch(carry: tuple[Any, Any], micro_batch: Any) -> tuple[tuple[Any, Any], None]:
        buffers, means = carry
        buffers, result = jitted_function(buffers, micro_batch)
        means = jax.tree.map(lambda mean, value: mean + value / micro_batch_count, means, result)
        return (buffers, means), None

    micro_batches = jax.tree.map(split_array, batch)
    first_micro_batch = jax.tree.map(lambda array: array[0], micro_batches)
    _, result_types = jitted_function.eval_shape(buffers, first_micro_batch)
    zeros = jax.tree.map(lambda result: jnp.zeros(result.shape, result.dtype), result_types)
    (buffers, means), _ = lax.scan(add_micro_batch, (buffers, zeros), micro_batches)
    return buffers, means


def drop_masked_gradients(gradients: PyTree, mask: Callable[[Any], Any], params: PyTree) -> Any:
    """Replaces by None the gradients that `mask` ignores, so they are not computed or sent.

    Args:
        gradients: a tree with one array for each array of `params`, in the same order.
        mask: maps a tree like `params` to another, with zeros for frozen parameters.
        params: gives the shapes of the argument of `mask`.

    Returns:
        A tree like `gradients`.
    """
    jaxpr = jax.make_jaxpr(mask)(params).jaxpr
    used_variable_ids = set(map(id, jaxpr.outvars))
    for equation in jaxpr.eqns:
        used_variable_ids.update(map(id, equation.invars))
    leaves, structure = jax.tree.flatten(gradients)
    for index, variable in enumerate(jaxpr.invars):
        if id(variable) not in used_variable_ids:
            leaves[index] = None
    return jax.tree.unflatten(structure, leaves)


def fill_dropped_gradients(gradients: PyTree, params: PyTree) -> Any:
    """Replaces each None of `drop_masked_gradients` by zeros like the parameter."""

    def fill_gradient(param: Array, gradient: Array | None) -> Array:
        if gradient is None:
            return jnp.zeros_like(param)
        return gradient

    return jax.tree.map(fill_gradient, params, gradients)


def compute_global_norm(gradients: PyTree, step_backend: Backend) -> tuple[Any, Array]:
    """Computes the global L2 norm in float32.

    Returns:
        The same gradients, and their norm. If `step_backend` minimizes launches, the gradients
        are slices of one buffer. The norm is then one reduction, and the optimizer does not
        inherit cuDNN's kernel layout, which would transpose each array of its state.
    """
    arrays = gradients
    if step_backend.minimize_launches:
        buffer, unravel = ravel_pytree(gradients)
        arrays = lax.optimization_barrier(buffer)
        gradients = unravel(arrays)
    return gradients, optax.tree.norm(optax.tree.cast(arrays, jnp.float32))
