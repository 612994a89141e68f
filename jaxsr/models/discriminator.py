"""The base class and the registry of discriminators."""

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxsr._utils.errors import UserError
from jaxsr._utils.registry import Entry, Registry
from jaxsr.ops import to_float

DISCRIMINATORS = Registry("discriminator")
"""The registered discriminators, by name."""


def register_discriminator(entry: Entry, name: str | None = None) -> Entry:
    """Registers a discriminator, so that a config can name it. Use it as a class decorator.

    Args:
        entry: a subclass of `Discriminator`.
        name: the name to register. The default is that of the class.

    Returns:
        `entry`, unchanged.
    """
    return DISCRIMINATORS.register(entry, name)


class Discriminator(nnx.Module):
    """The base class of discriminators. A subclass implements `forward`.

    Args:
        image_channels: 3 for RGB, 1 for grayscale.
        dtype: the dtype that the layers compute in. None means that of the input. Weights stay
            float32.
    """

    def __init__(self, image_channels: int = 3, dtype: DTypeLike | None = None) -> None:
        self.image_channels = image_channels
        self.dtype = dtype

    def __call__(self, images: ArrayLike) -> Array:
        """Classifies images as real or generated. In training mode, it updates the statistics.

        Args:
            images: a batch (N, H, W, C) in [0, 1].

        Returns:
            Float32 logits, which are positive for real images. The subclass defines their shape.
        """
        images = to_float(images)
        if images.ndim != 4 or images.shape[-1] != self.image_channels:
            raise UserError(
                f"This {type(self).__name__} takes a batch (N, H, W, {self.image_channels}), "
                f"not {images.shape}."
            )
        logits = self.forward(jnp.asarray(images, self.dtype))
        return to_float(logits)

    def forward(self, images: Array) -> Array:
        """Computes the logits of (N, H, W, C) `images`, without the checks and casts of a call."""
        raise NotImplementedError


def leaky_relu(x: Array) -> Array:
    """Applies the activation of ESRGAN's and Real-ESRGAN's discriminators."""
    return nnx.leaky_relu(x, negative_slope=0.2)
