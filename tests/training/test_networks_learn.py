"""Every built-in network, and a user's own, trains through `jaxsr train`."""

import json
import subprocess
import sys

import pytest

from jaxsr.config.loading import dump_yaml
from tests.support.helpers import load_with_pillow
from tests.support.small_models import BUILT_IN_MODELS, SMALL_MODEL_CONFIGS
from tests.support.training_runs import read_metric_records

USER_CODE = """
import jax.numpy as jnp
from flax import nnx
import jaxsr

@jaxsr.layers.register("attention")
class Peak(jaxsr.layers.Attention):
    def attend(self, x):
        return nnx.sigmoid(x.max((1, 2), keepdims=True))

@jaxsr.layers.register("block")
class Half(jaxsr.layers.ResidualBlock):
    def __call__(self, x):
        return super().__call__(x) / 2

@jaxsr.models.register
class Mine(jaxsr.models.Generator):
    def __init__(self, scale: int = 2, *, width: int = 4, rngs: nnx.Rngs):
        super().__init__(scale)
        block = {"name": "Half", "attention": "Peak"}
        self.net = jaxsr.models.ResidualNet(scale, channels=width, blocks=1, block=block, rngs=rngs)

    def forward(self, lr):
        return self.net(lr)

@jaxsr.losses.register
def cubed(sr, hr):
    return jnp.mean(jnp.abs(sr - hr) ** 3)

@jaxsr.degrade.register
class Decimate:
    margin = 0

    def __init__(self, scale: int, offset: int = 0):
        self.scale = scale
        self.offset = offset

    def __call__(self, key, hr):
        return hr[:, self.offset :: self.scale, self.offset :: self.scale], hr
"""


# The networks that do not train on bicubic inputs.
DEGRADATION_NAMES = {"VDSR": "MixedBicubic", "NAFNet": "Denoising"}
MODEL_NAMES = [name for name in BUILT_IN_MODELS if name not in ("Bicubic", "MiniSR")]


@pytest.fixture
def train_arguments(photo_directory):
    arguments = ["--data", photo_directory / "train", "--val", photo_directory / "val"]
    arguments += ["--data.batch_size", 8, "--data.patch_size", 24]
    return [*arguments, "--schedule.warmup_steps", 3, "--workdir", "run"]


def run_in_new_process(*arguments):
    """Runs a `jaxsr` command, and returns the last line of its output."""
    command = [sys.executable, "-m", "jaxsr", *map(str, arguments)]
    return subprocess.check_output(command, text=True).splitlines()[-1]


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_a_small_network_reduces_its_loss(
    name, cli, train_arguments, photo_directory, tmp_path, one_device
):
    config = {
        "model": {"name": name, **SMALL_MODEL_CONFIGS[name]},
        "degradation": DEGRADATION_NAMES.get(name, "Bicubic"),
        "optimizer": {"learning_rate": 5e-3},
    }
    (tmp_path / "small.yaml").write_bytes(dump_yaml(json.loads(json.dumps(config))))
    cli("train", "small.yaml", *train_arguments, "--steps", 60, "--log_every", 10)
    records = read_metric_records(tmp_path / "run")
    assert records[-1]["loss"] < 0.7 * records[0]["loss"]
    if name == "VDSR":
        result = cli("eval", photo_directory / "val", "--model", "run", "--scale", 3)
        assert "(x3, Y" in result.stdout


def test_imported_user_code_trains_and_runs_in_new_processes(
    cli, train_arguments, photo_directory, tmp_path
):
    (tmp_path / "my.py").write_text(USER_CODE)
    arguments = ["--import", "my.py", "--model", "Mine", "--model.width", 6, "--model.scale", 2]
    arguments += ["--loss", "cubed", "--degradation", "Decimate", "--degradation.offset", 1]
    next_command = run_in_new_process("train", *arguments, *train_arguments, "--steps", 2)
    assert next_command.endswith("run --import my.py")
    assert "cubed" in (tmp_path / "run/metrics.jsonl").read_text()

    image_directory = photo_directory / "val"
    model_arguments = ["--model", "run", "--import", "my.py"]
    cli("eval", image_directory, "--model", "run", error="--import FILE")
    assert "dB" in run_in_new_process("eval", image_directory, *model_arguments)
    run_in_new_process("upscale", image_directory, "-o", "out", *model_arguments)
    assert load_with_pillow(tmp_path / "out/held_out.png").shape == (90, 116, 3)
