"""The `jaxsr train` command and its argument parser."""

import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxsr
from jaxsr.cli.train import parse_config_arguments
from jaxsr.config import load_config
from tests.support.helpers import crop_photo, load_with_pillow, save_with_pillow


def test_the_default_run_suggests_a_working_command(cli):
    result = cli("train", "--steps", 2, "--model.channels", 4, "precision=bfloat16")
    lines = result.stdout.splitlines()
    assert lines[0].startswith("Devices: 8 x cpu")
    assert "dB over bicubic" in lines[-3]
    assert Path(lines[-2].split(": ")[1]).is_file()
    save_with_pillow(Path("photo.jpg"), crop_photo(9, 11))
    cli(*lines[-1].split()[2:])
    assert load_with_pillow("big.png").shape == (36, 44, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--stepz", "3"], "Did you mean 'steps'?"),
        (["--model.chanels", "3"], "Did you mean 'model.channels'?"),
        (["--model", "edrs"], "Did you mean 'EDSR'?"),
        (["--loss", "charbonier"], "Did you mean 'charbonnier'?"),
        (["--ema"], "needs a value"),
        (["--data", "nowhere"], "no file or directory"),
        (["--val", "nowhere"], "no file or directory"),
        (["--data", "empty"], "no images"),
        (["--data", "broken"], "truncated.png"),
        (["--data", "small"], "at most 40"),
        (["--data.patch_size", "50"], "scale 4 does not divide. Try 48 or 52"),
    ],
)
def test_invalid_arguments_fail_before_the_first_step(cli, arguments, message):
    Path("empty").mkdir()
    png_bytes = save_with_pillow(Path("small/a.png"), crop_photo(41, 99)).read_bytes()
    save_with_pillow(Path("broken/good.png"), crop_photo(99, 99))
    Path("broken/truncated.png").write_bytes(png_bytes[:999])
    assert cli("train", *arguments, error=message).stderr.count("Error:") == 1
    assert not Path("runs").exists()


def test_every_override_syntax_is_parsed():
    arguments = ["--ema", "0", "custom.yaml", "--data.batch-size=4", "optimizer.betas=[0.5, 0.9]"]
    overrides = {"ema": 0, "data.batch_size": 4, "optimizer.betas": [0.5, 0.9]}
    assert parse_config_arguments(arguments) == ("custom.yaml", overrides)


def test_paths_are_not_parsed_as_yaml_and_options_have_precedence():
    arguments = ["data.cache=007", "finetune.source=null", "steps=1", "seed=2"]
    overrides = {"data.cache": "007", "finetune.source": None, "steps": 3, "seed": 2}
    assert parse_config_arguments(arguments, {"steps": 3, "seed": None}) == ("default", overrides)


OPTIONS = ["--data.flip", "--model", "--loss", "--steps.x", "--model.name", "--.", "--"]
VALUES = ["1", "[1]", "{a: b}", "{1: 2}", "null", "[", "*a", "!x y", "2024-13-45"]
ARGUMENTS = st.sampled_from(OPTIONS) | st.sampled_from(VALUES) | st.text(max_size=4)


@settings(max_examples=200)
@given(st.lists(ARGUMENTS, max_size=4))
def test_arbitrary_arguments_give_a_config_or_a_user_error(arguments):
    try:
        assert load_config(*parse_config_arguments(arguments)).workdir.is_absolute()
    except jaxsr.UserError as error:
        assert str(error)


def test_help_does_not_import_jax():
    script = Path(__file__).parents[2] / "train.py"
    command = [sys.executable, "-X", "importtime", script, "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--workdir" in result.stdout
    assert "jaxlib" not in result.stderr
