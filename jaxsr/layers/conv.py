"""Convolution layers."""

from typing import Any

from flax import nnx
from jax import Array

from jaxsr.layers.base import BaseLayer
from jaxsr.layers.init import Initializer, uniform
from jaxsr.ops import conv2d, conv_transpose2d


class _KernelRadius:
    """A descriptor for `Conv.receptive_radius`. Unlike a property, an instance can override it."""

    def __get__(self, conv: Any, owner: type) -> Any:
        if conv is None:
            return self
        if conv.stride != 1:
            return None
        return max(conv.kernel.shape[-4:-2]) // 2


class Conv(BaseLayer):
    """A 2D convolution of (N, H, W, C) features, computed by `ops.conv2d`.

    Args:
        in_channels: the number of input channels.
        out_channels: the number of output channels.
        kernel_size: the height and width of the kernel.
        stride: the step between output pixels, in input pixels.
        padding: the number of zeros at each edge. None preserves the size at stride 1.
        depthwise: whether each channel is filtered separately.
        use_bias: whether to add a learned bias.
        init: the initializer of the kernel and the bias; see `layers.init`.
        rngs: the random streams for the initial weights.
    """

    receptive_radius = _KernelRadius()

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        *,
        stride: int = 1,
        padding: int | None = None,
        depthwise: bool = False,
        use_bias: bool = True,
        init: Initializer = uniform,
        rngs: nnx.Rngs,
    ) -> None:
        self.stride = stride
        self.padding = padding
        self.depthwise = depthwise
        channels_per_filter = 1 if depthwise else in_channels
        kernel_shape = (kernel_size, kernel_size, channels_per_filter, out_channels)
        kernel, bias = init(rngs.params(), kernel_shape)
        self.kernel = nnx.Param(kernel)
        self.bias: Any = nnx.Param(bias) if use_bias else None

    def __call__(self, x: Array) -> Array:
        kernel = self.kernel[...]
        bias = None if self.bias is None else self.bias[...]
        return conv2d(
            x, kernel, bias, stride=self.stride, padding=self.padding, depthwise=self.depthwise
        )


class ConvTranspose(nnx.Module):
    """A transposed 2D convolution of (N, H, W, C) features, computed by `ops.conv_transpose2d`.

    Args:
        channels: the number of input and output channels.
        kernel_size: the height and width of the kernel.
        stride: the upsampling factor.
        padding: the number of output pixels to remove at each edge, as in PyTorch.
        rngs: the random streams for the initial weights.
    """

    def __init__(
        self, channels: int, kernel_size: int, *, stride: int, padding: int, rngs: nnx.Rngs
    ) -> None:
        self.stride = stride
        self.padding = padding
        kernel, bias = uniform(rngs.params(), (kernel_size, kernel_size, channels, channels))
        self.kernel = nnx.Param(kernel)
        self.bias = nnx.Param(bias)

    def __call__(self, x: Array) -> Array:
        return conv_transpose2d(
            x, self.kernel[...], self.bias[...], stride=self.stride, padding=self.padding
        )
