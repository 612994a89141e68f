"""XLA's own convolution. GPUs and TPUs run it, and the CPU implementations must match it."""

import jax
import jax.numpy as jnp
from jax import Array, lax

Shape = tuple[int, ...]
Padding = tuple[tuple[int, int], tuple[int, int]]
"""The zeros to add: ((top, bottom), (left, right)). A negative amount crops."""


def convolve(
    x: Array, kernel: Array, padding: Padding, depthwise: bool = False, stride: int = 1
) -> Array:
    """Cross-correlates (N, H, W, I) with a kernel (h, w, I, O), or (h, w, 1, I) if `depthwise`."""
    return lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        padding,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] if depthwise else 1,
    )


def compute_kernel_gradient(
    x: Array, cotangent: Array, padding: Padding, depthwise: bool = False
) -> Array:
    """Returns the gradient of `convolve` with respect to its kernel, for an output `cotangent`."""
    kernel_shape = infer_kernel_shape(x.shape, cotangent.shape, padding, depthwise)
    transpose = jax.linear_transpose(
        lambda kernel: convolve(x, kernel, padding, depthwise),
        jax.ShapeDtypeStruct(kernel_shape, x.dtype),
    )
    (gradient,) = transpose(cotangent)
    return gradient


def infer_kernel_size(input_shape: Shape, output_shape: Shape, padding: Padding) -> tuple[int, int]:
    """Returns the (height, width) of the kernel that maps one (..., H, W, C) shape to the other."""
    height = input_shape[-3] + sum(padding[0]) - output_shape[-3] + 1
    width = input_shape[-2] + sum(padding[1]) - output_shape[-2] + 1
    return height, width


def infer_kernel_shape(
    input_shape: Shape, output_shape: Shape, padding: Padding, depthwise: bool
) -> Shape:
    """Returns the shape of the kernel that maps one (..., H, W, C) shape to the other."""
    height, width = infer_kernel_size(input_shape, output_shape, padding)
    input_channels = 1 if depthwise else input_shape[-1]
    return height, width, input_channels, output_shape[-1]


def infer_output_size(input_shape: Shape, kernel_shape: Shape, padding: Padding) -> tuple[int, int]:
    """Returns the output's (height, width) for a (..., H, W, I) input, at stride 1."""
    height = input_shape[-3] + sum(padding[0]) - kernel_shape[-4] + 1
    width = input_shape[-2] + sum(padding[1]) - kernel_shape[-3] + 1
    return height, width


def resolve_padding(padding: Padding | int | None, kernel_shape: Shape) -> Padding:
    """Expands an integer to all four edges, and None to the padding that preserves the size."""
    if padding is None:
        height, width = kernel_shape[:2]
        return ((height - 1) // 2, height // 2), ((width - 1) // 2, width // 2)
    if isinstance(padding, int):
        return (padding, padding), (padding, padding)
    return padding


def add_bias(y: Array, bias: Array | None) -> Array:
    """Adds a (C,) `bias`, if there is one, to (N, H, W, C) in the dtype of `y`."""
    if bias is None:
        return y
    return y + jnp.asarray(bias, y.dtype).reshape(1, 1, 1, -1)


def pad(x: Array, padding: Padding) -> Array:
    """Adds zeros around (N, H, W, C)."""
    (top, bottom), (left, right) = padding
    config = [(0, 0, 0), (top, bottom, 0), (left, right, 0), (0, 0, 0)]
    return lax.pad(x, jnp.zeros((), x.dtype), config)


def count_pixels(x: Array) -> int:
    """Returns N * H * W for a batch of shape (N, H, W, C)."""
    return x.size // x.shape[-1]


def transpose_kernel(kernel: Array, depthwise: bool = False) -> Array:
    """Returns the kernel of the convolution that maps output cotangents to input cotangents."""
    flipped = kernel[..., ::-1, ::-1, :, :]
    if depthwise:
        return flipped
    return flipped.swapaxes(-1, -2)


def transpose_padding(padding: Padding, kernel_size: Shape) -> Padding:
    """Returns the padding to use with `transpose_kernel`, for a (height, width) `kernel_size`."""
    (top, bottom), (left, right) = padding
    height, width = kernel_size
    return (height - 1 - top, height - 1 - bottom), (width - 1 - left, width - 1 - right)
