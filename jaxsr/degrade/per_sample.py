"""Maps a function over the samples of a batch, each on the device that holds it."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxsr import backend
from jaxsr._utils.errors import UserError
from jaxsr.ops import to_float


def map_per_sample(function: Callable[[Array, Array], Any], key: Array, batch: Array) -> Any:
    """Applies `function` to each sample: in a loop, or under `vmap` if the backend is batched.

    Args:
        function: maps a key and (C, H, W) floats to a pytree of (C, H, W) arrays.
        key: folded with each sample's index in `batch`, so sharding does not change the result.
        batch: (N, H, W, 1) or (N, H, W, 3).

    Returns:
        The pytree of `function`, with (N, H, W, C) arrays.
    """
    if batch.ndim != 4 or batch.shape[-1] not in (1, 3) or not batch.size:
        raise UserError(f"`batch` must have shape (N, H, W, 1) or (N, H, W, 3), not {batch.shape}.")
    axes = _get_batch_axes(batch)

    def map_shard(_: backend.Backend, key: Array, images: Array) -> Any:
        def apply_to_sample(sample: tuple[Array, Array]) -> Any:
            index, image = sample
            sample_key = jax.random.fold_in(key, index)
            return function(sample_key, to_float(image).transpose(2, 0, 1))

        first_index: Array | int = 0
        if axes:
            first_index = lax.axis_index(axes) * len(images)
        indices = first_index + jnp.arange(len(images), dtype=jnp.int32)
        results = _map_leading_axis(apply_to_sample, (indices, images))
        return jax.tree.map(lambda pixels: pixels.transpose(0, 2, 3, 1), results)

    def dispatch_shard(key: Array, images: Array) -> Any:
        return backend.dispatch(map_shard, key, images)

    if not axes:
        return dispatch_shard(key, batch)
    # Without `shard_map`, the partitioner gathers the whole batch on every device.
    batch_spec = PartitionSpec(axes)
    return jax.shard_map(
        dispatch_shard,
        mesh=jax.typeof(batch).sharding.mesh,
        in_specs=(PartitionSpec(), batch_spec),
        out_specs=batch_spec,
        axis_names=set(axes),
        check_vma=False,
    )(key, batch)


def use_operand_backend(key: Array, batch: Array) -> contextlib.AbstractContextManager[Any]:
    """Selects the backend of concrete operands, so that `dispatch` traces one implementation."""
    arrays = [operand for operand in (batch, key) if isinstance(operand, Array)]
    if not arrays or any(isinstance(array, jax.core.Tracer) for array in arrays):
        return contextlib.nullcontext()
    return backend.use_backend(backend.select_backend(list(arrays[0].devices())))


def is_batched() -> bool:
    """Returns whether stages are traced under `vmap`, where every sample executes every branch."""
    active_backend = backend.infer_backend()
    return active_backend is not None and active_backend.batched_degradation


def _map_leading_axis(function: Callable[[Any], Any], samples: Any) -> Any:
    if not is_batched():
        return lax.map(function, samples)
    try:
        return jax.vmap(function)(samples)
    except NotImplementedError:
        # A user's stage contains an operation without a batching rule, such as `pure_callback`.
        return lax.map(function, samples)


def _get_batch_axes(batch: Array) -> tuple[str, ...]:
    """Returns the mesh axes that partition the samples, or () if they do not divide `batch`."""
    sharding = jax.typeof(batch).sharding
    axes = sharding.spec[0] or sharding.mesh.auto_axes
    if isinstance(axes, str):
        axes = (axes,)
    shard_count = math.prod(sharding.mesh.shape[axis] for axis in axes)
    if len(batch) % shard_count:
        return ()
    return axes
