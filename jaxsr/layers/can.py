"""CAN's blocks (Shi, Du and Mei, 2020). `docs/models.md` states which equations are inferred."""

import math
from functools import partial
from typing import Any, Literal

import chex
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxsr._utils.errors import UserError
from jaxsr.layers import init
from jaxsr.layers.attention import Attention, Bottleneck
from jaxsr.layers.conv import Conv, ConvTranspose
from jaxsr.layers.registry import LayerSpec, register
from jaxsr.layers.residual import ResidualBlock
from jaxsr.layers.types import Layer
from jaxsr.ops import average_pool, to_float

Pooling = Literal["cosine", "cosine_unnormalized", "average"]
Gate = Literal["back_projection", "plain"]


class CSB(nnx.Module):
    """The cosine similarity block, from (N, H, W, C) features to (N, 1, 1, C) statistics.

    The statistic of a channel is its mean cosine similarity with all channels. An all-zero channel
    has a similarity of 0 with every channel.

    Args:
        normalize: whether to map the result from [-1, 1] to [0, 1].
    """

    def __init__(self, *, normalize: bool = True) -> None:
        self.normalize = normalize

    def __call__(self, x: Array) -> Array:
        chex.assert_rank(x, 4)
        features = to_float(x)
        inverse_norms = lax.rsqrt(jnp.square(features).sum((1, 2), keepdims=True) + 1e-12)
        # The mean of the dot products with all unit vectors is the dot product with their mean,
        # so the C x C similarity matrix is never formed.
        mean_unit_vector = (features * inverse_norms).mean(-1, keepdims=True)
        similarity = (features * mean_unit_vector).sum((1, 2), keepdims=True) * inverse_norms
        if self.normalize:
            similarity = (similarity + 1) / 2
        return similarity.astype(x.dtype)


class BG(nnx.Module):
    """The back-projection gate, from (N, 1, 1, C) statistics to a mask of that shape in (0, 2).

    It reshapes the channels to a square map, encodes the map at a quarter of its size, and decodes
    it. It then encodes the result again, and adds the decoded difference between the two codes.

    Args:
        channels: the number of channels, which must be the square of a multiple of 4.
        rngs: the random streams for the initial weights.
    """

    def __init__(self, channels: int, *, rngs: nnx.Rngs) -> None:
        self.map_size = math.isqrt(channels)
        if self.map_size**2 != channels or self.map_size % 4 != 0:
            raise UserError(
                "The back-projection gate needs `channels` to be the square of a multiple of 4 "
                f"(16, 64, 144, 256, ...), not {channels}. gate='plain' takes any number."
            )
        make_encoder = partial(Conv, 1, 1, 8, stride=4, padding=2, init=_init_with_unit_bias)
        make_decoder = partial(ConvTranspose, 1, 8, stride=4, padding=2)
        self.down1 = make_encoder(rngs=rngs)
        self.up1 = make_decoder(rngs=rngs)
        self.down2 = make_encoder(rngs=rngs)
        self.up2 = make_decoder(rngs=rngs)

    def __call__(self, statistics: Array) -> Array:
        chex.assert_axis_dimension(statistics, -1, self.map_size**2)
        square_map = statistics.reshape(-1, self.map_size, self.map_size, 1)
        code = nnx.relu(self.down1(square_map))
        mask = nnx.sigmoid(self.up1(code))
        code_error = nnx.relu(self.down2(mask)) - code
        correction = nnx.sigmoid(self.up2(code_error))
        return (mask + correction).reshape(statistics.shape)


@register("attention", "can")
class CANAttention(Attention):
    """CAN's attention, with the ablations of the paper's Table 1.

    Args:
        channels: the number of input channels.
        pooling: "cosine" or "cosine_unnormalized" for `CSB`, or "average" as in RCAN.
        gate: "back_projection" for `BG`, or "plain" for RCAN's bottleneck and sigmoid.
        residual: whether to add 1 to the mask, which the paper calls attention residual learning.
        rngs: the random streams for the initial weights.
    """

    def __init__(
        self,
        channels: int,
        *,
        pooling: Pooling = "cosine",
        gate: Gate = "back_projection",
        residual: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        self.residual = residual
        self.pool: Layer
        if pooling == "average":
            self.pool = average_pool
        else:
            self.pool = CSB(normalize=pooling == "cosine")
        self.gate: Layer
        if gate == "plain":
            self.gate = Bottleneck(channels, rngs=rngs)
        else:
            self.gate = BG(channels, rngs=rngs)

    def attend(self, x: Array) -> Array:
        mask = self.gate(self.pool(x))
        if isinstance(self.gate, Bottleneck):
            mask = nnx.sigmoid(mask)
        if self.residual:
            mask = mask + 1
        return mask


@register("block")
class CAB(ResidualBlock):
    """CAN's block: x + (1 + mask) · conv(ReLU(conv(x))).

    Args:
        channels: the number of input and output channels.
        attention: the layer at the end of the residual branch.
        rngs: the random streams for the initial weights.
        **kwargs: the other arguments of `ResidualBlock`.
    """

    def __init__(
        self, channels: int, *, attention: LayerSpec = "can", rngs: nnx.Rngs, **kwargs: Any
    ) -> None:
        super().__init__(channels, attention=attention, rngs=rngs, **kwargs)
        # The initial mask is about 2, four times RCAN's. Without this gain, the features would grow
        # a hundredfold over the depth of the network.
        self.conv2 = Conv(channels, channels, init=partial(init.uniform, gain=1 / 4), rngs=rngs)


def _init_with_unit_bias(key: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Returns a uniform kernel and a bias of 1.

    At 64 channels the code of `BG` has four values. With a random bias, all of them would often be
    negative, and the ReLU would pass no gradient.
    """
    kernel, bias = init.uniform(key, shape)
    return kernel, jnp.ones_like(bias)
