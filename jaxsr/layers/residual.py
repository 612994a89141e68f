"""Residual blocks and groups."""

from functools import partial
from typing import Any

from flax import nnx
from jax import Array

from jaxsr.layers.activations import get_expansion
from jaxsr.layers.base import Local
from jaxsr.layers.conv import Conv
from jaxsr.layers.registry import LayerSpec, build_layer, register
from jaxsr.layers.stack import Stack


@register("block")
class ResidualBlock(Local):
    """EDSR's block (Lim et al., CVPRW 2017): x + residual_scale · conv(ReLU(conv(x))).

    Args:
        channels: the number of input and output channels.
        residual_scale: the factor on the residual branch.
        activation: the layer between the convolutions.
        norm: the layer after each convolution.
        attention: the layer at the end of the residual branch.
        rngs: the random streams for the initial weights.
    """

    def __init__(
        self,
        channels: int,
        *,
        residual_scale: float = 1.0,
        activation: LayerSpec = "relu",
        norm: LayerSpec = None,
        attention: LayerSpec = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.residual_scale = residual_scale
        self.activation = build_layer("activation", activation, channels, rngs=rngs)
        hidden_channels = channels * get_expansion(self.activation)
        self.conv1 = Conv(channels, hidden_channels, rngs=rngs)
        self.norm1 = build_layer("norm", norm, hidden_channels, rngs=rngs)
        self.conv2 = Conv(channels, channels, rngs=rngs)
        self.norm2 = build_layer("norm", norm, channels, rngs=rngs)
        self.attention = build_layer("attention", attention, channels, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        hidden = self.activation(self.norm1(self.conv1(x))).astype(x.dtype)
        residual = self.attention(self.norm2(self.conv2(hidden))).astype(x.dtype)
        return x + self.residual_scale * residual


@register("block")
class RCAB(ResidualBlock):
    """The residual channel attention block of RCAN (Zhang et al., ECCV 2018).

    Args:
        channels: the number of input and output channels.
        attention: the layer at the end of the residual branch.
        rngs: the random streams for the initial weights.
        **kwargs: the other arguments of `ResidualBlock`.
    """

    def __init__(
        self, channels: int, *, attention: LayerSpec = "se", rngs: nnx.Rngs, **kwargs: Any
    ) -> None:
        super().__init__(channels, attention=attention, rngs=rngs, **kwargs)


class ResidualGroup(Local):
    """RCAN's residual group: x + conv(blocks(x)).

    Args:
        channels: the number of input and output channels.
        blocks: the number of blocks.
        block: the type of the blocks.
        rngs: the random streams for the initial weights.
    """

    def __init__(
        self, channels: int, blocks: int = 20, block: LayerSpec = "RCAB", *, rngs: nnx.Rngs
    ) -> None:
        self.body = build_block_stack(block, channels, blocks, rngs=rngs)
        self.conv = Conv(channels, channels, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return x + self.conv(self.body(x))


def build_block_stack(block: LayerSpec, channels: int, depth: int, *, rngs: nnx.Rngs) -> Stack:
    """Builds a `Stack` of `depth` blocks of `channels` channels, as `block` specifies them."""
    return Stack(partial(build_layer, "block", block, channels), depth, rngs=rngs)
