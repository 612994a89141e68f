"""Training losses: functions of `(sr, hr)` that return a mean over the batch, in float32."""

from jaxsr.losses.adversarial import GANLossType, gan, gan_discriminator, gan_generator
from jaxsr.losses.perceptual import lpips, vgg
from jaxsr.losses.pixel import charbonnier, l1, l2, psnr
from jaxsr.losses.registry import LOSSES, register
from jaxsr.losses.structural import color, fft, ssim, total_variation

__all__ = [
    "LOSSES",
    "GANLossType",
    "charbonnier",
    "color",
    "fft",
    "gan",
    "gan_discriminator",
    "gan_generator",
    "l1",
    "l2",
    "lpips",
    "psnr",
    "register",
    "ssim",
    "total_variation",
    "vgg",
]
