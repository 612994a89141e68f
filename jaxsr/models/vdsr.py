"""Kim et al., "Accurate Image Super-Resolution Using Very Deep Convolutional Networks", 2016."""

import math
from functools import partial
from typing import Annotated, ClassVar

from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from pydantic import Field, PositiveInt

from jaxsr.layers import ActivatedConv, Conv, Stack, init
from jaxsr.models.pre_upsampling import PreUpsamplingNet
from jaxsr.models.registry import register


@register
class VDSR(PreUpsamplingNet):
    """3x3 convolutions with ReLUs that predict the residual of bicubic upsampling.

    Args:
        scale: the upsampling factor.
        channels: the number of feature channels.
        layers: the number of convolutions, including the first and the last; the paper's d.
        y_only: whether to refine only the luma of an RGB image. The chroma then stays bicubic.
        use_bias: whether the convolutions add a learned bias.
        image_channels: 3 for RGB, 1 for grayscale.
        dtype: the dtype that the layers compute in. None means that of the input.
        remat: whether the backward pass recomputes the layers, to save memory.
        rngs: the random streams for the initial weights.
    """

    presets: ClassVar = {"y": {}, "rgb": {"y_only": False, "use_bias": True}}

    def __init__(
        self,
        scale: PositiveInt = 4,
        *,
        channels: PositiveInt = 64,
        layers: Annotated[int, Field(ge=3)] = 20,
        y_only: bool = True,
        use_bias: bool = False,
        image_channels: PositiveInt = 3,
        dtype: DTypeLike | None = None,
        remat: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(scale, y_only, image_channels, dtype)
        make_layer = partial(ActivatedConv, use_bias=use_bias, init=_init_kaiming_fan_out)
        self.head = make_layer(self.refined_channels, channels, rngs=rngs)
        self.body = Stack(partial(make_layer, channels, channels), layers - 2, rngs=rngs)
        # With the published fan-out initialization, the initial residual would exceed the image.
        self.tail = Conv(channels, self.refined_channels, use_bias=use_bias, rngs=rngs)
        self.set_attributes(remat=remat)

    def refine(self, x: Array) -> Array:
        features = self.body(self.head(self.cast(x)))
        return x + self.tail(features).astype(x.dtype)

    @property
    def receptive_radius(self) -> int | None:
        return self.compute_input_radius(self.head, self.body, self.tail)


def _init_kaiming_fan_out(key: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Returns a normal kernel with standard deviation √(2/fan_out), and a zero bias."""
    _, _, in_channels, out_channels = shape
    return init.kaiming(key, shape, gain=math.sqrt(in_channels / out_channels))
