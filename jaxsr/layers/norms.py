"""Normalization layers, with PyTorch's constants.

Each computes in float32, applies a learned scale and bias per channel, and returns the dtype of its
input.
"""

import math
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxsr._utils.errors import UserError
from jaxsr.layers.base import broadcast_per_channel
from jaxsr.layers.registry import register
from jaxsr.ops import to_float
from jaxsr.ops.cpu.barrier import materialize_on_cpu


class _Float32Mixin(nnx.Module):
    """Runs the next class in the MRO in at least float32, and casts the result back."""

    def __call__(self, x: Array, *args: Any, **kwargs: Any) -> Array:
        return super().__call__(to_float(x), *args, **kwargs).astype(x.dtype)


@register("norm", "layer")
class LayerNorm2d(nnx.Module):
    """Normalizes each pixel over its channels, unlike `GroupNorm`, which also pools over pixels.

    Args:
        channels: the number of input channels.
        rngs: unused, since the initial weights are constant.
    """

    receptive_radius = 0

    def __init__(self, channels: int, *, rngs: nnx.Rngs | None = None) -> None:
        self.scale = nnx.Param(jnp.ones(channels, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(channels, jnp.float32))

    def __call__(self, x: Array) -> Array:
        centered = to_float(x) - to_float(x).mean(-1, keepdims=True)
        variance = jnp.square(centered).mean(-1, keepdims=True)
        # Without `materialize_on_cpu`, XLA's CPU backend recomputes `rsqrt` for every channel.
        normalized = centered * materialize_on_cpu(lax.rsqrt(variance + 1e-6))
        scaled = normalized * broadcast_per_channel(self.scale, normalized)
        shifted = scaled + broadcast_per_channel(self.bias, normalized)
        return shifted.astype(x.dtype)


@register("norm", "group")
class GroupNorm(_Float32Mixin, nnx.GroupNorm):
    """Normalizes each image over its pixels and over groups of channels.

    Args:
        channels: the number of input channels.
        groups: the number of groups. None means the greatest common divisor of `channels` and 8.
        rngs: the random streams that Flax's layer requires.
    """

    def __init__(self, channels: int, groups: int | None = None, *, rngs: nnx.Rngs) -> None:
        if groups is None:
            groups = math.gcd(channels, 8)
        if groups < 1 or channels % groups != 0:
            raise UserError(f"GroupNorm: {channels} channels do not divide into {groups} groups.")
        super().__init__(channels, groups, epsilon=1e-5, use_fast_variance=False, rngs=rngs)


@register("norm", "instance")
class InstanceNorm(GroupNorm):
    """Normalizes each channel of each image over its pixels.

    Args:
        channels: the number of input channels.
        rngs: the random streams that Flax's layer requires.
    """

    def __init__(self, channels: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(channels, groups=channels, rngs=rngs)


@register("norm", "batch")
class BatchNorm(_Float32Mixin, nnx.BatchNorm):
    """Normalizes each channel over the batch or, after `eval()`, by its running statistics.

    Args:
        channels: the number of input channels.
        rngs: the random streams that Flax's layer requires.
    """

    def __init__(self, channels: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(channels, momentum=0.9, epsilon=1e-5, use_fast_variance=False, rngs=rngs)

    @property
    def receptive_radius(self) -> int | None:
        if self.use_running_average:
            return 0
        return None
