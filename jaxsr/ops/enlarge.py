"""Interpolation by an integer factor, as used inside networks."""

from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from jaxsr.ops.crop import repeat_edges
from jaxsr.ops.resize import resize

Interpolation = Literal["nearest", "bilinear", "bicubic"]


def enlarge(x: Array, factor: int, method: Interpolation) -> Array:
    """Enlarges images or features by an integer factor.

    Args:
        x: (N, H, W, C) floats.
        factor: the ratio of the output's size to the input's.
        method: "nearest" and "bilinear" match PyTorch's `interpolate`; "bicubic" is `resize`.

    Returns:
        (N, H * factor, W * factor, C) floats.
    """
    if factor == 1:
        return x
    if method == "nearest":
        return x.repeat(factor, axis=1).repeat(factor, axis=2)
    if method == "bilinear":
        x = _interpolate_linearly(x, factor, axis=2)
        return _interpolate_linearly(x, factor, axis=1)
    if method == "bicubic":
        return resize(x, (x.shape[1] * factor, x.shape[2] * factor))
    raise ValueError(f"method must be nearest, bilinear or bicubic, not {method!r}")


def _interpolate_linearly(x: Array, factor: int, axis: int) -> Array:
    """Computes each of the `factor` subpixel phases along `axis`, and interleaves them."""
    length = x.shape[axis]
    padded = repeat_edges(x, axis, 1, 1)
    previous_pixels = lax.slice_in_dim(padded, 0, length, axis=axis)
    next_pixels = lax.slice_in_dim(padded, 2, length + 2, axis=axis)
    phases = []
    for phase in range(factor):
        offset = (phase + 0.5) / factor - 0.5
        neighbors = previous_pixels if offset < 0 else next_pixels
        phases.append((1 - abs(offset)) * x + abs(offset) * neighbors)
    return lax.collapse(jnp.stack(phases, axis + 1), axis, axis + 2)
