"""A network with linear layers, and its PyTorch format, added from outside the package."""

import re
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
from flax import nnx

import jaxsr
from jaxsr.models import get_model_config
from jaxsr.weights import CONV2D, IDENTITY, export_torch, read_tensors, to_state_dict
from jaxsr.weights.formats import srvggnet
from jaxsr.weights.variables import get_arrays
from tests.support.helpers import build_random_model
from tests.weights.plugin import import_plugin, restore_registries


@pytest.fixture(scope="module")
def plugin():
    with import_plugin() as names:
        yield names


@pytest.fixture(autouse=True)
def temporary_registrations(plugin):
    with restore_registries():
        yield


@pytest.fixture(scope="module")
def model(plugin):
    return build_random_model("ChannelAttentionNet", scale=3, blocks=3, temperature=0.5)


def test_export_applies_each_transform(model):
    tensors = to_state_dict(model)
    blocks = model.body.blocks
    expected = {
        "conv_first.weight": model.head.kernel[...].transpose(3, 2, 0, 1),
        "layers.1.norm1.weight": blocks.norm.scale[1],
        "layers.2.proj.weight": blocks.output.kernel[2].T,
        "layers.2.bias_table": blocks.position_table[2],
        "mlp.2.weight": model.mlp[1].kernel[...].T,
        "mlp.2.bias": model.mlp[1].bias[...],
    }
    for key, tensor in expected.items():
        np.testing.assert_array_equal(tensors[key], tensor, strict=True)


def test_export_round_trips(model, tmp_path):
    path = tmp_path / "model.pth"
    notes = export_torch(model, path)
    assert "temperature=0.5" in notes[1]
    assert read_tensors(path)["layers.0.position_index"].dtype == np.int64
    loaded = jaxsr.load(path)
    assert get_model_config(loaded) == get_model_config(model)
    np.testing.assert_equal(get_arrays(loaded), get_arrays(model))


def test_config_is_inferred_from_a_bare_state_dict(model, save_tensors, capsys):
    tensors = to_state_dict(model) | {"layers.0.position_index": np.zeros(99, int)}
    loaded = jaxsr.load(save_tensors(tensors))
    assert get_model_config(loaded) == get_model_config(model) | {"temperature": 1.0}
    assert "Assumed temperature=1.0" in capsys.readouterr().err


def test_key_mapping_is_strict(model, save_tensors):
    tensors = to_state_dict(model)
    tensors["layers.1.scale"] = tensors.pop("layers.1.bias_table")
    tensors["layers.0.qkv.weight"] = tensors["layers.0.qkv.weight"].T
    message = "Missing: layers.1.bias_table\n.*Unexpected: layers.1.scale\n.*shape: layers.0.qkv"
    with pytest.raises(jaxsr.UserError, match=message):
        jaxsr.load(save_tensors(tensors))


def test_registered_format_overrides_the_unsupported_network_error(plugin, model, save_tensors):
    swinir_key = "layers.{i}.residual_group.blocks.0.attn.proj"

    @jaxsr.weights.register_format
    class SwinIRLikeFormat(plugin.ChannelAttentionFormat):
        layout = "swinir-like"
        key_map = plugin.ChannelAttentionFormat.key_map | {
            "body.blocks.{i}.output": (swinir_key, jaxsr.weights.LINEAR)
        }

    tensors = to_state_dict(model, "swinir-like")
    np.testing.assert_equal(get_arrays(jaxsr.load(save_tensors(tensors))), get_arrays(model))
    with pytest.raises(jaxsr.UserError, match="This is HAT"):
        jaxsr.load(save_tensors(tensors | {"layers.0.overlap_attn.weight": np.ones(1)}))


def test_format_with_loose_required_keys_does_not_capture_other_networks(plugin, fixture_directory):
    @jaxsr.weights.register_format
    class LooseFormat(plugin.ChannelAttentionFormat):
        layout = "loose"
        required_keys = ("conv_first.weight",)

    assert type(jaxsr.load(fixture_directory / "basicsr_rrdbnet.pth")) is jaxsr.models.RRDBNet


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"required_keys": ()}, "must set the class attribute `required_keys`"),
        ({"ignored_keys": "*.mask"}, "must be a tuple of strings"),
        ({"network": "Missing"}, "Unknown model 'Missing'"),
        ({"key_map": {"head": "conv_first"}}, r"\(key template, transform\) tuple"),
        ({"layout": "basicsr"}, "already has a format"),
    ],
)
def test_invalid_format_is_rejected_at_registration(attributes, message):
    attributes = {"layout": "invalid", "__module__": __name__} | attributes
    with pytest.raises(jaxsr.UserError, match=message):
        jaxsr.weights.register_format(type("Invalid", (srvggnet.BasicSRFormat,), attributes))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"mlp.{i}": ("mlp.{i}", CONV2D)}, r"'mlp.0.kernel' has the shape \(4, 4\).*4 axes"),
        ({"mlp.{i}": ("mlp.{index}", IDENTITY)}, "'index' is not an integer"),
        ({"mlp.{i}": ("mlp.0", IDENTITY)}, "maps both 'mlp.0.bias' and 'mlp.1.bias' to"),
    ],
)
def test_invalid_key_map_entry_raises(plugin, model, entries, message):
    @jaxsr.weights.register_format
    class InvalidFormat(plugin.ChannelAttentionFormat):
        layout = "invalid"
        key_map: ClassVar = plugin.ChannelAttentionFormat.key_map | entries

    with pytest.raises(jaxsr.UserError, match=message):
        to_state_dict(model, "invalid")


def test_documented_example_round_trips(save_tensors):
    page = (Path(__file__).parents[2] / "docs" / "checkpoints.md").read_text("utf-8")
    code = re.search(r"## Adding a format.*?```python\n(.*?)```", page, re.DOTALL)[1]
    names = {"__name__": __name__}
    exec(code, names)
    model = names["PixelMLP"](3, channels=4, layers=3, rngs=nnx.Rngs(1))
    loaded = jaxsr.load(save_tensors(to_state_dict(model)))
    np.testing.assert_equal(get_arrays(loaded), get_arrays(model))
    assert loaded(np.zeros((1, 2, 5, 3), np.float32)).shape == (1, 6, 15, 3)
