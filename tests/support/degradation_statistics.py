"""Statistics that compare the output distributions of two random degradations."""

import numpy as np
from scipy import ndimage

PERCENTILES = (10, 50, 90)
_BOOTSTRAP_SAMPLE_COUNT = 500


def measure_distortion(lr: np.ndarray, clean_lr: np.ndarray) -> dict[str, np.ndarray]:
    """Returns each degraded image's PSNR and mean squared Laplacian.

    Args:
        lr: degraded images, (rounds, N, h, w, 3).
        clean_lr: the same images after bicubic downscaling only, (N, h, w, 3).

    Returns:
        A (rounds, N) array for each measure, by its label.
    """
    image_axes = (-3, -2, -1)
    laplacian = sum(ndimage.correlate1d(lr, [1, -2, 1], axis) for axis in (-3, -2))
    return {
        "PSNR, dB": -10 * np.log10(np.square(lr - clean_lr).mean(image_axes)),
        "High-frequency energy x 1000": 1000 * np.square(laplacian).mean(image_axes),
    }


def estimate_percentiles(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `PERCENTILES` of (rounds, N) values, and their bootstrap standard errors."""
    rng = np.random.default_rng(0)
    indices = rng.integers(len(values), size=(_BOOTSTRAP_SAMPLE_COUNT, *values.shape))
    resampled = np.take_along_axis(values[None], indices, axis=1)
    resampled = resampled.reshape(_BOOTSTRAP_SAMPLE_COUNT, -1)
    standard_errors = np.percentile(resampled, PERCENTILES, axis=1).std(axis=1)
    return np.percentile(values, PERCENTILES), standard_errors
