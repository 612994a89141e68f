"""Measures compilations and memory for images of many sizes.

It prints the compilations, memory maps and resident memory as sizes accumulate (Linux only).
"""

import argparse
import itertools
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import psutil
from flax import nnx

import jaxsr
from jaxsr.cli import main as run_command
from jaxsr.data import Reader
from jaxsr.inference.tasks import ImageTask
from jaxsr.media import DecodedImage, write_image
from jaxsr.models import Generator
from jaxsr.training.validation import Validation

SCALE = 2
MIN_SIZE = 48
MODELS: dict[str, dict[str, Any]] = {
    "RCAN": {"channels": 16, "groups": 2, "blocks": 2},
    "CAN": {"channels": 16, "groups": 2, "blocks": 2},
    "NAFNet": {"channels": 8, "encoders": (1,), "middle": 1, "decoders": (1,)},
    "EDSR": {"channels": 16, "blocks": 2},  # It does not pool over the image.
}


def run_upscale(model: Generator, input_directory: Path) -> None:
    model_path = input_directory.with_name("model.safetensors")
    jaxsr.save(model, model_path)
    output_directory = input_directory.with_name("outputs")
    arguments = ["upscale", input_directory, "-o", output_directory, "--model", model_path]
    run_command(list(map(str, arguments)), standalone_mode=False)


def run_evaluation(model: Generator, input_directory: Path) -> None:
    jaxsr.evaluate(input_directory, model)


def run_validation(model: Generator, input_directory: Path) -> None:
    reader = Reader(SCALE, cache=input_directory.with_name("cache"))
    validation = Validation(reader.open_images(input_directory), jaxsr.degrade.Bicubic(SCALE))
    validation.run(model)
    validation.run(model)


JOBS: dict[str, Callable[[Generator, Path], None]] = {
    "upscale": run_upscale,
    "eval": run_evaluation,
    "validation": run_validation,
}


class Monitor:
    """Counts XLA compilations, and prints a row after every `interval` images."""

    def __init__(self, interval: int) -> None:
        self._interval = interval
        self._compilation_count = 0
        self._image_counter = itertools.count(1)  # Several threads finish images.
        self._start_time = time.perf_counter()

    def record_event(self, event: str, duration_secs: float, **details: Any) -> None:
        if event.endswith("backend_compile_duration"):
            self._compilation_count += 1

    def record_image(self) -> None:
        image_count = next(self._image_counter)
        if image_count % self._interval == 0:
            self.print_row(image_count)

    def print_row(self, image_count: int) -> None:
        seconds = time.perf_counter() - self._start_time
        map_count = len(Path("/proc/self/maps").read_text().splitlines())
        megabytes = psutil.Process().memory_info().rss / 1e6
        cells = [image_count, self._compilation_count, seconds, map_count, megabytes]
        print("| " + " | ".join(f"{cell:,.0f}" for cell in cells) + " |", flush=True)


def write_images(directory: Path, size_count: int) -> None:
    """Writes `size_count` images in random order, whose sizes still differ after downscaling."""
    rng = np.random.default_rng(0)
    width_count = math.isqrt(size_count) + 1
    for index, size_index in enumerate(rng.permutation(size_count)):
        height, width = (MIN_SIZE + SCALE * offset for offset in divmod(size_index, width_count))
        pixels = rng.integers(256, size=(height, width, 3), dtype=np.uint8)
        write_image(directory / f"{index:05}.png", DecodedImage(pixels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=JOBS, default="upscale")
    parser.add_argument("--model", choices=MODELS, default="RCAN")
    parser.add_argument("--sizes", type=int, default=2000, help="the number of distinct sizes")
    parser.add_argument("--interval", type=int, default=250, help="images per row")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)
    settings = {"name": arguments.model, "scale": SCALE, **MODELS[arguments.model]}
    model = jaxsr.models.build(settings, rngs=nnx.Rngs(0))
    with tempfile.TemporaryDirectory() as directory:
        input_directory = Path(directory, "inputs")
        write_images(input_directory, arguments.sizes)
        monitor = Monitor(arguments.interval)
        get_result = ImageTask.get_result

        def get_counted_result(task: ImageTask) -> np.ndarray:
            monitor.record_image()
            return get_result(task)

        jax.monitoring.register_event_duration_secs_listener(monitor.record_event)
        print("| Images | Compilations | Time, s | Memory maps | Resident memory, MB |")
        print("|--:|--:|--:|--:|--:|")
        monitor.print_row(0)
        with mock.patch.object(ImageTask, "get_result", get_counted_result):
            JOBS[arguments.job](model, input_directory)


if __name__ == "__main__":
    main()
