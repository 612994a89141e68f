"""PSNR and SSIM of NumPy images in float64, with bounded memory and no compilation."""

import statistics

import numpy as np

from jaxsr.metrics import fidelity
from jaxsr.metrics.fidelity import SSIM_WINDOW_SIZE
from jaxsr.ops import crop_border

_BAND_PIXELS = 2**19
_PEAK_BYTES_PER_BAND_PIXEL = 24 * 8  # The float64 planes that exist at the same time.


def compute_psnr_and_ssim(
    sr: np.ndarray, hr: np.ndarray, *, y: bool, crop: int
) -> tuple[float, float]:
    """Computes `metrics.psnr` and `metrics.ssim` of one image, a band of rows at a time.

    Args:
        sr: the (H, W, C) output: uint8, uint16 or floats in [0, 1].
        hr: the target, of the same shape.
        y, crop: as in `metrics.psnr`.

    Returns:
        The PSNR in dB, and the SSIM.
    """
    fidelity.check_shapes(sr.shape, hr.shape, min_size=SSIM_WINDOW_SIZE + 2 * crop)
    sr = crop_border(np.asarray(sr), crop)
    hr = crop_border(np.asarray(hr), crop)
    height, width, _ = hr.shape
    band_height = max(_BAND_PIXELS // width, SSIM_WINDOW_SIZE)
    overlap = SSIM_WINDOW_SIZE - 1  # The rows that a band's last windows read from the next band.
    mse = 0.0
    ssim = 0.0
    for top in range(0, height, band_height):
        rows = slice(top, top + band_height + overlap)
        sr_band = _convert_band(sr[rows], y)
        hr_band = _convert_band(hr[rows], y)

        row_count = min(band_height, height - top)
        band_mse = fidelity.compute_mse(sr_band[:row_count], hr_band[:row_count])
        mse += band_mse * (row_count / height)

        window_row_count = len(hr_band) - overlap
        if window_row_count > 0:
            band_ssim = _compute_ssim_per_channel(sr_band, hr_band)
            ssim += band_ssim * (window_row_count / (height - overlap))
    with np.errstate(divide="ignore"):
        return float(fidelity.convert_mse_to_psnr(mse)), ssim


def estimate_scoring_bytes(hr: np.ndarray) -> int:
    """Returns about the peak memory of `compute_psnr_and_ssim` for `hr`, both images included."""
    height, width, _ = hr.shape
    return 2 * hr.nbytes + _PEAK_BYTES_PER_BAND_PIXEL * min(height * width, _BAND_PIXELS)


def _convert_band(band: np.ndarray, y: bool) -> np.ndarray:
    """Returns the channels to score, as float64 in [0, 1]."""
    max_value = 1
    if band.dtype.kind == "u":
        max_value = np.iinfo(band.dtype).max
    return fidelity.select_channels(band / np.float64(max_value), y)


def _compute_ssim_per_channel(sr: np.ndarray, hr: np.ndarray) -> float:
    """Returns the mean SSIM. One channel at a time needs a third of the memory of RGB."""
    return statistics.fmean(
        fidelity.compute_ssim(sr[..., channel, None], hr[..., channel, None])
        for channel in range(hr.shape[-1])
    )
