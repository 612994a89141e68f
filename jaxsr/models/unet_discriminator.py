"""Real-ESRGAN's discriminator (Wang et al., ICCVW 2021)."""

from functools import partial

import chex
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from pydantic import PositiveInt

from jaxsr._utils.errors import UserError
from jaxsr.layers import Conv, SpectralConv
from jaxsr.models.discriminator import Discriminator, leaky_relu, register_discriminator
from jaxsr.ops import enlarge


@register_discriminator
class UNetDiscriminator(Discriminator):
    """A U-Net with spectral normalization that returns one logit per pixel, (N, H, W, 1).

    The height and width of the input must be multiples of 8.

    Args:
        channels: the number of channels at full resolution. Each of three levels doubles it.
        image_channels: 3 for RGB, 1 for grayscale.
        dtype: the dtype that the layers compute in. None means that of the input.
        rngs: the random streams for the initial weights.
    """

    def __init__(
        self,
        channels: PositiveInt = 64,
        image_channels: PositiveInt = 3,
        *,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(image_channels, dtype)
        make_conv = partial(SpectralConv, rngs=rngs)
        widths = [channels, 2 * channels, 4 * channels]
        self.head = Conv(image_channels, channels, rngs=rngs)
        self.downs = nnx.List(make_conv(width, 2 * width, 4, stride=2) for width in widths)
        self.ups = nnx.List(make_conv(2 * width, width) for width in reversed(widths))
        self.refine = nnx.List(make_conv(channels, channels) for _ in range(2))
        self.tail = Conv(channels, 1, rngs=rngs)

    def forward(self, images: Array) -> Array:
        _, height, width, _ = images.shape
        if height % 8 != 0 or width % 8 != 0:
            raise UserError(
                "UNetDiscriminator needs a width and height that are multiples of 8, "
                f"not {width}x{height}."
            )
        x = leaky_relu(self.head(images))
        skips = []
        for down in self.downs:
            skips.append(x)
            x = leaky_relu(down(x))
        for up, skip in zip(self.ups, reversed(skips), strict=True):
            x = leaky_relu(up(enlarge(x, 2, "bilinear")))
            chex.assert_equal_shape([x, skip])
            x = x + skip
        for conv in self.refine:
            x = leaky_relu(conv(x))
        return self.tail(x)
