"""The PyTorch format of SRVGGNetCompact."""

import math
from typing import ClassVar

from jaxsr.weights.formats.base import Settings, StateDictView, TorchFormat
from jaxsr.weights.formats.registry import register_format
from jaxsr.weights.torch.converter import CONV2D, IDENTITY


@register_format
class BasicSRFormat(TorchFormat):
    """SRVGGNetCompact as Real-ESRGAN and spandrel save it."""

    network = "SRVGGNetCompact"
    layout = "basicsr"
    wrapper_key = "params"
    searches_settings = True
    required_keys = ("body.0.weight", "body.2.weight")
    key_map: ClassVar = {
        "head.conv": ("body.0", CONV2D),
        "head.activation": ("body.1", IDENTITY),
        "body.blocks.{i}.conv": ("body.{2*i+2}", CONV2D),
        "body.blocks.{i}.activation": ("body.{2*i+3}", IDENTITY),
        "tail": ("body.{2*blocks+2}", CONV2D),
    }

    def infer_config(self, state_dict: StateDictView) -> Settings:
        # The tail continues the numbering of the blocks, so the count includes it.
        block_count = state_dict.count_layers("body.blocks.{}.conv") - 1
        head = state_dict.get_conv_shape("head.conv")
        tail = state_dict.get_conv_shape("tail", blocks=block_count)
        return {
            "scale": math.isqrt(tail.out_channels // head.in_channels),
            "channels": head.out_channels,
            "blocks": block_count,
            "image_channels": head.in_channels,
        }

    def list_candidate_configs(self, state_dict: StateDictView, config: Settings) -> list[Settings]:
        if state_dict.has_variable("head.activation.slope"):  # PReLU, the default.
            return [{}]
        return [{"activation": "relu"}, {"activation": {"name": "leaky_relu", "slope": 0.1}}]
