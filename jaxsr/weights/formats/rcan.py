"""The PyTorch formats of RCAN."""

from typing import Any, ClassVar

from jaxsr.weights.formats import residual_net
from jaxsr.weights.formats.base import Settings, StateDictView
from jaxsr.weights.formats.reference_layers import (
    TorchTensors,
    add_skip_connection,
    build_conv,
    build_sequential,
    list_children,
    multiply_by_input,
)
from jaxsr.weights.formats.registry import register_format
from jaxsr.weights.torch.converter import CONV2D, StateDict

_DEFAULT_REDUCTION = 16
_BLOCK = "body.blocks.{group}.body.blocks.{block}"
_BASICSR_BLOCK = "body.{group}.residual_group.{block}.rcab"
_ORIGINAL_BLOCK = "body.{group}.body.{block}.body"


class _RCANFormat(residual_net.ResidualNetFormat):
    network = "RCAN"

    def infer_config(self, state_dict: StateDictView) -> Settings:
        squeeze = state_dict.get_conv_shape("body.blocks.0.body.blocks.0.attention.gate.squeeze")
        attention: str | Settings = "se"
        if squeeze.out_channels != max(squeeze.in_channels // _DEFAULT_REDUCTION, 1):
            attention = {"name": "se", "reduction": squeeze.in_channels // squeeze.out_channels}
        return super().infer_config(state_dict) | {
            "groups": state_dict.count_layers("body.blocks.{}.body.blocks.0.conv1"),
            "blocks": state_dict.count_layers("body.blocks.0.body.blocks.{}.conv1"),
            "attention": attention,
        }


@register_format
class BasicSRFormat(_RCANFormat, residual_net.BasicSRResidualFormat):
    """RCAN as BasicSR saves it."""

    required_keys = ("conv_first.weight", "body.0.residual_group.0.rcab.3.attention.1.weight")
    key_map: ClassVar = residual_net.BASICSR_KEY_MAP | {
        f"{_BLOCK}.conv1": (f"{_BASICSR_BLOCK}.0", CONV2D),
        f"{_BLOCK}.conv2": (f"{_BASICSR_BLOCK}.2", CONV2D),
        f"{_BLOCK}.attention.gate.squeeze": (f"{_BASICSR_BLOCK}.3.attention.1", CONV2D),
        f"{_BLOCK}.attention.gate.excite": (f"{_BASICSR_BLOCK}.3.attention.3", CONV2D),
        "body.blocks.{group}.conv": ("body.{group}.conv", CONV2D),
    }

    def build_reference_blocks(self, config: Settings, tensors: TorchTensors) -> list[Any]:
        from torch import nn

        groups = []
        for group_name in list_children(tensors, "body", "conv"):
            blocks = nn.Sequential()
            for name in list_children(tensors, f"{group_name}.residual_group", "rcab.0"):
                gate_layers = _build_gate_layers(tensors, f"{name}.rcab.3.attention", first_index=1)
                gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), *gate_layers)
                branch = residual_net.build_reference_branch(config, tensors, f"{name}.rcab")
                branch.append(multiply_by_input(build_sequential(attention=gate)))
                block = build_sequential(rcab=branch)
                blocks.append(add_skip_connection(block, config["residual_scale"]))
            conv = build_conv(tensors, f"{group_name}.conv")
            groups.append(add_skip_connection(build_sequential(residual_group=blocks, conv=conv)))
        return groups


@register_format
class OriginalFormat(_RCANFormat, residual_net.OriginalResidualFormat):
    """RCAN as its authors' code, torchSR and spandrel save it."""

    required_keys = ("head.0.weight", "body.0.body.0.body.3.conv_du.0.weight")
    key_map: ClassVar = residual_net.ORIGINAL_KEY_MAP | {
        f"{_BLOCK}.conv1": (f"{_ORIGINAL_BLOCK}.0", CONV2D),
        f"{_BLOCK}.conv2": (f"{_ORIGINAL_BLOCK}.2", CONV2D),
        f"{_BLOCK}.attention.gate.squeeze": (f"{_ORIGINAL_BLOCK}.3.conv_du.0", CONV2D),
        f"{_BLOCK}.attention.gate.excite": (f"{_ORIGINAL_BLOCK}.3.conv_du.2", CONV2D),
        "body.blocks.{group}.conv": ("body.{group}.body.{blocks}", CONV2D),
        "after_body": ("body.{groups}", CONV2D),
    }

    def build_reference_blocks(self, config: Settings, tensors: TorchTensors) -> list[Any]:
        from torch import nn

        groups = []
        for group_name in list_children(tensors, "body", "body.0.body.0"):
            layers = nn.Sequential()
            for name in list_children(tensors, f"{group_name}.body", "body.0"):
                gate_layers = _build_gate_layers(tensors, f"{name}.body.3.conv_du", first_index=0)
                gate = build_sequential(
                    avg_pool=nn.AdaptiveAvgPool2d(1), conv_du=nn.Sequential(*gate_layers)
                )
                branch = residual_net.build_reference_branch(config, tensors, f"{name}.body")
                branch.append(multiply_by_input(gate))
                block = build_sequential(body=branch)
                layers.append(add_skip_connection(block, config["residual_scale"]))
            layers.append(build_conv(tensors, f"{group_name}.body.{len(layers)}"))
            groups.append(add_skip_connection(build_sequential(body=layers)))
        return groups


@register_format
class SuperImageFormat(OriginalFormat):
    """RCAN as super-image saves it. It applies mean shifts for [0, 255] to inputs in [0, 1]."""

    layout = "super-image"

    def list_normalizations(self, tensors: StateDict) -> list[residual_net.Normalization]:
        offset = residual_net.compute_mean_offset(tensors)
        if offset is None:
            return [(1, residual_net.ZERO_MEAN)]
        return [(1, offset)]


def _build_gate_layers(tensors: TorchTensors, prefix: str, first_index: int) -> list[Any]:
    """Builds the layers of channel attention that follow the pooling."""
    from torch import nn

    squeeze = build_conv(tensors, f"{prefix}.{first_index}")
    excite = build_conv(tensors, f"{prefix}.{first_index + 2}")
    return [squeeze, nn.ReLU(), excite, nn.Sigmoid()]
