"""Resizing, pixel shuffling and metrics against BasicSR and PyTorch."""

import numpy as np
import pytest

from jaxsr import ops
from jaxsr.evaluation import Protocol
from tests.support.helpers import crop_photo
from tests.support.upstream_networks import apply_torch_nhwc


@pytest.mark.parametrize("scale", [1 / 4, 1 / 3, 2, 3])
def test_resize_matches_basicsr(scale):
    from basicsr.utils.matlab_functions import imresize

    image = crop_photo(36, 60).astype(np.float32) / 255
    expected = imresize(image, scale)
    np.testing.assert_allclose(ops.resize(image, expected.shape[:2]), expected, atol=1e-5)


def test_pixel_shuffle_matches_pytorch(torch, rng):
    x = rng.random((2, 3, 5, 18), np.float32)
    expected = apply_torch_nhwc(torch.nn.PixelShuffle(3), x)
    np.testing.assert_array_equal(ops.pixel_shuffle(x, 3), expected)


@pytest.mark.parametrize("y", [False, True])
def test_psnr_and_ssim_match_basicsr(y):
    from basicsr.metrics import calculate_psnr, calculate_ssim

    hr = crop_photo(41, 57)
    sr = np.roll(hr, 1, axis=1)
    bgr_pair = sr[..., ::-1], hr[..., ::-1]
    expected_psnr = calculate_psnr(*bgr_pair, crop_border=4, test_y_channel=y)
    expected_ssim = calculate_ssim(*bgr_pair, crop_border=4, test_y_channel=y)
    score = Protocol(scale=4, crop=4, y=y).score(sr, hr)
    np.testing.assert_allclose([score.psnr, score.ssim], [expected_psnr, expected_ssim], atol=1e-4)
