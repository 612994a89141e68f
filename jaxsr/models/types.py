"""The type of an image-to-image network."""

from typing import Protocol

from jax import Array


class Model(Protocol):
    """An NNX module that enlarges or restores images: a `Generator`, or a user's own module.

    Attributes:
        scale: the ratio of the output's height and width to the input's.
    """

    scale: int

    def __call__(self, lr: Array, /) -> Array:
        """Maps (N, H, W, C) floats in [0, 1] to (N, H * scale, W * scale, C)."""
