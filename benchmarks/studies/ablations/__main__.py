"""Trains small networks that differ in one component each, and tabulates the effects.

TRAIN and TESTS are directories of images. Run the same command again to resume or to add seeds.
"""

import fnmatch
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click

from benchmarks.studies.ablations.report import format_report
from benchmarks.studies.ablations.study import Study
from benchmarks.studies.ablations.variants import VARIANTS
from jaxsr import UserError
from jaxsr._utils.files import write_atomically

_DIRECTORY = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
_POSITIVE_INT = click.IntRange(min=1)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("train", type=_DIRECTORY)
@click.argument("tests", type=_DIRECTORY, nargs=-1, required=True)
@click.option("--steps", type=_POSITIVE_INT, default=400, help="Steps per run.")
@click.option("--seeds", "seed_count", type=_POSITIVE_INT, default=3, help="Runs per variant.")
@click.option(
    "--only", "patterns", multiple=True, help="A variant, or a pattern such as 'naf*'. Repeatable."
)
@click.option(
    "--jobs",
    "process_count",
    type=_POSITIVE_INT,
    default=1,
    help="Processes that share the device.",
)
@click.option("--workdir", type=Path, default="runs/ablations", help="The output directory.")
@click.option("--no-train", is_flag=True, help="Only tabulate the runs that have finished.")
def main(
    train: Path,
    tests: tuple[Path, ...],
    steps: int,
    seed_count: int,
    patterns: tuple[str, ...],
    process_count: int,
    workdir: Path,
    no_train: bool,
) -> None:
    study = Study(train, name_test_sets(tests), steps, workdir)
    try:
        variants = select_variants(patterns)
        study.initialize_workdir()
    except UserError as error:
        raise click.ClickException(str(error)) from error
    if not no_train:
        train_variants(study, find_missing_seeds(study, variants, seed_count), process_count)
    results = {variant: study.read_results(variant, seed_count) for variant in variants}
    report = format_report(results, list(study.test_directories))
    write_atomically(workdir / "tables.md", report.encode())
    print(f"\n{report}")


def name_test_sets(directories: Sequence[Path]) -> dict[str, Path]:
    """Returns `directories` by name, such as Set5 for `Set5/HR`, or by path if names collide."""
    by_name = {}
    for directory in directories:
        name = directory.parent.name if directory.name == "HR" else directory.name
        by_name[name] = directory
    if len(by_name) < len(directories):
        return {str(directory): directory for directory in directories}
    return by_name


def select_variants(patterns: Sequence[str]) -> list[str]:
    """Returns the variants that match any glob in `patterns`, or all if there is none."""
    selected = set()
    for pattern in patterns or ["*"]:
        matches = fnmatch.filter(VARIANTS, pattern)
        if not matches:
            raise UserError(f"No variant matches '{pattern}'. There are: {', '.join(VARIANTS)}.")
        selected.update(matches)
    return [variant for variant in VARIANTS if variant in selected]


def find_missing_seeds(
    study: Study, variants: Sequence[str], seed_count: int
) -> dict[str, list[int]]:
    """Returns the seeds without a result, for each variant that has any."""
    seeds_by_variant = {}
    for variant in variants:
        results = study.read_results(variant, seed_count)
        missing_seeds = [seed for seed in range(seed_count) if seed not in results]
        if missing_seeds:
            seeds_by_variant[variant] = missing_seeds
    return seeds_by_variant


def train_variants(
    study: Study, seeds_by_variant: dict[str, list[int]], process_count: int
) -> None:
    """Trains the variants. The seeds of each run in one process, which compiles it once."""
    if process_count == 1:
        for variant, seeds in seeds_by_variant.items():
            study.run_variant(variant, seeds)
        return
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    # Autotuning is slow and inaccurate on a shared GPU.
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 " + os.environ.get("XLA_FLAGS", "")
    with ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(study.run_variant, *item) for item in seeds_by_variant.items()]
        for future in futures:
            future.result()


if __name__ == "__main__":
    main()
