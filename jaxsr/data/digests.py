"""Hashes of image content that do not depend on the file's name or lossless format."""

import hashlib
from collections.abc import Iterable

import numpy as np

from jaxsr._utils.files import hash_text

_UINT8_TO_UINT16 = 257
_SAMPLE_STRIDE = 16


def compute_pixel_digest(pixels: np.ndarray) -> str:
    """Hashes (H, W, C) uint8, uint16 or float pixels.

    Grayscale stored as RGB hashes as one channel, and 8-bit values stored as uint16 or floats
    hash as uint8.
    """
    if pixels.dtype.kind == "f":
        pixels = np.rint(pixels.astype(np.float32) * 65535).astype(np.uint16)
    # For most images, a strided sample fails each test without a pass over all pixels.
    sample = pixels[::_SAMPLE_STRIDE, ::_SAMPLE_STRIDE]
    if _has_equal_channels(sample) and _has_equal_channels(pixels):
        pixels = pixels[..., :1]
    if _is_widened_uint8(sample) and _is_widened_uint8(pixels):
        pixels = (pixels // _UINT8_TO_UINT16).astype(np.uint8)
    content_hash = hashlib.sha256(f"{pixels.shape} {pixels.dtype}".encode())
    content_hash.update(np.ascontiguousarray(pixels).data)
    return content_hash.hexdigest()[:32]


def combine_digests(digests: Iterable[str]) -> str:
    """Hashes a sequence of digests. The result depends on their order."""
    return hash_text(" ".join(digests))


def _has_equal_channels(pixels: np.ndarray) -> bool:
    return bool((pixels[..., 1:] == pixels[..., :1]).all())


def _is_widened_uint8(pixels: np.ndarray) -> bool:
    return pixels.dtype == np.uint16 and not (pixels % _UINT8_TO_UINT16).any()
