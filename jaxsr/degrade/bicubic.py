"""Bicubic downscaling, the degradation that papers call "BI"."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import Field, PositiveInt

from jaxsr.degrade.degradation import compute_lr_size, register
from jaxsr.ops import enlarge, from_float, pad_to_multiple, resize, to_float


@register
@dataclass(frozen=True)
class Bicubic:
    """Downscales as MATLAB does on 8-bit images, so inputs equal those of the published datasets.

    >>> lr, hr = Bicubic(scale=4)(None, jnp.zeros((2, 16, 24, 3)))
    >>> lr.shape
    (2, 4, 6, 3)

    Attributes:
        scale: the downscaling factor.
    """

    scale: int = 4
    margin: ClassVar[int] = 2

    def __call__(self, key: Array | None, hr: Array) -> tuple[Array, Array]:
        """Returns `(lr, hr)` as `Degradation` specifies. `key` is unused."""
        hr = to_float(hr)
        lr = resize_as_uint8(hr, compute_lr_size(hr, self.scale))
        return lr, hr


register(Bicubic, "BI")


@register
@dataclass(frozen=True)
class MixedBicubic:
    """Downscales each sample by a random factor, then upscales it to its original size.

    This is VDSR's training recipe. It suits the networks that run at any scale: VDSR and SRCNN.

    Attributes:
        scales: the factors, which are equally probable.
    """

    scales: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (2, 3, 4)
    scale: ClassVar[int] = 1

    @property
    def margin(self) -> int:
        """See `Degradation.margin`."""
        return 2 * Bicubic.margin * max(self.scales)

    def __call__(self, key: Array, hr: Array) -> tuple[Array, Array]:
        """Returns `(lr, hr)` as `Degradation` specifies. Both have the shape of `hr`."""
        hr = to_float(hr)
        batch_size, height, width = hr.shape[:3]
        candidates = []
        for scale in self.scales:
            downscaled, _ = Bicubic(scale)(None, pad_to_multiple(hr, scale, "symmetric"))
            upscaled = enlarge(downscaled, scale, "bicubic")
            candidates.append(upscaled[:, :height, :width])
        selected_indices = jax.random.randint(key, (batch_size, 1, 1, 1), 0, len(candidates))
        masks = [selected_indices == index for index in range(len(candidates))]
        return jnp.select(masks, candidates), hr


@partial(jax.jit, static_argnames="size")  # Eager calls then round as compiled ones do.
def resize_as_uint8(images: Array, size: tuple[int, int]) -> Array:
    """Quantizes (..., H, W, C) floats to uint8, resizes them to `size`, and returns floats."""
    return to_float(resize(from_float(images, jnp.uint8), size))
