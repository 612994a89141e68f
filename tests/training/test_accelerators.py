"""The programs of reduced recipes. `benchmarks.studies.recipe_collectives` checks full sizes."""

import jax
import pytest

from jaxsr import compilation
from jaxsr.training import load_config
from tests.support.recipe_checks import (
    count_partitioned_program,
    find_collective_failures,
    find_cpu_only_code,
    lower_recipe,
)
from tests.training.helpers import ShallowDiscriminator

REDUCED_RECIPES = {
    "edsr_baseline_x4": {"model.blocks": 1},
    "nafnet_sidd_32": {"model": {"encoders": [1], "middle": 1, "decoders": [1]}},
    "esrgan_x4": {"model.blocks": 1, "discriminator.channels": 2, "loss.vgg.weight": 0},
}


def count_convolutions(lowered):
    return lowered.as_text().count("stablehlo.convolution")


@pytest.mark.parametrize("name", REDUCED_RECIPES)
def test_accelerators_get_native_convolutions(name):
    config = load_config(name, REDUCED_RECIPES[name] | {"data.patch_size": 32})
    _, lowered = lower_recipe(config, jax.devices("cpu"))
    assert count_convolutions(lowered) > 5
    assert not find_cpu_only_code(lowered)
    if name == "edsr_baseline_x4":  # The same check must detect a CPU program.
        cpu_program = compilation.lower_train_step(config, jax.devices("cpu")[:1])
        assert find_cpu_only_code(cpu_program)
        assert count_convolutions(cpu_program) < count_convolutions(lowered) / 2


def test_one_all_reduce_crosses_devices_and_memory_does_not_grow():
    overrides = {"model.blocks": 1, "model.channels": 4, "data.patch_size": 16}
    config = load_config(
        "default", overrides | {"loss.gan": 0.1, "discriminator": ShallowDiscriminator.__name__}
    )
    programs = [lower_recipe(config, jax.devices("cpu")[:count])[0] for count in (2, 8)]
    two_device_report, eight_device_report = map(compilation.compile_program, programs)
    assert two_device_report.counts.collectives == eight_device_report.counts.collectives
    assert eight_device_report.counts.collective_count == 1
    assert eight_device_report.memory_bytes <= two_device_report.memory_bytes * 1.01


@pytest.mark.cuda_extra
def test_full_size_rcan_has_one_collective():
    config = load_config("rcan_x4")
    lowered, _ = lower_recipe(config, compilation.get_target_devices("h100:8"))
    counts = count_partitioned_program(lowered)
    assert not find_collective_failures(config, counts)
    assert counts.collective_count == 1
    assert counts.collective_bytes == 4 * (15_592_355 + 2)  # The parameters and two metrics.
