import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from flax import nnx

import jaxsr
from jaxsr import memory
from jaxsr.inference.planning import TilePlanner
from jaxsr.inference.predictor import TilePredictor
from jaxsr.media import DecodedImage
from tests.inference.support import MeanModel, apply_to_whole_image
from tests.support.helpers import build_random_model, crop_photo, save_with_pillow

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The limits are Linux's")

MEGABYTE = 10**6
NAFNET = {"channels": 4, "encoders": (1,), "middle": 1, "decoders": (1,)}


@pytest.fixture
def limit_address_space(monkeypatch):
    """Reports an RLIMIT_AS that leaves the given bytes, without enforcing it on the test run."""
    usage = psutil.Process().memory_info()

    def set_remaining_bytes(byte_count):
        def get_limits(self, resource):
            if resource == psutil.RLIMIT_AS:
                return usage.vms + byte_count, psutil.RLIM_INFINITY
            return psutil.RLIM_INFINITY, psutil.RLIM_INFINITY

        monkeypatch.setattr(psutil.Process, "memory_info", lambda self: usage)
        monkeypatch.setattr(psutil.Process, "rlimit", get_limits)

    return set_remaining_bytes


def test_the_protocol_records_tiles_that_change_the_score(tmp_path, limit_address_space):
    lr = save_with_pillow(tmp_path / "lr/a.png", crop_photo(300, 340)).parent
    save_with_pillow(lr / "b.png", crop_photo(30, 34))
    untiled = jaxsr.evaluate(lr, MeanModel(), lr=lr)
    requested = jaxsr.evaluate(lr, MeanModel(), lr=lr, tile=80)
    assert requested.psnr != untiled.psnr
    assert str(requested.protocol) == f"{untiled.protocol}, 1 of 2 images in tiles of 80 px"
    limit_address_space(MEGABYTE)
    assert jaxsr.evaluate(lr, MeanModel(), lr=lr) == requested


def test_exact_tiles_are_not_recorded(tmp_path):
    path = save_with_pillow(tmp_path / "a.png", crop_photo(60, 64))
    assert jaxsr.evaluate(path, jaxsr.models.Bicubic(2), tile=8).protocol.tiling is None


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("RCAN", {"channels": 2, "groups": 1, "blocks": 1}),
        pytest.param("CAN", {"channels": 16, "groups": 1, "blocks": 1}, marks=pytest.mark.slow),
        pytest.param("NAFNet", NAFNET, marks=pytest.mark.slow),
    ],
)
def test_pooling_networks_are_tiled_within_a_limit(limit_address_space, batches, name, settings):
    model = build_random_model(name, scale=1, **settings)
    image = crop_photo(200, 400) / np.float32(255)
    expected = apply_to_whole_image(model, image)
    limit_address_space(400 * MEGABYTE)
    actual = jaxsr.upscale(model, image)
    assert len(batches) > 1
    np.testing.assert_allclose(actual, expected, atol=0.5 / 255)


@pytest.mark.parametrize(
    ("arguments", "operation"),
    [
        (["upscale", "-o", "out.png", "--model", "bicubic"], "the upscaled image"),
        (["degrade", "-o", "out.png", "--recipe", "denoising"], "Denoising on 1000x600 pixels"),
    ],
)
def test_work_beyond_the_limit_is_a_one_line_error(cli, limit_address_space, arguments, operation):
    save_with_pillow(Path("a.png"), np.zeros((600, 1000, 3), np.uint8))
    limit_address_space(12 * MEGABYTE)
    _, message = cli(*arguments, "a.png", error="out of memory").stderr.splitlines()
    expected = rf"Error: a.png: out of memory: {operation} needs \d+ MB, and 12 MB are available."
    assert re.fullmatch(expected, message)


@pytest.mark.parametrize("command", [("eval", "--model", "bicubic"), ("degrade", "-o", "out.png")])
def test_a_failed_allocation_is_a_one_line_error(cli, monkeypatch, command):
    def fail_allocation(*arguments):
        raise MemoryError

    save_with_pillow(Path("a.png"), crop_photo(32, 36))
    monkeypatch.setattr(DecodedImage, "rgb", property(fail_allocation))
    cli(*command, "a.png", error="a.png: out of memory")


@pytest.mark.parametrize(
    ("membership", "directory", "limit_name", "usage_name", "no_limit"),
    [
        ("0::/job/step", "job", "memory.max", "anon", "max"),
        ("0::/not/mounted", "", "memory.max", "anon", "max"),
        ("2:cpu:/\n1:memory:/job/step", "memory/job", "memory.limit_in_bytes", "total_rss", 2**63),
    ],
)
def test_the_tightest_cgroup_limit_applies(
    tmp_path, monkeypatch, membership, directory, limit_name, usage_name, no_limit
):
    for cgroup, limit in [(tmp_path / directory, 9000), (tmp_path / directory / "step", no_limit)]:
        cgroup.mkdir(parents=True, exist_ok=True)
        (cgroup / limit_name).write_text(f"{limit}\n")
        (cgroup / "memory.stat").write_text(f"{usage_name} 2000\nfile 5000\n")
    (tmp_path / "cgroup").write_text(membership)
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP_PATH", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert memory.get_available_host_memory() == 7000


def test_tiles_leave_address_space_for_the_patches_of_a_convolution(
    monkeypatch, limit_address_space
):
    class WideKernelModel(nnx.Module):
        scale = 1

        def __call__(self, x):
            return jaxsr.ops.conv2d(x, jnp.ones((15, 15, 3, 3)))

    monkeypatch.setattr(memory, "_THREAD_ADDRESS_BYTES", 0)
    limit_address_space(1000 * MEGABYTE)
    planner = TilePlanner(TilePredictor(WideKernelModel(), jax.devices("cpu")[0]))
    tile_type = planner.plan_tiles(np.zeros((700, 900, 3), np.uint8)).tile_type
    assert 200 * MEGABYTE < tile_type.pixel_count * 15 * 15 * 3 * 4 < 700 * MEGABYTE
