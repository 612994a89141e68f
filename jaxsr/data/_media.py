"""The names of `jaxsr.media` that `jaxsr.data` also exports. Its stub can only name submodules."""

from jaxsr.media import DecodedImage, find_images, read_image, write_image

__all__ = ["DecodedImage", "find_images", "read_image", "write_image"]
