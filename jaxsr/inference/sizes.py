"""Validating images, and the size of their results."""

import math

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from jaxsr._utils.errors import UserError

MAX_RESULT_PIXELS = 4_000_000_000
Size = tuple[int | None, int | None]

_PIL_MODES = ("L", "LA", "RGB", "RGBA", "I;16", "F")


def convert_to_array(image: ArrayLike) -> np.ndarray:
    """Returns `image` as an array, or raises a `UserError` if it cannot be upscaled."""
    if isinstance(image, Image.Image) and image.mode not in _PIL_MODES:
        raise UserError(f"Convert this image from mode {image.mode} first: image.convert('RGB').")
    array = np.asarray(image)
    if array.ndim < 2 or array.shape[2:] not in ((), (1,), (2,), (3,), (4,)) or not array.size:
        raise UserError(f"An image is (H, W), or (H, W, C) with 1 to 4 channels: {array.shape}.")
    if array.dtype not in (np.uint8, np.uint16) and array.dtype.kind != "f":
        raise UserError(f"An image is uint8, uint16 or floats in [0, 1], not {array.dtype}.")
    if array.dtype.kind == "f" and not np.abs(array).max() < 4:  # Noise may overshoot a little.
        raise UserError(
            f"A float image lies in [0, 1], but this one spans {array.min()} to {array.max()}."
        )
    return array


def check_scale_and_size(scale: float | None, size: Size | None) -> None:
    """Raises a `UserError` unless at most one of `scale` and `size` is given, and is valid."""
    if scale is not None and size is not None:
        raise UserError("Pass either `scale` or `size`, not both.")
    if scale is not None and not 0 < scale < math.inf:
        raise UserError(f"`scale` must be positive, not {scale}.")
    if size is None:
        return
    lengths = [length for length in size if length is not None]
    if len(size) != 2 or min(lengths, default=0) <= 0:
        raise UserError(
            f"`size` must be a positive (height, width); one may be None. It is {size}."
        )


def get_output_size(
    input_size: tuple[int, ...], scale: float, size: Size | None
) -> tuple[int, int]:
    """Returns `size`, with a None replaced to keep the aspect ratio, or `input_size` x `scale`."""
    input_height, input_width = input_size
    height, width = size or (None, None)
    if height is not None:
        scale = height / input_height
    elif width is not None:
        scale = width / input_width
    output_height = max(round(height or input_height * scale), 1)
    output_width = max(round(width or input_width * scale), 1)
    check_pixel_limit(output_height, output_width)
    return output_height, output_width


def check_pixel_limit(height: int, width: int) -> None:
    """Raises a `UserError` if a result of this size exceeds `MAX_RESULT_PIXELS`."""
    if height * width > MAX_RESULT_PIXELS:
        limit = MAX_RESULT_PIXELS // 10**6
        raise UserError(f"A result of {width}x{height} is over the limit of {limit} megapixels.")
