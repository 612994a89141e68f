"""Cropping and padding of (..., H, W, C) images."""

from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsr.ops import portable

Image = TypeVar("Image", np.ndarray, Array)


def crop_border(image: Image, pixels: int) -> Image:
    """Removes a border of equal width from all four edges.

    Args:
        image: a JAX or NumPy array of shape (..., H, W, C).
        pixels: the width of the border.

    Returns:
        An array of shape (..., H - 2 * pixels, W - 2 * pixels, C).
    """
    height, width = image.shape[-3:-1]
    return image[..., pixels : height - pixels, pixels : width - pixels, :]


def crop_to_multiple(image: Image, multiple: int) -> Image:
    """Crops the bottom and right edges so that the height and width are divisible by `multiple`.

    Args:
        image: a JAX or NumPy array of shape (..., H, W, C).
        multiple: a positive integer.

    Returns:
        An array of shape (..., H - H % multiple, W - W % multiple, C).
    """
    height, width = image.shape[-3:-1]
    return image[..., : height - height % multiple, : width - width % multiple, :]


@portable.with_portable_implementation(portable.pad_to_multiple)
def pad_to_multiple(image: Array, multiple: int, mode: str = "constant") -> Array:
    """Pads the bottom and right edges so that the height and width are divisible by `multiple`.

    Args:
        image: an array of shape (..., H, W, C).
        multiple: a positive integer.
        mode: a mode of `jnp.pad`, such as "constant", "edge" or "reflect".

    Returns:
        The array with H and W rounded up.
    """
    height, width = image.shape[-3:-1]
    pad_widths = [(0, 0)] * image.ndim
    pad_widths[-3] = (0, -height % multiple)
    pad_widths[-2] = (0, -width % multiple)
    return jnp.pad(image, pad_widths, mode)


def repeat_edges(x: Array, axis: int, before: int, after: int) -> Array:
    """Pads `axis` with `before` copies of its first slice and `after` copies of its last.

    The gradient of the equivalent `jnp.pad` would communicate between the devices of a batch.
    """
    first = lax.slice_in_dim(x, 0, 1, axis=axis)
    last = lax.slice_in_dim(x, -1, None, axis=axis)
    return jnp.concatenate([first.repeat(before, axis), x, last.repeat(after, axis)], axis)
