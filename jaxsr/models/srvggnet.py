"""The compact network of Real-ESRGAN's video and general-purpose models (Wang et al., 2021)."""

from functools import partial
from typing import ClassVar

from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from pydantic import PositiveInt

from jaxsr.layers import ActivatedConv, Conv, LayerSpec, Stack
from jaxsr.layers.base import sum_receptive_radii
from jaxsr.models.generator import Generator
from jaxsr.models.registry import register
from jaxsr.ops import pixel_shuffle


@register
class SRVGGNetCompact(Generator):
    """Convolutions and a pixel shuffle that predict the residual of nearest-neighbor upsampling.

    Args:
        scale: the upsampling factor.
        channels: the number of feature channels.
        blocks: the number of convolutions between the first and the last; Real-ESRGAN's `num_conv`.
        activation: the layer after each convolution but the last.
        image_channels: 3 for RGB, 1 for grayscale.
        dtype: the dtype that the layers compute in. None means that of the input.
        remat: whether the backward pass recomputes the blocks, to save memory.
        rngs: the random streams for the initial weights.
    """

    presets: ClassVar = {"animevideo": {}, "general": {"blocks": 32}}

    def __init__(
        self,
        scale: PositiveInt = 4,
        *,
        channels: PositiveInt = 64,
        blocks: PositiveInt = 16,
        activation: LayerSpec = "prelu",
        image_channels: PositiveInt = 3,
        dtype: DTypeLike | None = None,
        remat: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(scale, image_channels, dtype)
        make_layer = partial(ActivatedConv, activation=activation)
        self.head = make_layer(image_channels, channels, rngs=rngs)
        self.body = Stack(partial(make_layer, channels, channels), blocks, rngs=rngs)
        self.tail = Conv(channels, image_channels * scale**2, rngs=rngs)
        self.set_attributes(remat=remat)

    def forward(self, lr: Array) -> Array:
        features = self.body(self.head(self.cast(lr)))
        residual = self.tail(features).astype(lr.dtype)
        # After the shuffle, the repeated channels are the nearest-neighbor upsampling of `lr`.
        repeated_lr = lr.repeat(self.scale**2, axis=-1)
        return pixel_shuffle(residual + repeated_lr, self.scale)

    @property
    def receptive_radius(self) -> int | None:
        return sum_receptive_radii(self.head, self.body, self.tail)
