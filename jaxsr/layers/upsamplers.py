"""Learned upsampling, from (N, H, W, C) features to (N, H * factor, W * factor, C)."""

from functools import partial
from typing import ClassVar

from flax import nnx
from jax import Array

from jaxsr.layers import init
from jaxsr.layers.base import Local
from jaxsr.layers.conv import Conv, ConvTranspose
from jaxsr.layers.registry import register
from jaxsr.ops import enlarge, pixel_shuffle
from jaxsr.ops.enlarge import Interpolation


@register("upsampler", "pixel_shuffle")
class PixelShuffle(Local):
    """A convolution to factor² times the channels, then a pixel shuffle (Shi et al., CVPR 2016).

    Args:
        channels: the number of input and output channels.
        factor: the upsampling factor.
        icnr: whether to initialize the convolution with `init.icnr`.
        rngs: the random streams for the initial weights.
    """

    def __init__(self, channels: int, factor: int, *, icnr: bool = False, rngs: nnx.Rngs) -> None:
        self.factor = factor
        initializer: init.Initializer = init.uniform
        if icnr:
            initializer = partial(init.icnr, factor=factor)
        self.conv = Conv(channels, channels * factor**2, init=initializer, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return pixel_shuffle(self.conv(x), self.factor)


@register("upsampler", "icnr")
def _build_icnr_upsampler(channels: int, factor: int, *, rngs: nnx.Rngs) -> PixelShuffle:
    return PixelShuffle(channels, factor, icnr=True, rngs=rngs)


@register("upsampler", "transposed")
class TransposedConv(ConvTranspose):
    """A transposed convolution whose kernel exceeds its stride: 4x4 for x2, and 5x5 for x3.

    Args:
        channels: the number of input and output channels.
        factor: the upsampling factor.
        rngs: the random streams for the initial weights.
    """

    receptive_radius = 1

    def __init__(self, channels: int, factor: int, *, rngs: nnx.Rngs) -> None:
        padding = factor // 2
        kernel_size = factor + 2 * padding
        super().__init__(channels, kernel_size, stride=factor, padding=padding, rngs=rngs)


class _InterpolatedConv(nnx.Module):
    method: ClassVar[Interpolation]

    def __init__(self, channels: int, factor: int, *, rngs: nnx.Rngs) -> None:
        """Builds the convolution that follows the interpolation.

        Args:
            channels: the number of input and output channels.
            factor: the upsampling factor.
            rngs: the random streams for the initial weights.
        """
        self.factor = factor
        self.conv = Conv(channels, channels, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.conv(enlarge(x, self.factor, self.method))


@register("upsampler", "nearest")
class NearestConv(_InterpolatedConv):
    """Nearest-neighbor upsampling, then a convolution (Odena et al., Distill 2016)."""

    method = "nearest"
    receptive_radius = 1


@register("upsampler", "bilinear")
class BilinearConv(_InterpolatedConv):
    """Bilinear upsampling, then a convolution."""

    method = "bilinear"
    receptive_radius = 1


@register("upsampler", "bicubic")
class BicubicConv(_InterpolatedConv):
    """Bicubic upsampling, then a convolution."""

    method = "bicubic"
    receptive_radius = 2
