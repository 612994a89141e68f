"""Compares the data loader's throughput from PNG files, and its memory, with BasicSR's."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np
from PIL import Image

from benchmarks.speed.harness.memory import get_peak_resident_bytes
from jaxsr import data, media
from jaxsr.training.batch_stream import READ_OPTIONS

_SCALE = 4
_BATCH_SIZE = 16
_BATCH_COUNT = 1000
# (width, height) of DIV2K's images after the cropping that BasicSR recommends, and before it.
_IMAGE_SIZES = ((480, 480), (2040, 1356))


def write_images(directory: Path, width: int, height: int, image_count: int) -> None:
    """Writes one PNG file, and hard links to it. jaxsr caches each link separately."""
    photo = Image.open(data.BUILT_IN_PHOTOS / "train" / "astronaut.png").resize((width, height))
    media.write_image(directory / "0.png", media.DecodedImage(np.asarray(photo)))
    for index in range(1, image_count):
        os.link(directory / "0.png", directory / f"{index}.png")


def time_jaxsr_loader(hr_directory: Path, cache_directory: Path) -> tuple[float, float, float]:
    """Returns the patches per second, the cache's size in bytes, and the seconds to fill it."""
    start_time = time.perf_counter()
    images = data.Reader(_SCALE, cache=cache_directory).open_images(hr_directory)
    fill_seconds = time.perf_counter() - start_time
    patch_shape = data.PatchShape(size=192, scale=_SCALE, margin=8)
    batches = data.patch_batches(images, patch_shape, _BATCH_SIZE, seed=0)
    dataset = batches[: _BATCH_COUNT + 1].to_iter_dataset(READ_OPTIONS)
    timestamps = [time.perf_counter() for _ in dataset]
    throughput = _BATCH_SIZE * _BATCH_COUNT / (timestamps[-1] - timestamps[0])
    cache_bytes = sum(float(np.prod(image.shape)) for image in images)
    return throughput, cache_bytes, fill_seconds


def time_basicsr_loader(
    hr_directory: Path, lr_directory: Path, seconds: float, python: str
) -> tuple[float, float]:
    """Returns the patches per second, and the peak bytes of the main process."""
    arguments = [hr_directory, lr_directory, _BATCH_SIZE, os.cpu_count(), seconds]
    command = [python, "-m", "benchmarks.torch_reference.data_loader", *map(str, arguments)]
    throughput, peak_bytes = subprocess.check_output(command).split()[-2:]
    return float(throughput), float(peak_bytes)


@click.command()
@click.option("--images", "image_count", default=100, show_default=True)
@click.option("--seconds", default=4.0, show_default=True, help="How long BasicSR is timed.")
@click.option("--torch-python", default=sys.executable, help="The interpreter that has BasicSR.")
def main(image_count: int, seconds: float, torch_python: str) -> None:
    """Time 192x192 patches for x4 training. BasicSR's memory excludes its per-core workers."""
    print(
        "| Images | jaxsr, patches a second | BasicSR | Speed-up | Cache, MB | Filling it, s "
        "| Peak memory, MB |\n|---|--:|--:|--:|--:|--:|--:|"
    )
    for width, height in _IMAGE_SIZES:
        with tempfile.TemporaryDirectory() as directory:
            hr_directory = Path(directory, "hr")
            lr_directory = Path(directory, "lr")
            cache_directory = Path(directory, "cache")
            write_images(hr_directory, width, height, image_count)
            write_images(lr_directory, width // _SCALE, height // _SCALE, image_count)
            throughput, cache_bytes, fill_seconds = time_jaxsr_loader(hr_directory, cache_directory)
            basicsr_throughput, basicsr_peak_bytes = time_basicsr_loader(
                hr_directory, lr_directory, seconds, torch_python
            )
        print(
            f"| {image_count} of {width}x{height} | {throughput:,.0f} | {basicsr_throughput:,.0f} "
            f"| **{throughput / basicsr_throughput:.0f}x** "
            f"| {cache_bytes / 1e6:,.0f} | {fill_seconds:.1f} "
            f"| {get_peak_resident_bytes() / 1e6:.0f} / {basicsr_peak_bytes / 1e6:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
