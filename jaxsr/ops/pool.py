"""Average and max pooling."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsr.backend import Backend, dispatch
from jaxsr.ops import portable
from jaxsr.ops.crop import crop_to_multiple, repeat_edges
from jaxsr.ops.pixels import to_float


@portable.with_portable_implementation(portable.average_pool)
def average_pool(x: Array, window: int | None = None) -> Array:
    """Averages each channel, globally or around every pixel. It accumulates in at least float32.

    Args:
        x: (N, H, W, C) floats.
        window: the size of the square to average over, which is shifted to stay inside the image.
            That is test-time local pooling (Chu et al., ECCV 2022). None averages the whole image.

    Returns:
        (N, H, W, C) floats, in which an axis that is averaged whole has length 1.
    """
    if window is None:
        return to_float(x).mean((1, 2), keepdims=True).astype(x.dtype)
    global_axes = tuple(axis for axis in (1, 2) if x.shape[axis] <= window)
    pooled = to_float(x).mean(global_axes, keepdims=True)
    for axis in (1, 2):
        if axis not in global_axes:
            pooled = _compute_moving_average(pooled, window, axis)
    return pooled.astype(x.dtype)


def _compute_moving_average(x: Array, window: int, axis: int) -> Array:
    mean = x.mean(axis, keepdims=True)  # Centering keeps the cumulative sum small and accurate.
    sums = jnp.cumulative_sum(x - mean, axis=axis, include_initial=True)
    sums_at_end = lax.slice_in_dim(sums, window, None, axis=axis)
    sums_at_start = lax.slice_in_dim(sums, 0, -window, axis=axis)
    averages = (sums_at_end - sums_at_start) / window + mean
    return repeat_edges(averages, axis, (window - 1) // 2, window // 2)


def max_pool(x: Array) -> Array:
    """Returns the maximum of each 2x2 cell of (N, H, W, C). An odd row or column is dropped."""
    return dispatch(_max_pool, x)


def _max_pool(backend: Backend, x: Array) -> Array:
    if not backend.cpu_rewrites:
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    # On CPUs the gradient of a pooling window is slow. That of `max` is NaN wherever the compiler
    # computes its input twice with different rounding, so this selects instead.
    x = crop_to_multiple(x, 2)
    batch_size, height, width, channels = x.shape
    x = x.reshape(batch_size, height // 2, 2, width // 2, 2, channels)
    for axis in (4, 2):
        first, second = jnp.unstack(x, axis=axis)
        x = jnp.where(second > first, second, first)
    return x
