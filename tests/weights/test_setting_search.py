"""Settings that a checkpoint's tensors do not reveal are found, or the file is refused."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import jaxsr
from jaxsr.models import get_model_config
from jaxsr.weights import read_tensors, to_state_dict
from tests.support.helpers import build_random_model, crop_photo, save_with_pillow

DIV2K_NORMALIZATION = {"pixel_range": 255, "mean": [0.4488, 0.4371, 0.404]}
LEAKY_RELU = {"name": "leaky_relu", "slope": 0.2}


def read_with_residual_scale(path, residual_scale):
    """Returns weights that compute, with `residual_scale`, what those in `path` compute with 1."""
    tensors = read_tensors(path)
    for key in tensors:
        if ".body.2." in key:
            tensors[key] = tensors[key] / residual_scale
    return tensors


@pytest.mark.parametrize(
    ("name", "residual_scale", "activation"),
    [
        *(("relu", value, "relu") for value in (0.1, 0.2, 0.5, 0.8, 1.0)),
        *(("leaky_relu", value, LEAKY_RELU) for value in (0.2, 1.0)),
    ],
)
def test_search_finds_the_training_settings(
    fixture_directory, save_tensors, name, residual_scale, activation
):
    tensors = read_with_residual_scale(fixture_directory / f"trained_{name}.pth", residual_scale)
    settings = get_model_config(jaxsr.load(save_tensors(tensors)))
    assert settings["residual_scale"] == residual_scale
    assert settings["activation"] == activation


@pytest.mark.parametrize("residual_scale", [0.125, 0.35, 4.0])
def test_residual_scale_outside_the_searched_values_is_refused(
    fixture_directory, save_tensors, residual_scale
):
    tensors = read_with_residual_scale(fixture_directory / "trained_relu.pth", residual_scale)
    with pytest.raises(jaxsr.UserError, match="--set residual_scale="):
        jaxsr.load(save_tensors(tensors))


def test_activation_is_searched_when_the_other_settings_are_passed(fixture_directory):
    model = jaxsr.load(
        fixture_directory / "trained_leaky_relu.pth", layout="original", residual_scale=1
    )
    assert get_model_config(model)["activation"] == LEAKY_RELU


@pytest.mark.parametrize(
    ("name", "layout", "expected"),
    [
        ("scaled", "original", {"residual_scale": 0.1, **DIV2K_NORMALIZATION}),
        ("super_image", "super-image", {"residual_scale": 1, "pixel_range": 1, "mean": [0, 0, 0]}),
    ],
)
def test_search_separates_layouts_with_equal_keys(
    fixture_directory, capsys, name, layout, expected
):
    assert (
        get_model_config(jaxsr.load(fixture_directory / f"trained_{name}.pth")).items()
        >= expected.items()
    )
    assert f"{layout} layout" in capsys.readouterr().err


def test_note_lists_the_alternatives_that_score_the_same(fixture_directory, capsys):
    jaxsr.load(fixture_directory / "trained_relu.pth")
    alternatives = capsys.readouterr().err.partition("Not ruled out:")[2]
    assert "activation=gelu" in alternatives  # On features in the hundreds it is almost a ReLU.
    assert "pixel_range" not in alternatives


def test_edsr_without_an_upsampler_loads_at_scale_1(fixture_directory, rng):
    model = jaxsr.load(fixture_directory / "trained_denoiser.pth")
    assert model.scale == 1
    clean = crop_photo(21, 30)[None] / np.float32(255)
    noisy = clean + rng.normal(0, 0.05, clean.shape).astype(np.float32)
    assert np.abs(model(noisy) - clean).mean() < np.abs(noisy - clean).mean()
    assert get_model_config(model)["residual_scale"] == 1


@pytest.mark.parametrize("residual_scale", [0.1, 0.2, 0.5, 0.8])
def test_denoiser_with_an_unusual_residual_scale_is_refused(
    fixture_directory, save_tensors, residual_scale
):
    tensors = read_with_residual_scale(fixture_directory / "trained_denoiser.pth", residual_scale)
    with pytest.raises(jaxsr.UserError, match="--set residual_scale=VALUE") as raised:
        jaxsr.load(save_tensors(tensors))
    message = str(raised.value)
    assert not re.search(r"--set residual_scale=\d", message)
    assert "usually has residual_scale=1.0 or residual_scale=0.1" in message


@pytest.mark.parametrize(
    ("network", "arguments"),
    [
        ("EDSR", {"channels": 8, "blocks": 2}),
        ("EDSR", {"channels": 4, "blocks": 1, "image_channels": 4}),
        ("SRVGGNetCompact", {"channels": 4, "blocks": 1, "activation": "relu"}),
    ],
)
def test_refusal_names_options_that_load_the_checkpoint(cli, save_tensors, network, arguments):
    model = build_random_model(network, scale=2, **arguments)
    path = save_tensors(to_state_dict(model))
    save_with_pillow(Path("in.png"), crop_photo(9, 11))
    message = cli("upscale", "in.png", "-o", "out.png", "--model", path, error="--set").stderr
    assert not Path("out.png").exists()
    options = shlex.split(re.search(r"--set .*", message)[0])
    cli("convert", path, "model.safetensors", *options)
    assert get_model_config(jaxsr.load("model.safetensors")) == get_model_config(model)
