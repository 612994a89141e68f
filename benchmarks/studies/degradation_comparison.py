"""Compares the outputs and speed of jaxsr's Real-ESRGAN degradation with the original's."""

import time
from pathlib import Path

import click
import jax
import numpy as np

from jaxsr import degrade, media
from tests.support.degradation_statistics import (
    PERCENTILES,
    estimate_percentiles,
    measure_distortion,
)
from tests.support.real_esrgan import UpstreamDegradation, sharpen_with_opencv

_PATCH_SIZE = 400
_BATCH_SIZE = 12
_SHEET_ROUND_COUNT = 4
_ALTERNATION_COUNT = 4


def load_batch(directory: Path) -> np.ndarray:
    """Returns (12, 400, 400, 3) floats. Small images are reflected, as in the original's loader."""
    images = [media.read_image(path).rgb for path in media.find_images(directory)]
    images.sort(key=lambda image: -min(image.shape[:2]))
    patches = []
    for image in images[:_BATCH_SIZE]:
        padded = np.pad(image, ((0, _PATCH_SIZE), (0, _PATCH_SIZE), (0, 0)), "reflect")
        patches.append(padded[:_PATCH_SIZE, :_PATCH_SIZE])
    batch = np.resize(patches, (_BATCH_SIZE, _PATCH_SIZE, _PATCH_SIZE, 3))  # Repeats if too few.
    return batch / np.float32(255)


def print_percentile_rows(
    label: str, actual_values: np.ndarray, expected_values: np.ndarray
) -> None:
    """Prints a row per percentile. Differences are absolute for decibels, else relative."""
    actual, actual_errors = estimate_percentiles(actual_values)
    expected, expected_errors = estimate_percentiles(expected_values)
    for index, percentile in enumerate(PERCENTILES):
        difference = actual[index] - expected[index]
        error = np.hypot(actual_errors[index], expected_errors[index])
        if "dB" in label:
            cells = f"{difference:.2f} | {error:.2f}"
        else:
            cells = f"{difference / expected[index]:.1%} | {error / expected[index]:.1%}"
        print(f"| {label} | {percentile} | {actual[index]:.2f} | {expected[index]:.2f} | {cells} |")


@click.group()
def main() -> None:
    """Compare with Real-ESRGAN's code, on the twelve largest images in SOURCE."""


@main.command("statistics")
@click.argument("source", type=Path)
@click.option("--rounds", "round_count", default=100, show_default=True, help="Samples per image.")
@click.option(
    "--sheet",
    "sheet_path",
    type=Path,
    help="Write a grid of samples: Real-ESRGAN's, bicubic, jaxsr's.",
)
def compare_statistics(source: Path, round_count: int, sheet_path: Path | None) -> None:
    """Compare the distributions of PSNR and high-frequency energy."""
    hr = load_batch(source)
    upstream = UpstreamDegradation(sharpen=False)
    sharpened_hr = sharpen_with_opencv(hr)
    # One image per batch, because the original samples sizes and stage orders once per batch.
    upstream_rounds = []
    for _ in range(round_count):
        upstream_rounds.append([upstream(image[None])[0] for image in sharpened_hr])
    upstream_lr = np.array(upstream_rounds)

    degradation = degrade.RealESRGAN()
    device_hr = jax.device_put(hr)
    lr = np.array([degradation(jax.random.key(seed), device_hr)[0] for seed in range(round_count)])
    clean_lr = np.asarray(degrade.Bicubic()(None, device_hr)[0])

    print(f"{round_count * _BATCH_SIZE} samples from each implementation\n")
    print("| Measure | Percentile | jaxsr | Real-ESRGAN | Difference | Its standard error |")
    print("|---|--:|--:|--:|--:|--:|")
    upstream_measures = measure_distortion(upstream_lr, clean_lr)
    for label, values in measure_distortion(lr, clean_lr).items():
        print_percentile_rows(label, values, upstream_measures[label])
    if sheet_path:
        rows = [*upstream_lr[:_SHEET_ROUND_COUNT], clean_lr, *lr[:_SHEET_ROUND_COUNT]]
        grid = np.vstack([np.hstack(list(row)) for row in rows])
        media.write_image(sheet_path, media.DecodedImage(np.rint(grid * 255).astype(np.uint8)))


@main.command("speed")
@click.argument("source", type=Path)
@click.option("--sharpen/--no-sharpen", default=True, help="In both implementations.")
@click.option("--rounds", "round_count", default=40, show_default=True, help="Batches to time.")
def compare_speed(source: Path, sharpen: bool, round_count: int) -> None:
    """Compare the mean time per batch. Only jaxsr's time includes sampling the blur kernels."""
    hr = load_batch(source)
    device_hr = jax.device_put(hr)
    degradation = degrade.RealESRGAN(sharpen=sharpen)
    upstream = UpstreamDegradation(sharpen=sharpen, crop_size=256)

    def time_jaxsr(seeds: list[int]) -> float:
        start_time = time.perf_counter()
        for seed in seeds:
            jax.block_until_ready(degradation(jax.random.key(seed), device_hr))
        return time.perf_counter() - start_time

    def time_upstream(batch_count: int) -> float:
        batches = [upstream.make_batch(hr) for _ in range(batch_count)]
        start_time = time.perf_counter()
        for batch in batches:
            upstream.degrade_batch(batch)
        return time.perf_counter() - start_time

    print(f"First call: {time_jaxsr([0]):.1f} s")
    jax_seconds = 0.0
    upstream_seconds = 0.0
    # The implementations alternate, so that changes in the machine's load affect both.
    for seeds in np.array_split(np.arange(round_count), min(round_count, _ALTERNATION_COUNT)):
        upstream_seconds += time_upstream(len(seeds))
        jax_seconds += time_jaxsr(seeds.tolist())
    print(
        f"jaxsr {jax_seconds / round_count * 1e3:.0f} ms, "
        f"Real-ESRGAN {upstream_seconds / round_count * 1e3:.0f} ms: "
        f"{upstream_seconds / jax_seconds:.1f}x"
    )


if __name__ == "__main__":
    main()
