"""The second-order degradation of Wang et al., "Real-ESRGAN", ICCV Workshops 2021."""

import math
from dataclasses import dataclass
from typing import ClassVar

from pydantic import PositiveInt

from jaxsr.degrade.blur import Blur, UnsharpMask
from jaxsr.degrade.degradation import register
from jaxsr.degrade.jpeg import JPEG, Codec, Quality
from jaxsr.degrade.noise import GaussianNoise, PoissonNoise
from jaxsr.degrade.pipeline import Pipeline
from jaxsr.degrade.recipes import Recipe
from jaxsr.degrade.resizing import Factor, Resize
from jaxsr.degrade.settings import NonNegativeRange, PositiveRange
from jaxsr.degrade.stage import OneOf, Sometimes, Stage

# 10% of the kernels are sinc filters. The other 90% are divided in the published percentages.
_KERNEL_TYPE_WEIGHTS = {
    "gaussian": 0.9 * 45,
    "gaussian_anisotropic": 0.9 * 25,
    "generalized": 0.9 * 12,
    "generalized_anisotropic": 0.9 * 3,
    "plateau": 0.9 * 12,
    "plateau_anisotropic": 0.9 * 3,
    "sinc": 10.0,
}
_KERNEL_SIZE_RANGE = (7, 21)
_GRAY_NOISE_PROBABILITY = 0.4
_MARGIN_IN_TARGET_PIXELS = 32


@register
@dataclass(frozen=True)
class RealESRGAN(Recipe):
    """Applies two rounds of blur, resize, noise and JPEG compression, and a sinc filter.

    The defaults are the published ones. The original samples sizes and stage orders once for each
    batch, and mixes batches in a queue. Here they are sampled for each image. The settings whose
    names end in 2 are those of the second round.

    Attributes:
        scale: the ratio of the target's size to the input's.
        sharpen_target: whether the target is the sharpened image, as in Real-ESRNet's training.
        sharpen: whether the input is created from the sharpened image.
        blur_sigma: the standard deviation of the blur kernels, in pixels.
        resize: the factor on the target's size or, in the second round, on the input's size.
        noise_sigma: the standard deviation of the Gaussian noise, in 8-bit values.
        poisson: the strength of the Poisson noise, which replaces it in half of the samples.
        quality: the JPEG quality.
        codec: see `JPEG`.
    """

    scale: PositiveInt = 4
    sharpen_target: bool = False
    sharpen: bool = True
    blur_sigma: PositiveRange = (0.2, 3.0)
    blur_sigma2: PositiveRange = (0.2, 1.5)
    resize: Factor = (0.15, 1.5)
    resize2: Factor = (0.3, 1.2)
    noise_sigma: NonNegativeRange = (1.0, 30.0)
    noise_sigma2: NonNegativeRange = (1.0, 25.0)
    poisson: NonNegativeRange = (0.05, 3.0)
    poisson2: NonNegativeRange = (0.05, 2.5)
    quality: Quality = (30.0, 95.0)
    quality2: Quality = (30.0, 95.0)
    codec: Codec = "diffjpeg"

    # Each size takes seconds to compile, so `degrade_image` pads images to multiples of this.
    size_step: ClassVar[int] = 256

    def build_pipeline(self) -> Pipeline:
        target_stages: tuple[Stage, ...] = ()
        input_sharpening: tuple[Stage, ...] = ()
        if self.sharpen_target:
            target_stages = (UnsharpMask(),)
        elif self.sharpen:
            input_sharpening = (UnsharpMask(),)

        first_round = (
            Blur(_KERNEL_TYPE_WEIGHTS, _KERNEL_SIZE_RANGE, self.blur_sigma),
            Resize(self.resize, down_up=(0.7, 0.2)),
            _build_noise_stage(self.noise_sigma, self.poisson),
            JPEG(self.quality, codec=self.codec),
        )
        second_round = (
            Sometimes(0.8, Blur(_KERNEL_TYPE_WEIGHTS, _KERNEL_SIZE_RANGE, self.blur_sigma2)),
            Resize(self.resize2, of="input", down_up=(0.4, 0.3)),
            _build_noise_stage(self.noise_sigma2, self.poisson2),
        )

        # The second compression runs either after or before the final resize and sinc filter.
        sinc_filter = Blur("sinc", _KERNEL_SIZE_RANGE, cutoff=(math.pi / 3, math.pi))
        final_resize = (Resize(of="input"), Sometimes(0.8, sinc_filter))
        compression = JPEG(self.quality2, codec=self.codec)
        final_stage = OneOf(((final_resize, compression), (compression, final_resize)))

        stages = (input_sharpening, first_round, second_round, final_stage)
        margin = math.ceil(_MARGIN_IN_TARGET_PIXELS / self.scale)
        return Pipeline(self.scale, stages, target_stages, margin)


def _build_noise_stage(sigma: NonNegativeRange, poisson_strength: NonNegativeRange) -> Stage:
    gaussian_noise = GaussianNoise(sigma, _GRAY_NOISE_PROBABILITY)
    poisson_noise = PoissonNoise(poisson_strength, _GRAY_NOISE_PROBABILITY)
    return OneOf((gaussian_noise, poisson_noise))
