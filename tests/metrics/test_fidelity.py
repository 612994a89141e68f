import numpy as np
import pytest
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from jaxsr import UserError, metrics
from tests.support.helpers import crop_photo

SSIM_OPTIONS = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": -1}


@pytest.mark.parametrize("y", [False, True])
def test_each_image_matches_scikit_image(y, rng):
    hr = np.stack([crop_photo(37, 52, seed) for seed in range(2)])
    noise = rng.normal(0, 1, hr.shape) * np.reshape([2, 20], (2, 1, 1, 1))
    sr = (hr + noise).clip(0, 255).astype(np.uint8)
    actual_psnr = metrics.psnr(sr, hr, y=y, crop=3)
    actual_ssim = metrics.ssim(sr, hr, y=y, crop=3)
    for index in range(2):
        images = [sr[index, 3:-3, 3:-3], hr[index, 3:-3, 3:-3]]
        if y:
            images = [rgb2ycbcr(image)[..., :1] for image in images]
        expected_psnr = peak_signal_noise_ratio(*images, data_range=255)
        expected_ssim = structural_similarity(*images, data_range=255, **SSIM_OPTIONS)
        assert actual_psnr[index] == pytest.approx(expected_psnr, 1e-5)
        assert actual_ssim[index] == pytest.approx(expected_ssim, abs=1e-5)


@pytest.mark.parametrize("y", [False, True])
def test_identical_images_have_perfect_scores(y):
    image = crop_photo(15, 13)
    assert metrics.psnr(image, image, y=y) == np.inf
    assert metrics.ssim(image, image, y=y) == pytest.approx(1)


def test_invalid_shapes_raise():
    with pytest.raises(UserError, match="equal"):
        metrics.psnr(crop_photo(12, 13), crop_photo(13, 12))
    with pytest.raises(UserError, match="at least 19"):
        metrics.ssim(crop_photo(18, 30), crop_photo(18, 30), crop=4)
