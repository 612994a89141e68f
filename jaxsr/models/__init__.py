"""The networks. Constructor defaults are the published configurations."""

from jaxsr.layers.base import get_receptive_radius
from jaxsr.models.bicubic import Bicubic
from jaxsr.models.can import CAN
from jaxsr.models.cost import ModelSummary, count_flops, count_parameters, summarize_model
from jaxsr.models.discriminator import DISCRIMINATORS, Discriminator, register_discriminator
from jaxsr.models.edsr import EDSR
from jaxsr.models.generator import Generator, apply_model, get_image_channels, set_compute_dtype
from jaxsr.models.lpips import LPIPS
from jaxsr.models.minisr import MiniSR
from jaxsr.models.nafnet import NAFNet
from jaxsr.models.rcan import RCAN
from jaxsr.models.registry import (
    MODELS,
    build,
    build_abstract_model,
    check_scale,
    clone_with_scale,
    get_model_config,
    has_user_code,
    register,
)
from jaxsr.models.residual_net import ResidualNet
from jaxsr.models.rrdbnet import RRDBNet
from jaxsr.models.srbaseline import SRBaseline
from jaxsr.models.srcnn import SRCNN
from jaxsr.models.srvggnet import SRVGGNetCompact
from jaxsr.models.types import Model
from jaxsr.models.unet_discriminator import UNetDiscriminator
from jaxsr.models.vdsr import VDSR
from jaxsr.models.vgg import VGG
from jaxsr.models.vgg_discriminator import VGGDiscriminator

__all__ = [
    "CAN",
    "DISCRIMINATORS",
    "EDSR",
    "LPIPS",
    "MODELS",
    "RCAN",
    "SRCNN",
    "VDSR",
    "VGG",
    "Bicubic",
    "Discriminator",
    "Generator",
    "MiniSR",
    "Model",
    "ModelSummary",
    "NAFNet",
    "RRDBNet",
    "ResidualNet",
    "SRBaseline",
    "SRVGGNetCompact",
    "UNetDiscriminator",
    "VGGDiscriminator",
    "apply_model",
    "build",
    "build_abstract_model",
    "check_scale",
    "clone_with_scale",
    "count_flops",
    "count_parameters",
    "get_image_channels",
    "get_model_config",
    "get_receptive_radius",
    "has_user_code",
    "register",
    "register_discriminator",
    "set_compute_dtype",
    "summarize_model",
]
