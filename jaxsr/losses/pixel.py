"""Losses on pixel values."""

import jax.numpy as jnp
from jax import Array
from pydantic import PositiveFloat

from jaxsr._utils.errors import UserError
from jaxsr.losses.registry import register
from jaxsr.ops import to_float


@register
def l1(sr: Array, hr: Array) -> Array:
    """Computes the mean absolute error.

    Args:
        sr: the output images, (N, H, W, C).
        hr: the target images, in the same shape.

    Returns:
        A scalar.
    """
    return jnp.abs(compute_error(sr, hr)).mean()


@register
def l2(sr: Array, hr: Array) -> Array:
    """Computes the mean squared error.

    Args:
        sr: the output images, (N, H, W, C).
        hr: the target images, in the same shape.

    Returns:
        A scalar.
    """
    return jnp.square(compute_error(sr, hr)).mean()


@register
def charbonnier(sr: Array, hr: Array, epsilon: PositiveFloat = 1e-3) -> Array:
    """Computes the mean of √(error² + ε²), a smooth L1 loss (Lai et al., CVPR 2017).

    Args:
        sr: the output images, (N, H, W, C).
        hr: the target images, in the same shape.
        epsilon: ε, the error below which the loss is approximately quadratic.

    Returns:
        A scalar.
    """
    squared_error = jnp.square(compute_error(sr, hr))
    return jnp.sqrt(squared_error + epsilon**2).mean()


@register
def psnr(sr: Array, hr: Array) -> Array:
    """Computes the negative PSNR, which is NAFNet's loss (Chen et al., ECCV 2022).

    >>> round(float(psnr(jnp.full((2, 4, 4, 3), 0.6), jnp.full((2, 4, 4, 3), 0.5))), 2)
    -20.0

    Args:
        sr: the output images, (N, H, W, C) in [0, 1].
        hr: the target images, in the same shape.

    Returns:
        The mean over the batch in dB, a scalar. It is -80 for equal images.
    """
    mse_per_image = jnp.square(compute_error(sr, hr)).mean((-3, -2, -1))
    return 10 * jnp.log10(mse_per_image + 1e-8).mean()


def compute_error(sr: Array, hr: Array) -> Array:
    """Returns `sr - hr` in at least float32."""
    sr, hr = to_float_pair(sr, hr)
    return jnp.subtract(sr, hr)


def to_float_pair(sr: Array, hr: Array) -> tuple[Array, Array]:
    """Converts both batches to at least float32. Rejects unequal shapes, which might broadcast."""
    if sr.shape != hr.shape:
        raise UserError(
            f"A loss needs equal shapes, but `sr` is {sr.shape} and `hr` is {hr.shape}."
        )
    return to_float(sr), to_float(hr)
