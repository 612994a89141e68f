"""The PyTorch formats of RRDBNet, the generator of ESRGAN and Real-ESRGAN."""

import math
from typing import Any, ClassVar

from jaxsr.weights.formats.base import Settings, StateDictView, TorchFormat, parse_scale
from jaxsr.weights.formats.registry import register_format
from jaxsr.weights.torch.converter import CONV2D

_DENSE_BLOCK = "body.blocks.{i}.body.blocks.{j}"
_DENSE_CONV = _DENSE_BLOCK + ".layers.{k}.conv"
_DENSE_OUTPUT = _DENSE_BLOCK + ".output"


class _RRDBNetFormat(TorchFormat):
    network = "RRDBNet"

    def infer_config(self, state_dict: StateDictView) -> Settings:
        stage_count = state_dict.count_layers("tail.stages.{}.conv")
        head = state_dict.get_conv_shape("head")
        image_channels = state_dict.get_conv_shape("tail.output", stages=stage_count).out_channels
        unshuffle_factor = max(math.isqrt(head.in_channels // image_channels), 1)
        scale = max(2**stage_count // unshuffle_factor, 1)
        dense_conv = state_dict.get_conv_shape(_DENSE_CONV.format(i=0, j=0, k=0))
        return {
            "scale": scale,
            "channels": head.out_channels,
            "blocks": state_dict.count_layers("body.blocks.{}.body.blocks.0.output"),
            "growth": dense_conv.out_channels,
            "unshuffle": unshuffle_factor > 1 or scale > 2,
            "image_channels": image_channels,
        }

    def list_candidate_configs(self, state_dict: StateDictView, config: Settings) -> list[Settings]:
        if state_dict.count_layers("tail.stages.{}.conv") != 1:
            return [{}]
        # A single upsampling stage has the same shapes at x2 and x3.
        if parse_scale(state_dict.file_name) == 3:
            return [{"scale": 3}]
        return [{"scale": 2}]


@register_format
class BasicSRFormat(_RRDBNetFormat):
    """RRDBNet as BasicSR and Real-ESRGAN save it."""

    layout = "basicsr"
    wrapper_key = "params"
    required_keys = ("conv_first.weight", "body.0.rdb1.conv5.weight")
    key_map: ClassVar = {
        "head": ("conv_first", CONV2D),
        _DENSE_CONV: ("body.{i}.rdb{j+1}.conv{k+1}", CONV2D),
        _DENSE_OUTPUT: ("body.{i}.rdb{j+1}.conv5", CONV2D),
        "after_body": ("conv_body", CONV2D),
        "tail.stages.{i}.conv": ("conv_up{i+1}", CONV2D),
        "tail.refine.conv": ("conv_hr", CONV2D),
        "tail.output": ("conv_last", CONV2D),
    }


@register_format
class ESRGANFormat(_RRDBNetFormat):
    """RRDBNet as ESRGAN and BSRGAN save it."""

    layout = "esrgan"
    required_keys = ("conv_first.weight", "RRDB_trunk.0.RDB1.conv5.weight")
    key_map: ClassVar = {
        "head": ("conv_first", CONV2D),
        _DENSE_CONV: ("RRDB_trunk.{i}.RDB{j+1}.conv{k+1}", CONV2D),
        _DENSE_OUTPUT: ("RRDB_trunk.{i}.RDB{j+1}.conv5", CONV2D),
        "after_body": ("trunk_conv", CONV2D),
        "tail.stages.{i}.conv": ("upconv{i+1}", CONV2D),
        "tail.refine.conv": ("HRconv", CONV2D),
        "tail.output": ("conv_last", CONV2D),
    }


@register_format
class OldESRGANFormat(_RRDBNetFormat):
    """RRDBNet as the first ESRGAN release, most community models and spandrel save it."""

    layout = "old-esrgan"
    required_keys = ("model.0.weight", "model.1.sub.0.RDB1.conv5.0.weight")
    key_map: ClassVar = {
        "head": ("model.0", CONV2D),
        _DENSE_CONV: ("model.1.sub.{i}.RDB{j+1}.conv{k+1}.0", CONV2D),
        _DENSE_OUTPUT: ("model.1.sub.{i}.RDB{j+1}.conv5.0", CONV2D),
        "after_body": ("model.1.sub.{blocks}", CONV2D),
        "tail.stages.{i}.conv": ("model.{3*i+3}", CONV2D),
        "tail.refine.conv": ("model.{3*stages+2}", CONV2D),
        "tail.output": ("model.{3*stages+4}", CONV2D),
    }

    def get_key_variables(self, model: Any) -> Settings:
        return super().get_key_variables(model) | {"stages": len(model.tail.stages)}
