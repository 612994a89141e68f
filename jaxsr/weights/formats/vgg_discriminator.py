"""The PyTorch format of the VGG-style discriminator."""

from typing import ClassVar

from jaxsr.weights.formats.base import Settings, StateDictView, TorchFormat
from jaxsr.weights.torch.converter import CONV1X1_AS_LINEAR, CONV2D, IDENTITY, Transform

_MAX_STAGE_COUNT = 10
_FINAL_FEATURE_SIZE = 4


def _map_stages() -> dict[str, tuple[str, Transform]]:
    """Returns the key map of the layers after the head. BasicSR numbers them in pairs."""
    key_map = {}
    for index in range(2 * _MAX_STAGE_COUNT - 1):
        stage, index_in_stage = divmod(index + 1, 2)
        key_map[f"convs.{index}"] = (f"conv{stage}_{index_in_stage}", CONV2D)
        key_map[f"norms.{index}"] = (f"bn{stage}_{index_in_stage}", IDENTITY)
    return key_map


class VGGDiscriminatorFormat(TorchFormat):
    """`VGGDiscriminator` as BasicSR saves it."""

    network = "VGGDiscriminator"
    layout = "basicsr"
    required_keys = ("conv0_0.weight",)
    ignored_keys = ("*.num_batches_tracked",)
    key_map: ClassVar = {
        "head": ("conv0_0", CONV2D),
        **_map_stages(),
        "hidden": ("linear1", CONV1X1_AS_LINEAR),
        "tail": ("linear2", CONV1X1_AS_LINEAR),
    }

    def infer_config(self, state_dict: StateDictView) -> Settings:
        head = state_dict.get_conv_shape("head")
        strided_conv_keys = [f"conv{stage}_1.weight" for stage in range(_MAX_STAGE_COUNT)]
        stage_count = sum(key in state_dict.tensors for key in strided_conv_keys)
        return {
            "input_size": _FINAL_FEATURE_SIZE * 2**stage_count,
            "channels": head.out_channels,
            "image_channels": head.in_channels,
        }
