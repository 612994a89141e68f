"""A default network for a new task: EDSR's baseline with later improvements."""

from typing import Any, ClassVar

from flax import nnx
from pydantic import PositiveFloat, PositiveInt

from jaxsr.layers import LayerSpec
from jaxsr.models.edsr import EDSR
from jaxsr.models.registry import register
from jaxsr.models.residual_net import Mean


@register
class SRBaseline(EDSR):
    """`EDSR` with leaky ReLUs, residual scaling, ICNR initialization and no mean shift.

    Its weights have the shapes of EDSR's, but the two are not interchangeable.

    Args:
        scale: the upsampling factor: 1, 2, 3, 4 or 8.
        residual_scale: the factor on the residual branch of each block.
        activation: the layer between the two convolutions of each block.
        upsampler: the layer of each upsampling stage.
        mean: the RGB mean that is subtracted from the input and added to the output.
        pixel_range: the factor on the input after `mean` is subtracted.
        rngs: the random streams for the initial weights.
        **kwargs: the other arguments of `EDSR`, such as `channels` and `blocks`.
    """

    presets: ClassVar = {"baseline": {}, "small": {"channels": 32}}

    def __init__(
        self,
        scale: PositiveInt = 4,
        *,
        residual_scale: float = 0.1,
        activation: LayerSpec = "leaky_relu",
        upsampler: LayerSpec = "icnr",
        mean: Mean = (0.0, 0.0, 0.0),
        pixel_range: PositiveFloat = 1.0,
        rngs: nnx.Rngs,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            scale,
            residual_scale=residual_scale,
            activation=activation,
            upsampler=upsampler,
            mean=mean,
            pixel_range=pixel_range,
            rngs=rngs,
            **kwargs,
        )
