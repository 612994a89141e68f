"""The image file formats, and the limits of each."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxsr._utils.errors import UserError


class ImageFormat(NamedTuple):
    """A file format that jaxsr reads and writes.

    Attributes:
        name: the format's name in messages.
        encoder_options: the arguments of its libvips encoder. They preserve as much detail as
            the format allows.
        supports_alpha: whether it stores an alpha channel.
        supports_16_bit: whether it stores 16-bit samples.
        max_size: the largest height or width.
        max_pixel_count: the largest height times width.
    """

    name: str
    encoder_options: Mapping[str, Any]
    supports_alpha: bool = True
    supports_16_bit: bool = True
    max_size: int = 10_000_000
    max_pixel_count: float = math.inf


PNG = ImageFormat("PNG", {"compression": 2, "filter": "up"})
TIFF = ImageFormat("TIFF", {"compression": "deflate", "level": 1, "predictor": "horizontal"})
JPEG = ImageFormat(
    "JPEG",
    {"Q": 95, "subsample_mode": "off"},
    supports_alpha=False,
    supports_16_bit=False,
    max_size=65_500,
)
WEBP = ImageFormat("WebP", {"lossless": True, "effort": 0}, supports_16_bit=False, max_size=16_383)
BMP = ImageFormat("BMP", {}, supports_alpha=False, supports_16_bit=False, max_pixel_count=10**9)

IMAGE_FORMATS = {
    ".png": PNG,
    ".jpg": JPEG,
    ".jpeg": JPEG,
    ".jfif": JPEG,
    ".webp": WEBP,
    ".tif": TIFF,
    ".tiff": TIFF,
    ".bmp": BMP,
}
"""The supported formats, by lowercase file extension."""

UNSUPPORTED_IMAGE_SUFFIXES = (
    *(".gif", ".apng", ".heic", ".heif", ".avif", ".jxl", ".jp2", ".psd", ".exr", ".tga", ".ppm"),
    *(".pgm", ".dng", ".arw", ".cr2", ".cr3", ".nef", ".orf", ".raf", ".rw2"),
)
"""The extensions of other image formats, which are skipped in a directory."""

COMPARISON_SUFFIX = ".compare.png"
"""The suffix of the file that shows an output beside bicubic upscaling."""


def get_image_format(path: Path) -> ImageFormat:
    """Returns the format in which `path` is written, according to its extension.

    Raises:
        UserError: the extension is not in `IMAGE_FORMATS`.
    """
    suffix = path.suffix.lower()
    if suffix not in IMAGE_FORMATS:
        raise UserError(f"Cannot write {path}: end its name in one of {', '.join(IMAGE_FORMATS)}.")
    return IMAGE_FORMATS[suffix]


def check_format_limits(
    path: Path, size: tuple[int, ...], *, is_transparent: bool, is_16_bit: bool
) -> None:
    """Raises a `UserError` if the format of `path` cannot store an image.

    Args:
        path: the output file.
        size: the height and width of the image.
        is_transparent: whether any pixel is not opaque.
        is_16_bit: whether the samples have 16 bits.
    """
    image_format = get_image_format(path)
    height, width = size
    unsupported = []
    if is_transparent and not image_format.supports_alpha:
        unsupported.append("transparency")
    if is_16_bit and not image_format.supports_16_bit:
        unsupported.append("16 bits per sample")
    if max(size) > image_format.max_size or height * width > image_format.max_pixel_count:
        unsupported.append(f"{width}x{height} pixels")
    if unsupported:
        raise UserError(
            f"Cannot write {path}: {image_format.name} does not hold {' or '.join(unsupported)}. "
            "Choose PNG or TIFF."
        )
