import json

import numpy as np
import pytest
from flax import nnx
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import jaxsr
from tests.support.helpers import build_random_model


@pytest.fixture
def path(tmp_path):
    model = build_random_model("EDSR", scale=2, channels=4, blocks=1, residual_scale=0.25)
    jaxsr.save(model, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def read_header(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["jaxsr"])


def test_header_holds_the_version_and_every_setting(path):
    assert read_header(path)["format_version"] == 1
    assert (
        read_header(path)["model"].items() >= {"residual_scale": 0.25, "pixel_range": 255}.items()
    )


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda header, tensors: header.update(format_version=99), "newer jaxsr"),
        (lambda header, tensors: header["model"].update(name="os.system"), "not a registered"),
        (lambda header, tensors: header["model"].update(blocks=10**9), "body.blocks.conv1"),
        (lambda header, tensors: tensors.pop("head.bias"), "head.bias"),
        (lambda header, tensors: tensors.update(extra=np.ones(1)), "extra"),
        (lambda header, tensors: header.clear(), "not one that jaxsr wrote"),
    ],
)
def test_invalid_header_or_tensors_raise(path, corrupt, message):
    header = read_header(path)
    tensors = load_file(path)
    corrupt(header, tensors)
    save_file(tensors, path, {"jaxsr": json.dumps(header)})
    with pytest.raises(jaxsr.UserError, match=message):
        jaxsr.load(path)


def test_a_flipped_bit_is_detected(path, rng):
    content = path.read_bytes()
    data_offset = 8 + int.from_bytes(content[:8], "little")
    offsets = [content.index(b"0.25") + 3, *rng.integers(data_offset, len(content), 8)]
    for offset in offsets:
        damaged = bytearray(content)
        damaged[offset] ^= 1
        path.write_bytes(damaged)
        with pytest.raises(jaxsr.UserError, match="checksum"):
            jaxsr.load(path)


def test_truncated_and_missing_files_raise(path):
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(jaxsr.UserError, match="damaged"):
        jaxsr.load(path)
    with pytest.raises(jaxsr.UserError, match="no model"):
        jaxsr.load(path.with_name("other"))


def test_an_unregistered_network_loads_into_an_instance(tmp_path):
    class CustomNet(nnx.Module):
        def __init__(self, seed):
            self.scale = 1
            self.conv = nnx.Conv(3, 3, (3, 3), rngs=nnx.Rngs(seed))

    jaxsr.save(CustomNet(0), tmp_path / "custom")
    loaded = jaxsr.load(tmp_path / "custom", model=CustomNet(1))
    np.testing.assert_array_equal(loaded.conv.kernel[...], CustomNet(0).conv.kernel[...])


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: setattr(model.body.blocks, "activation", jaxsr.layers.GELU()),
        lambda model: setattr(model.body.blocks, "residual_scale", 0.5),
        lambda model: setattr(model.body[0], "residual_scale", 0.5),
        lambda model: setattr(model, "mean", (0.0, 0.0, 0.0)),
        lambda model: setattr(model, "forward", lambda lr: lr),
    ],
)
def test_an_edited_network_never_loads_as_the_original(edit, tmp_path):
    model = build_random_model("EDSR", channels=4, blocks=1)
    edit(model)
    with pytest.warns(UserWarning, match="edited EDSR"):
        jaxsr.save(model, tmp_path / "edited")
    with pytest.raises(jaxsr.UserError, match="model=instance"):
        jaxsr.load(tmp_path / "edited")
    loaded = jaxsr.load(tmp_path / "edited", model=model)
    np.testing.assert_array_equal(loaded.head.kernel[...], model.head.kernel[...])


def test_changed_scale_of_a_scale_independent_network_is_saved(tmp_path):
    model = build_random_model("SRCNN", channels=(2, 2))
    model.scale = 3
    jaxsr.save(model, tmp_path / "x3")
    assert jaxsr.load(tmp_path / "x3").scale == 3
