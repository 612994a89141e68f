"""Decodes and encodes image files: BMP with Pillow, and every other format with libvips."""

import contextlib
import os
import re
import struct
import threading
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyvips
from PIL import BmpImagePlugin, Image

from jaxsr.media import headers
from jaxsr.media.formats import BMP, TIFF, WEBP, ImageFormat
from jaxsr.memory import check_host_memory

PixelsAndProfile = tuple[np.ndarray, bytes | None]

DECODE_ERRORS = (pyvips.Error, OSError, SyntaxError, ValueError, struct.error)
ENCODE_ERRORS = (pyvips.Error, OSError)

_MAX_PIXEL_COUNT = 500_000_000
_MAX_CLASSIC_TIFF_BYTES = 2**31
_ICC_PROFILE_FIELD = "icc-profile-data"
_PIXELS_PER_MM = 96 / 25.4  # 96 DPI, which programs assume for a file without a resolution.
_JPEG_DATA_LOSS_WARNING = re.compile("premature end|bad Huffman code|instead of RST", re.IGNORECASE)

_MAX_CONCURRENT_DECODERS = os.cpu_count() or 1
_decoder_semaphore = threading.Semaphore(_MAX_CONCURRENT_DECODERS)
_decoder_start_lock = threading.Lock()  # While it is held, no other decoder can start.

pyvips.cache_set_max(0)  # By default, libvips keeps the last hundred images in memory.


def decode_file(path: Path) -> PixelsAndProfile:
    """Returns the (H, W, C) pixels and the ICC profile of a file, or raises `DECODE_ERRORS`."""
    with path.open("rb") as file:
        signature = file.read(2)
    if signature == b"BM":
        return _decode_bmp(path)
    return _decode_thread_safely(path)


def encode_file(
    path: Path, image_format: ImageFormat, pixels: np.ndarray, icc_profile: bytes | None
) -> None:
    """Writes (H, W, C) `pixels`, which `image_format` must support, or raises `ENCODE_ERRORS`."""
    image = _wrap_as_vips_image(pixels)
    # WebP stores grayscale as RGB, for which a grayscale profile is invalid. BMP stores no profile.
    if image.bands < 3 and image_format in (WEBP, BMP):
        icc_profile = None
    if icc_profile:
        image.set_type(pyvips.GValue.blob_type, _ICC_PROFILE_FIELD, icc_profile)
    if image_format is BMP:
        if icc_profile:
            image = _convert_to_srgb(image)  # Viewers assume sRGB.
        Image.fromarray(image.numpy()).save(path, "BMP")
        return
    options = dict(image_format.encoder_options)
    if image_format is TIFF:
        options["bigtiff"] = pixels.nbytes > _MAX_CLASSIC_TIFF_BYTES
    save = getattr(image, f"{image_format.name.lower()}save")
    save(os.fsencode(path), keep="icc", **options)


def describe_error(error: Exception) -> str:
    """Returns the cause of `error`, without the path or the call stack that libraries add."""
    if isinstance(error, pyvips.Error):
        message = error.detail or error.message
        return message.strip().partition("\n")[0]
    return getattr(error, "strerror", None) or str(error)


def _decode_thread_safely(path: Path) -> PixelsAndProfile:
    """Decodes concurrently with other threads, and after a failure retries exclusively.

    libvips has one error buffer per process, so only an exclusive decoder's error is reliable.
    """
    with _decoder_start_lock:
        _decoder_semaphore.acquire()
    try:
        return _decode_with_vips(path, jpeg_fail_on="warning")
    except (pyvips.Error, ValueError):
        pass
    finally:
        _decoder_semaphore.release()
    with _decoder_start_lock, contextlib.ExitStack() as stack:
        for _ in range(_MAX_CONCURRENT_DECODERS):
            stack.enter_context(_decoder_semaphore)
        return _decode_ignoring_harmless_warnings(path)


def _decode_ignoring_harmless_warnings(path: Path) -> PixelsAndProfile:
    """Fails on a libjpeg warning only if it reports missing image data."""
    try:
        return _decode_with_vips(path, jpeg_fail_on="warning")
    except pyvips.Error as error:
        if _JPEG_DATA_LOSS_WARNING.search(str(error)):
            raise
    return _decode_with_vips(path, jpeg_fail_on="error")


def _decode_with_vips(path: Path, jpeg_fail_on: Literal["warning", "error"]) -> PixelsAndProfile:
    image = _open_single_frame(path, jpeg_fail_on)
    _check_pixel_count(image.width, image.height)
    if image.interpretation == "cmyk":
        image = _convert_to_srgb(image)
    elif image.interpretation == "labs":
        image = image.colourspace("rgb16")
    elif image.interpretation in ("lab", "labq"):
        image = image.colourspace("srgb")
    if image.format not in ("uchar", "ushort") or image.bands > 4:
        raise ValueError(
            f"it has {image.bands} channels of type {image.format}. "
            "Save it as grayscale or RGB with 8 or 16 bits."
        )
    bytes_per_sample = 2 if image.format == "ushort" else 1
    _check_decoding_memory(image.width * image.height * image.bands * bytes_per_sample)
    pixels = np.atleast_3d(image.autorot().numpy())
    return pixels, _read_icc_profile(image)


def _open_single_frame(path: Path, jpeg_fail_on: str) -> pyvips.Image:
    """Opens the only frame or page of a file, without decoding its pixels."""
    try:
        loader_name = _open_with_vips(path).get("vips-loader")
    except pyvips.Error as error:
        cause = describe_error(error)
        raise ValueError(f"it is empty, damaged or not an image ({cause}).") from None
    format_name = loader_name.partition("load")[0]
    if format_name == "tiff":
        page = headers.find_main_tiff_page(path)
        # `unlimited` lifts the limit on a strip's bytes. `_check_pixel_count` bounds the memory.
        image = _open_with_vips(path, fail_on="error", page=page.page_index, unlimited=True)
        if page.unused_channel_count:
            return image[: image.bands - page.unused_channel_count]
        return image
    fail_on = jpeg_fail_on if format_name == "jpeg" else "error"
    image = _open_with_vips(path, fail_on=fail_on)
    if format_name == "png":
        headers.check_single_frame(headers.count_png_frames(path))
    else:
        headers.check_single_frame(image.get_n_pages())
    return image


def _open_with_vips(path: Path, **options: Any) -> pyvips.Image:
    source = pyvips.Source.new_from_file(os.fsencode(path))
    return pyvips.Image.new_from_source(source, "", memory=True, **options)


def _read_icc_profile(image: pyvips.Image) -> bytes | None:
    """Returns the profile without the padding that some cameras add, or None if it is truncated."""
    if not image.get_typeof(_ICC_PROFILE_FIELD):
        return None
    profile = image.get(_ICC_PROFILE_FIELD)
    declared_byte_count = int.from_bytes(profile[:4])
    if not 0 < declared_byte_count <= len(profile):
        return None
    return profile[:declared_byte_count]


def _decode_bmp(path: Path) -> PixelsAndProfile:
    with BmpImagePlugin.BmpImageFile(path) as file:
        _check_pixel_count(file.width, file.height)
        _check_decoding_memory(file.width * file.height * 4)
        mode = {"1": "L", "P": "RGB"}.get(file.mode, file.mode)
        return np.atleast_3d(np.asarray(file.convert(mode))), None


def _check_pixel_count(width: int, height: int) -> None:
    if width * height > _MAX_PIXEL_COUNT:
        max_megapixels = _MAX_PIXEL_COUNT // 10**6
        raise ValueError(f"{width}x{height} is over the limit of {max_megapixels} megapixels.")


def _check_decoding_memory(image_bytes: int) -> None:
    """Checks that two copies of the pixels fit in memory: the decoder's and NumPy's."""
    check_host_memory(2 * image_bytes, "decoding it")


def _convert_to_srgb(image: pyvips.Image) -> pyvips.Image:
    """Converts from the embedded profile or, without one, from libvips' default for the space."""
    return image.icc_transform(
        "srgb",
        embedded=True,
        input_profile=image.interpretation,
        black_point_compensation=True,
        depth=16 if image.format == "ushort" else 8,
    )


def _wrap_as_vips_image(pixels: np.ndarray) -> pyvips.Image:
    """Wraps (H, W, C) `pixels`, which may fill most of the memory, without a copy if contiguous."""
    height, width, channel_count = pixels.shape
    is_grayscale = channel_count < 3
    if pixels.dtype == np.uint16:
        band_format = "ushort"
        interpretation = "grey16" if is_grayscale else "rgb16"
    else:
        band_format = "uchar"
        interpretation = "b-w" if is_grayscale else "srgb"
    buffer = np.ascontiguousarray(pixels).data
    image = pyvips.Image.new_from_memory(buffer, width, height, channel_count, band_format)
    return image.copy(interpretation=interpretation, xres=_PIXELS_PER_MM, yres=_PIXELS_PER_MM)
