import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from jaxsr.metrics import host
from tests.support.helpers import crop_photo

HR = crop_photo(34, 38)


@given(st.integers(15, 70), st.integers(15, 30), st.integers(1, 600))
def test_scores_in_bands_equal_scikit_image(monkeypatch, height, width, band_pixels):
    monkeypatch.setattr(host, "_BAND_PIXELS", band_pixels)
    hr = HR.repeat(3, 0)[:height, :width]
    sr = np.roll(hr, 1, 1)
    psnr, ssim = host.compute_psnr_and_ssim(sr, hr, y=False, crop=2)
    images = hr[2:-2, 2:-2], sr[2:-2, 2:-2]
    window = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": -1}
    assert psnr == pytest.approx(peak_signal_noise_ratio(*images), abs=1e-9)
    assert ssim == pytest.approx(structural_similarity(*images, **window), abs=1e-9)


def test_scoring_needs_less_memory_than_one_float_copy(monkeypatch, rng):
    monkeypatch.setattr(host, "_BAND_PIXELS", 2**12)
    sr, hr = rng.integers(256, size=(2, 2000, 100, 3), dtype=np.uint8)
    host.compute_psnr_and_ssim(HR, HR, y=True, crop=2)  # It imports SciPy.
    tracemalloc.start()
    host.compute_psnr_and_ssim(sr, hr, y=True, crop=2)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 4 * hr.size
