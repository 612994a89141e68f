"""ESRGAN's discriminator (Wang et al., ECCVW 2018)."""

from functools import partial

import chex
from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from pydantic import PositiveInt

from jaxsr._utils.errors import UserError
from jaxsr.layers import BatchNorm, Conv
from jaxsr.models.discriminator import Discriminator, leaky_relu, register_discriminator

_FINAL_SIZE = 4
_HIDDEN_FEATURES = 100


@register_discriminator
class VGGDiscriminator(Discriminator):
    """Strided convolutions down to 4x4 pixels, and a perceptron that returns (N, 1) logits.

    Args:
        input_size: the height and width of the input: a power of two, at least 8.
        channels: the number of channels in the first stage. Each stage doubles it, up to 8 times.
        image_channels: 3 for RGB, 1 for grayscale.
        dtype: the dtype that the layers compute in. None means that of the input.
        rngs: the random streams for the initial weights.
    """

    def __init__(
        self,
        input_size: PositiveInt = 128,
        channels: PositiveInt = 64,
        image_channels: PositiveInt = 3,
        *,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if input_size <= _FINAL_SIZE or input_size.bit_count() != 1:
            raise UserError(
                "VGGDiscriminator needs a patch size (`input_size`) that is a power of two and at "
                f"least 8, not {input_size}."
            )
        super().__init__(image_channels, dtype)
        self.input_size = input_size
        make_conv = partial(Conv, use_bias=False, rngs=rngs)
        self.head = Conv(image_channels, channels, rngs=rngs)
        self.convs: nnx.List[Conv] = nnx.List()
        stage_count = (input_size // _FINAL_SIZE).bit_length() - 1
        width = channels
        for stage_index in range(stage_count):
            if stage_index > 0:
                next_width = min(2 * width, 8 * channels)
                self.convs.append(make_conv(width, next_width))
                width = next_width
            self.convs.append(make_conv(width, width, 4, stride=2, padding=1))
        self.norms = nnx.List(BatchNorm(conv.kernel.shape[-1], rngs=rngs) for conv in self.convs)
        self.hidden = Conv(width * _FINAL_SIZE**2, _HIDDEN_FEATURES, 1, rngs=rngs)
        self.tail = Conv(_HIDDEN_FEATURES, 1, 1, rngs=rngs)

    def forward(self, images: Array) -> Array:
        batch_size, height, width, _ = images.shape
        if height != self.input_size or width != self.input_size:
            raise UserError(
                f"This VGGDiscriminator has an input_size of {self.input_size}, "
                f"but the images have {width}x{height} pixels."
            )
        x = leaky_relu(self.head(images))
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = leaky_relu(norm(conv(x)))
        chex.assert_shape(x, (batch_size, _FINAL_SIZE, _FINAL_SIZE, None))
        # The published weights expect the features flattened in PyTorch's (C, H, W) order.
        x = x.transpose(0, 3, 1, 2).reshape(batch_size, 1, 1, -1)
        x = leaky_relu(self.hidden(x))
        return self.tail(x).reshape(batch_size, 1)
