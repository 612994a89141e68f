"""Reads and writes image files, and converts their pixels."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxsr._utils.errors import UserError
from jaxsr._utils.files import open_atomic
from jaxsr.media import image_codecs
from jaxsr.media.formats import check_format_limits, get_image_format
from jaxsr.media.truncation import is_truncated


@dataclass(frozen=True)
class DecodedImage:
    """The pixels and the color profile of an image file.

    Attributes:
        pixels: (H, W, C) uint8 or uint16, with the EXIF orientation applied. C is 1 for grayscale
            and 3 for RGB, and one more with alpha, which is not premultiplied.
        icc_profile: the color profile of `pixels`, if the file has one.
    """

    pixels: np.ndarray
    icc_profile: bytes | None = None

    @property
    def is_grayscale(self) -> bool:
        """Whether the image has one color channel."""
        return self.pixels.shape[-1] < 3

    @property
    def color(self) -> np.ndarray:
        """The (H, W, 1) or (H, W, 3) pixels without alpha."""
        return remove_alpha(self.pixels)

    @property
    def alpha(self) -> np.ndarray:
        """The (H, W, 1) alpha channel, or an (H, W, 0) array if there is none."""
        return self.pixels[..., self.color.shape[-1] :]

    @property
    def rgb(self) -> np.ndarray:
        """The color channels as (H, W, 3) uint8."""
        return convert_pixels(self.color, 3, np.uint8)

    def check_writable(self, path: Path, size: tuple[int, ...]) -> None:
        """Raises a `UserError` if the format of `path` cannot store this image.

        Args:
            path: the output file.
            size: the height and width that the image will have when it is written.
        """
        max_value = get_max_value(self.pixels.dtype)
        is_transparent = bool(self.alpha.min(initial=max_value) < max_value)
        check_format_limits(path, size, is_transparent=is_transparent, is_16_bit=max_value > 255)


def read_image(path: str | os.PathLike[str]) -> DecodedImage:
    """Decodes an image file. The format is detected from the content, not from the extension.

    Args:
        path: the file.

    Returns:
        The image, at the bit depth of the file. CMYK and Lab are converted to sRGB.

    Raises:
        UserError: the file is missing, damaged, animated or too large.
    """
    path = Path(path)
    try:
        return DecodedImage(*image_codecs.decode_file(path))
    except image_codecs.DECODE_ERRORS as error:
        if is_truncated(path):
            raise UserError(f"Cannot read {path}: the file is truncated.") from None
        raise UserError(f"Cannot read {path}: {image_codecs.describe_error(error)}") from None


def read_pixels(path: str | os.PathLike[str]) -> np.ndarray:
    """Decodes an image file as `read_image` does, and discards alpha and the color profile.

    Args:
        path: the file.

    Returns:
        (H, W, 1) or (H, W, 3) uint8 or uint16.
    """
    return read_image(path).color


def write_image(path: str | os.PathLike[str], image: DecodedImage) -> None:
    """Encodes an image, and creates or replaces the file atomically.

    Args:
        path: the file. Its extension selects the format.
        image: the pixels and their color profile.

    Raises:
        UserError: the format cannot store the transparency, bit depth or size of `image`, or the
            file cannot be written.
    """
    path = Path(path)
    image_format = get_image_format(path)
    image.check_writable(path, image.pixels.shape[:2])
    pixels = image.pixels if image_format.supports_alpha else image.color
    try:
        with open_atomic(path) as temp_path:
            image_codecs.encode_file(temp_path, image_format, pixels, image.icc_profile)
    except image_codecs.ENCODE_ERRORS as error:
        raise UserError(f"Cannot write {path}: {image_codecs.describe_error(error)}") from None


def get_max_value(dtype: np.dtype | type) -> int:
    """Returns the value of white: 1 for a float type, and the maximum of an integer type."""
    if np.dtype(dtype).kind == "f":
        return 1
    return np.iinfo(dtype).max


def remove_alpha(pixels: np.ndarray) -> np.ndarray:
    """Returns a view of the one or three color channels of (H, W, C) `pixels`."""
    if pixels.shape[-1] < 3:
        return pixels[..., :1]
    return pixels[..., :3]


def convert_pixels(pixels: np.ndarray, channel_count: int, dtype: np.dtype | type) -> np.ndarray:
    """Converts the bit depth of `pixels`, and expands grayscale to color.

    Args:
        pixels: (..., C) uint8, uint16 or floats in [0, 1].
        channel_count: a single channel is repeated this many times. Channels are never removed.
        dtype: uint8 or uint16.

    Returns:
        (..., max(C, channel_count)) pixels of `dtype`.
    """
    if pixels.dtype != dtype:
        factor = np.float32(get_max_value(dtype) / get_max_value(pixels.dtype))
        pixels = np.rint(pixels * factor).astype(dtype)
    if pixels.shape[-1] < channel_count:
        return pixels.repeat(channel_count, axis=-1)
    return pixels
