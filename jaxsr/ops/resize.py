"""MATLAB's bicubic `imresize`, with which the field's training and test sets were made.

`compute_bicubic_blocks` defines the filter. `resize` applies it in JAX, and `host_resize` in NumPy.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsr.ops import portable
from jaxsr.ops.pixels import round_to_integer_range

# Output pixels per matrix product. A single matrix for an axis would have quadratic cost.
_MAX_BLOCK_SIZE = 64
_CUBIC_RADIUS = 2


def _resize_portably(image: Array, size: tuple[int, int]) -> Array:
    return portable.enlarge(image, size[0] // image.shape[1], evaluate_cubic_kernel)


@portable.with_portable_implementation(_resize_portably)
@partial(jax.jit, static_argnames="size")
def resize(image: Array, size: tuple[int, int]) -> Array:
    """Resizes images with MATLAB's bicubic filter, which antialiases when it downscales.

    Args:
        image: (..., H, W, C) floats, uint8 or uint16.
        size: the output's (height, width).

    Returns:
        An array of shape (..., *size, C) and the same dtype. Floats are neither rounded nor
        clipped. Integers are rounded and clipped after each axis, as in MATLAB, which reproduces
        the published test sets bit for bit.

    >>> resize(jnp.zeros((12, 20, 3), jnp.uint8), (3, 5)).shape
    (3, 5, 3)
    """
    if image.ndim < 3 or min(size) < 1:
        raise ValueError(f"cannot resize shape {image.shape}, which is (..., H, W, C), to {size}")
    x = image
    if image.dtype != jnp.float64:
        x = image.astype(jnp.float32)
    for axis, length in zip((-3, -2), size, strict=True):
        x = _resize_axis(x, axis, length)
        if jnp.issubdtype(image.dtype, jnp.integer):
            x = round_to_integer_range(x, image.dtype)
    return x.astype(image.dtype)


def _resize_axis(x: Array, axis: int, length: int) -> Array:
    if x.shape[axis] == length:
        return x
    indices, weights = compute_bicubic_blocks(x.shape[axis], length)
    windows = jnp.moveaxis(x, axis, 0)[indices]
    matrices = jnp.asarray(weights, x.dtype)
    blocks = jnp.einsum("bos,bs...->bo...", matrices, windows, precision="highest")
    resized = blocks.reshape(-1, *blocks.shape[2:])[:length]
    return jnp.moveaxis(resized, 0, axis)


def compute_bicubic_blocks(input_length: int, output_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Computes the resampling matrix of one axis, in B blocks of O consecutive output pixels.

    Args:
        input_length: the number of input pixels.
        output_length: the number of output pixels. B * O may exceed it.

    Returns:
        The indices (B, S) of the input pixels that each block reads, and their weights (B, O, S).
    """
    kernel_scale = max(input_length / output_length, 1)  # A wider kernel antialiases.
    radius = _CUBIC_RADIUS * kernel_scale
    block_count = math.ceil(output_length / _MAX_BLOCK_SIZE)
    block_size = math.ceil(output_length / block_count)
    output_indices = np.arange(block_count * block_size).reshape(block_count, block_size, 1)
    centers = (output_indices + 0.5) * input_length / output_length - 0.5

    window_starts = np.floor(centers[:, :1] - radius).astype(int)
    window_size = int(np.max(centers[:, -1:] + radius - window_starts)) + 1
    positions = window_starts + np.arange(window_size)
    weights = evaluate_cubic_kernel(np.abs(positions - centers) / kernel_scale)
    weights = weights / weights.sum(-1, keepdims=True)

    # Positions outside the image are reflected, with the edge pixel repeated.
    period = 2 * input_length
    wrapped = positions[:, 0] % period
    indices = np.minimum(wrapped, period - 1 - wrapped)
    return indices, weights


def evaluate_cubic_kernel(distance: np.ndarray) -> np.ndarray:
    """Returns Keys' cubic convolution kernel with a = -0.5, at non-negative distances."""
    inner = (1.5 * distance - 2.5) * distance**2 + 1
    outer = ((-0.5 * distance + 2.5) * distance - 4) * distance + 2
    return np.select([distance <= 1, distance < _CUBIC_RADIUS], [inner, outer])
