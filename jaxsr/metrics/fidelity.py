"""PSNR and SSIM.

Each formula is written once, for JAX and NumPy arrays alike. `psnr` and `ssim` compile it, and
`jaxsr.metrics.host` applies it to bands of a NumPy image, without any compilation.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsr._utils.errors import UserError
from jaxsr.ops import crop_border, rgb_to_y, to_float
from jaxsr.ops.cpu.barrier import materialize_on_cpu

AnyArray = Any
"""A JAX or NumPy array. A function of such arrays returns an array of the same library."""

SSIM_WINDOW_SIZE = 11

_SSIM_SIGMA = 1.5
_SSIM_C1 = 0.01**2
_SSIM_C2 = 0.03**2
_IMAGE_AXES = (-3, -2, -1)


@functools.partial(jax.jit, static_argnames=("y", "crop"))
def psnr(sr: ArrayLike, hr: ArrayLike, *, y: bool = False, crop: int = 0) -> Array:
    """Computes the peak signal-to-noise ratio of each image.

    Args:
        sr: (..., H, W, C) outputs: uint8, uint16 or floats in [0, 1]. Papers round them to 8 bits.
        hr: the targets, of the same shape.
        y: score the Y channel of YCbCr instead of RGB, as super-resolution papers do.
        crop: the number of pixels to ignore at each edge. Papers use the scale.

    Returns:
        The PSNR in dB, of shape (...). It is infinite for identical images.

    >>> round(float(psnr(jnp.full((4, 4, 3), 0.6), jnp.full((4, 4, 3), 0.5))), 2)
    20.0
    """
    sr, hr = prepare_image_pair(sr, hr, y, crop, min_size=1)
    return convert_mse_to_psnr(compute_mse(sr, hr))


@functools.partial(jax.jit, static_argnames=("y", "crop"))
def ssim(sr: ArrayLike, hr: ArrayLike, *, y: bool = False, crop: int = 0) -> Array:
    """Computes the structural similarity (Wang et al., 2004) of each image.

    The window is an 11x11 Gaussian with sigma 1.5, at every position that lies inside the image.

    Args:
        sr: (..., H, W, C) outputs: uint8, uint16 or floats in [0, 1].
        hr: the targets, of the same shape.
        y: score the Y channel of YCbCr instead of RGB, as super-resolution papers do.
        crop: the number of pixels to ignore at each edge. Papers use the scale.

    Returns:
        The mean SSIM over positions and channels, of shape (...). It is 1 for identical images.
    """
    sr, hr = prepare_image_pair(sr, hr, y, crop, min_size=SSIM_WINDOW_SIZE)
    return compute_ssim(sr, hr)


def compute_mse(sr: AnyArray, hr: AnyArray) -> AnyArray:
    """Returns the mean squared error, of shape (...), between (..., H, W, C) floats."""
    xp = _get_array_module(sr)
    # XLA may fuse one operand's scaling into the subtraction; equal images must still give zero.
    error = xp.where(sr == hr, 0, sr - hr)
    return xp.square(error).mean(_IMAGE_AXES)


def convert_mse_to_psnr(mse: AnyArray) -> AnyArray:
    """Returns the PSNR in dB for the mean squared error of values in [0, 1]."""
    return -10 * _get_array_module(mse).log10(mse)


def compute_ssim(sr: AnyArray, hr: AnyArray) -> AnyArray:
    """Returns the mean SSIM, of shape (...), between (..., H, W, C) floats in [0, 1]."""
    xp = _get_array_module(sr)
    # In terms of the images' sum and difference, the variances stay accurate in float32 when the
    # images are nearly equal. Subtracting 1 centers the sum on zero.
    total = sr + hr - 1
    difference = sr - hr
    powers = xp.stack([total, difference, total**2, difference**2])
    moments = apply_gaussian_window(powers, SSIM_WINDOW_SIZE, _SSIM_SIGMA)
    total_mean, difference_mean = moments[:2]
    total_variance, difference_variance = moments[2:] - moments[:2] ** 2
    luminance = _compute_similarity((total_mean + 1) ** 2, difference_mean**2, _SSIM_C1)
    structure = _compute_similarity(total_variance, difference_variance, _SSIM_C2)
    return (luminance * structure).mean(_IMAGE_AXES)


def prepare_image_pair(
    sr: ArrayLike, hr: ArrayLike, y: bool, crop: int, min_size: int
) -> tuple[Array, Array]:
    """Validates the arguments of a metric, and returns the pixels that it compares.

    Args:
        sr, hr, y, crop: as in `psnr`.
        min_size: the smallest height and width that the metric accepts, after cropping.

    Returns:
        `sr` and `hr` as cropped floats in [0, 1].
    """
    sr = to_float(sr)
    hr = to_float(hr)
    check_shapes(sr.shape, hr.shape, min_size=min_size + 2 * crop)
    return crop_border(select_channels(sr, y), crop), crop_border(select_channels(hr, y), crop)


def select_channels(image: AnyArray, y: bool) -> AnyArray:
    """Returns the Y channel of RGB floats if `y` is set, and otherwise `image`."""
    if y and image.shape[-1] != 1:
        return rgb_to_y(image)
    return image


def check_shapes(sr_shape: tuple[int, ...], hr_shape: tuple[int, ...], min_size: int) -> None:
    """Raises a `UserError` unless the shapes are equal, with H and W of at least `min_size`."""
    if sr_shape != hr_shape or len(sr_shape) < 3:
        raise UserError(
            f"`sr` and `hr` must have equal (..., H, W, C) shapes, not {sr_shape} and {hr_shape}."
        )
    height, width = sr_shape[-3:-1]
    if min(height, width) < min_size:
        raise UserError(
            f"{width}x{height} pixels is too small to score: "
            f"the width and height must be at least {min_size}."
        )


def apply_gaussian_window(x: AnyArray, size: int, sigma: float) -> AnyArray:
    """Computes Gaussian-weighted local means, without padding.

    Args:
        x: (N, ..., H, W, C) floats.
        size: the height and width of the window, which is odd.
        sigma: the standard deviation of the Gaussian, in pixels.

    Returns:
        An array of shape (N, ..., H - size + 1, W - size + 1, C).
    """
    window = np.exp(-((np.arange(size) - size // 2) ** 2) / (2 * sigma**2))
    weights = (window / window.sum()).tolist()
    if isinstance(x, Array):
        return _correlate_with_jax(x, weights)
    return _correlate_with_scipy(x, weights)


def _correlate_with_jax(x: Array, weights: list[float]) -> Array:
    x = materialize_on_cpu(jnp.moveaxis(x, -1, 1))  # Rows of one channel vectorize.
    for axis in (-2, -1):
        length = x.shape[axis] - len(weights) + 1
        terms = [
            weight * lax.slice_in_dim(x, offset, offset + length, axis=axis)
            for offset, weight in enumerate(weights)
        ]
        # If XLA fused both axes, each pixel would cost size**2 multiplies instead of 2 * size.
        x = materialize_on_cpu(sum(terms[1:], terms[0]))
    return jnp.moveaxis(x, 1, -1)


def _correlate_with_scipy(x: np.ndarray, weights: list[float]) -> np.ndarray:
    from scipy import ndimage  # Slow to import, and upscaling does not need it.

    output = ndimage.correlate1d(x, weights, axis=-3)
    ndimage.correlate1d(output, weights, axis=-2, output=output)
    return crop_border(output, len(weights) // 2)


def _compute_similarity(
    total_moment: AnyArray, difference_moment: AnyArray, constant: float
) -> AnyArray:
    """Returns SSIM's (2ab + constant) / (a² + b² + constant), given (a + b)² and (a - b)²."""
    return 1 - 2 * difference_moment / (total_moment + difference_moment + 2 * constant)


def _get_array_module(array: AnyArray) -> Any:
    if isinstance(array, Array):
        return jnp
    return np
