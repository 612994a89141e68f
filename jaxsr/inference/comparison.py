"""Drawing images side by side with captions, to compare a model's output with a baseline."""

from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw

from jaxsr.inference.alpha import fill_transparent_pixels
from jaxsr.media.images import DecodedImage, convert_pixels
from jaxsr.ops.host_resize import resize_image

_MAX_PANEL_SIZE = 1024
_CAPTION_HEIGHT = 28
_MIN_CAPTION_WIDTH = 72
_MARGIN = 2
_CHECKER_SIZE = 8


def draw_comparison(lr: DecodedImage, sr: DecodedImage) -> DecodedImage:
    """Draws the bicubic upscaling of `lr` beside the model's output `sr`, at the size of `sr`."""
    lr_pixels = lr.pixels
    if lr.alpha.size:
        lr_pixels = np.dstack([fill_transparent_pixels(lr_pixels), lr.alpha])
    height, width, _ = sr.pixels.shape
    bicubic = resize_image(lr_pixels, (height, width))
    rgb = draw_panels({"bicubic": bicubic, "model": sr.pixels}, _MAX_PANEL_SIZE)
    if sr.is_grayscale:  # Its profile does not apply to RGB.
        return DecodedImage(rgb)
    return DecodedImage(rgb, sr.icc_profile)


def draw_panels(images_by_caption: Mapping[str, np.ndarray], max_size: int) -> np.ndarray:
    """Draws images in a row, each under its caption.

    Args:
        images_by_caption: (H, W, C) uint8 or uint16 images of one size, with 1 to 4 channels.
        max_size: images with a larger height or width are cropped to their center.

    Returns:
        An RGB uint8 image.
    """
    panels = []
    for caption, pixels in images_by_caption.items():
        image = DecodedImage(crop_center(pixels, max_size))
        panels.append(add_caption(_composite_over_checkerboard(image), caption))
    return np.hstack(panels)


def crop_center(image: np.ndarray, max_size: int) -> np.ndarray:
    """Returns at most `max_size` of the central rows and columns of an (H, W, C) image."""
    height, width = image.shape[:2]
    top = max(height - max_size, 0) // 2
    left = max(width - max_size, 0) // 2
    return image[top : top + max_size, left : left + max_size]


def add_caption(rgb: np.ndarray, caption: str) -> np.ndarray:
    """Returns an (H, W, 3) uint8 image with a white margin, and `caption` above it."""
    right_margin = max(_MIN_CAPTION_WIDTH - rgb.shape[1], _MARGIN)
    padding = ((_CAPTION_HEIGHT, _MARGIN), (_MARGIN, right_margin), (0, 0))
    panel = Image.fromarray(np.pad(rgb, padding, constant_values=255))
    ImageDraw.Draw(panel).text((6, 4), caption, fill="black", font_size=16)
    return np.asarray(panel)


def _composite_over_checkerboard(image: DecodedImage) -> np.ndarray:
    """Returns `image` as RGB uint8, with a gray and white checkerboard behind any transparency."""
    if not image.alpha.size:
        return image.rgb
    opacity = convert_pixels(image.alpha, 1, np.uint8) / 255
    is_gray = (np.indices(opacity.shape) // _CHECKER_SIZE).sum(0) % 2
    checkerboard = np.where(is_gray, 204, 255)
    return np.rint(image.rgb * opacity + checkerboard * (1 - opacity)).astype(np.uint8)
