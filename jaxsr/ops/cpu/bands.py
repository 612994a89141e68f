"""Applies a local function to a few rows at a time, so that its intermediates stay in cache."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsr.backend import Backend, dispatch
from jaxsr.ops import portable

_PIXELS_PER_BAND = 16_384
_MIN_BAND_HEIGHT = 16
_MIN_ROWS_PER_RADIUS = 8  # Thinner bands would be mostly overlap.
_WINOGRAD_TILE_SIZE = 4


@portable.with_portable_implementation(lambda function, x, radius: function(x))
def apply_in_bands(function: Callable[[Array], Array], x: Array, radius: int) -> Array:
    """Computes `function(x)`. On CPUs, a large image is processed in overlapping bands of rows.

    Args:
        function: a pure function that preserves the height and width of its input.
        x: an array of shape (N, H, W, C).
        radius: the receptive radius of `function`, in pixels.

    Returns:
        `function(x)`.
    """
    _, height, width, _ = x.shape
    max_rows = max(_PIXELS_PER_BAND // width, _MIN_ROWS_PER_RADIUS * radius, _MIN_BAND_HEIGHT)
    if height < 2 * max_rows:
        return function(x)

    def apply(backend: Backend, x: Array) -> Array:
        if backend.cpu_rewrites:
            return _loop_over_bands(function, x, radius, max_rows)
        return function(x)

    return dispatch(apply, x)


def _loop_over_bands(
    function: Callable[[Array], Array], x: Array, radius: int, max_rows: int
) -> Array:
    height = x.shape[1]
    band_count = math.ceil(height / max_rows)
    output_rows = math.ceil(height / band_count)
    input_rows = output_rows + 2 * radius
    input_rows += -input_rows % _WINOGRAD_TILE_SIZE

    def write_band(index: Array, y: Array) -> Array:
        output_top = jnp.minimum(index * output_rows, height - output_rows)
        # At the image's edges there is no context to read: `function` pads there.
        input_top = jnp.clip(output_top - radius, 0, height - input_rows)
        band = function(lax.dynamic_slice_in_dim(x, input_top, input_rows, axis=1))
        band = lax.dynamic_slice_in_dim(band, output_top - input_top, output_rows, axis=1)
        return lax.dynamic_update_slice_in_dim(y, band, output_top, axis=1)

    output_type = jax.eval_shape(function, x)
    zeros = jnp.zeros_like(x, output_type.dtype, output_type.shape)
    return lax.fori_loop(0, band_count, write_band, zeros)
