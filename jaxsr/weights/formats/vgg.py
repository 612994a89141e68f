"""The PyTorch formats of VGG16 and VGG19 without batch norm, as torchvision and timm save them."""

import re
from typing import ClassVar, Literal

from jaxsr.models.vgg import CONVS_PER_STAGE
from jaxsr.weights.formats.base import Settings, StateDictView, TorchFormat
from jaxsr.weights.torch.converter import CONV2D, StateDict, Transform

_FEATURE_KEY = re.compile(r"features\.\d+\.\w+")


def _map_features(depth: Literal[16, 19]) -> dict[str, tuple[str, Transform]]:
    """Returns the key map of the convolutions, whose indices skip the ReLUs and the poolings."""
    key_map = {}
    feature_index = 0
    for stage, conv_count in enumerate(CONVS_PER_STAGE[depth]):
        for conv_index in range(conv_count):
            key_map[f"stages.{stage}.{conv_index}"] = (f"features.{feature_index}", CONV2D)
            feature_index += 2  # The convolution and its ReLU.
        feature_index += 1  # The pooling.
    return key_map


class VGGFormat(TorchFormat):
    """A VGG classifier, of which only the convolutions are loaded."""

    network = "VGG"
    layout = "torchvision"
    depth: ClassVar[Literal[16, 19]]

    def matches_keys(self, tensors: StateDict) -> bool:
        expected_keys = set()
        for layer_key, _ in self.key_map.values():
            expected_keys |= {f"{layer_key}.weight", f"{layer_key}.bias"}
        return self.preprocess_state_dict(tensors).keys() == expected_keys

    def infer_config(self, state_dict: StateDictView) -> Settings:
        channels = state_dict.get_conv_shape("stages.0.0").out_channels
        return {"depth": self.depth, "channels": channels}

    def preprocess_state_dict(self, tensors: StateDict) -> StateDict:
        """Drops the classifier, whose keys differ between torchvision and timm."""
        return {key: tensor for key, tensor in tensors.items() if _FEATURE_KEY.fullmatch(key)}


class VGG16Format(VGGFormat):
    """VGG16, which LPIPS uses."""

    depth = 16
    key_map = _map_features(16)


class VGG19Format(VGGFormat):
    """VGG19, which the perceptual losses of ESRGAN and Real-ESRGAN use."""

    depth = 19
    key_map = _map_features(19)
