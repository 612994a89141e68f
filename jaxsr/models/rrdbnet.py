"""The generator of ESRGAN (Wang et al., ECCVW 2018) and Real-ESRGAN (Wang et al., ICCVW 2021)."""

from functools import partial
from typing import Any, ClassVar

from flax import nnx
from pydantic import PositiveInt

from jaxsr.layers import RRDB, LayerSpec, Stack
from jaxsr.models.registry import register
from jaxsr.models.residual_net import ResidualNetBase


@register
class RRDBNet(ResidualNetBase):
    """Residual-in-residual dense blocks, followed by a tail with leaky ReLUs.

    Args:
        scale: the upsampling factor: 1, 2, 3, 4 or 8.
        channels: the number of feature channels.
        blocks: the number of `RRDB`s.
        growth: the number of channels that each convolution of a dense block adds.
        unshuffle: whether, at x1 and x2, to pixel-unshuffle the input and then upsample x4, as
            Real-ESRGAN does. If False, the tail has one stage per doubling, as in older ESRGANs.
        activation: the activation in the dense blocks.
        norm: the layer before each activation in the dense blocks.
        attention: the layer at the end of the residual branch of each dense block.
        upsampler: the layer of each upsampling stage.
        rngs: the random streams for the initial weights.
        **kwargs: `skip`, `mean`, `pixel_range`, `image_channels`, `dtype` and `remat`; see
            `ResidualNetBase`.
    """

    presets: ClassVar = {"esrgan": {}, "anime": {"blocks": 6}}

    def __init__(
        self,
        scale: PositiveInt = 4,
        *,
        channels: PositiveInt = 64,
        blocks: PositiveInt = 23,
        growth: PositiveInt = 32,
        unshuffle: bool = True,
        activation: LayerSpec = "leaky_relu",
        norm: LayerSpec = None,
        attention: LayerSpec = None,
        upsampler: LayerSpec = "nearest",
        rngs: nnx.Rngs,
        **kwargs: Any,
    ) -> None:
        make_block = partial(
            RRDB, channels, growth, activation=activation, norm=norm, attention=attention
        )
        body = Stack(make_block, blocks, rngs=rngs)
        unshuffle_factor = 1
        if unshuffle and scale in (1, 2):
            unshuffle_factor = 4 // scale
        tail_activation = "leaky_relu"
        super().__init__(
            body,
            scale,
            channels,
            unshuffle_factor,
            tail_activation,
            upsampler=upsampler,
            rngs=rngs,
            **kwargs,
        )
