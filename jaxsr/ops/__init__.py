"""Pure array functions on channels-last images."""

from jaxsr.ops.color import replace_y, rgb_to_gray, rgb_to_y
from jaxsr.ops.conv import conv2d, conv_transpose2d
from jaxsr.ops.crop import crop_border, crop_to_multiple, pad_to_multiple
from jaxsr.ops.enlarge import enlarge
from jaxsr.ops.pixels import from_float, to_float
from jaxsr.ops.pool import average_pool
from jaxsr.ops.resize import resize
from jaxsr.ops.shuffle import pixel_shuffle, pixel_unshuffle

__all__ = [
    "average_pool",
    "conv2d",
    "conv_transpose2d",
    "crop_border",
    "crop_to_multiple",
    "enlarge",
    "from_float",
    "pad_to_multiple",
    "pixel_shuffle",
    "pixel_unshuffle",
    "replace_y",
    "resize",
    "rgb_to_gray",
    "rgb_to_y",
    "to_float",
]
