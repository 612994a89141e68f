"""NAFNet's block (Chen et al., "Simple Baselines for Image Restoration", ECCV 2022)."""

import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import PositiveInt

from jaxsr._utils.errors import UserError
from jaxsr.layers.activations import get_expansion
from jaxsr.layers.base import Local, broadcast_per_channel
from jaxsr.layers.conv import Conv
from jaxsr.layers.registry import LayerSpec, build_layer, register
from jaxsr.layers.types import Layer


@register("block")
class NAFBlock(Local):
    """Two residual branches in series: the first mixes pixels, and the second mixes channels.

    The branches are scaled by the learned factors `beta` and `gamma`, which start at zero.

    Args:
        channels: the number of input and output channels.
        attention: the layer after the first activation. The paper's ablations use "se" and None.
        activation: the activation of each branch. The paper's ablations use "gelu".
        norm: the layer at the start of each branch.
        depthwise: whether the 3x3 convolution filters each channel separately.
        spatial_expansion: the ratio of the first branch's hidden channels to `channels`.
        channel_expansion: the ratio of the second branch's hidden channels to `channels`.
        rngs: the random streams for the initial weights.
    """

    def __init__(
        self,
        channels: int,
        *,
        attention: LayerSpec = "sca",
        activation: LayerSpec = "simple_gate",
        norm: LayerSpec = "layer",
        depthwise: bool = True,
        spatial_expansion: PositiveInt = 2,
        channel_expansion: PositiveInt = 2,
        rngs: nnx.Rngs,
    ) -> None:
        hidden_channels = channels * spatial_expansion
        self.norm1 = build_layer("norm", norm, channels, rngs=rngs)
        self.expand1 = Conv(channels, hidden_channels, 1, rngs=rngs)
        self.spatial = Conv(hidden_channels, hidden_channels, depthwise=depthwise, rngs=rngs)
        self.activation1 = build_layer("activation", activation, hidden_channels, rngs=rngs)
        activated_channels = _count_output_channels(self.activation1, hidden_channels)
        self.attention = build_layer("attention", attention, activated_channels, rngs=rngs)
        self.project1 = Conv(activated_channels, channels, 1, rngs=rngs)
        self.beta = nnx.Param(jnp.zeros(channels, jnp.float32))

        hidden_channels = channels * channel_expansion
        self.norm2 = build_layer("norm", norm, channels, rngs=rngs)
        self.expand2 = Conv(channels, hidden_channels, 1, rngs=rngs)
        self.activation2 = build_layer("activation", activation, hidden_channels, rngs=rngs)
        activated_channels = _count_output_channels(self.activation2, hidden_channels)
        self.project2 = Conv(activated_channels, channels, 1, rngs=rngs)
        self.gamma = nnx.Param(jnp.zeros(channels, jnp.float32))

    def __call__(self, x: Array) -> Array:
        hidden = self.expand1(self.norm1(x))
        hidden = self.activation1(self.spatial(hidden))
        beta = broadcast_per_channel(self.beta, x)
        x = x + beta * self.project1(self.attention(hidden)).astype(x.dtype)

        hidden = self.expand2(self.norm2(x))
        hidden = self.activation2(hidden)
        gamma = broadcast_per_channel(self.gamma, x)
        return x + gamma * self.project2(hidden).astype(x.dtype)


def _count_output_channels(activation: Layer, in_channels: int) -> int:
    """Returns the number of channels that `activation` returns for `in_channels`."""
    expansion = get_expansion(activation)
    if in_channels % expansion != 0:
        raise UserError(f"{type(activation).__name__} cannot split {in_channels} channels evenly.")
    return in_channels // expansion
