"""Layers on (N, H, W, C) features. Each computes in the dtype of its input.

Arguments such as `activation`, `attention` and `norm` take a `LayerSpec`.
"""

from jaxsr.layers import init
from jaxsr.layers.activated_conv import ActivatedConv
from jaxsr.layers.activations import GELU, LeakyReLU, PReLU, ReLU, SiLU, SimpleGate
from jaxsr.layers.attention import CBAM, ECA, SCA, Attention, ChannelAttention, SimAM
from jaxsr.layers.base import Local
from jaxsr.layers.can import BG, CAB, CSB, CANAttention
from jaxsr.layers.conv import Conv, ConvTranspose
from jaxsr.layers.dense import RRDB, DenseBlock
from jaxsr.layers.naf import NAFBlock
from jaxsr.layers.norms import BatchNorm, GroupNorm, InstanceNorm, LayerNorm2d
from jaxsr.layers.recording import intermediates, record
from jaxsr.layers.registry import LAYERS, LayerSpec, register
from jaxsr.layers.residual import RCAB, ResidualBlock, ResidualGroup
from jaxsr.layers.spectral import SpectralConv
from jaxsr.layers.stack import Stack, unstack
from jaxsr.layers.tail import Tail
from jaxsr.layers.types import Layer
from jaxsr.layers.upsamplers import (
    BicubicConv,
    BilinearConv,
    NearestConv,
    PixelShuffle,
    TransposedConv,
)

__all__ = [
    "BG",
    "CAB",
    "CBAM",
    "CSB",
    "ECA",
    "GELU",
    "LAYERS",
    "RCAB",
    "RRDB",
    "SCA",
    "ActivatedConv",
    "Attention",
    "BatchNorm",
    "BicubicConv",
    "BilinearConv",
    "CANAttention",
    "ChannelAttention",
    "Conv",
    "ConvTranspose",
    "DenseBlock",
    "GroupNorm",
    "InstanceNorm",
    "Layer",
    "LayerNorm2d",
    "LayerSpec",
    "LeakyReLU",
    "Local",
    "NAFBlock",
    "NearestConv",
    "PReLU",
    "PixelShuffle",
    "ReLU",
    "ResidualBlock",
    "ResidualGroup",
    "SiLU",
    "SimAM",
    "SimpleGate",
    "SpectralConv",
    "Stack",
    "Tail",
    "TransposedConv",
    "init",
    "intermediates",
    "record",
    "register",
    "unstack",
]
