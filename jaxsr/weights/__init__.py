"""Reading and writing weights: model files, PyTorch state dicts, ONNX graphs and downloads."""

from jaxsr.weights.checkpoint import read_tensors
from jaxsr.weights.discriminators import load_discriminator, save_discriminator
from jaxsr.weights.downloads import RUN_MODEL_FILE, locate
from jaxsr.weights.exporting import export_torch, to_state_dict
from jaxsr.weights.formats.base import StateDictView, TorchFormat
from jaxsr.weights.formats.registry import register_format
from jaxsr.weights.interpolation import interpolate
from jaxsr.weights.loading import load, load_with_notes
from jaxsr.weights.model_file import save
from jaxsr.weights.onnx_export import export_onnx
from jaxsr.weights.perceptual import load_lpips, load_vgg
from jaxsr.weights.published import BUNDLED_MODELS, PUBLISHED_MODELS
from jaxsr.weights.torch.converter import (
    CONV1X1_AS_LINEAR,
    CONV2D,
    IDENTITY,
    LINEAR,
    PER_CHANNEL,
    Transform,
)
from jaxsr.weights.verification import Verification, upstream_module, verify

__all__ = [
    "BUNDLED_MODELS",
    "CONV1X1_AS_LINEAR",
    "CONV2D",
    "IDENTITY",
    "LINEAR",
    "PER_CHANNEL",
    "PUBLISHED_MODELS",
    "RUN_MODEL_FILE",
    "StateDictView",
    "TorchFormat",
    "Transform",
    "Verification",
    "export_onnx",
    "export_torch",
    "interpolate",
    "load",
    "load_discriminator",
    "load_lpips",
    "load_vgg",
    "load_with_notes",
    "locate",
    "read_tensors",
    "register_format",
    "save",
    "save_discriminator",
    "to_state_dict",
    "upstream_module",
    "verify",
]
