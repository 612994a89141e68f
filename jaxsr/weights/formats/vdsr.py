"""The PyTorch format of VDSR."""

from typing import Any, ClassVar

from jaxsr.weights.formats.base import Settings, StateDictView
from jaxsr.weights.formats.pre_upsampling import PreUpsamplingFormat
from jaxsr.weights.formats.reference_layers import (
    TorchTensors,
    add_skip_connection,
    build_conv,
    build_sequential,
    list_children,
)
from jaxsr.weights.formats.registry import register_format
from jaxsr.weights.torch.converter import CONV2D


@register_format
class PyTorchVDSRFormat(PreUpsamplingFormat):
    """VDSR as twtygqyy/pytorch-vdsr saves it."""

    network = "VDSR"
    layout = "pytorch-vdsr"
    required_keys = ("input.weight", "residual_layer.0.conv.weight", "output.weight")
    key_map: ClassVar = {
        "head.conv": ("input", CONV2D),
        "body.blocks.{i}.conv": ("residual_layer.{i}.conv", CONV2D),
        "tail": ("output", CONV2D),
    }

    def infer_config(self, state_dict: StateDictView) -> Settings:
        head = state_dict.get_conv_shape("head.conv")
        return {
            "channels": head.out_channels,
            "layers": state_dict.count_layers("body.blocks.{}.conv") + 2,  # With head and tail.
            "y_only": head.in_channels == 1,
            "use_bias": state_dict.has_variable("head.conv.bias"),
        }

    def build_reference_module(self, config: Settings, tensors: TorchTensors) -> Any:
        from torch import nn

        body = [
            build_sequential(conv=build_conv(tensors, f"{name}.conv"), relu=nn.ReLU())
            for name in list_children(tensors, "residual_layer", "conv")
        ]
        module = build_sequential(
            input=build_conv(tensors, "input"),
            relu=nn.ReLU(),
            residual_layer=nn.Sequential(*body),
            output=build_conv(tensors, "output"),
        )
        module.load_state_dict(tensors)
        return add_skip_connection(module)
