"""The constructor arguments of a small instance of every built-in generator."""

import jaxsr

SMALL_MODEL_CONFIGS = {
    "Bicubic": {"scale": 3},
    "EDSR": {"scale": 4, "channels": 4, "blocks": 2},
    "SRCNN": {"scale": 3, "channels": (4, 5)},
    "VDSR": {"scale": 2, "channels": 4, "layers": 4},
    "SRBaseline": {"scale": 2, "channels": 4, "blocks": 1, "skip": "bicubic"},
    "ResidualNet": {"scale": 3, "channels": 4, "blocks": 1, "upsampler": "transposed"},
    "RCAN": {"scale": 2, "channels": 16, "groups": 2, "blocks": 2},
    "CAN": {"scale": 2, "channels": 16, "groups": 1, "blocks": 2},
    "RRDBNet": {"scale": 2, "channels": 4, "growth": 3, "blocks": 1},
    "SRVGGNetCompact": {"scale": 4, "channels": 4, "blocks": 2},
    "NAFNet": {"channels": 4, "encoders": (1,), "middle": 2, "decoders": (1,), "local_pooling": 8},
    "MiniSR": {"scale": 2, "channels": 4, "blocks": 2},
}
BUILT_IN_MODELS = [
    name for name, cls in jaxsr.models.MODELS.items() if cls.__module__.startswith("jaxsr")
]
