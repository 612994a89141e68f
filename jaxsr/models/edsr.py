"""Lim et al., "Enhanced Deep Residual Networks for Single Image Super-Resolution", CVPRW 2017."""

from functools import partial
from typing import Any, ClassVar

from flax import nnx
from pydantic import PositiveFloat, PositiveInt

from jaxsr.layers import LayerSpec, ResidualBlock, Stack
from jaxsr.models.registry import register
from jaxsr.models.residual_net import DIV2K_MEAN, Mean, ResidualNetBase


@register
class EDSR(ResidualNetBase):
    """Residual blocks without normalization. The defaults are the paper's baseline model.

    >>> import numpy as np
    >>> model = EDSR(scale=3, channels=8, blocks=2, rngs=nnx.Rngs(0))
    >>> model(np.zeros((1, 5, 7, 3))).shape
    (1, 15, 21, 3)

    Args:
        scale: the upsampling factor: 1, 2, 3, 4 or 8.
        channels: the number of feature channels; the paper's F.
        blocks: the number of residual blocks; the paper's B.
        residual_scale: the factor on the residual branch of each block.
        activation: the layer between the two convolutions of each block.
        norm: the layer after each convolution of a block.
        attention: the layer at the end of each residual branch.
        mean: the RGB mean that is subtracted from the input and added to the output.
        pixel_range: the factor on the input after `mean` is subtracted.
        rngs: the random streams for the initial weights.
        **kwargs: `upsampler`, `skip`, `image_channels`, `dtype` and `remat`; see `ResidualNetBase`.
    """

    presets: ClassVar = {
        "baseline": {},
        "large": {"channels": 256, "blocks": 32, "residual_scale": 0.1},
    }

    def __init__(
        self,
        scale: PositiveInt = 4,
        *,
        channels: PositiveInt = 64,
        blocks: PositiveInt = 16,
        residual_scale: float = 1.0,
        activation: LayerSpec = "relu",
        norm: LayerSpec = None,
        attention: LayerSpec = None,
        mean: Mean = DIV2K_MEAN,
        pixel_range: PositiveFloat = 255.0,
        rngs: nnx.Rngs,
        **kwargs: Any,
    ) -> None:
        make_block = partial(
            ResidualBlock,
            channels,
            residual_scale=residual_scale,
            activation=activation,
            norm=norm,
            attention=attention,
        )
        body = Stack(make_block, blocks, rngs=rngs)
        super().__init__(
            body, scale, channels, mean=mean, pixel_range=pixel_range, rngs=rngs, **kwargs
        )
