"""The type of a network's layers."""

from typing import Protocol

from jax import Array


class Layer(Protocol):
    """A module or function that maps (N, H, W, C) features to features."""

    def __call__(self, x: Array, /) -> Array:
        """Applies the layer."""
