"""The losses that need no network, against NumPy, SciPy and scikit-image."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from scipy.ndimage import gaussian_filter
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from jaxsr import UserError, losses
from tests.support.helpers import crop_photo


def compute_fft_loss(sr, hr):
    spectrum = np.fft.fft2(sr - hr, axes=(1, 2))
    return np.abs([spectrum.real, spectrum.imag]).mean()


def compute_ssim_loss(sr, hr):
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 1}
    scores = [
        structural_similarity(sr_image, hr_image, channel_axis=-1, **options)
        for sr_image, hr_image in zip(sr, hr, strict=True)
    ]
    return 1 - np.mean(scores)


def compute_color_loss(sr, hr):
    return np.abs(gaussian_filter(sr - hr, 3, radius=9, axes=(1, 2))[:, 9:-9, 9:-9]).mean()


REFERENCE_LOSSES = {
    "l1": lambda sr, hr: np.abs(sr - hr).mean(),
    "l2": lambda sr, hr: np.square(sr - hr).mean(),
    "charbonnier": lambda sr, hr: np.hypot(sr - hr, 1e-3).mean(),
    "psnr": lambda sr, hr: -np.mean(list(map(peak_signal_noise_ratio, hr, sr))),
    "ssim": compute_ssim_loss,
    "fft": compute_fft_loss,
    "total_variation": lambda sr, _: sum(np.abs(np.diff(sr, axis=a)).mean() for a in (1, 2)),
    "color": compute_color_loss,
}


@pytest.fixture
def image_pair(rng):
    hr = np.stack([crop_photo(23, 30, seed) for seed in range(2)]) / 255
    noise_stddevs = np.reshape([0.01, 0.1], (2, 1, 1, 1))
    sr = hr + rng.normal(size=hr.shape) * noise_stddevs
    return sr, hr


@pytest.mark.parametrize("name", REFERENCE_LOSSES)
def test_value_and_gradient_match_reference(name, image_pair, rng):
    sr, hr = image_pair
    reference_loss = REFERENCE_LOSSES[name]
    compute_value_and_grad = jax.jit(jax.value_and_grad(losses.LOSSES[name]))
    value, gradient = compute_value_and_grad(np.float32(sr), np.float32(hr))
    assert value == pytest.approx(reference_loss(sr, hr), rel=2e-5)
    perturbation = 1e-8 * (rng.normal(size=sr.shape) + np.sign(gradient))
    change = reference_loss(sr + perturbation, hr) - reference_loss(sr - perturbation, hr)
    assert 2 * np.vdot(gradient, perturbation) == pytest.approx(change, rel=1e-3)
    assert np.isfinite(compute_value_and_grad(np.float32(hr), np.float32(hr))[1]).all()


@pytest.mark.parametrize("name", sorted(REFERENCE_LOSSES.keys() - {"total_variation"}))
def test_unequal_shapes_raise(name, image_pair):
    sr, hr = image_pair
    with pytest.raises(ValueError, match="equal"):
        losses.LOSSES[name](sr, hr[:1])


@pytest.mark.parametrize("name", REFERENCE_LOSSES)
def test_losses_of_bfloat16_images_are_float32(name):
    sr = jax.ShapeDtypeStruct((2, 20, 21, 1), jnp.bfloat16)
    hr = jax.ShapeDtypeStruct(sr.shape, jnp.uint8)
    result = jax.eval_shape(losses.LOSSES[name], sr, hr)
    assert (result.shape, result.dtype) == ((), np.float32)


def test_image_smaller_than_the_window_raises(image_pair):
    with pytest.raises(UserError, match="at least 25"):
        losses.color(*image_pair, sigma=4)


def test_fft_does_not_gather_a_sharded_batch():
    sharding = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec("data"))
    batch = jax.ShapeDtypeStruct((8, 12, 16, 3), np.float32, sharding=sharding)
    hlo = jax.jit(jax.value_and_grad(losses.fft)).lower(batch, batch).compile().as_text()
    assert "all-reduce" in hlo
    assert "all-gather" not in hlo
