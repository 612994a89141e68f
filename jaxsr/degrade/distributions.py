"""The distributions from which stages sample their settings. Each function returns a scalar."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxsr.degrade.settings import Range, get_bounds


def sample_uniform(key: Array, value_range: Range) -> Array:
    """Samples a float32 uniformly from `value_range`."""
    low, high = get_bounds(value_range)
    return jax.random.uniform(key, (), jnp.float32, low, high)


def sample_around_one(
    key: Array, value_range: Range, below_probability: float, above_probability: float
) -> Array:
    """Samples from a mixture of the part of `value_range` below 1, the part above 1, and 1 itself.

    Args:
        key: the PRNG key.
        value_range: (low, high). If it does not contain 1, it is sampled uniformly.
        below_probability: the probability of a uniform sample from [low, 1].
        above_probability: the probability of a uniform sample from [1, high].

    Returns:
        A float32 scalar.
    """
    low, high = get_bounds(value_range)
    if not low <= 1 <= high:
        return sample_uniform(key, value_range)
    selector, fraction = jax.random.uniform(key, (2,), jnp.float32)
    is_below = selector < below_probability
    is_below_or_above = selector < below_probability + above_probability
    bound = jnp.where(is_below, low, jnp.where(is_below_or_above, high, 1.0))
    return 1 + fraction * (bound - 1)


def sample_index(key: Array, weights: tuple[float, ...]) -> Array:
    """Samples an index with probability proportional to `weights`.

    It returns the same index as `jax.random.choice`, whose binary search compiles to a loop.
    """
    weight_array = jnp.asarray(weights, jnp.float32)
    cumulative = jnp.cumsum(weight_array / weight_array.sum())
    threshold = cumulative[-1] * (1 - jax.random.uniform(key, (), jnp.float32))
    return jnp.searchsorted(cumulative, threshold, method="compare_all")
