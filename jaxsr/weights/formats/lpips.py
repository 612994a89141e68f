"""The PyTorch format of LPIPS."""

from typing import ClassVar

from jaxsr.weights.formats.base import TorchFormat
from jaxsr.weights.formats.vgg import VGG16Format
from jaxsr.weights.torch.converter import CONV2D

HEAD_KEYS = frozenset(f"lin{index}.model.1.weight" for index in range(5))
"""The keys of the authors' `vgg.pth`, which holds only the linear heads."""


class LPIPSFormat(TorchFormat):
    """LPIPS 0.1: the union of the authors' linear heads and the convolutions of a VGG16."""

    network = "LPIPS"
    layout = "original"
    key_map: ClassVar = {
        **{f"vgg.{pattern}": entry for pattern, entry in VGG16Format.key_map.items()},
        "heads.{i}": ("lin{i}.model.1", CONV2D),
    }
