"""Lowers a recipe's train step for many accelerators, and checks the resulting program."""

import re
from collections.abc import Sequence
from typing import Any

import jax

from jaxsr import backend, compilation
from jaxsr.config.loading import load_config
from jaxsr.config.schema import Config
from jaxsr.training import inputs

_MAX_COLLECTIVE_COUNT = 4
_PATCHES_PER_DEVICE = 2
# Debug information names the function that each operation comes from.
_CPU_ONLY_CODE = re.compile(r"optimization_barrier|\b_banded\b|@lapack|@ducc")


def lower_recipe(
    config: Config, devices: Sequence[Any]
) -> tuple[jax.stages.Lowered, jax.stages.Lowered]:
    """Traces the step for the TPU backend, and lowers it for `devices` and for TPUs."""
    config = load_config(config, {"data.batch_size": len(devices) * _PATCHES_PER_DEVICE})
    with backend.use_backend(backend.TPU):
        _, step = compilation.build_abstract_step(config, devices)
        batch = inputs.build_abstract_batch(config, step.degradation)
        return step.lower(batch), step.lower(batch, "tpu")


def count_partitioned_program(lowered: jax.stages.Lowered) -> compilation.ProgramCounts:
    """Counts a GPU program after layout assignment. Only the collectives are meaningful."""
    partitioned = lowered.compile({"xla_early_exit_with_layouts": True})
    return compilation.count_program(partitioned.as_text() or "")


def find_cpu_only_code(lowered: jax.stages.Lowered) -> set[str]:
    """Returns the names of the CPU's workarounds that occur in the program."""
    return set(_CPU_ONLY_CODE.findall(lowered.as_text(debug_info=True)))


def find_collective_failures(config: Config, counts: compilation.ProgramCounts) -> list[str]:
    """Returns the checks on collectives that `counts` fails."""
    failures = []
    has_batch_norm = "gan" in config.loss and config.discriminator.name == "VGGDiscriminator"
    if counts.collectives.keys() != {"all-reduce"}:
        failures.append(f"the collectives are {sorted(counts.collectives)}")
    if counts.collective_count > _MAX_COLLECTIVE_COUNT and not has_batch_norm:
        failures.append(f"more than {_MAX_COLLECTIVE_COUNT} collectives")
    if counts.dynamic_loop_count:
        failures.append("a loop has an unknown trip count")
    return failures
