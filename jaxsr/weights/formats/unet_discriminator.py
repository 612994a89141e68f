"""The PyTorch format of the U-Net discriminator."""

import math
from typing import ClassVar

from jaxsr.weights.formats.base import Settings, StateDictView, TorchFormat
from jaxsr.weights.torch.converter import CONV2D, IDENTITY, Transform

# The right singular vector is (height, width, in) in jaxsr, and (in * height * width,) in PyTorch.
_SINGULAR_VECTOR = Transform(axes=(2, 0, 1), reshape=lambda shape: (math.prod(shape),))


def _map_spectral_conv(path: str, key: str) -> dict[str, tuple[str, Transform]]:
    """Returns the key map of a convolution under `torch.nn.utils.spectral_norm`."""
    return {
        f"{path}.kernel": (f"{key}.weight_orig", CONV2D),
        f"{path}.u": (f"{key}.weight_u", IDENTITY),
        f"{path}.v": (f"{key}.weight_v", _SINGULAR_VECTOR),
    }


class UNetDiscriminatorFormat(TorchFormat):
    """`UNetDiscriminator` as BasicSR and Real-ESRGAN save it."""

    network = "UNetDiscriminator"
    layout = "basicsr"
    required_keys = ("conv0.weight", "conv9.weight")
    key_map: ClassVar = {
        "head": ("conv0", CONV2D),
        **_map_spectral_conv("downs.{i}", "conv{i+1}"),
        **_map_spectral_conv("ups.{i}", "conv{i+4}"),
        **_map_spectral_conv("refine.{i}", "conv{i+7}"),
        "tail": ("conv9", CONV2D),
    }

    def infer_config(self, state_dict: StateDictView) -> Settings:
        head = state_dict.get_conv_shape("head")
        return {"channels": head.out_channels, "image_channels": head.in_channels}
