import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from jaxsr.compilation import count_program, targets

SMALL_EDSR = ["edsr_baseline_x4", "--scale", 2, "--model.channels", 8, "--model.blocks", 3]


@pytest.mark.cuda_extra
def test_a_step_on_eight_gpus_has_one_collective(cli):
    settings = ["--data.patch_size", 16, "--precision", "bfloat16"]
    result = cli("compile", *SMALL_EDSR, *settings, "--target", "h100:8", "--hlo", "hlo", "--json")
    report = json.loads(result.stdout)
    # A 3x3 convolution has 9 x inputs x outputs weights and a bias for each output.
    parameter_count = (27 * 8 + 8) + 7 * (72 * 8 + 8) + (72 * 32 + 32) + (72 * 3 + 3)
    assert report["collectives"] == {
        "all-reduce": {"count": 1, "byte_count": 4 * (parameter_count + 2)}
    }
    assert report["host_synchronization_count"] == 0
    assert report["argument_bytes"] > 4 * 4 * parameter_count  # With Adam's moments and the EMA.
    assert report["fits"]
    assert report["launch_count"] == count_program(Path("hlo").read_text()).launch_count
    assert [path.name for path in Path().iterdir()] == ["hlo"]


@pytest.mark.cuda_extra
def test_a_new_process_needs_no_environment_and_logs_nothing():
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "TF_CPP"))}
    arguments = [
        "compile",
        "compact_x4",
        "model.blocks=1",
        "--target",
        "t4",
        "--forward",
        "5000x6000",
    ]
    result = subprocess.run(
        [sys.executable, "-m", "jaxsr", *arguments], env=environment, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert "no. Pass a smaller --tile" in result.stdout
    assert "3 cuDNN calls" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["--target", "h10"], "Did you mean 'h100'"),
        (["--target", "h100", "--forward", "480"], "HEIGHTxWIDTH"),
        (["--target", "h100", "--hlo", "absent/hlo"], "existing directory"),
        (["--target", "h100", "--data.batchsize", 4], "data.batch_size"),
        pytest.param(["--target", "h100:3"], "15 or 18", marks=pytest.mark.cuda_extra),
        pytest.param(
            ["--target", "a100", "--convolutions", "fused"], "h100", marks=pytest.mark.cuda_extra
        ),
    ],
)
def test_invalid_arguments_raise(cli, arguments, error):
    cli("compile", *SMALL_EDSR, *arguments, error=error)


def test_a_missing_plugin_names_the_extra(cli, monkeypatch):
    monkeypatch.setattr(targets, "is_cuda_plugin_installed", lambda: False)
    cli("compile", "--target", "h100", error="pip install '.[cuda]'")
