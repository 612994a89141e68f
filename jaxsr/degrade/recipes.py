"""The standard degradations for deblurring, denoising, JPEG removal and super-resolution."""

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

from jax import Array
from pydantic import PositiveInt

from jaxsr.degrade.bicubic import Bicubic
from jaxsr.degrade.blur import Blur, KernelTypeWeights
from jaxsr.degrade.degradation import register
from jaxsr.degrade.jpeg import JPEG, Quality, Subsampling
from jaxsr.degrade.noise import GaussianNoise
from jaxsr.degrade.pipeline import Pipeline
from jaxsr.degrade.resizing import Resize, Shrink
from jaxsr.degrade.settings import (
    NonNegativeRange,
    PositiveRange,
    Probability,
    Range,
    ValidatedDataclass,
    limit_range,
)
from jaxsr.degrade.stage import Stage

_BD_KERNEL_SIZE = 7


@dataclass(frozen=True)
class Recipe(ValidatedDataclass, abc.ABC):
    """A degradation that builds a `Pipeline` from a few settings."""

    scale: PositiveInt

    def __post_init__(self) -> None:
        super().__post_init__()
        self.build_pipeline()  # The stages validate their own settings.

    @abc.abstractmethod
    def build_pipeline(self) -> Pipeline:
        """Returns the equivalent `Pipeline`, which you can inspect or modify."""

    @property
    def margin(self) -> int:
        """See `Degradation.margin`."""
        return self.build_pipeline().margin

    def __call__(self, key: Array, hr: Array) -> tuple[Array, Array]:
        """Returns `(lr, hr)` as `Degradation` specifies."""
        return self.build_pipeline()(key, hr)


@register
@dataclass(frozen=True)
class BD(Recipe):
    """Applies a 7x7 Gaussian blur, then decimates (Zhang et al., RDN, CVPR 2018).

    Decimation keeps the center of each `scale` x `scale` block. At an even scale, that is the mean
    of the four central pixels.

    Attributes:
        scale: the decimation factor.
        sigma: the standard deviation of the blur, in target pixels.
    """

    scale: PositiveInt = 3
    sigma: PositiveRange = 1.6

    def build_pipeline(self) -> Pipeline:
        blur = Blur(size=_BD_KERNEL_SIZE, sigma=self.sigma, edge="repeat")
        decimation = Resize(factor=1, of="input", mode=("bilinear",))
        blur_radius = _BD_KERNEL_SIZE // 2
        return Pipeline(self.scale, (blur, decimation), margin=math.ceil(blur_radius / self.scale))


@register
@dataclass(frozen=True)
class Denoising(Recipe):
    """Adds Gaussian noise.

    Attributes:
        scale: the factor of a bicubic downscaling before the noise.
        sigma: the standard deviation of the noise, in 8-bit values.
        grey: the probability that a sample has the same noise in all channels.
    """

    scale: PositiveInt = 1
    sigma: NonNegativeRange = 25.0
    grey: Probability = 0.0

    def build_pipeline(self) -> Pipeline:
        noise = GaussianNoise(self.sigma, self.grey)
        return _build_bicubic_pipeline(self.scale, lr_stages=[noise])


@register
@dataclass(frozen=True)
class DN(Denoising):
    """Downscales bicubically, then adds Gaussian noise (Zhang et al., RDN, CVPR 2018).

    It is `Denoising` with the paper's defaults.
    """

    scale: PositiveInt = 3
    sigma: NonNegativeRange = 30.0


@register
@dataclass(frozen=True)
class Deblurring(Recipe):
    """Blurs, by default with a motion kernel, then adds weak Gaussian noise.

    Attributes:
        scale: the factor of a bicubic downscaling between the blur and the noise.
        kind: see `Blur`.
        size: see `Blur`.
        sigma: see `Blur`.
        length: see `Blur`.
        noise: the standard deviation of the noise, in 8-bit values.
    """

    scale: PositiveInt = 1
    kind: KernelTypeWeights = field(default="motion", hash=False)
    size: PositiveInt = 21
    sigma: PositiveRange = (0.6, 3.0)
    length: Annotated[Range, limit_range(1)] | None = None
    noise: NonNegativeRange = (0.0, 2.0)

    def build_pipeline(self) -> Pipeline:
        blur = Blur(self.kind, self.size, self.sigma, length=self.length)
        noise = GaussianNoise(self.noise)
        return _build_bicubic_pipeline(
            self.scale, hr_stages=[blur], lr_stages=[noise], hr_filter_radius=self.size // 2
        )


@register
@dataclass(frozen=True)
class JPEGRemoval(Recipe):
    """Adds the compression artifacts of libjpeg.

    Attributes:
        scale: the factor of a bicubic downscaling before the compression.
        quality: from 1 to 100.
        subsampling: the chroma subsampling.
    """

    scale: PositiveInt = 1
    quality: Quality = (10.0, 90.0)
    subsampling: Subsampling = "4:2:0"

    def build_pipeline(self) -> Pipeline:
        compression = JPEG(self.quality, self.subsampling)
        return _build_bicubic_pipeline(self.scale, lr_stages=[compression])


def _build_bicubic_pipeline(
    scale: int,
    *,
    hr_stages: Sequence[Stage] = (),
    lr_stages: Sequence[Stage] = (),
    hr_filter_radius: int = 0,
) -> Pipeline:
    """Chains `hr_stages`, bicubic downscaling by `scale`, and `lr_stages`.

    `hr_filter_radius` is the total filter radius of `hr_stages`, in target pixels.
    """
    margin = math.ceil(hr_filter_radius / scale)
    if scale > 1:
        margin += Bicubic.margin
    return Pipeline(scale, (*hr_stages, Shrink(), *lr_stages), margin=margin)
