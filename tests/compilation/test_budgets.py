"""Launches and traffic on one H100 in bfloat16, for a small case of each kind of program.

The limits are a few percent above the counts. `benchmarks.speed.kernel_counts` has the full sizes.
"""

import jax
import pytest

import jaxsr
from jaxsr import backend, compilation
from jaxsr.training import load_config

pytestmark = [pytest.mark.cuda_extra, pytest.mark.optimized]

SMALL_RCAN = {"model.groups": 1, "model.blocks": 6}
SMALL_RRDBNET = {"model.blocks": 2, "data.batch_size": 12, "data.patch_size": 256}


@pytest.fixture
def devices():
    with jax.numpy_dtype_promotion("standard"):
        yield compilation.get_target_devices("h100")


@pytest.mark.parametrize(
    ("name", "overrides", "job", "selected", "max_launches", "max_gigabytes"),
    [
        ("edsr_baseline_x4", {}, "train", backend.GPU, 300, 2.2),
        ("rcan_x4", SMALL_RCAN, "train", backend.GPU, 275, 1.4),
        ("rrdbnet_x4", SMALL_RRDBNET, "train", backend.GPU, 280, 6.2),
        ("rcan_x4", SMALL_RCAN, "forward", backend.GPU, 97, 2.1),
        ("rrdbnet_x4", SMALL_RRDBNET, "forward", backend.GPU, 108, 13.4),
        ("compact_x4", {}, "forward", backend.HOPPER, 30, 1.6),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_networks_stay_within_their_budgets(
    devices, name, overrides, job, selected, max_launches, max_gigabytes
):
    config = load_config(name, overrides | {"precision": "bfloat16"})
    with backend.use_backend(selected):
        if job == "train":
            lowered = compilation.lower_train_step(config, devices)
        else:
            lowered = compilation.lower_upscale(config, 480, 640, devices)
    report = compilation.compile_program(lowered)
    assert report.counts.host_synchronization_count == 0
    assert report.counts.launch_count <= max_launches
    assert report.counts.moved_bytes <= max_gigabytes * 1e9


def test_the_degradation_needs_no_host(devices):
    batch = jax.ShapeDtypeStruct((12, 320, 320, 3), "float32")
    degradation = jaxsr.degrade.RealESRGAN(scale=4)
    lowered = compilation.lower_function(degradation, jax.random.key(0), batch, devices=devices)
    counts = compilation.compile_program(lowered).counts
    assert counts.launch_count <= 500
    assert counts.host_synchronization_count == 0


def test_a_forward_pass_is_one_cuda_graph(devices, tmp_path):
    config = load_config("compact_x4", {"model.blocks": 2})
    lowered = compilation.lower_upscale(config, 30, 40, devices)
    compilation.compile_program(lowered, {"xla_dump_to": str(tmp_path)})
    (schedule,) = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    lines = schedule.read_text().splitlines()
    outermost = [line for line in lines if line[:1].strip()]
    assert len(outermost) == 1
    assert "kCommandBuffer" in outermost[0]
    assert sum("kConvolution" in line for line in lines) == 4
