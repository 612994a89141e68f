"""Zhang et al., "Very Deep Residual Channel Attention Networks" (RCAN), ECCV 2018."""

from functools import partial
from typing import Any, ClassVar

from flax import nnx
from pydantic import PositiveFloat, PositiveInt

from jaxsr.layers import RCAB, LayerSpec, ResidualBlock, ResidualGroup, Stack
from jaxsr.models.registry import register
from jaxsr.models.residual_net import DIV2K_MEAN, Mean, ResidualNetBase


@register
class RCAN(ResidualNetBase):
    """Residual groups of residual channel attention blocks.

    Args:
        scale: the upsampling factor: 1, 2, 3, 4 or 8.
        channels: the number of feature channels; the paper's C.
        groups: the number of residual groups; the paper's G.
        blocks: the number of blocks in each group; the paper's B.
        attention: the layer at the end of the residual branch of each block.
        residual_scale: the factor on the residual branch of each block.
        activation: the layer between the two convolutions of each block.
        norm: the layer after each convolution of a block.
        mean: the RGB mean that is subtracted from the input and added to the output.
        pixel_range: the factor on the input after `mean` is subtracted.
        rngs: the random streams for the initial weights.
        **kwargs: `upsampler`, `skip`, `image_channels`, `dtype` and `remat`; see `ResidualNetBase`.
    """

    presets: ClassVar = {"rcan": {}}
    block_type: ClassVar[type[ResidualBlock]] = RCAB

    def __init__(
        self,
        scale: PositiveInt = 4,
        *,
        channels: PositiveInt = 64,
        groups: PositiveInt = 10,
        blocks: PositiveInt = 20,
        attention: LayerSpec = "se",
        residual_scale: float = 1.0,
        activation: LayerSpec = "relu",
        norm: LayerSpec = None,
        mean: Mean = DIV2K_MEAN,
        pixel_range: PositiveFloat = 255.0,
        rngs: nnx.Rngs,
        **kwargs: Any,
    ) -> None:
        make_block = partial(
            self.block_type,
            attention=attention,
            residual_scale=residual_scale,
            activation=activation,
            norm=norm,
        )
        make_group = partial(ResidualGroup, channels, blocks, make_block)
        body = Stack(make_group, groups, rngs=rngs)
        super().__init__(
            body, scale, channels, mean=mean, pixel_range=pixel_range, rngs=rngs, **kwargs
        )
