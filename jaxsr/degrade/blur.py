"""The stages that blur and sharpen."""

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import BeforeValidator, NonNegativeFloat, PositiveFloat, PositiveInt
from scipy.fft import next_fast_len

from jaxsr._utils.errors import UserError
from jaxsr.degrade import kernels
from jaxsr.degrade.distributions import sample_around_one, sample_index, sample_uniform
from jaxsr.degrade.padded_image import EdgeMode, PaddedImage
from jaxsr.degrade.settings import NonNegativeRange, PositiveRange, Range, get_bounds, limit_range
from jaxsr.degrade.stage import Stage, register_stage

KernelType = Literal[
    "gaussian",
    "gaussian_anisotropic",
    "generalized",
    "generalized_anisotropic",
    "plateau",
    "plateau_anisotropic",
    "sinc",
    "motion",
]


def _convert_name_to_weights(value: Any) -> Any:
    if isinstance(value, str):
        return {value: 1}
    return value


if TYPE_CHECKING:
    KernelTypeWeights = Any  # A constructor also accepts one name, which validation converts.
else:
    KernelTypeWeights = Annotated[
        dict[KernelType, NonNegativeFloat], BeforeValidator(_convert_name_to_weights)
    ]


@register_stage
@dataclass(frozen=True)
class Blur(Stage):
    """Filters each sample with its own random kernel.

    Attributes:
        kind: the kernel type, or the relative probabilities of several types, as in
            `{"gaussian": 9, "sinc": 1}`.
        size: the odd height and width of the kernel.
        sigma: the standard deviation in pixels. An anisotropic kernel samples one for each axis.
        angle: the orientation of anisotropic and motion kernels, in radians.
        generalized_beta: the exponent of generalized Gaussian kernels. Values below and above 1
            are equally probable.
        plateau_beta: the exponent of plateau kernels, sampled in the same way.
        cutoff: the cutoff frequency of sinc kernels. By default it ranges from pi/3, or from pi/5
            for sizes of at least 13, to pi.
        length: the length of motion kernels in pixels. By default it ranges from 3 to the size.
        edge: how the image is padded: "mirror" or "repeat".
    """

    kind: KernelTypeWeights = field(default="gaussian", hash=False)
    size: Annotated[Range, limit_range(1, 255)] = 21
    sigma: PositiveRange = (0.2, 3.0)
    angle: Annotated[Range, limit_range(-2 * math.pi, 2 * math.pi)] = (-math.pi, math.pi)
    generalized_beta: PositiveRange = (0.5, 4.0)
    plateau_beta: PositiveRange = (1.0, 2.0)
    cutoff: Annotated[Range, limit_range(0.01, math.pi)] | None = None
    length: Annotated[Range, limit_range(1)] | None = None
    edge: EdgeMode = "mirror"

    def __post_init__(self) -> None:
        super().__post_init__()
        min_size, max_size = get_bounds(self.size)
        if min_size % 2 != 1 or max_size % 2 != 1:
            raise UserError(f"Blur: the kernel `size` must be odd, but it is {self.size}.")
        if self.length is not None:
            _, max_length = get_bounds(self.length)
            if max_length > min_size:
                raise UserError(
                    f"Blur: `length`={max_length:g} exceeds the kernel `size`={min_size:g}. "
                    f"Set `size` to at least {max_length:g}."
                )
        if not sum(self.kind.values()):
            raise UserError(f"Blur: `kind`={self.kind} has no weight above zero.")

    def sample_kernel(self, key: Array) -> Array:
        """Samples one kernel.

        Args:
            key: the PRNG key.

        Returns:
            A square kernel, zero-padded to the upper bound of `size`.
        """
        size_key, sigma_x_key, sigma_y_key, angle_key, shape_key, type_key = jax.random.split(
            key, 6
        )
        min_size, max_size = map(int, get_bounds(self.size))
        odd_size_count = (max_size - min_size) // 2 + 1
        size = min_size + 2 * jnp.floor(sample_uniform(size_key, (0, odd_size_count)))
        sigma_x = sample_uniform(sigma_x_key, self.sigma)
        sigma_y = sample_uniform(sigma_y_key, self.sigma)
        angle = sample_uniform(angle_key, self.angle)

        def compute_kernel(kernel_type: KernelType) -> Array:
            if kernel_type == "sinc":
                return kernels.sinc(max_size, self._sample_cutoff(shape_key, size))
            if kernel_type == "motion":
                return kernels.motion(max_size, self._sample_length(shape_key, size), angle)
            sigmas = (sigma_x, sigma_x)
            if kernel_type.endswith("anisotropic"):
                sigmas = (sigma_x, sigma_y)
            if kernel_type.startswith("generalized"):
                beta = sample_around_one(shape_key, self.generalized_beta, 0.5, 0.5)
                return kernels.gaussian(max_size, sigmas, angle, beta)
            if kernel_type.startswith("plateau"):
                beta = sample_around_one(shape_key, self.plateau_beta, 0.5, 0.5)
                return kernels.plateau(max_size, sigmas, angle, beta)
            return kernels.gaussian(max_size, sigmas, angle)

        kernel_types = sorted(self.kind)
        weights = tuple(self.kind[kernel_type] for kernel_type in kernel_types)
        candidates = jnp.stack([compute_kernel(kernel_type) for kernel_type in kernel_types])
        return kernels.truncate(candidates[sample_index(type_key, weights)], size)

    def apply(self, key: Array, image: PaddedImage) -> PaddedImage:
        kernel = self.sample_kernel(key)
        return image.map_pixels(lambda cropped: _correlate(cropped, kernel, self.edge))

    def _sample_cutoff(self, key: Array, size: Array) -> Array:
        if self.cutoff is not None:
            return _sample_between(key, *get_bounds(self.cutoff))
        min_cutoff = math.pi / jnp.where(size < 13, 3.0, 5.0)
        return _sample_between(key, min_cutoff, math.pi)

    def _sample_length(self, key: Array, size: Array) -> Array:
        if self.length is not None:
            return _sample_between(key, *get_bounds(self.length))
        return _sample_between(key, jnp.minimum(3, size), size)


@register_stage
@dataclass(frozen=True)
class UnsharpMask(Stage):
    """Sharpens by adding the difference between the image and its Gaussian blur.

    The defaults are Real-ESRGAN's.

    Attributes:
        amount: the factor on the difference.
        threshold: the smallest difference that is sharpened, in 8-bit values.
        sigma: the standard deviation of the Gaussian, in pixels.
        radius: the radius of the Gaussian kernel, in pixels.
    """

    amount: NonNegativeRange = 0.5
    threshold: NonNegativeFloat = 10.0
    sigma: PositiveFloat = 8.0
    radius: PositiveInt = 25

    def apply(self, key: Array, image: PaddedImage) -> PaddedImage:
        kernel = kernels.gaussian(2 * self.radius + 1, (self.sigma, self.sigma))

        def sharpen_pixels(cropped: PaddedImage) -> Array:
            residual = cropped.pixels - _correlate(cropped, kernel)
            mask = (jnp.abs(residual) * 255 > self.threshold).astype(residual.dtype)
            soft_mask = _correlate(replace(cropped, pixels=mask), kernel).clip(0, 1)
            amount = sample_uniform(key, self.amount)
            sharpened = jnp.clip(cropped.pixels + amount * residual, 0, 1)
            return cropped.pixels + soft_mask * (sharpened - cropped.pixels)

        return image.map_pixels(sharpen_pixels)


def unsharp_mask(batch: Array) -> Array:
    """Applies the default `UnsharpMask`, with which Real-ESRGAN sharpens its targets.

    Args:
        batch: (N, H, W, 1) or (N, H, W, 3) images.

    Returns:
        Floats in [0, 1] with the shape of `batch`.
    """
    return UnsharpMask()(jax.random.key(0), batch)


def _sample_between(key: Array, low: Array | float, high: Array | float) -> Array:
    """Samples uniformly between bounds that may be traced."""
    return low + sample_uniform(key, (0, 1)) * (high - low)


def _correlate(image: PaddedImage, kernel: Array, edge_mode: EdgeMode = "mirror") -> Array:
    """Cross-correlates `image` with a square `kernel` of odd size by FFT. Returns (C, H, W)."""
    height, width = image.buffer_shape
    radius = len(kernel) // 2
    fft_shape = (_get_fft_length(height + 2 * radius), _get_fft_length(width + 2 * radius))
    image_spectrum = jnp.fft.rfft2(image.extend_edges(fft_shape, edge_mode, offset=radius))
    kernel_spectrum = jnp.fft.rfft2(kernel.astype(image.pixels.dtype), fft_shape).conj()
    filtered = jnp.fft.irfft2(image_spectrum * kernel_spectrum[None], fft_shape)
    return filtered[:, :height, :width]


def _get_fft_length(min_length: int) -> int:
    """Returns a multiple of 8 with only small prime factors that is at least `min_length`."""
    return 8 * next_fast_len(math.ceil(min_length / 8), real=True)
