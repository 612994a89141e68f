"""Selects the fastest CPU implementation of each convolution and kernel gradient."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxsr.ops import xla_conv
from jaxsr.ops.cpu import depthwise as depthwise_conv
from jaxsr.ops.cpu import winograd
from jaxsr.ops.xla_conv import Padding, count_pixels

Implementation = Callable[[Array, Array, Padding, bool], Array]

# Below these, Winograd's transforms and longer compilation outweigh the multiplies saved.
MIN_WINOGRAD_CHANNELS = 32
MIN_WINOGRAD_SIZE = 8
MIN_WINOGRAD_PIXELS: dict[tuple[int, ...], int] = {(3, 3): 0, (5, 5): 8192}


def _promote_to_float32(implementation: Implementation) -> Implementation:
    """Computes in at least float32: 16-bit floats are slow on CPUs, and too coarse for Winograd."""

    @functools.wraps(implementation)
    def wrapper(lhs: Array, rhs: Array, padding: Padding, depthwise: bool) -> Array:
        dtype = jnp.float64 if lhs.dtype == jnp.float64 else jnp.float32
        result = implementation(lhs.astype(dtype), rhs.astype(dtype), padding, depthwise)
        return result.astype(lhs.dtype)

    return wrapper


@_promote_to_float32
def convolve(x: Array, kernel: Array, padding: Padding, depthwise: bool) -> Array:
    """Computes `xla_conv.convolve` at stride 1."""
    if depthwise:
        return depthwise_conv.convolve(x, kernel, padding)
    if kernel.shape[:2] == (1, 1):
        return xla_conv.pad(x, padding) @ kernel[0, 0]
    if _is_winograd_faster(x, kernel.shape):
        return winograd.convolve(x, kernel, padding)
    return xla_conv.convolve(x, kernel, padding)


@_promote_to_float32
def compute_kernel_gradient(x: Array, cotangent: Array, padding: Padding, depthwise: bool) -> Array:
    """Computes `xla_conv.compute_kernel_gradient`, which is about 40 times slower inside a loop."""
    if depthwise:
        return depthwise_conv.compute_kernel_gradient(x, cotangent, padding)
    kernel_shape = xla_conv.infer_kernel_shape(x.shape, cotangent.shape, padding, depthwise)
    kernel_size = kernel_shape[:2]
    if kernel_size == (1, 1):
        return jnp.einsum("nhwi,nhwo->io", xla_conv.pad(x, padding), cotangent)[None, None]
    if _is_winograd_faster(x, kernel_shape):
        return winograd.compute_kernel_gradient(x, cotangent, padding)
    # One array acts as the kernel of the other, and XLA falls back to scalar loops if that is the
    # larger one. At equal sizes, it is cheaper for the one with fewer channels to be the input.
    if (count_pixels(x), cotangent.shape[-1]) < (count_pixels(cotangent), x.shape[-1]):
        transposed_padding = xla_conv.transpose_padding(padding, kernel_size)
        return xla_conv.transpose_kernel(_correlate_batches(cotangent, x, transposed_padding))
    return _correlate_batches(x, cotangent, padding)


def _is_winograd_faster(x: Array, kernel_shape: tuple[int, ...]) -> bool:
    pixel_count = count_pixels(x)
    min_channels = min(kernel_shape[2:])
    return (
        pixel_count >= MIN_WINOGRAD_PIXELS.get(kernel_shape[:2], math.inf)
        and min_channels >= MIN_WINOGRAD_CHANNELS
        and min(x.shape[1:3]) >= MIN_WINOGRAD_SIZE
        and 2 * pixel_count >= min_channels  # Otherwise, transforming the kernel dominates.
    )


def _correlate_batches(x: Array, cotangent: Array, padding: Padding) -> Array:
    """Computes the kernel gradient as a convolution with the batch and channel axes swapped."""
    gradient = xla_conv.convolve(x.transpose(3, 1, 2, 0), cotangent.transpose(1, 2, 0, 3), padding)
    return gradient.transpose(1, 2, 0, 3)
