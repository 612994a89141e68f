"""The stages that add sensor noise."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import erfinv

from jaxsr.degrade.distributions import sample_uniform
from jaxsr.degrade.padded_image import PaddedImage, compute_luma, select_size_bucket
from jaxsr.degrade.per_sample import is_batched
from jaxsr.degrade.settings import NonNegativeRange, Probability
from jaxsr.degrade.stage import Stage, register_stage
from jaxsr.ops.pixels import round_to_integer_range

# Below this mean, Poisson quantiles are computed from the first terms of the exact distribution.
_MIN_MEAN_FOR_EXPANSION = 8
_EXACT_TERM_COUNT = 26


@register_stage
@dataclass(frozen=True)
class GaussianNoise(Stage):
    """Adds white Gaussian noise.

    Attributes:
        sigma: the standard deviation, in 8-bit values.
        grey: the probability that a sample has the same noise in all channels.
        clip: whether to clip the result to [0, 1].
    """

    sigma: NonNegativeRange = (1.0, 30.0)
    grey: Probability = 0.0
    clip: bool = True

    def apply(self, key: Array, image: PaddedImage) -> PaddedImage:
        sigma_key, gray_key, noise_key = jax.random.split(key, 3)
        sigma = sample_uniform(sigma_key, self.sigma) / 255
        is_gray = sample_uniform(gray_key, (0, 1)) < self.grey

        def compute_noise(probabilities: Array, _intensities: Array) -> Array:
            return _compute_normal_quantile(probabilities)

        def add_noise(cropped: PaddedImage) -> Array:
            noise = _sample_noise(compute_noise, noise_key, cropped, is_gray)
            noisy = cropped.pixels + sigma * noise
            if self.clip:
                return noisy.clip(0, 1)
            return noisy

        return image.map_pixels(add_noise)


@register_stage
@dataclass(frozen=True)
class PoissonNoise(Stage):
    """Adds shot noise, and clips to [0, 1].

    As in Real-ESRGAN, the photon count at intensity 1 is the number of distinct 8-bit values in
    the image, rounded up to a power of two.

    Attributes:
        strength: the factor on the noise.
        grey: the probability that a sample has the noise of its luma in all channels.
    """

    strength: NonNegativeRange = (0.05, 3.0)
    grey: Probability = 0.0

    def apply(self, key: Array, image: PaddedImage) -> PaddedImage:
        strength_key, gray_key, noise_key = jax.random.split(key, 3)
        strength = sample_uniform(strength_key, self.strength)
        is_gray = sample_uniform(gray_key, (0, 1)) < self.grey

        def add_noise(cropped: PaddedImage) -> Array:
            def compute_noise(probabilities: Array, intensities: Array) -> Array:
                quantized = round_to_integer_range(intensities * 255, jnp.uint8)
                peak_count = _compute_peak_photon_count(quantized, cropped.compute_valid_mask())
                mean = quantized / 255 * peak_count
                return (compute_poisson_quantile(probabilities, mean) - mean) / peak_count

            noise = _sample_noise(compute_noise, noise_key, cropped, is_gray)
            return jnp.clip(cropped.pixels + strength * noise, 0, 1)

        return image.map_pixels(add_noise)


def compute_poisson_quantile(probability: Array, mean: Array) -> Array:
    """Inverts the Poisson CDF. Sampling through it is many times faster than `jax.random.poisson`.

    Large means use the normal expansion of Giles, "Algorithm 955", ACM TOMS 2016.

    Args:
        probability: values strictly between 0 and 1.
        mean: non-negative means, with the shape of `probability`.

    Returns:
        The counts as floats, with the shape of `probability`.
    """
    z = _compute_normal_quantile(probability)
    stddev = jnp.sqrt(jnp.maximum(mean, _MIN_MEAN_FOR_EXPANSION))
    expansion = mean + stddev * z + (2 + z**2) / 6 - z * (2 + z**2) / (72 * stddev)
    approximate_count = jnp.floor(expansion)

    pmf = jnp.exp(-mean)
    cdf = pmf
    exact_count = jnp.zeros_like(mean)
    for count in range(1, _EXACT_TERM_COUNT):
        exact_count = jnp.where(cdf < probability, count, exact_count)
        pmf *= mean * (1 / count)
        cdf += pmf
    return jnp.where(mean < _MIN_MEAN_FOR_EXPANSION, exact_count, jnp.maximum(approximate_count, 0))


def _compute_normal_quantile(probability: Array) -> Array:
    return 2**0.5 * erfinv(2 * probability - 1)


def _sample_noise(
    compute_noise: Callable[[Array, Array], Array], key: Array, image: PaddedImage, is_gray: Array
) -> Array:
    """Samples noise for each channel or, if `is_gray`, the luma's noise for all channels.

    `compute_noise` maps uniform random values and intensities, of one shape, to noise.
    """
    pixels = image.pixels
    if is_batched():
        if len(pixels) == 3:
            pixels = jnp.where(is_gray, compute_luma(pixels), pixels)
        return compute_noise(_sample_probabilities_in_serial_order(key, image, is_gray), pixels)

    def sample_per_channel(intensities: Array) -> Array:
        return compute_noise(_sample_probabilities(key, intensities), intensities)

    def sample_from_luma(rgb: Array) -> Array:
        return sample_per_channel(compute_luma(rgb)).repeat(3, axis=0)

    if len(pixels) == 1:
        return sample_per_channel(pixels)
    return lax.cond(is_gray, sample_from_luma, sample_per_channel, pixels)


def _sample_probabilities(key: Array, like: Array) -> Array:
    """Samples an array like `like` uniformly from the open (0, 1), where quantiles are finite."""
    mantissas = jax.random.bits(key, like.shape, jnp.uint32) >> 9
    return (mantissas.astype(like.dtype) + 0.5) / 2**23


def _sample_probabilities_in_serial_order(key: Array, image: PaddedImage, is_gray: Array) -> Array:
    """Gives each pixel of the full buffer the value that the serial implementation samples for it.

    A random value depends only on `key` and its flat index. The serial implementation takes that
    index in the size bucket, which has one channel if `is_gray`. XLA fuses the generator into the
    gather.
    """
    bucket_height, bucket_width = select_size_bucket(image.dynamic_size, image.buffer_shape)
    channels, rows, columns = jnp.indices(image.pixels.shape, jnp.int32, sparse=True)
    channels = jnp.where(is_gray, 0, channels)
    flat_indices = (channels * bucket_height + rows) * bucket_width + columns
    return _sample_probabilities(key, image.pixels.ravel()).take(flat_indices, mode="clip")


def _compute_peak_photon_count(quantized: Array, valid_mask: Array) -> Array:
    """Counts the distinct 8-bit values within `valid_mask`, and rounds up to a power of two."""
    values = jnp.where(valid_mask, quantized, quantized[0, 0, 0]).astype(jnp.int32)
    exponent = 32 - lax.clz(_count_distinct_bytes(values) - 1)
    return (1 << exponent).astype(quantized.dtype)


def _count_distinct_bytes(values: Array) -> Array:
    """Counts the distinct `values`, which are int32 from 0 to 255."""
    if not is_batched():
        return jnp.zeros(256, jnp.int32).at[values].set(1, mode="promise_in_bounds").sum()
    # Accelerators serialize a scatter's colliding writes, so reduce to a bitset of 8 x 32 bits.
    bit_masks = 1 << (values & 31)
    words = [jnp.where(values >> 5 == word_index, bit_masks, 0) for word_index in range(8)]
    merge_bitsets = partial(jax.tree.map, jnp.bitwise_or)
    bitset = lax.reduce(words, [np.int32(0)] * 8, merge_bitsets, range(values.ndim))
    return lax.population_count(jnp.stack(bitset)).sum()
