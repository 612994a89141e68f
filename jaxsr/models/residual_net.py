"""The architecture that EDSR, RCAN and RRDBNet share: head, body, global skip connection, tail."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from pydantic import PositiveFloat, PositiveInt

from jaxsr.layers import Conv, LayerSpec, Stack, Tail
from jaxsr.layers.base import sum_receptive_radii
from jaxsr.layers.residual import build_block_stack
from jaxsr.models.generator import Generator
from jaxsr.models.registry import register
from jaxsr.ops import enlarge, pad_to_multiple, pixel_unshuffle
from jaxsr.ops.enlarge import Interpolation

Mean = tuple[float, float, float]
DIV2K_MEAN = (0.4488, 0.4371, 0.4040)


class ResidualNetBase(Generator):
    """Computes tail(x + conv(body(x))), where x = head(lr).

    A subclass sets the positional arguments. It forwards the keyword arguments, which are part of
    its config.

    Args:
        body: the blocks.
        scale: the upsampling factor: 1, 2, 3, 4 or 8.
        channels: the number of feature channels.
        unshuffle_factor: the factor of a pixel unshuffle before the head, which the tail reverses.
        tail_activation: the activation in the tail; see `layers.Tail`.
        upsampler: the layer of each upsampling stage.
        skip: the interpolation with which the input is upsampled and added to the output, in place
            of `mean`. None disables this skip connection.
        mean: the RGB mean that is subtracted from the input and added to the output.
        pixel_range: the factor on the input after `mean` is subtracted. It divides the output.
        image_channels: 3 for RGB, 1 for grayscale.
        dtype: the dtype that the layers compute in. None means that of the input.
        remat: whether the backward pass recomputes the blocks, to save memory.
        rngs: the random streams for the initial weights.
    """

    pads_input = True

    def __init__(
        self,
        body: Stack,
        scale: int,
        channels: int,
        unshuffle_factor: int = 1,
        tail_activation: LayerSpec = None,
        /,
        *,
        upsampler: LayerSpec = "pixel_shuffle",
        skip: Interpolation | None = None,
        mean: Mean = (0.0, 0.0, 0.0),
        pixel_range: PositiveFloat = 1.0,
        image_channels: PositiveInt = 3,
        dtype: DTypeLike | None = None,
        remat: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(scale, image_channels, dtype)
        self.size_multiple = unshuffle_factor
        self.skip = skip
        self.pixel_range = pixel_range
        self.mean = mean if image_channels == 3 else (sum(mean) / 3,)
        self.head = Conv(image_channels * unshuffle_factor**2, channels, rngs=rngs)
        self.body = body
        self.after_body = Conv(channels, channels, rngs=rngs)
        self.tail = Tail(
            channels,
            image_channels,
            scale * unshuffle_factor,
            upsampler=upsampler,
            activation=tail_activation,
            rngs=rngs,
        )
        self.set_attributes(remat=remat)

    def forward(self, lr: Array) -> Array:
        _, height, width, _ = lr.shape
        mean = jnp.asarray(self.mean, lr.dtype).reshape(1, 1, 1, -1)
        x = (lr - mean) * self.pixel_range
        x = pad_to_multiple(x, self.size_multiple, "reflect")
        x = pixel_unshuffle(x, self.size_multiple)

        x = self.head(self.cast(x))
        x = x + self.after_body(self.body(x))
        x = self.tail(x)

        x = x[:, : height * self.scale, : width * self.scale]
        x = x.astype(lr.dtype) / self.pixel_range
        if self.skip:
            return x + enlarge(lr, self.scale, self.skip)
        return x + mean

    @property
    def receptive_radius(self) -> int | None:
        radius = sum_receptive_radii(self.head, self.body, self.after_body, self.tail)
        if not radius:
            return radius
        # After the unshuffle, each feature pixel covers `size_multiple` input pixels.
        return (radius + 1) * self.size_multiple - 1


@register
class ResidualNet(ResidualNetBase):
    """EDSR's architecture with any block, as in `ResidualNet(block=MyBlock, rngs=rngs)`.

    Args:
        scale: the upsampling factor: 1, 2, 3, 4 or 8.
        channels: the number of feature channels.
        blocks: the number of blocks.
        block: the type of the blocks.
        rngs: the random streams for the initial weights.
        **kwargs: `upsampler`, `skip`, `mean`, `pixel_range`, `image_channels`, `dtype` and `remat`;
            see `ResidualNetBase`.
    """

    def __init__(
        self,
        scale: PositiveInt = 4,
        *,
        channels: PositiveInt = 64,
        blocks: PositiveInt = 16,
        block: LayerSpec = "ResidualBlock",
        rngs: nnx.Rngs,
        **kwargs: Any,
    ) -> None:
        body = build_block_stack(block, channels, blocks, rngs=rngs)
        super().__init__(body, scale, channels, rngs=rngs, **kwargs)
