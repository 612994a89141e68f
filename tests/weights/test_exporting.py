import jax
import numpy as np
import pytest

import jaxsr
from jaxsr.models import get_model_config
from jaxsr.weights import export_torch, interpolate, to_state_dict
from jaxsr.weights.formats.registry import FORMATS
from jaxsr.weights.variables import get_arrays
from tests.support.helpers import build_random_model

RESIDUAL_NET_SETTINGS = {
    "scale": 3,
    "channels": 6,
    "blocks": 2,
    "residual_scale": 0.3,
    "mean": (0.1, 0.2, 0.3),
}
NONDEFAULT_SETTINGS = {
    "EDSR": RESIDUAL_NET_SETTINGS,
    "RCAN": RESIDUAL_NET_SETTINGS | {"groups": 3, "attention": {"name": "se", "reduction": 3}},
    "RRDBNet": {"scale": 3, "channels": 4, "blocks": 2, "growth": 3},
    "SRVGGNetCompact": {"scale": 2, "channels": 5, "blocks": 3, "activation": "leaky_relu"},
    "NAFNet": {"channels": 2, "encoders": (2,), "middle": 3, "decoders": (1,), "local_pooling": 9},
    "SRCNN": {"scale": 3, "channels": (3, 2), "kernel_sizes": (5, 1, 3), "image_channels": 1},
    "VDSR": {"scale": 2, "channels": 3, "layers": 5, "y_only": False, "use_bias": True},
}


@pytest.mark.parametrize(("network", "layout"), list(FORMATS))
def test_export_round_trips(tmp_path, network, layout):
    model = build_random_model(network, **NONDEFAULT_SETTINGS[network])
    notes = export_torch(model, tmp_path / "model.pth", layout)
    assert "Other programs cannot tell" in notes[1]
    loaded = jaxsr.load(tmp_path / "model.pth")
    assert get_model_config(loaded) == get_model_config(model)
    np.testing.assert_equal(get_arrays(loaded), get_arrays(model))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("EDSR", {"activation": "gelu"}, "has no activation=gelu"),
        ("EDSR", {"norm": "layer"}, "no key for the variable 'body.blocks.norm1"),
        ("SRBaseline", {}, "Export it to ONNX"),
    ],
)
def test_settings_that_pytorch_lacks_raise(name, arguments, message):
    with pytest.raises(jaxsr.UserError, match=message):
        to_state_dict(build_random_model(name, scale=2, channels=4, blocks=1, **arguments))


def test_setting_that_only_affects_initialization_exports():
    model = build_random_model("EDSR", scale=2, channels=4, blocks=1, upsampler="icnr")
    assert to_state_dict(model)["upsample.0.weight"].shape == (16, 4, 3, 3)


def test_interpolation():
    first = build_random_model("MiniSR", channels=4, blocks=2)
    second = jax.tree.map(lambda x: 3 * x, first)
    original_arrays = get_arrays(first)
    for name, blended in get_arrays(interpolate(first, second, 0.25)).items():
        np.testing.assert_allclose(blended, 1.5 * original_arrays[name], rtol=1e-6)
    np.testing.assert_equal(get_arrays(first), original_arrays)
    with pytest.raises(jaxsr.UserError, match="between 0 and 1"):
        interpolate(first, second, 1.5)
    with pytest.raises(jaxsr.UserError, match="blocks: 2 against 3"):
        interpolate(first, build_random_model("MiniSR", channels=4, blocks=3), 0.5)
