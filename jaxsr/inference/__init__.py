"""Upscaling with a trained network."""

from jaxsr.inference.predictor import lower_forward
from jaxsr.inference.upscaling import Upscaler, upscale

__all__ = ["Upscaler", "lower_forward", "upscale"]
