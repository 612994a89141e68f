"""Degradations: pure functions that create training pairs and compile into the train step."""

from jaxsr.degrade import kernels
from jaxsr.degrade.augmentation import augment
from jaxsr.degrade.bicubic import Bicubic, MixedBicubic
from jaxsr.degrade.blur import Blur, UnsharpMask, unsharp_mask
from jaxsr.degrade.degradation import DEGRADATIONS, Degradation, build_degradation, register
from jaxsr.degrade.jpeg import JPEG
from jaxsr.degrade.noise import GaussianNoise, PoissonNoise
from jaxsr.degrade.padded_image import PaddedImage
from jaxsr.degrade.pipeline import Pipeline
from jaxsr.degrade.real_esrgan import RealESRGAN
from jaxsr.degrade.recipes import BD, DN, Deblurring, Denoising, JPEGRemoval
from jaxsr.degrade.resizing import Resize, Shrink
from jaxsr.degrade.stage import OneOf, Sometimes, Stage, register_stage
from jaxsr.degrade.whole_image import degrade_image

__all__ = [
    "BD",
    "DEGRADATIONS",
    "DN",
    "JPEG",
    "Bicubic",
    "Blur",
    "Deblurring",
    "Degradation",
    "Denoising",
    "GaussianNoise",
    "JPEGRemoval",
    "MixedBicubic",
    "OneOf",
    "PaddedImage",
    "Pipeline",
    "PoissonNoise",
    "RealESRGAN",
    "Resize",
    "Shrink",
    "Sometimes",
    "Stage",
    "UnsharpMask",
    "augment",
    "build_degradation",
    "degrade_image",
    "kernels",
    "register",
    "register_stage",
    "unsharp_mask",
]
