"""Finds, reads and writes image files."""

from jaxsr.media.discovery import find_images
from jaxsr.media.images import DecodedImage, read_image, read_pixels, write_image

__all__ = ["DecodedImage", "find_images", "read_image", "read_pixels", "write_image"]
