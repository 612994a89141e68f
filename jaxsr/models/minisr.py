"""The network of the default config, which is small enough to train in minutes on a CPU."""

from functools import partial

from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from pydantic import PositiveInt

from jaxsr.layers import Conv, ResidualBlock, Stack, init
from jaxsr.layers.base import sum_receptive_radii
from jaxsr.models.generator import Generator
from jaxsr.models.registry import register
from jaxsr.ops import enlarge, pixel_shuffle


@register
class MiniSR(Generator):
    """EDSR's blocks and one pixel shuffle, which predict the residual of bicubic upsampling.

    The last convolution starts at zero, so the untrained network equals bicubic upsampling.

    Args:
        scale: the upsampling factor.
        channels: the number of feature channels.
        blocks: the number of residual blocks.
        image_channels: 3 for RGB, 1 for grayscale.
        dtype: the dtype that the layers compute in. None means that of the input.
        rngs: the random streams for the initial weights.
    """

    def __init__(
        self,
        scale: PositiveInt = 4,
        *,
        channels: PositiveInt = 32,
        blocks: PositiveInt = 6,
        image_channels: PositiveInt = 3,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(scale, image_channels, dtype)
        self.head = Conv(image_channels, channels, rngs=rngs)
        self.body = Stack(partial(ResidualBlock, channels), blocks, rngs=rngs)
        self.tail = Conv(channels, image_channels * scale**2, init=init.zeros, rngs=rngs)

    def forward(self, lr: Array) -> Array:
        features = self.body(self.head(self.cast(lr - 0.5)))
        residual = pixel_shuffle(self.tail(features), self.scale)
        return enlarge(lr, self.scale, "bicubic") + residual.astype(lr.dtype)

    @property
    def receptive_radius(self) -> int | None:
        return sum_receptive_radii(self.head, self.body, self.tail)
