"""ITU-R BT.601 color conversions."""

import chex
from jax import Array


def rgb_to_gray(rgb: Array) -> Array:
    """Computes full-range luma.

    Args:
        rgb: (..., 3) floats.

    Returns:
        (..., 1) floats in the range of `rgb`.
    """
    if rgb.shape[-1] != 3:
        raise ValueError(f"rgb must have 3 channels in its last axis, but has shape {rgb.shape}")
    # GPUs and TPUs would round the operands of a matrix product.
    return 0.299 * rgb[..., 0:1] + 0.587 * rgb[..., 1:2] + 0.114 * rgb[..., 2:3]


def rgb_to_y(rgb: Array) -> Array:
    """Computes limited-range luma, the Y channel of MATLAB's `rgb2ycbcr`.

    Args:
        rgb: (..., 3) floats in [0, 1].

    Returns:
        (..., 1) floats in [16, 235] / 255.
    """
    return (16 + 219 * rgb_to_gray(rgb)) / 255


def replace_y(rgb: Array, y: Array) -> Array:
    """Replaces the luma of an image, and keeps its chroma.

    Args:
        rgb: (..., 3) floats in [0, 1].
        y: (..., 1) luma, in the range of `rgb_to_y`.

    Returns:
        (..., 3) floats, not clipped.
    """
    chex.assert_axis_dimension(y, -1, 1)
    return rgb + (y - rgb_to_y(rgb)) * (255 / 219)
