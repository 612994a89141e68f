"""Activation functions as layers.

An activation with the attribute `expansion` takes that many times the channels that it returns.
"""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxsr.layers.base import Local, broadcast_per_channel
from jaxsr.layers.registry import register
from jaxsr.ops.relu import relu


@register("activation", "relu")
class ReLU(Local):
    """Computes max(x, 0)."""

    def __call__(self, x: Array) -> Array:
        return relu(x)


@register("activation", "leaky_relu")
class LeakyReLU(Local):
    """Multiplies negative values by a constant.

    Args:
        slope: the factor on negative values. The default is ESRGAN's.
    """

    def __init__(self, slope: float = 0.2) -> None:
        self.slope = slope

    def __call__(self, x: Array) -> Array:
        return nnx.leaky_relu(x, self.slope)


@register("activation", "prelu")
class PReLU(Local):
    """Multiplies negative values by a learned slope per channel (He et al., ICCV 2015).

    Args:
        channels: the number of input channels.
    """

    def __init__(self, channels: int) -> None:
        self.slope = nnx.Param(jnp.full(channels, 0.25, jnp.float32))

    def __call__(self, x: Array) -> Array:
        return nnx.leaky_relu(x, broadcast_per_channel(self.slope, x))


@register("activation", "gelu")
class GELU(Local):
    """Computes x · Φ(x) without the tanh approximation, as PyTorch does."""

    def __call__(self, x: Array) -> Array:
        return nnx.gelu(x, approximate=False)


@register("activation", "silu")
class SiLU(Local):
    """Computes x · sigmoid(x)."""

    def __call__(self, x: Array) -> Array:
        return nnx.silu(x)


@register("activation", "simple_gate")
class SimpleGate(Local):
    """Multiplies the first half of the channels by the second (Chen et al., ECCV 2022)."""

    expansion = 2

    def __call__(self, x: Array) -> Array:
        first_half, second_half = jnp.split(x, 2, axis=-1)
        return first_half * second_half


def get_expansion(activation: object) -> int:
    """Returns the ratio of the input channels of `activation` to its output channels."""
    return getattr(activation, "expansion", 1)
