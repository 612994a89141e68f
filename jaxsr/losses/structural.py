"""Losses on the local structure and the spectrum of images."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import PositiveFloat

from jaxsr import metrics
from jaxsr.losses.pixel import compute_error
from jaxsr.losses.registry import register
from jaxsr.metrics.fidelity import apply_gaussian_window, prepare_image_pair
from jaxsr.ops import to_float


@register
def ssim(sr: Array, hr: Array) -> Array:
    """Computes 1 - SSIM, with `jaxsr.metrics.ssim` over all channels.

    Args:
        sr: the output images, (N, H, W, C) in [0, 1].
        hr: the target images, in the same shape.

    Returns:
        The mean over the batch, a scalar.
    """
    return 1 - metrics.ssim(sr, hr).mean()


@register
def fft(sr: Array, hr: Array) -> Array:
    """Computes the L1 loss on the real and imaginary parts of the 2D Fourier transform.

    The transform is unnormalized, as in Cho et al. (ICCV 2021), who give this loss a weight of 0.1.

    Args:
        sr: the output images, (N, H, W, C).
        hr: the target images, in the same shape.

    Returns:
        A scalar.
    """
    error = compute_error(sr, hr)
    height, width = error.shape[-3:-1]
    spectrum = _apply_dft("kh,...hwc->...kwc", height, error)
    spectrum = _apply_dft("kw,...hwc->...hkc", width, spectrum)
    return (jnp.abs(spectrum.real) + jnp.abs(spectrum.imag)).mean() / 2


@register
def total_variation(sr: Array, hr: Array | None = None) -> Array:
    """Computes the mean absolute difference of adjacent rows, plus that of adjacent columns.

    Args:
        sr: the output images, (N, H, W, C).
        hr: unused.

    Returns:
        A scalar.
    """
    sr = to_float(sr)
    vertical_variation = jnp.abs(jnp.diff(sr, axis=-3)).mean()
    horizontal_variation = jnp.abs(jnp.diff(sr, axis=-2)).mean()
    return vertical_variation + horizontal_variation


@register
def color(sr: Array, hr: Array, sigma: PositiveFloat = 3.0) -> Array:
    """Computes the L1 loss after a Gaussian blur, which compares color but not texture.

    It follows Ignatov et al. (ICCV 2017), who use the squared error.

    Args:
        sr: the output images, (N, H, W, C).
        hr: the target images, in the same shape.
        sigma: the standard deviation of the blur, in pixels. The window's radius is 3 · `sigma`.

    Returns:
        A scalar.
    """
    window_size = 2 * math.ceil(3 * sigma) + 1
    sr, hr = prepare_image_pair(sr, hr, y=False, crop=0, min_size=window_size)
    error = compute_error(sr, hr)
    return jnp.abs(apply_gaussian_window(error[None], window_size, sigma)).mean()


def _apply_dft(subscripts: str, length: int, x: Array) -> Array:
    """Applies the discrete Fourier transform of `length` along the axis that `subscripts` sums."""
    # A matrix product, because `jnp.fft` would gather a sharded batch onto every device.
    dtype = np.result_type(x.dtype, np.complex64)
    dft_matrix = np.fft.fft(np.eye(length)).astype(dtype)
    return jnp.einsum(subscripts, dft_matrix, x.astype(dtype), precision="highest")
