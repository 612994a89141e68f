"""`jaxsr info`."""

import pytest
from flax import nnx

import jaxsr
from jaxsr import models
from jaxsr.training import load_config
from tests.support.helpers import build_random_model


def test_lists_devices_networks_and_configs(cli):
    output = cli("info").output
    assert all(name in output for name in ["Devices", "RCAN", "can-s", "rcan_x4", "charbonnier"])


def test_describes_names_configs_and_files(cli):
    output = cli("info", "edsr", "--size", "320x180").stdout
    assert all(value in output for value in ["1,517,571", "228.46", "73 input pixels"])
    assert "1,780,747" in cli("info", "can_s_x4").stdout
    assert "whole image" in cli("info", "CAN", "--preset", "can-s", "--scale", 2).stdout
    jaxsr.save(build_random_model("MiniSR", channels=4, blocks=1), "custom")
    assert "channels: 4" in cli("info", "custom").stdout


@pytest.mark.parametrize(
    ("argv", "max_parameters", "max_gflops"),
    [
        (["--max-params", "1M"], 1e6, None),
        (["--max-gflops", 0.5, "--max-params", "1,000,000"], None, 0.5),
    ],
)
def test_proposal_fits_its_budget(cli, argv, max_parameters, max_gflops):
    cli("info", *argv, "--scale", 2, "--size", "96x64", "-o", "custom.yaml")
    model_config = load_config("custom.yaml").model.model_dump()
    model = nnx.eval_shape(lambda: models.build(model_config, rngs=nnx.Rngs(0)))
    if max_gflops:
        budget_fraction = models.count_flops(model, 64, 96) / max_gflops / 1e9
    else:
        budget_fraction = models.count_parameters(model) / max_parameters
    assert 0.85 < budget_fraction <= 1
    assert model_config["blocks"] >= model_config["channels"] / 2
    if max_gflops:
        assert "Done" in cli("train", "custom.yaml", "--steps", 1, "--data.patch_size", 16).stdout


def test_invalid_arguments_raise(cli):
    cli("info", "RCANN", error="Did you mean 'RCAN'")
    cli("info", "--max-params", "10", error="Nothing fits")
    cli("info", "--max-params", "lots", error="500k")
    cli("info", "EDSR", "--size", "0x3", error="320x180")
    cli("info", "--import", "missing.py", error="no Python file")
