"""The convolution that every network uses."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxsr.backend import Backend, dispatch, infer_backend
from jaxsr.ops import portable, xla_conv
from jaxsr.ops.conv_primitive import ConvSpec, convolve, is_convolution
from jaxsr.ops.xla_conv import Padding, add_bias, pad

__all__ = ["conv2d", "conv_transpose2d", "is_convolution"]

_NO_PADDING = ((0, 0), (0, 0))


@portable.with_portable_implementation(portable.conv2d)
def conv2d(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    *,
    stride: int = 1,
    padding: Padding | int | None = None,
    depthwise: bool = False,
) -> Array:
    """Convolves as `torch.nn.Conv2d` does, computing in the dtype of `x`.

    GPUs and TPUs run their native convolution and CPUs a faster equivalent. It works under every
    JAX transformation, with derivatives of any order.

    Args:
        x: (N, H, W, I) floats.
        kernel: (height, width, I, O), or (height, width, 1, I) if `depthwise`.
        bias: (O,), or None.
        stride: the step between outputs, along both axes.
        padding: the zeros at each edge, or ((top, bottom), (left, right)). The default preserves
            the size at stride 1.
        depthwise: whether each channel is filtered separately.

    Returns:
        (N, H', W', O) floats.

    >>> conv2d(jnp.ones((1, 5, 7, 3)), jnp.ones((3, 3, 3, 8))).shape
    (1, 5, 7, 8)
    """
    expected_channels = (1, x.shape[-1]) if depthwise else (x.shape[-1], kernel.shape[-1])
    if x.ndim != 4 or kernel.shape[2:] != expected_channels:
        raise ValueError(f"conv2d cannot apply a kernel {kernel.shape} to (N, H, W, I) {x.shape}")
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"conv2d takes floats, not {x.dtype}")
    kernel = jnp.asarray(kernel, x.dtype)
    padding = xla_conv.resolve_padding(padding, kernel.shape)
    output_height, output_width = xla_conv.infer_output_size(x.shape, kernel.shape, padding)
    if output_height < 1 or output_width < 1:
        height, width = kernel.shape[:2]
        raise ValueError(f"conv2d cannot fit a {height}x{width} kernel into {x.shape}")

    spec = ConvSpec(padding, depthwise, jax.default_matmul_precision.value)
    if stride == 1 and infer_backend(x) is None:
        y = convolve(x, kernel, spec)  # Lowering selects the implementation.
    else:
        y = dispatch(partial(_convolve, spec, stride), x, kernel)
    return add_bias(y, bias)


@portable.with_portable_implementation(portable.conv_transpose2d)
def conv_transpose2d(
    x: Array, kernel: Array, bias: Array | None = None, *, stride: int, padding: int = 0
) -> Array:
    """Applies the transpose of `conv2d`, as `torch.nn.ConvTranspose2d` does.

    Args:
        x: (N, H, W, I) floats.
        kernel: (height, width, O, I).
        bias: (O,), or None.
        stride: the upsampling factor.
        padding: the number of pixels cropped from each edge of the output.

    Returns:
        (N, H', W', O) floats, where H' = (H - 1) * stride + height - 2 * padding.
    """
    batch_size, height, width, _ = x.shape
    kernel_height, kernel_width, output_channels, _ = kernel.shape
    output_height = (height - 1) * stride + kernel_height - 2 * padding
    output_width = (width - 1) * stride + kernel_width - 2 * padding
    output_shape = (batch_size, output_height, output_width, output_channels)
    # Only the type of this array is used, which must include the sharding of `x`.
    example_output = jnp.broadcast_to(x[:, :1, :1, :1], output_shape)
    transpose = jax.linear_transpose(
        lambda y: conv2d(y, kernel, stride=stride, padding=padding), example_output
    )
    (y,) = transpose(x)
    return add_bias(y, bias)


def _convolve(spec: ConvSpec, stride: int, backend: Backend, x: Array, kernel: Array) -> Array:
    if backend.cpu_rewrites:
        if stride > 1 and not spec.depthwise:
            x, kernel = _fold_stride_into_channels(pad(x, spec.padding), kernel, stride)
            return convolve(x, kernel, spec._replace(padding=_NO_PADDING))
        return convolve(x, kernel, spec)[:, ::stride, ::stride]
    is_one_pixel = x.shape[1:3] == (1, 1) and spec.padding == _NO_PADDING
    if backend.minimize_launches and is_one_pixel and not spec.depthwise:
        return _multiply_pixel(x, kernel)
    return xla_conv.convolve(x, kernel, spec.padding, spec.depthwise, stride)


def _multiply_pixel(x: Array, kernel: Array) -> Array:
    """Computes a 1x1 convolution of one pixel with operations that XLA can fuse."""
    dtype = jnp.float64 if x.dtype == jnp.float64 else jnp.float32
    products = x[..., None].astype(dtype) * kernel[None].astype(dtype)
    return products.sum(-2).astype(x.dtype)


def _fold_stride_into_channels(x: Array, kernel: Array, stride: int) -> tuple[Array, Array]:
    """Returns an input and a kernel that give the same result at stride 1 (space to depth)."""
    kernel_height, kernel_width = kernel.shape[:2]
    folded_height = math.ceil(kernel_height / stride)
    folded_width = math.ceil(kernel_width / stride)
    padding = ((0, -kernel_height % stride), (0, -kernel_width % stride))
    x = pad(x, padding)
    x = x[:, : x.shape[1] // stride * stride, : x.shape[2] // stride * stride]

    kernel_as_image = kernel.reshape(1, kernel_height, kernel_width, -1)
    kernel = _space_to_depth(pad(kernel_as_image, padding), stride)
    x = _space_to_depth(x, stride)
    return x, kernel.reshape(folded_height, folded_width, x.shape[-1], -1)


def _space_to_depth(x: Array, factor: int) -> Array:
    """Maps (N, H·r, W·r, C) to (N, H, W, r·r·C). Unlike in `pixel_unshuffle`, C varies fastest."""
    batch_size, height, width, channels = x.shape
    rows = x.reshape(batch_size, height // factor, factor, width, channels)
    cells = rows.reshape(batch_size, height // factor, factor, width // factor, -1)
    return cells.swapaxes(2, 3).reshape(batch_size, height // factor, width // factor, -1)
