import io
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage, special, stats

from jaxsr import UserError, degrade
from jaxsr.degrade import PaddedImage, kernels
from jaxsr.degrade.noise import compute_poisson_quantile
from jaxsr.degrade.stage import build_stage
from tests.support.helpers import crop_photo

KEY = jax.random.key(0)


def create_float_batch(height, width):
    return crop_photo(height, width, seed=3)[None] / np.float32(255)


def compute_psnr(actual, reference):
    return -10 * np.log10(np.mean(np.square(np.asarray(actual) - reference)))


def compress_with_libjpeg(pixels, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", **options)
    return Image.open(file)


@partial(jax.jit, static_argnums=0)
def apply_stage(stage, image):
    return stage.apply(KEY, image)


@pytest.mark.parametrize(("edge", "scipy_mode"), [("mirror", "mirror"), ("repeat", "nearest")])
@pytest.mark.parametrize("size", [(37, 50), (4, 7)])
def test_blur_matches_scipy_including_the_border(edge, scipy_mode, size):
    batch = create_float_batch(*size)
    y, x = np.indices((15, 15)) - 7
    kernel = np.exp(-(x**2 + y**2) / (2 * 2.5**2))
    expected = ndimage.correlate(batch, kernel[None, ..., None] / kernel.sum(), mode=scipy_mode)
    actual = degrade.Blur(size=15, sigma=2.5, edge=edge)(KEY, batch)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@given(st.floats(0.1, np.pi))
def test_sinc_matches_the_bessel_function(cutoff):
    radius = np.hypot(*(np.indices((21, 21)) - 10))
    x = cutoff * radius.clip(1e-9)
    expected = special.j1(x) / x
    np.testing.assert_allclose(kernels.sinc(21, cutoff), expected / expected.sum(), atol=1e-5)


def test_motion_kernel_has_the_requested_length_and_angle():
    expected = np.zeros((9, 9))
    expected[4, 2:7] = 0.2
    np.testing.assert_allclose(kernels.motion(9, 5.0), expected, atol=1e-6)
    np.testing.assert_allclose(kernels.motion(9, 5.0, np.pi / 2), expected.T, atol=1e-6)


def test_sampled_kernels_are_normalized_centered_and_of_every_size():
    weights = {"gaussian_anisotropic": 1, "generalized": 1, "plateau": 1, "sinc": 1, "motion": 1}
    sample_kernels = jax.jit(jax.vmap(degrade.Blur(weights, size=(7, 21)).sample_kernel))
    samples = np.asarray(sample_kernels(jax.random.split(KEY, 300)))
    np.testing.assert_allclose(samples.sum(axis=(1, 2)), 1, atol=1e-5)
    np.testing.assert_allclose(samples, samples[:, ::-1, ::-1], atol=1e-6)
    nonzero_column_counts = samples.any(axis=1).sum(axis=1)
    assert set(range(7, 22, 2)) <= set(nonzero_column_counts.tolist())


@pytest.mark.parametrize("quality", [1, 10, 30, 49, 50, 75, 95, 100])
def test_quantization_tables_match_libjpeg(quality):
    expected = compress_with_libjpeg(crop_photo(8, 8), quality=quality).quantization
    actual = degrade.JPEG().compute_quantization_tables(jnp.float32(quality))
    np.testing.assert_array_equal(np.reshape(actual, (2, 64)), [expected[0], expected[1]])


@pytest.mark.parametrize(
    ("quality", "subsampling", "is_grayscale"),
    [
        *((quality, "4:2:0", False) for quality in (30, 50, 75, 95)),
        (60, "4:2:2", False),
        (60, "4:4:4", False),
        (60, "4:2:0", True),
    ],
)
def test_jpeg_artifacts_match_libjpeg(quality, subsampling, is_grayscale):
    pixels = crop_photo(203, 261, seed=3)
    if is_grayscale:
        pixels = pixels[..., 0]
    compressed = compress_with_libjpeg(pixels, quality=quality, subsampling=subsampling)
    reference = np.atleast_3d(compressed) / 255
    pixels = np.atleast_3d(pixels)
    actual = degrade.JPEG(quality, subsampling)(KEY, pixels[None])[0]
    reference_psnr = compute_psnr(reference, pixels / 255)
    assert compute_psnr(actual, pixels / 255) == pytest.approx(reference_psnr, abs=0.05)
    assert compute_psnr(actual, reference) > reference_psnr + 5


@pytest.mark.parametrize("mean", [0, 0.03, 1, 4, 7.99, 8, 9.5, 40, 256])
def test_poisson_quantiles_match_scipy(mean):
    probabilities = (np.arange(100_000, dtype=np.float32) + 0.5) / 100_000
    means = np.full_like(probabilities, mean)
    counts = jax.jit(compute_poisson_quantile)(probabilities, means)
    errors = np.abs(np.asarray(counts) - stats.poisson.ppf(probabilities, mean))
    assert errors.max() <= 1
    assert errors.mean() < 0.003


def test_gaussian_noise_is_normal_and_gray_with_the_requested_probability():
    batch = np.full((200, 20, 30, 3), 0.5, np.float32)
    noisy = degrade.GaussianNoise(sigma=20, grey=0.3)(KEY, batch)
    unit_noise = np.asarray(noisy - batch) * 255 / 20
    is_gray = (unit_noise == unit_noise[..., :1]).all(axis=(1, 2, 3))
    assert 0.2 < is_gray.mean() < 0.4
    assert stats.kstest(unit_noise[..., 0].ravel(), "norm").pvalue > 0.01
    channel_correlations = np.corrcoef(unit_noise[~is_gray].reshape(-1, 3).T)
    assert abs(channel_correlations[0, 1]) < 0.02


@pytest.mark.parametrize("size", [(41, 57), (100, 170)])
@pytest.mark.parametrize(
    "stage",
    [
        degrade.Blur("motion", length=15, angle=1),
        degrade.UnsharpMask(),
        degrade.JPEG(40),
        degrade.JPEG(40, codec="diffjpeg"),
        degrade.Resize(0.7, of="input"),
    ],
    ids=lambda stage: type(stage).__name__,
)
def test_result_is_the_same_for_dynamic_and_static_sizes(stage, size, rng):
    height, width = size
    pixels = create_float_batch(height, width)[0].transpose(2, 0, 1)
    buffer = rng.random((3, 120, 180), np.float32)
    buffer[:, :height, :width] = pixels
    expected = apply_stage(stage, PaddedImage(pixels, None, lr_size=(30, 40))).pixels
    actual = apply_stage(stage, PaddedImage(buffer, jnp.array(size), lr_size=(30, 40))).pixels
    np.testing.assert_allclose(actual[:, :height, :width], expected, atol=1e-4)


def test_options_are_selected_independently_for_each_sample():
    def create_adder(offset):
        return lambda key, batch: batch + offset

    add_one_or_two = degrade.OneOf([create_adder(1), create_adder(2)], weights=(3, 1))
    stage = build_stage([add_one_or_two, degrade.Sometimes(0.2, create_adder(4))])
    sums = np.asarray(stage(KEY, np.zeros((4000, 1, 1, 1), np.float32)), int).ravel()
    frequencies = np.bincount(sums) / len(sums)
    np.testing.assert_allclose(frequencies, [0, 0.6, 0.2, 0, 0, 0.15, 0.05], atol=0.02)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"name": "Blurr"}, "Did you mean 'Blur'"),
        ({"name": "Blur", "sigam": 1}, "Blur: Unknown setting 'sigam'. Did you mean 'sigma'"),
        ({"name": "Blur", "size": 8}, "odd"),
        ({"name": "Blur", "kind": "box"}, "'sinc' or 'motion'"),
        ({"name": "Blur", "size": 7, "length": 9}, "Set `size` to at least 9"),
        ({"name": "JPEG", "quality": [90, 30]}, "1 <= low <= high <= 100"),
        ({"name": "GaussianNoise", "sigma": "big"}, "give a number"),
        ({"name": "OneOf", "options": ["JPEG"], "weights": [1, 2]}, "one weight for each"),
        ({"quality": 5}, "A stage is written as"),
    ],
)
def test_invalid_stage_specs_raise(spec, message):
    with pytest.raises(UserError, match=message):
        build_stage(spec)
