"""The PyTorch format of NAFNet."""

from typing import ClassVar

from jaxsr.models import NAFNet
from jaxsr.weights.formats.base import Settings, StateDictView, TorchFormat
from jaxsr.weights.formats.registry import register_format
from jaxsr.weights.torch.converter import CONV2D, IDENTITY, PER_CHANNEL, Transform

# Each level halves the image and doubles the width, and a damaged file could declare thousands.
_MAX_LEVEL_COUNT = 12


def _map_block(path: str, key: str) -> dict[str, tuple[str, Transform]]:
    """Returns the key map of the `NAFBlock` at the path pattern `path` and key template `key`."""
    return {
        f"{path}.norm1": (f"{key}.norm1", IDENTITY),
        f"{path}.expand1": (f"{key}.conv1", CONV2D),
        f"{path}.spatial": (f"{key}.conv2", CONV2D),
        f"{path}.attention.conv": (f"{key}.sca.1", CONV2D),
        f"{path}.project1": (f"{key}.conv3", CONV2D),
        f"{path}.beta": (f"{key}.beta", PER_CHANNEL),
        f"{path}.norm2": (f"{key}.norm2", IDENTITY),
        f"{path}.expand2": (f"{key}.conv4", CONV2D),
        f"{path}.project2": (f"{key}.conv5", CONV2D),
        f"{path}.gamma": (f"{key}.gamma", PER_CHANNEL),
    }


@register_format
class OriginalFormat(TorchFormat):
    """NAFNet as its authors' code and spandrel save it."""

    network = "NAFNet"
    layout = "original"
    wrapper_key = "params"
    required_keys = ("intro.weight", "middle_blks.0.sca.1.weight")
    key_map: ClassVar = {
        "head": ("intro", CONV2D),
        **_map_block("encoders.{level}.blocks.{i}", "encoders.{level}.{i}"),
        "downs.{level}": ("downs.{level}", CONV2D),
        **_map_block("middle.blocks.{i}", "middle_blks.{i}"),
        "ups.{level}": ("ups.{level}.0", CONV2D),
        **_map_block("decoders.{level}.blocks.{i}", "decoders.{level}.{i}"),
        "tail": ("ending", CONV2D),
    }

    def infer_config(self, state_dict: StateDictView) -> Settings:
        def count_blocks(stack_path: str) -> int:
            return state_dict.count_layers(stack_path + ".blocks.{}.expand1")

        head = state_dict.get_conv_shape("head")
        levels = range(min(state_dict.count_layers("downs.{}"), _MAX_LEVEL_COUNT))
        expand1 = state_dict.get_conv_shape("middle.blocks.0.expand1")
        expand2 = state_dict.get_conv_shape("middle.blocks.0.expand2")
        return {
            "scale": 1,
            "channels": head.out_channels,
            "encoders": [count_blocks(f"encoders.{level}") for level in levels],
            "middle": count_blocks("middle"),
            "decoders": [count_blocks(f"decoders.{level}") for level in levels],
            "spatial_expansion": expand1.out_channels // expand1.in_channels,
            "channel_expansion": expand2.out_channels // expand1.in_channels,
            "image_channels": head.in_channels,
        }

    def list_candidate_configs(self, state_dict: StateDictView, config: Settings) -> list[Settings]:
        # The GoPro and REDS models share these depths, and only they are published with TLC.
        gopro_config = NAFNet.presets["gopro-32"]
        if tuple(config["encoders"]) == gopro_config["encoders"]:
            return [{"local_pooling": gopro_config["local_pooling"]}]
        return [{"local_pooling": None}]
