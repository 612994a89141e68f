"""A ReLU that a convolution can absorb in training too."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxsr.ops import portable


@jax.custom_jvp
def _rectify(x: Array) -> Array:
    return jnp.maximum(x, 0)


@_rectify.defjvp
def _differentiate_rectify(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y = _rectify(*primals)
    # XLA would rewrite `y > 0` to read the input.
    return y, jnp.where(y != 0, tangents[0], 0)


@portable.with_portable_implementation(lambda x: jax.nn.relu(x))
def relu(x: Array) -> Array:
    """Equals `jax.nn.relu`. Its gradient reads the output, so the input need not be stored."""
    return _rectify(x)
