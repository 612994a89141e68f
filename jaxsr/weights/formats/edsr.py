"""The PyTorch formats of EDSR."""

from typing import Any, ClassVar

from jaxsr.weights.formats import residual_net
from jaxsr.weights.formats.base import Settings, StateDictView
from jaxsr.weights.formats.reference_layers import (
    TorchTensors,
    add_skip_connection,
    build_activation,
    build_conv,
    build_sequential,
    list_children,
)
from jaxsr.weights.formats.registry import register_format
from jaxsr.weights.torch.converter import CONV2D, StateDict

# The published network of this width was trained with `residual_scale=0.1`.
_LARGE_CHANNELS = 256


class _EDSRFormat(residual_net.ResidualNetFormat):
    network = "EDSR"

    def infer_config(self, state_dict: StateDictView) -> Settings:
        block_count = state_dict.count_layers("body.blocks.{}.conv1")
        return super().infer_config(state_dict) | {"blocks": block_count}

    def list_residual_scales(self, config: Settings) -> list[float]:
        if config["channels"] >= _LARGE_CHANNELS:
            return [0.1, 1.0]
        return [1.0, 0.1]


@register_format
class BasicSRFormat(_EDSRFormat, residual_net.BasicSRResidualFormat):
    """EDSR as BasicSR saves it."""

    required_keys = ("conv_first.weight", "body.0.conv1.weight", "body.0.conv2.weight")
    key_map: ClassVar = residual_net.BASICSR_KEY_MAP | {
        "body.blocks.{i}.conv1": ("body.{i}.conv1", CONV2D),
        "body.blocks.{i}.conv2": ("body.{i}.conv2", CONV2D),
    }

    def build_reference_blocks(self, config: Settings, tensors: TorchTensors) -> list[Any]:
        blocks = []
        for name in list_children(tensors, "body", "conv1"):
            branch = build_sequential(
                conv1=build_conv(tensors, f"{name}.conv1"),
                activation=build_activation(config["activation"]),
                conv2=build_conv(tensors, f"{name}.conv2"),
            )
            blocks.append(add_skip_connection(branch, config["residual_scale"]))
        return blocks


@register_format
class OriginalFormat(_EDSRFormat, residual_net.OriginalResidualFormat):
    """EDSR as EDSR-PyTorch and torchSR save it."""

    required_keys = ("head.0.weight", "body.0.body.0.weight", "body.0.body.2.weight")
    key_map: ClassVar = residual_net.ORIGINAL_KEY_MAP | {
        "body.blocks.{i}.conv1": ("body.{i}.body.0", CONV2D),
        "body.blocks.{i}.conv2": ("body.{i}.body.2", CONV2D),
        "after_body": ("body.{blocks}", CONV2D),
    }

    def build_reference_blocks(self, config: Settings, tensors: TorchTensors) -> list[Any]:
        blocks = []
        for name in list_children(tensors, "body", "body.0"):
            branch = residual_net.build_reference_branch(config, tensors, f"{name}.body")
            block = add_skip_connection(build_sequential(body=branch), config["residual_scale"])
            blocks.append(block)
        return blocks


@register_format
class SuperImageFormat(OriginalFormat):
    """EDSR as super-image saves it. It takes inputs in [0, 1] and skips its stored mean shifts."""

    layout = "super-image"

    def list_normalizations(self, tensors: StateDict) -> list[residual_net.Normalization]:
        return [(1, residual_net.ZERO_MEAN)]
