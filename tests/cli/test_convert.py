import json
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors import safe_open

import jaxsr
from jaxsr.models import get_model_config
from jaxsr.weights import to_state_dict
from jaxsr.weights.torch.writer import serialize_state_dict
from tests.support.helpers import build_random_model, crop_photo, load_with_pillow, save_with_pillow


@pytest.fixture
def model(cli):
    """An x3 VDSR, which is saved in the working directory as vdsr.pth, without its scale."""
    model = build_random_model("VDSR", scale=3, channels=4, layers=3)
    Path("vdsr.pth").write_bytes(serialize_state_dict(to_state_dict(model), {}, "params_ema"))
    return model


def test_assumptions_are_printed_and_stored(cli, model):
    stderr = cli("convert", "vdsr.pth", "a.safetensors").stderr
    with safe_open("a.safetensors", "numpy") as file:
        header = json.loads(file.metadata()["jaxsr"])
    assert header["model"]["scale"] == 4
    for text in ("Assumed scale=4", "EMA"):
        assert text in stderr
        assert text in " ".join(header["notes"])


@pytest.mark.parametrize("option", [("--scale", 3), ("--set", "scale=3")])
def test_conversion_round_trips(cli, model, option):
    cli("convert", "vdsr.pth", "a.safetensors", *option)
    cli("convert", "a.safetensors", "new/b.pt")
    assert get_model_config(jaxsr.load("new/b.pt")) == get_model_config(model)


def test_upscale_takes_a_pytorch_file_and_a_blend(cli, model):
    jaxsr.save(jax.tree.map(lambda x: -x, model), "other.safetensors")
    save_with_pillow(Path("a.png"), crop_photo(9, 11))
    options = ("--model", "vdsr.pth", "--scale", 3, "--blend", "other.safetensors", 0.25)
    cli("upscale", "a.png", "-o", "b.png", *options)
    expected = jaxsr.upscale(jax.tree.map(lambda x: x / 2, model), crop_photo(9, 11))
    np.testing.assert_array_equal(load_with_pillow("b.png"), expected)


def test_existing_files_are_replaced_only_with_overwrite(cli, model):
    Path("existing.safetensors").write_text("previous content")
    cli("convert", "vdsr.pth", "existing.safetensors", error="--overwrite")
    cli("convert", "vdsr.pth", "./vdsr.pth", "--overwrite", error="is a source")
    assert Path("existing.safetensors").read_text() == "previous content"
    cli("convert", "vdsr.pth", "existing.safetensors", "--overwrite")
    assert jaxsr.load("existing.safetensors").scale == 4


def test_invalid_arguments_raise(cli, model, monkeypatch):
    for module in ("torch", "onnxruntime"):
        monkeypatch.setitem(sys.modules, module, None)
    cli("convert", "vdsr.pth", "a.safetensors", "--verify", error="jax-superres[verify]")
    cli("convert", "vdsr.pth", "a.onnx", error="jax-superres[onnx]")
    cli("convert", "vdsr.pth", "a.txt", error=".safetensors, .pth, .pt, .onnx")
    cli("convert", "vdsr.pth", "a.pt", "--set", "scale", error="NAME=VALUE")
    cli("convert", "vdsr.pth", "a.pt", "--set", "scale=big", error="Invalid value 'big'")
    cli("convert", "vdsr.pth", "a.pt", "--to-layout", "basicsr", error="pytorch-vdsr")
    cli("convert", "missing.pth", "a.pt", error="no model at missing.pth")
    assert not list(Path().glob("a.*"))
