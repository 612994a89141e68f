"""Upscales public test files with the command, and checks them with OpenCV and Pillow."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

PNG_BIT_DEPTH_OFFSET = 24
PNG_COLOR_TYPE_OFFSET = 25
PNG_GRAY_ALPHA_COLOR_TYPE = 4


def upscale_x2_with_pillow(pixels):
    """Returns MATLAB's bicubic upscaling, which equals Pillow's once the edges are mirrored."""
    planes = np.pad(pixels, ((2, 2), (2, 2), (0, 0)), "symmetric").astype(np.float32).T
    size = 2 * planes.shape[2], 2 * planes.shape[1]
    sr_planes = [Image.fromarray(plane).resize(size, Image.Resampling.BICUBIC) for plane in planes]
    return np.array(sr_planes).T[4:-4, 4:-4]


def decode_image(path):
    """Returns upright (H, W, C) floats with 1 to 4 channels, and the dtype of the file."""
    content = path.read_bytes()
    with Image.open(path) as file:
        if file.format == "JPEG":
            return np.atleast_3d(ImageOps.exif_transpose(file)) / 255, np.uint8
        is_grayscale = file.mode in ("1", "L", "LA", "I;16")
        if file.format == "PNG" and content[PNG_COLOR_TYPE_OFFSET] == PNG_GRAY_ALPHA_COLOR_TYPE:
            is_grayscale = True  # At 16 bits, Pillow opens it as RGBA.
        has_transparent_value = file.mode in ("L", "I;16") and "transparency" in file.info
    stored = np.atleast_3d(cv2.imread(path, cv2.IMREAD_UNCHANGED))
    pixels = stored / np.iinfo(stored.dtype).max
    if has_transparent_value:  # OpenCV ignores it in a grayscale file, and Pillow may rescale it.
        max_value = 2 ** content[PNG_BIT_DEPTH_OFFSET] - 1
        transparent_value = int.from_bytes(content.split(b"tRNS")[1][:2]) / max_value
        return np.dstack([pixels, ~np.isclose(pixels, transparent_value, 0)]), stored.dtype
    channel_order = [0, 3] if is_grayscale else [2, 1, 0, 3]
    channels = [channel for channel in channel_order if channel < stored.shape[2]]
    return pixels[..., channels], stored.dtype


def repeat_pixels(image, scale):
    return image.repeat(scale, 0).repeat(scale, 1)


def compute_error(lr, sr, scale):
    """Returns the absolute difference between `sr` and the bicubic upscaling of `lr`."""
    expected = lr
    if scale > 1:
        expected = upscale_x2_with_pillow(lr).clip(0, 1)
    error = np.abs(sr - expected)
    has_alpha = lr.shape[2] in (2, 4)
    if has_alpha:
        alpha = lr[..., -1]
        min_alpha = repeat_pixels(cv2.erode(alpha, np.ones((3, 3))), scale)
        max_alpha = repeat_pixels(cv2.dilate(alpha, np.ones((3, 3))), scale)
        error[..., -1] = np.abs(sr[..., -1] - expected[..., -1].clip(min_alpha, max_alpha))
        has_visible_neighborhood = cv2.erode(alpha, np.ones((5, 5))) > 0
        error[..., :-1] *= repeat_pixels(has_visible_neighborhood, scale)[..., None]
    return error


@pytest.mark.parametrize(
    ("directory", "file_count", "scale"),
    [("formats/pngsuite", 161, 2), ("formats/exif", 8, 1), ("real_world", 9, 2)],
)
def test_size_channels_depth_and_content_match(cli, public_data, directory, file_count, scale):
    input_paths = sorted((public_data / directory).iterdir())
    assert len(input_paths) == file_count
    options = "--model", "bicubic", "--scale", scale, "--format", "png"
    cli("upscale", public_data / directory, "-o", "out", *options)
    for path in input_paths:
        lr, input_dtype = decode_image(path)
        sr, output_dtype = decode_image(Path("out", f"{path.stem}.png"))
        height, width, channel_count = lr.shape
        assert sr.shape == (scale * height, scale * width, channel_count), path
        assert output_dtype == input_dtype, path
        assert compute_error(lr, sr, scale).max() * np.iinfo(input_dtype).max < 0.55, path
