"""The degradations against BasicSR and Real-ESRGAN."""

from functools import partial

import jax
import numpy as np
import pytest

from jaxsr import degrade
from jaxsr.degrade import kernels
from tests.support.degradation_statistics import estimate_percentiles, measure_distortion
from tests.support.helpers import crop_photo
from tests.support.upstream_networks import apply_torch_nhwc

KEY = jax.random.key(0)
IMAGES = np.stack([crop_photo(75, 101, seed) for seed in (3, 4)]) / np.float32(255)


@pytest.mark.parametrize("size", [7, 13, 21])
def test_blur_kernels_and_filtering_match_basicsr(size, torch):
    from basicsr.data import degradations as basicsr
    from basicsr.utils.img_process_util import filter2D

    sigmas = (2.7, 0.6)
    angle = 0.9
    with np.errstate(invalid="ignore"):
        sinc_kernel = basicsr.circular_lowpass_kernel(1.3, size)
    kernel_pairs = [
        (kernels.gaussian(21, (2.7, 2.7)), basicsr.bivariate_Gaussian(size, *sigmas, angle)),
        (
            kernels.gaussian(21, sigmas, angle, 0.7),
            basicsr.bivariate_generalized_Gaussian(size, *sigmas, angle, 0.7, isotropic=False),
        ),
        (
            kernels.plateau(21, sigmas, angle, 1.6),
            basicsr.bivariate_plateau(size, *sigmas, angle, 1.6, isotropic=False),
        ),
        (kernels.sinc(21, 1.3), sinc_kernel),
    ]
    for kernel, reference_kernel in kernel_pairs:
        expected = np.pad(reference_kernel, (21 - size) // 2)
        np.testing.assert_allclose(kernels.truncate(kernel, size), expected, atol=1e-5)

    expected = apply_torch_nhwc(lambda x: filter2D(x, torch.FloatTensor(sinc_kernel[None])), IMAGES)
    actual = degrade.Blur("sinc", size, cutoff=1.3)(KEY, IMAGES)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("mode", ["area", "bilinear", "bicubic"])
@pytest.mark.parametrize("factor", [0.15, 0.73, 1.41])
def test_resize_matches_pytorch(mode, factor, torch):
    size = int(75 * factor), int(101 * factor)
    interpolate = partial(torch.nn.functional.interpolate, size=size, mode=mode)
    actual = degrade.Resize(factor, mode=mode)(KEY, IMAGES)
    np.testing.assert_allclose(actual, apply_torch_nhwc(interpolate, IMAGES), atol=2e-5)


def test_unsharp_mask_matches_basicsr():
    from basicsr.utils import USMSharp

    from tests.support.real_esrgan import sharpen_with_opencv

    # The mask is a hard threshold. In these crops no pixel lies within rounding error of it.
    images = np.stack([crop_photo(75, 101, seed) for seed in (5, 7)]) / np.float32(255)
    expected = apply_torch_nhwc(USMSharp(), images)
    np.testing.assert_allclose(degrade.unsharp_mask(images), expected, atol=1e-4)
    np.testing.assert_allclose(sharpen_with_opencv(images), expected, atol=1e-4)


@pytest.mark.parametrize("quality", [30.0, 61.7, 95.0])
def test_jpeg_matches_diffjpeg(quality, rng):
    from basicsr.utils import DiffJPEG

    # With 8-bit values, a DCT coefficient could lie exactly between two quantization steps.
    images = (IMAGES + rng.normal(0, 0.01, IMAGES.shape)).clip(0, 1).astype(np.float32)
    expected = apply_torch_nhwc(partial(DiffJPEG(differentiable=False), quality=quality), images)
    actual = degrade.JPEG(quality, codec="diffjpeg")(KEY, images)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("gray_probability", [0, 1])
@pytest.mark.parametrize("max_value", [3, 255])
def test_poisson_noise_moments_match_basicsr(gray_probability, max_value):
    from basicsr.data.degradations import add_poisson_noise_pt

    images = np.tile(np.rint(IMAGES * max_value) / max_value, (10, 1, 1, 1))
    add_reference_noise = partial(add_poisson_noise_pt, scale=1.5, gray_noise=gray_probability)
    expected = apply_torch_nhwc(add_reference_noise, images) - images
    actual = np.asarray(degrade.PoissonNoise(1.5, gray_probability)(KEY, images)) - images
    assert abs(actual.mean() - expected.mean()) < 0.01 * expected.std()
    actual_covariance = np.cov(actual.reshape(-1, 3).T)
    expected_covariance = np.cov(expected.reshape(-1, 3).T)
    np.testing.assert_allclose(actual_covariance, expected_covariance, atol=0.02 * expected.var())


def test_second_order_distortion_matches_real_esrgan(torch, request):
    from tests.support.real_esrgan import UpstreamDegradation

    # On images this small, PyTorch is faster with one thread.
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    sample_count = 500
    hr = crop_photo(96, 104, seed=3)[None] / np.float32(255)
    upstream = UpstreamDegradation(sharpen=False)
    upstream_lr = np.array([upstream(hr) for _ in range(sample_count)])
    lr, _ = degrade.RealESRGAN(sharpen=False)(KEY, hr.repeat(sample_count, axis=0))
    clean_lr = np.asarray(degrade.Bicubic()(None, hr)[0])

    upstream_measures = measure_distortion(upstream_lr, clean_lr)
    for label, values in measure_distortion(np.asarray(lr)[:, None], clean_lr).items():
        actual, actual_error = estimate_percentiles(values)
        expected, expected_error = estimate_percentiles(upstream_measures[label])
        min_tolerance = 0.5 if "dB" in label else 0.1 * expected
        tolerance = np.maximum(min_tolerance, 3 * np.hypot(actual_error, expected_error))
        assert (np.abs(actual - expected) < tolerance).all(), (actual, expected)
