"""Trains and upscales with the GPU backend and the CPU backend, on 8 virtual CPU devices.

    python -m benchmarks.studies.backend_parity T91 Set5/LR_bicubic/X4 -o backends

It runs the `jaxsr` commands themselves, and exits with status 1 if their results differ.
"""

from pathlib import Path

import click
import jax
import numpy as np

from jaxsr import backend, cli
from jaxsr.media import find_images, read_image
from tests.support.training_runs import read_metric_records

_MAX_RELATIVE_DIFFERENCE = 1e-3
_COMPARED_METRICS = ("loss", "gradient_norm", "psnr")


def run_command(selected_backend: backend.Backend, *arguments: object) -> None:
    """Runs `jaxsr` with `arguments`, tracing every program for `selected_backend`."""
    with backend.use_backend(selected_backend):
        cli.main([str(argument) for argument in arguments], standalone_mode=False)


def compare_metrics(cpu_workdir: Path, gpu_workdir: Path) -> bool:
    """Prints the logged metrics of both runs, and returns whether they agree."""
    cpu_records = read_metric_records(cpu_workdir)
    gpu_records = read_metric_records(gpu_workdir)
    agrees = True
    for expected, actual in zip(cpu_records, gpu_records, strict=True):
        for name in _COMPARED_METRICS:
            if name not in expected:
                continue
            difference = abs(actual[name] / expected[name] - 1)
            agrees &= difference <= _MAX_RELATIVE_DIFFERENCE
            values = f"{expected[name]:.6f} and {actual[name]:.6f}"
            print(
                f"Step {expected['step']}, {name}: {values}, relative difference {difference:.0e}"
            )
    return agrees


def compare_images(cpu_directory: Path, gpu_directory: Path) -> bool:
    """Prints the differences between the outputs, and returns whether none exceeds 1 of 255."""
    agrees = True
    for path in find_images(cpu_directory):
        expected = read_image(path).pixels.astype(int)
        actual = read_image(gpu_directory / path.relative_to(cpu_directory)).pixels
        difference = np.abs(actual - expected)
        agrees &= bool(difference.max() <= 1)
        fraction = np.mean(difference > 0)
        print(f"{path.name}: {fraction:.4%} of the values differ, by at most {difference.max()}")
    return agrees


@click.command()
@click.argument("data", type=Path)
@click.argument("images", type=Path)
@click.option("-o", "--output", "output_directory", type=Path, required=True)
@click.option("--config", default="rcan_x4", show_default=True)
@click.option("--steps", default=3, show_default=True)
def main(data: Path, images: Path, output_directory: Path, config: str, steps: int) -> None:
    """Train on DATA with each backend, and upscale IMAGES with the resulting model."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    for selected_backend in (backend.CPU, backend.GPU):
        workdir = output_directory / selected_backend.name / "run"
        options = ["--data", data, "--steps", steps, "--log_every", 1, "--workdir", workdir]
        run_command(selected_backend, "train", config, *options)
        options = ["--model", workdir, "--overwrite", "-o", workdir.with_name("images")]
        run_command(selected_backend, "upscale", images, *options)
    cpu_directory = output_directory / backend.CPU.name
    gpu_directory = output_directory / backend.GPU.name
    metrics_agree = compare_metrics(cpu_directory / "run", gpu_directory / "run")
    images_agree = compare_images(cpu_directory / "images", gpu_directory / "images")
    raise SystemExit(not (metrics_agree and images_agree))


if __name__ == "__main__":
    main()
