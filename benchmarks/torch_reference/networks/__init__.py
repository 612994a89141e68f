"""The generators in conventional PyTorch code, with jaxsr's parameter names.

Each class takes the config of the jaxsr model as a namespace. It supports only the options of the
published network.
"""

from benchmarks.torch_reference.networks.nafnet import NAFNet
from benchmarks.torch_reference.networks.plain import SRCNN, VDSR, SRVGGNetCompact
from benchmarks.torch_reference.networks.residual import CAN, EDSR, RCAN, RRDBNet, SRBaseline

__all__ = [
    "CAN",
    "EDSR",
    "RCAN",
    "SRCNN",
    "VDSR",
    "NAFNet",
    "RRDBNet",
    "SRBaseline",
    "SRVGGNetCompact",
]
