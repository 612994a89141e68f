"""Times whole commands on the CPU against Real-ESRGAN's and BasicSR's.

Each time covers a whole process. The inputs are JPEG files and the outputs are PNG files.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import torch_reference
from jaxsr.data import BUILT_IN_PHOTOS
from jaxsr.media import DecodedImage, read_image, write_image

# The (height, width) of each job's input images.
_IMAGE_SIZES = {
    "small": [(240, 320)],
    "large": [(1500, 2000)],
    "many": [(100 + 3 * index, 100 + 3 * (37 * index % 100)) for index in range(100)],
    "startup": [(100, 100)],
    "1.2MP": [(950, 1264)],
    "12MP": [(3000, 4000)],
}
# The jobs that are compared with PyTorch.
_JOB_TITLES = {
    "small": "One photo, 320x240",
    "large": "One photo, 2000x1500",
    "many": "100 photos, of 100 sizes with sides from 100 to 397",
    "eval": "Evaluating Set14",
}
_TORCH_SCRIPT = Path(torch_reference.__file__).with_name("commands.py")


class CommandResult(NamedTuple):
    seconds: float
    peak_bytes: int
    stdout: str


def main() -> None:
    job_names = [*_JOB_TITLES, "12MP"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path, help="realesr-animevideov3.pth")
    parser.add_argument("--set14", type=Path, help="the directory of Set14's target images")
    parser.add_argument("--torch-python", default=sys.executable, help="has basicsr and realesrgan")
    parser.add_argument("--peer-tile", default="0", help="RealESRGANer's tile size; 0 is untiled")
    parser.add_argument("--only", nargs="+", choices=job_names, default=job_names)
    arguments = parser.parse_args()

    compared_jobs = [name for name in _JOB_TITLES if name in arguments.only]
    if not arguments.set14:
        compared_jobs = [name for name in compared_jobs if name != "eval"]
    if compared_jobs:
        _print_comparison_table(compared_jobs, arguments)
    if "12MP" in arguments.only:
        _print_scaling_table(arguments.weights)


def _print_comparison_table(job_names: Sequence[str], arguments: argparse.Namespace) -> None:
    print("| Job | jaxsr, s | PyTorch, s | Speed-up | Peak memory, MB | Difference |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in job_names:
        with tempfile.TemporaryDirectory() as directory:
            jax_result, torch_result, difference = _compare_job(name, Path(directory), arguments)
        print(
            f"| {_JOB_TITLES[name]} | {jax_result.seconds:.1f} | {torch_result.seconds:.1f} "
            f"| **{torch_result.seconds / jax_result.seconds:.2f}x** "
            f"| {jax_result.peak_bytes / 1e6:,.0f} / {torch_result.peak_bytes / 1e6:,.0f} "
            f"| {difference} |",
            flush=True,
        )


def _print_scaling_table(weights_path: Path) -> None:
    """Prints how jaxsr's time and memory grow with the size of the image."""
    results = {}
    for name in ("startup", "1.2MP", "12MP"):
        with tempfile.TemporaryDirectory() as directory:
            results[name] = _run_upscale_job(name, Path(directory), weights_path)
    startup_seconds = results.pop("startup").seconds
    time_column = f"Microseconds a pixel, beyond {startup_seconds:.1f} s"
    print(f"\n| Photo | Time, s | {time_column} | Peak memory, MB |\n|---|--:|--:|--:|")
    for name, result in results.items():
        height, width = _IMAGE_SIZES[name][0]
        microseconds_per_pixel = 1e6 * (result.seconds - startup_seconds) / (height * width)
        print(
            f"| {width}x{height} | {result.seconds:.1f} | {microseconds_per_pixel:.2f} "
            f"| {result.peak_bytes / 1e6:,.0f} |"
        )


def _compare_job(
    name: str, directory: Path, arguments: argparse.Namespace
) -> tuple[CommandResult, CommandResult, str]:
    """Returns jaxsr's result, PyTorch's result and the formatted difference of their outputs."""
    torch_command = [arguments.torch_python, "-P", _TORCH_SCRIPT, arguments.weights]
    if name == "eval":
        options = ["--model", arguments.weights, "--json"]
        jax_result = _run_jaxsr(["eval", arguments.set14, *options], directory)
        torch_result = _run_command([*torch_command, arguments.set14], directory)
        jax_psnr = json.loads(jax_result.stdout)["psnr"]
        torch_psnr = float(torch_result.stdout.split()[0])
        return jax_result, torch_result, f"{abs(jax_psnr - torch_psnr):.3f} dB"
    jax_result = _run_upscale_job(name, directory, arguments.weights)
    options = ["--output", directory / "torch", "--tile", arguments.peer_tile]
    torch_result = _run_command([*torch_command, directory / "inputs", *options], directory)
    difference = _call_in_subprocess(
        _compute_max_difference, directory / "jaxsr", directory / "torch"
    )
    return jax_result, torch_result, f"{difference} of 255"


def _run_upscale_job(name: str, directory: Path, weights_path: Path) -> CommandResult:
    _call_in_subprocess(_write_images, _IMAGE_SIZES[name], directory / "inputs")
    options = ["-o", directory / "jaxsr", "--format", "png", "--model", weights_path]
    return _run_jaxsr(["upscale", directory / "inputs", *options], directory)


def _call_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function` without raising this process's peak memory, which commands inherit."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _compute_max_difference(directory: Path, reference_directory: Path) -> int:
    max_difference = 0
    for path in directory.iterdir():
        actual = read_image(path).pixels
        expected = read_image(reference_directory / path.name).pixels
        difference = np.maximum(actual, expected) - np.minimum(actual, expected)  # Unsigned.
        max_difference = max(max_difference, int(difference.max()))
    return max_difference


def _write_images(sizes: Sequence[tuple[int, int]], directory: Path) -> None:
    photo = read_image(BUILT_IN_PHOTOS / "train" / "astronaut.png").rgb
    for index, (height, width) in enumerate(sizes):
        mirrored = np.pad(photo, ((0, height), (0, width), (0, 0)), "symmetric")
        pixels = mirrored[index : index + height, index : index + width]
        write_image(directory / f"{index}.jpg", DecodedImage(pixels))


def _run_jaxsr(arguments: Sequence[object], directory: Path) -> CommandResult:
    return _run_command([sys.executable, "-m", "jaxsr", *arguments], directory)


def _run_command(argv: Sequence[object], directory: Path) -> CommandResult:
    """Runs and measures a command, with an empty compilation cache in `directory`."""
    environment = os.environ | {"JAXSR_CACHE": str(directory / "cache"), "JAX_PLATFORMS": "cpu"}
    stdout_path = directory / "stdout"
    stderr_path = directory / "stderr"
    with stdout_path.open("w") as stdout, stderr_path.open("w") as stderr:
        start_time = time.perf_counter()
        process = subprocess.Popen([*map(str, argv)], stdout=stdout, stderr=stderr, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
    if status:
        sys.exit(stderr_path.read_text())
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return CommandResult(seconds, usage.ru_maxrss * bytes_per_unit, stdout_path.read_text())


if __name__ == "__main__":
    main()
