"""Checks the collectives in the full-size train step of every recipe, on many devices.

Each step is traced for the TPU backend, whose stacks are loops, and partitioned for H100s. XLA
stops before it combines collectives or generates code, so a recipe takes seconds and its count is
an upper bound. It needs the `cuda` extra, but no GPU.
"""

from collections.abc import Sequence

import click
import jax

from jaxsr import compilation
from jaxsr.config.loading import list_built_in_configs, load_config
from tests.support.recipe_checks import (
    count_partitioned_program,
    find_collective_failures,
    find_cpu_only_code,
    lower_recipe,
)


@click.command()
@click.argument("names", nargs=-1)
@click.option("--target", default="h100:8", show_default=True, help="As for jaxsr compile.")
def main(names: Sequence[str], target: str) -> None:
    """Check the recipes NAMES, or all of them."""
    jax.config.update("jax_platforms", "cpu")
    devices = compilation.get_target_devices(target)
    print("| Recipe | Collectives | Their MB | Failures |")
    failure_count = 0
    for name in names or list_built_in_configs():
        config = load_config(name)
        gpu_program, tpu_program = lower_recipe(config, devices)
        counts = count_partitioned_program(gpu_program)
        failures = [*find_collective_failures(config, counts), *find_cpu_only_code(tpu_program)]
        print(
            f"| {name} | {counts.collective_count} | {counts.collective_bytes / 1e6:.2f} "
            f"| {'; '.join(failures) or 'none'} |",
            flush=True,
        )
        failure_count += len(failures)
        jax.clear_caches()
    raise SystemExit(failure_count > 0)


if __name__ == "__main__":
    main()
