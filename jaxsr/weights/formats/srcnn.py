"""The PyTorch formats of SRCNN."""

from typing import Any, ClassVar

from jaxsr.weights.formats.base import Settings, StateDictView
from jaxsr.weights.formats.pre_upsampling import PreUpsamplingFormat
from jaxsr.weights.formats.reference_layers import TorchTensors, build_conv, build_sequential
from jaxsr.weights.formats.registry import register_format
from jaxsr.weights.torch.converter import CONV2D


class _SRCNNFormat(PreUpsamplingFormat):
    network = "SRCNN"

    def infer_config(self, state_dict: StateDictView) -> Settings:
        conv1 = state_dict.get_conv_shape("conv1")
        conv2 = state_dict.get_conv_shape("conv2")
        conv3 = state_dict.get_conv_shape("conv3")
        return {
            "kernel_sizes": (conv1.kernel_size, conv2.kernel_size, conv3.kernel_size),
            "channels": (conv1.out_channels, conv2.out_channels),
            "y_only": conv1.in_channels == 1,
        }


@register_format
class SRCNNPyTorchFormat(_SRCNNFormat):
    """SRCNN as yjn870/SRCNN-pytorch saves it."""

    layout = "srcnn-pytorch"
    required_keys = ("conv1.weight", "conv2.weight", "conv3.weight")
    key_map: ClassVar = {
        "conv1": ("conv1", CONV2D),
        "conv2": ("conv2", CONV2D),
        "conv3": ("conv3", CONV2D),
    }

    def build_reference_module(self, config: Settings, tensors: TorchTensors) -> Any:
        from torch import nn

        module = build_sequential(
            conv1=build_conv(tensors, "conv1"),
            relu1=nn.ReLU(),
            conv2=build_conv(tensors, "conv2"),
            relu2=nn.ReLU(),
            conv3=build_conv(tensors, "conv3"),
        )
        module.load_state_dict(tensors)
        return module


@register_format
class LornatangFormat(_SRCNNFormat):
    """SRCNN as Lornatang/SRCNN-PyTorch saves it."""

    layout = "lornatang"
    required_keys = ("features.0.weight", "map.0.weight", "reconstruction.weight")
    key_map: ClassVar = {
        "conv1": ("features.0", CONV2D),
        "conv2": ("map.0", CONV2D),
        "conv3": ("reconstruction", CONV2D),
    }

    def build_reference_module(self, config: Settings, tensors: TorchTensors) -> Any:
        from torch import nn

        module = build_sequential(
            features=nn.Sequential(build_conv(tensors, "features.0"), nn.ReLU()),
            map=nn.Sequential(build_conv(tensors, "map.0"), nn.ReLU()),
            reconstruction=build_conv(tensors, "reconstruction"),
        )
        module.load_state_dict(tensors)
        return module
