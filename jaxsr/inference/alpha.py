"""Upscaling images that have transparency. The network sees color and alpha separately."""

from collections.abc import Sequence

import numpy as np


def split_alpha(image: np.ndarray) -> list[np.ndarray]:
    """Returns the network's inputs for (H, W, C): the color, then any alpha that varies."""
    if not _has_alpha(image):
        return [image]
    color = fill_transparent_pixels(image)
    alpha = image[..., -1:]
    if alpha.min() == alpha.max():
        return [color]
    return [color, alpha]


def merge_alpha(image: np.ndarray, outputs: Sequence[np.ndarray], scale: int) -> np.ndarray:
    """Combines `outputs`, the network's outputs for `split_alpha(image)`, into one image."""
    if not _has_alpha(image):
        return outputs[0]
    from scipy import ndimage  # Slow to import, and most images have no alpha.

    height, width, channel_count = image.shape
    alpha = image[..., -1]
    sr = np.empty((height, scale, width, scale, channel_count), image.dtype)
    sr[..., :-1] = outputs[0].reshape(sr[..., :-1].shape)
    if len(outputs) == 1:
        sr[..., -1] = alpha[0, 0]
    else:
        # The network makes the outline as sharp as the color, but must add no texture or ringing.
        lower = ndimage.minimum_filter(alpha.astype(np.float32), 3).astype(alpha.dtype)
        upper = ndimage.maximum_filter(alpha.astype(np.float32), 3).astype(alpha.dtype)
        sr_alpha = outputs[1].reshape(sr.shape[:-1])
        sr_alpha.clip(lower[:, None, :, None], upper[:, None, :, None], out=sr[..., -1])
    return sr.reshape(height * scale, width * scale, channel_count)


def fill_transparent_pixels(image: np.ndarray) -> np.ndarray:
    """Returns the color channels of an (H, W, C) image whose last channel is alpha.

    The color of a fully transparent pixel is arbitrary, so it becomes the nearest visible one.
    """
    from scipy import ndimage

    color = image[..., :-1]
    is_transparent = image[..., -1] <= 0
    if is_transparent.all():
        return np.zeros_like(color)
    if not is_transparent.any():
        return color
    rows, columns = ndimage.distance_transform_edt(
        is_transparent, return_distances=False, return_indices=True
    )
    return color[rows, columns]


def _has_alpha(image: np.ndarray) -> bool:
    return image.shape[2] in (2, 4)
