"""Counts compilations and samples memory over a long training run."""

import tempfile
from pathlib import Path

import click

from tests.support.resource_usage import train_and_sample_resources


@click.command(help=__doc__)
@click.option("--steps", default=20_000, show_default=True)
def main(steps: int) -> None:
    with tempfile.TemporaryDirectory() as workdir:
        config = {
            "model": {"name": "MiniSR", "scale": 2, "channels": 4, "blocks": 1},
            "data": {"batch_size": 2, "patch_size": 16},
            "steps": steps,
            "val_every": steps // 20,
            "save_every": steps // 40,
            "workdir": Path(workdir),
        }
        samples = train_and_sample_resources(config)
    print("| Step | Resident MB | Live arrays | Compilations of the step | All compilations |")
    for sample in samples:
        if sample.step % (steps // 10) == 0:
            print(
                f"| {sample.step} | {sample.resident_megabytes:.0f} | {sample.live_array_count} "
                f"| {sample.program_names.count('jit(_step)')} | {len(sample.program_names)} |"
            )


if __name__ == "__main__":
    main()
