import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsr
from jaxsr.models import EDSR, NAFNet, build_abstract_model, get_model_config
from jaxsr.models.registry import resolve_model_config
from jaxsr.weights import importing, read_tensors, to_state_dict
from jaxsr.weights.formats.registry import FORMATS, detect_formats
from jaxsr.weights.variables import get_arrays
from tests.support.helpers import build_random_model
from tests.weights.upstream_settings import get_upstream_settings

FIXTURE_NAMES = ["basicsr_compact", "basicsr_edsr", "basicsr_rcan", "basicsr_rrdbnet"]
FIXTURE_NAMES += ["spandrel_nafnet", "spandrel_rcan", "torchsr_edsr", "torchsr_rcan"]


@pytest.fixture
def load_tensors(save_tensors):
    def save_and_load(tensors, file_name="model.pth", **options):
        return jaxsr.load(save_tensors(tensors, file_name), **options)

    return save_and_load


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_fixture_files_match_pytorch_outputs(fixture_directory, name):
    model = jaxsr.load(fixture_directory / f"{name}.pth", **get_upstream_settings(name))
    outputs = np.load(fixture_directory / "outputs.npz")
    assert outputs[name].std() > 0.01
    sr = model(outputs["lr"][..., : model.image_channels])
    np.testing.assert_allclose(sr, outputs[name], rtol=0, atol=1e-4)


def test_overridden_settings_are_not_searched(fixture_directory, capsys):
    path = fixture_directory / "trained_scaled.pth"
    model = jaxsr.load(path, layout="super-image", residual_scale=0.5, activation="relu")
    assert (model.pixel_range, get_model_config(model)["residual_scale"]) == (1, 0.5)
    assert "residual_scale" not in capsys.readouterr().err
    with pytest.raises(jaxsr.UserError, match=r"Did you mean 'model.residual_scale'"):
        jaxsr.load(path, res_scale=0.1)
    with pytest.raises(jaxsr.UserError, match="'basicsr' does not fit"):
        jaxsr.load(path, layout="basicsr")


@pytest.mark.parametrize(
    ("network", "preset"),
    [
        (EDSR, "baseline"),
        (EDSR, "large"),
        *((NAFNet, name) for name in NAFNet.presets if name != "sr"),
    ],
)
def test_published_sizes_get_their_published_settings(network, preset):
    expected = resolve_model_config(network.__name__, preset)
    model = build_abstract_model(expected)
    formats = [candidate for candidate in FORMATS.values() if candidate.network == network.__name__]
    for torch_format in formats[:2]:
        buffers = torch_format.create_buffers(model)
        tensors = {key: np.float32(buffer) for key, buffer in buffers.items()}
        for location in torch_format.create_converter(model).iterate_locations():
            shape = location.transform.get_torch_shape(location.shape)
            tensors[location.key] = np.broadcast_to(np.float32(0), shape)
        candidate = importing.list_config_candidates(detect_formats(tensors), tensors)[0]
        assert resolve_model_config(**candidate.settings) == expected


def test_scale_is_parsed_from_the_file_name(load_tensors, capsys):
    tensors = to_state_dict(build_random_model("SRCNN", channels=(2, 2)))
    scales = {"srcnn_x3.pth": 3, "2x_faces.pth": 2, "patch_64x64.pth": 4}
    assert {name: load_tensors(tensors, name).scale for name in scales} == scales
    assert "Assumed scale=3" in capsys.readouterr().err
    assert load_tensors(tensors, "srcnn_x3.pth", scale=2, image_channels=1).image_channels == 1
    assert "may not be trained for x2" in capsys.readouterr().err


@pytest.mark.parametrize("name", FIXTURE_NAMES[::3])
@given(data=st.data())
def test_one_corrupted_tensor_raises(fixture_directory, load_tensors, name, data):
    tensors = read_tensors(fixture_directory / f"{name}.pth")
    key = data.draw(st.sampled_from(sorted(tensors)))
    change = data.draw(st.sampled_from(["drop", "add", "flatten", "empty", "nan"]))
    original = tensors.pop(key)
    tensors |= {
        "drop": {},
        "add": {key: original, f"{key}2": original},
        "flatten": {key: original.reshape(-1, 1)},
        "empty": {key: original[:0]},
        "nan": {key: original * np.nan},
    }[change]
    with pytest.raises(jaxsr.UserError) as raised:
        load_tensors(tensors)
    assert change not in ("add", "nan") or key in str(raised.value)


def test_error_lists_missing_unexpected_and_misshapen_tensors(fixture_directory, load_tensors):
    tensors = read_tensors(fixture_directory / "basicsr_edsr.pth") | {"conv_last.bias": np.ones(9)}
    tensors["extra"] = tensors.pop("body.0.conv2.bias")
    message = r"Missing: body.0.conv2.bias\n  Unexpected: extra\n  Wrong shape: conv_last.bias"
    with pytest.raises(jaxsr.UserError, match=message):
        load_tensors(tensors)


def test_unknown_network_error_lists_its_keys(load_tensors):
    with pytest.raises(jaxsr.UserError, match=r"no network that jaxsr knows; its tensors are a.b"):
        load_tensors({"a.b": np.ones(1)})
    with pytest.raises(jaxsr.UserError, match="U-Net discriminator"):
        load_tensors(dict.fromkeys(["conv0.weight", "conv8.weight_orig", "conv9.bias"], np.ones(1)))


def test_srcnn_with_named_stages_loads(load_tensors):
    model = build_random_model("SRCNN", channels=(2, 3))
    names = {"conv1": "features.0", "conv2": "map.0", "conv3": "reconstruction"}
    tensors = {}
    for key, tensor in to_state_dict(model).items():
        layer, leaf = key.split(".")
        tensors[f"{names[layer]}.{leaf}"] = tensor
    np.testing.assert_equal(get_arrays(load_tensors(tensors)), get_arrays(model))


def test_missing_output_convolution_is_reported_as_missing(fixture_directory, load_tensors):
    tensors = read_tensors(fixture_directory / "torchsr_edsr.pth")
    del tensors["tail.1.bias"]
    with pytest.raises(jaxsr.UserError, match=r"Missing: tail.1.bias$"):
        load_tensors(tensors)


@pytest.mark.parametrize("value", [0.0, np.nan])
def test_singular_or_non_finite_mean_shift_raises(fixture_directory, load_tensors, value):
    tensors = read_tensors(fixture_directory / "torchsr_edsr.pth")
    tensors["sub_mean.weight"] = np.full((3, 3, 1, 1), value)
    with pytest.raises(jaxsr.UserError, match="finite and invertible"):
        load_tensors(tensors)


def test_network_beside_an_unknown_module_names_the_entry_to_pass(fixture_directory, load_tensors):
    network = read_tensors(fixture_directory / "basicsr_compact.pth")
    tensors = {f"sr.{key}": tensor for key, tensor in network.items()}
    tensors["sharpen.weight"] = np.ones(1)
    with pytest.raises(jaxsr.UserError, match=r"modules are sr, sharpen.*--entry sr"):
        load_tensors(tensors)
    assert type(load_tensors(tensors, entry="sr")).__name__ == "SRVGGNetCompact"
