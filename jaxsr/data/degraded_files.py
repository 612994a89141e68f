"""Writes degraded copies of image files, and renders previews of a degradation."""

import contextlib
import os
import zlib
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from jaxsr._utils.errors import UserError, prefix_errors
from jaxsr.degrade import Degradation, degrade_image
from jaxsr.media import DecodedImage, read_image, write_image
from jaxsr.memory import convert_allocation_errors
from jaxsr.ops import from_float, to_float

_MAX_PREVIEW_ROWS = 6
_PREVIEW_SAMPLES_PER_ROW = 5
_PREVIEW_CROP_SIZE = 240
_PREVIEW_BORDER = 2


def degrade_file(
    degradation: Degradation, input_path: Path, output_path: Path, seed: int, name: str
) -> None:
    """Degrades one image file, and writes the result as 8-bit RGB.

    Args:
        degradation: the degradation to apply.
        input_path: the file to read.
        output_path: the file to write.
        seed: the random seed.
        name: the file's name within its dataset. The PRNG key depends only on `seed` and `name`,
            so adding files to a dataset changes no other output.
    """
    key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(os.fsencode(name)))
    with convert_allocation_errors(input_path):
        image = read_image(input_path)
        with prefix_errors(input_path):
            lr = degrade_image(degradation, key, image.rgb)
        icc_profile = None if image.is_grayscale else image.icc_profile
        write_image(output_path, DecodedImage(lr, icc_profile))


def render_preview(degradation: Degradation, paths: Sequence[Path], seed: int) -> np.ndarray:
    """Renders a grid with one row for each of the first readable images.

    A row shows the image's center crop, then several random degradations of it at the same size.

    Args:
        degradation: the degradation to show.
        paths: image files.
        seed: the random seed.

    Returns:
        (H, W, 3) uint8 pixels.
    """
    scale = degradation.scale
    crop_size = _PREVIEW_CROP_SIZE + -_PREVIEW_CROP_SIZE % scale
    hr = np.stack(_read_preview_crops(paths, crop_size))
    columns = [hr]
    for key in jax.random.split(jax.random.key(seed), _PREVIEW_SAMPLES_PER_ROW):
        lr, _ = degradation(key, to_float(hr))
        lr_pixels = np.asarray(from_float(lr, np.uint8))
        columns.append(lr_pixels.repeat(scale, axis=1).repeat(scale, axis=2))
    border = (_PREVIEW_BORDER, _PREVIEW_BORDER)
    cells = np.pad(columns, ((0, 0), (0, 0), border, border, (0, 0)), constant_values=255)
    return np.hstack([np.vstack(column) for column in cells])


def _read_preview_crops(paths: Sequence[Path], size: int) -> list[np.ndarray]:
    """Returns center crops of the first readable files. If none is, raises the first error."""
    crops = []
    for path in paths:
        with contextlib.suppress(UserError):
            crops.append(_read_center_crop(path, size))
        if len(crops) == _MAX_PREVIEW_ROWS:
            break
    return crops or [_read_center_crop(paths[0], size)]


def _read_center_crop(path: Path, size: int) -> np.ndarray:
    """Returns (size, size, 3) pixels. A smaller image is mirrored at the bottom and the right."""
    image = read_image(path).rgb
    top = max(image.shape[0] - size, 0) // 2
    left = max(image.shape[1] - size, 0) // 2
    crop = image[top : top + size, left : left + size]
    padding = ((0, size - crop.shape[0]), (0, size - crop.shape[1]), (0, 0))
    return np.pad(crop, padding, "symmetric")
