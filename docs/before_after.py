"""Draws the README's image: python docs/before_after.py"""

from pathlib import Path

import numpy as np

import jaxsr
from jaxsr.data import BUILT_IN_PHOTOS, DecodedImage, read_image, write_image
from jaxsr.inference.comparison import add_caption
from jaxsr.ops.host_resize import downscale_image

small = downscale_image(read_image(BUILT_IN_PHOTOS / "val" / "coffee.png").rgb, 4)[:84, 28:128]
models = {"bicubic": jaxsr.models.Bicubic(4), "jaxsr upscale": jaxsr.load("mini-photo")}
panels = [add_caption(jaxsr.upscale(model, small), name) for name, model in models.items()]
write_image(Path(__file__).with_name("before-after.jpg"), DecodedImage(np.hstack(panels)))
