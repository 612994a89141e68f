"""The networks that are trained, and the claims that pairs of them test."""

from typing import Any, NamedTuple

SCALE = 4

# Without the bicubic skip, most of a short run is spent on learning to upsample.
_CAN = {"name": "CAN", "groups": 1, "blocks": 4, "skip": "bicubic"}
# With the default `pixel_range` of 255, a normalized branch would be negligible beside the skip.
_EDSR = {"name": "EDSR", "channels": 32, "blocks": 4, "skip": "bicubic", "pixel_range": 1}
_NAF = {"name": "NAFNet", "preset": "sr", "channels": 32, "middle": 4}
_NO_ARL = {"attention_residual": False}

VARIANTS: dict[str, dict[str, Any]] = {
    "can-none": _CAN | {"attention": None},
    "can-ca": _CAN | _NO_ARL | {"pooling": "average", "gate": "plain"},
    "can-csb-arl": _CAN | {"gate": "plain"},
    "can-ucsb-arl": _CAN | {"pooling": "cosine_unnormalized", "gate": "plain"},
    "can-bg": _CAN | _NO_ARL | {"pooling": "average"},
    "can-csb-bg": _CAN | _NO_ARL,
    "can": _CAN,
    "edsr": _EDSR,
    "edsr-batchnorm": _EDSR | {"norm": "batch"},
    "edsr-icnr": _EDSR | {"upsampler": "icnr"},
    "edsr-transposed": _EDSR | {"upsampler": "transposed"},
    "edsr-nearest": _EDSR | {"upsampler": "nearest"},
    "edsr-se": _EDSR | {"attention": "se"},
    "edsr-eca": _EDSR | {"attention": "eca"},
    "edsr-sca": _EDSR | {"attention": "sca"},
    "edsr-cbam": _EDSR | {"attention": "cbam"},
    "naf": _NAF,
    "naf-se": _NAF | {"attention": "se"},
    "naf-gelu": _NAF | {"activation": "gelu"},
    "naf-no-norm": _NAF | {"norm": None},
    "naf-no-attention": _NAF | {"attention": None},
    "naf-full-conv": _NAF | {"depthwise": False},
}


class Claim(NamedTuple):
    """The published effect of `change`, which turns `baseline` into `variant`."""

    variant: str
    baseline: str
    change: str
    expected_effect: str


CLAIMS = [
    Claim("can-ca", "can-none", "Add RCAN's attention", "a gain"),
    Claim("can-bg", "can-ca", "BG for the plain gate", "+0.03 dB"),
    Claim("can", "can-csb-arl", "BG, with CSB and ARL", "a gain"),
    Claim("can-csb-arl", "can-ca", "CSB and ARL for average pooling", "+0.04 dB"),
    Claim("can", "can-bg", "CSB and ARL, with BG", "a gain"),
    Claim("can", "can-csb-bg", "Add ARL", "a gain"),
    Claim("can-csb-arl", "can-ucsb-arl", "Normalize the cosines", "a gain"),
    Claim("can", "can-ca", "CAN's attention for RCAN's", "a gain"),
    Claim("can", "can-none", "Add CAN's attention", "a gain"),
    Claim("edsr-batchnorm", "edsr", "Add BatchNorm", "a loss, and a tint"),
    Claim("edsr-icnr", "edsr", "ICNR", "no checkerboard"),
    Claim("edsr-transposed", "edsr", "Transposed convolution", "a checkerboard"),
    Claim("edsr-nearest", "edsr", "Nearest, then convolution", "no checkerboard"),
    Claim("edsr-se", "edsr", "Add SE", "+0.2 to 0.5 dB"),
    Claim("edsr-eca", "edsr", "Add ECA", "+0.1 to 0.2 dB"),
    Claim("edsr-sca", "edsr", "Add SCA", "+0.1 to 0.2 dB"),
    Claim("edsr-cbam", "edsr-se", "CBAM for SE", "little gain"),
    Claim("naf-se", "naf", "SE for SCA", "no change"),
    Claim("naf-gelu", "naf", "GELU for SimpleGate", "no change"),
    Claim("naf-no-norm", "naf", "Drop LayerNorm", "a small loss"),
    Claim("naf-no-attention", "naf", "Drop the attention", "a small loss"),
    Claim("naf-full-conv", "naf", "A full 3x3 for the depthwise one", "no change"),
]
