"""Fixtures that several test packages use."""

import os

import jax
import numpy as np
import pytest
from click.testing import CliRunner

from jaxsr.cli import main
from jaxsr.devices import enable_compilation_cache
from tests.support.helpers import crop_photo, save_with_pillow


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "public_data" in getattr(item, "fixturenames", ()):
            item.add_marker("public_data")


@pytest.fixture(autouse=True, scope="session")
def compilation_cache(private_cache):
    """Lets tests share compiled programs. Outside tests, only the commands enable the cache."""
    enable_compilation_cache()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def one_device(monkeypatch):
    """Hides all virtual devices except the first, which makes training much faster."""
    devices = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda *_: devices)


@pytest.fixture
def public_data(pytestconfig):
    """The directory of the public test sets and checkpoints."""
    if "JAXSR_TEST_DATA" not in os.environ:
        pytest.skip("JAXSR_TEST_DATA is not set to the directory of the public test sets")
    return (pytestconfig.invocation_params.dir / os.environ["JAXSR_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def photo_directory(tmp_path_factory):
    """A directory with five images in `train` and one in `val`."""
    directory = tmp_path_factory.mktemp("photos")
    for index in range(5):
        pixels = crop_photo(61 + index, 83, seed=index)
        save_with_pillow(directory / "train" / f"{index}.png", pixels)
    save_with_pillow(directory / "val" / "held_out.png", crop_photo(45, 58, seed=9))
    return directory


@pytest.fixture(scope="session")
def tiny(photo_directory):
    """Config overrides for a run of a second or two. Tests share its compiled step."""
    return {
        "model.scale": 2,
        "model.channels": 4,
        "model.blocks": 1,
        "data.train": photo_directory / "train",
        "data.val": photo_directory / "val",
        "data.batch_size": 4,
        "data.patch_size": 16,
        "schedule.cosine_cycles": 0,
        "schedule.warmup_steps": 0,
        "log_every": 1,
    }


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """A function that runs `jaxsr` in an empty directory.

    With `error`, the command must fail and print that text to stderr. Otherwise it must succeed.
    """
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, error=None):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert bool(result.exit_code) == bool(error), result.output
        if error:
            assert error in result.stderr
        return result

    return run_command
