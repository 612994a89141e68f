"""`ops.resize` for whole images, in NumPy: it compiles nothing, and works in bands of rows."""

import numpy as np

from jaxsr._utils.errors import UserError
from jaxsr.ops.crop import crop_to_multiple
from jaxsr.ops.resize import compute_bicubic_blocks


def resize_image(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resizes (H, W, C) to (height, width) in its own dtype. Floats are clipped to [0, 1]."""
    if image.shape[:2] == size:
        return image
    height, width = size
    channels = image.shape[2]
    compute_dtype = np.promote_types(image.dtype, np.float32)
    row_indices, row_weights = compute_bicubic_blocks(image.shape[0], height)
    column_indices, column_weights = compute_bicubic_blocks(image.shape[1], width)
    column_weights = column_weights.astype(compute_dtype)

    resized = np.empty((height, width, channels), image.dtype)
    top = 0
    for indices, weights in zip(row_indices, row_weights, strict=True):
        weights = weights[: height - top].astype(compute_dtype)
        band_height = len(weights)
        band = np.tensordot(weights, image[indices].astype(compute_dtype), 1)
        columns = _quantize(band, image.dtype).swapaxes(0, 1)
        windows = columns[column_indices].reshape(*column_indices.shape, -1)
        columns = (column_weights @ windows).reshape(-1, band_height, channels)[:width]
        resized[top : top + band_height] = _quantize(columns, image.dtype).swapaxes(0, 1)
        top += band_height
    if image.dtype.kind == "f":
        resized.clip(0, 1, out=resized)
    return resized


def downscale_image(hr: np.ndarray, scale: int) -> np.ndarray:
    """Returns the standard test input for `hr`, an (H, W, C) uint8 image."""
    cropped = np.asarray(crop_to_multiple(hr, scale))
    return resize_image(cropped, get_downscaled_size(hr, scale))


def get_downscaled_size(hr: np.ndarray, scale: int) -> tuple[int, int]:
    """Returns the (height, width) of `hr` divided by `scale`. Raises a `UserError` if one is 0."""
    height, width = hr.shape[:2]
    if min(height, width) < scale:
        raise UserError(f"{width}x{height} pixels is too small to shrink by {scale}.")
    return height // scale, width // scale


def _quantize(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "f":
        return values
    return np.floor(values + 0.5).clip(0, np.iinfo(dtype).max)
