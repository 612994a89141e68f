"""Image quality metrics, as JAX functions of arrays."""

from jaxsr.metrics.fidelity import psnr, ssim
from jaxsr.metrics.perceptual import lpips

__all__ = ["lpips", "psnr", "ssim"]
