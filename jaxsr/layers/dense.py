"""ESRGAN's blocks (Wang et al., ECCVW 2018)."""

from functools import partial

import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import PositiveInt

from jaxsr.layers.activated_conv import ActivatedConv
from jaxsr.layers.base import BaseLayer, Local, sum_receptive_radii
from jaxsr.layers.conv import Conv
from jaxsr.layers.init import kaiming
from jaxsr.layers.registry import LayerSpec, build_layer, register
from jaxsr.layers.stack import Stack


@register("block")
class DenseBlock(BaseLayer):
    """A residual block of five convolutions, each of which reads all earlier features.

    Args:
        channels: the number of input and output channels.
        growth: the number of channels that each of the first four convolutions adds.
        residual_scale: the factor on the residual branch.
        activation: the layer after each of the first four convolutions.
        norm: the layer before each activation.
        attention: the layer at the end of the residual branch.
        rngs: the random streams for the initial weights.
    """

    def __init__(
        self,
        channels: int,
        growth: PositiveInt = 32,
        *,
        residual_scale: float = 0.2,
        activation: LayerSpec = "leaky_relu",
        norm: LayerSpec = None,
        attention: LayerSpec = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.residual_scale = residual_scale
        init = partial(kaiming, gain=0.1)
        make_layer = partial(ActivatedConv, activation=activation, norm=norm, init=init, rngs=rngs)
        self.layers = nnx.List(make_layer(channels + index * growth, growth) for index in range(4))
        self.output = Conv(channels + 4 * growth, channels, init=init, rngs=rngs)
        self.attention = build_layer("attention", attention, channels, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        features = x
        for layer in self.layers:
            features = jnp.concatenate([features, layer(features)], axis=-1)
        residual = self.attention(self.output(features)).astype(x.dtype)
        return x + self.residual_scale * residual

    @property
    def receptive_radius(self) -> int | None:
        return sum_receptive_radii(*self.layers, self.output, self.attention)


@register("block")
class RRDB(Local):
    """The residual-in-residual dense block: a skip connection around three `DenseBlock`s.

    Args:
        channels: the number of input and output channels.
        growth: the number of channels that each convolution of a dense block adds.
        residual_scale: the factor on the residual branch, of this block and of each dense block.
        activation, norm, attention: the layers of each `DenseBlock`.
        rngs: the random streams for the initial weights.
    """

    def __init__(
        self,
        channels: int,
        growth: PositiveInt = 32,
        *,
        residual_scale: float = 0.2,
        activation: LayerSpec = "leaky_relu",
        norm: LayerSpec = None,
        attention: LayerSpec = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.residual_scale = residual_scale
        make_block = partial(
            DenseBlock,
            channels,
            growth,
            residual_scale=residual_scale,
            activation=activation,
            norm=norm,
            attention=attention,
        )
        self.body = Stack(make_block, 3, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return x + self.residual_scale * self.body(x)
