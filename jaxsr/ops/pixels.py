"""Conversion between stored pixel values and the floats in [0, 1] that networks take."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike


def to_float(image: ArrayLike) -> Array:
    """Converts an image to floats.

    Args:
        image: uint8, uint16 or floats, of any shape.

    Returns:
        float32 values, or float64 for a float64 image. Integers are scaled to [0, 1].
    """
    image = jnp.asarray(image)
    if image.dtype == jnp.float64:
        return image
    if jnp.issubdtype(image.dtype, jnp.floating):
        return image.astype(jnp.float32)
    if image.dtype not in (jnp.uint8, jnp.uint16):
        raise TypeError(f"image must be uint8, uint16 or floats in [0, 1], not {image.dtype}")
    return image.astype(jnp.float32) / jnp.iinfo(image.dtype).max


def from_float(image: Array, dtype: DTypeLike) -> Array:
    """Converts floats to a storage type.

    Args:
        image: floats of any shape. Values outside [0, 1] are clipped.
        dtype: a float type, or an unsigned integer type, to whose full range [0, 1] is scaled.

    Returns:
        An array of `dtype`, of the same shape.
    """
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.clip(image, 0, 1).astype(dtype)
    scaled = image * jnp.iinfo(dtype).max
    return round_to_integer_range(scaled, dtype).astype(dtype)


def round_to_integer_range(values: Array, dtype: DTypeLike) -> Array:
    """Rounds floats half up, as MATLAB does, and clips them to the range of the integer `dtype`."""
    return jnp.clip(jnp.floor(values + 0.5), 0, jnp.iinfo(dtype).max)
