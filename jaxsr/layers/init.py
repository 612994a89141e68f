"""Weight initializers for convolutions.

An `Initializer` maps a random key and a kernel shape, (height, width, in_channels, out_channels),
to a float32 kernel of that shape and a bias of shape (out_channels,).
"""

import math
from collections.abc import Callable
from functools import partial

import chex
import jax
import jax.numpy as jnp
from jax import Array

__all__ = ["Initializer", "icnr", "kaiming", "uniform", "zeros"]

Initializer = Callable[[Array, tuple[int, ...]], tuple[Array, Array]]

# Values are sampled as a vector and then reshaped, which compiles five times faster.


@partial(jax.jit, static_argnames=("shape", "gain"))
def uniform(key: Array, shape: tuple[int, ...], gain: float = 1.0) -> tuple[Array, Array]:
    """Samples the kernel and the bias uniformly in ±gain/√fan_in.

    This is PyTorch's default, with which the published training recipes were tuned.

    Args:
        key: a random key.
        shape: the shape of the kernel.
        gain: the factor on the bounds.

    Returns:
        The kernel and the bias.
    """
    fan_in = math.prod(shape[:-1])
    bound = gain * fan_in**-0.5
    kernel_value_count = math.prod(shape)
    value_count = kernel_value_count + shape[-1]
    values = jax.random.uniform(to_philox_key(key), (value_count,), jnp.float32, -bound, bound)
    kernel = values[:kernel_value_count].reshape(shape)
    bias = values[kernel_value_count:]
    return kernel, bias


@partial(jax.jit, static_argnames=("shape", "gain"))
def kaiming(key: Array, shape: tuple[int, ...], gain: float = 1.0) -> tuple[Array, Array]:
    """Samples a normal kernel with standard deviation gain·√(2/fan_in) (He et al., ICCV 2015).

    Args:
        key: a random key.
        shape: the shape of the kernel.
        gain: the factor on the standard deviation.

    Returns:
        The kernel and a zero bias.
    """
    fan_in = math.prod(shape[:-1])
    stddev = gain * math.sqrt(2 / fan_in)
    values = jax.random.normal(to_philox_key(key), (math.prod(shape),), jnp.float32)
    return stddev * values.reshape(shape), jnp.zeros(shape[-1], jnp.float32)


def icnr(key: Array, shape: tuple[int, ...], factor: int) -> tuple[Array, Array]:
    """Samples a kernel for which a pixel shuffle is nearest-neighbor upsampling.

    This is ICNR (Aitken et al., 2017), which avoids checkerboard artifacts at initialization.

    Args:
        key: a random key.
        shape: the shape of the kernel, whose last axis is a multiple of `factor`².
        factor: the upsampling factor of the pixel shuffle after the convolution.

    Returns:
        The kernel and a zero bias.
    """
    repeat_count = factor**2
    chex.assert_is_divisible(shape[-1], repeat_count)
    kernel, bias = kaiming(key, (*shape[:-1], shape[-1] // repeat_count))
    # The shuffle takes the subpixels of an output channel from adjacent channels: repeat, not tile.
    return kernel.repeat(repeat_count, axis=-1), bias.repeat(repeat_count)


def zeros(key: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Initializes a convolution whose output starts at zero, such as the end of a residual branch.

    Args:
        key: unused.
        shape: the shape of the kernel.

    Returns:
        A zero kernel and a zero bias.
    """
    return jnp.zeros(shape, jnp.float32), jnp.zeros(shape[-1], jnp.float32)


def to_philox_key(key: Array) -> Array:
    """Converts `key` to the Philox generator, which compiles three times faster than Threefry."""
    return jax.random.wrap_key_data(jax.random.key_data(key)[-2:], impl="philox4x32")
