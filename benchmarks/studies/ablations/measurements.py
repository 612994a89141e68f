"""Measures a network's PSNR and artifacts. One compiled program serves every image size."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import jax
import numpy as np

from benchmarks.studies.ablations.variants import SCALE
from jaxsr import media, metrics, ops
from jaxsr.models import Model
from jaxsr.ops.host_resize import downscale_image

# In input pixels. The overlap covers the receptive radius of the networks' convolutions.
_TILE_STRIDE = 48
_TILE_OVERLAP = 12
TILE_SIZE = _TILE_STRIDE + 2 * _TILE_OVERLAP


@functools.cache
def load_test_pairs(directory: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns the uint8 `(lr, hr)` pair of each image, with bicubic inputs."""
    pairs = []
    for path in media.find_images(directory):
        hr = ops.crop_to_multiple(media.read_image(path).rgb, SCALE)
        with _use_cpu():
            pairs.append((downscale_image(hr, SCALE), hr))
    return pairs


def evaluate_model(model: Model, directory: Path) -> dict[str, float]:
    """Returns the means of `psnr`, on Y, and of `tint`, the error of the mean color out of 255."""
    psnrs = []
    tints = []
    for lr, hr in load_test_pairs(directory):
        sr = np.floor(255 * upscale_in_tiles(model, lr).clip(0, 1) + 0.5).astype(np.uint8)
        with _use_cpu():
            psnrs.append(float(metrics.psnr(sr, hr, y=True, crop=SCALE)))
        tints.append(np.abs(sr.mean((0, 1)) - hr.mean((0, 1))).mean())
    return {"psnr": float(np.mean(psnrs)), "tint": float(np.mean(tints))}


def measure_checkerboard(model: Model) -> float:
    """Returns the standard deviation, out of 255, of the output for two constant inputs.

    Away from the border, only the upsampler can make such an output vary between pixels.
    """
    tiles = [np.full((TILE_SIZE, TILE_SIZE, 3), value, np.uint8) for value in (64, 192)]
    centers = ops.crop_border(_upscale_tiles(model, tiles), _TILE_STRIDE * SCALE // 4)
    variance = centers.var((1, 2), dtype=np.float64).mean()
    return 255 * float(np.sqrt(variance))


def upscale_in_tiles(model: Model, lr: np.ndarray) -> np.ndarray:
    """Upscales an (H, W, 3) uint8 image to floats, in tiles of one size to avoid recompilation."""
    height, width = lr.shape[:2]
    padding = [(_TILE_OVERLAP, _TILE_OVERLAP + -size % _TILE_STRIDE) for size in (height, width)]
    padded = np.pad(lr, [*padding, (0, 0)], "symmetric")
    tops = range(0, height, _TILE_STRIDE)
    lefts = range(0, width, _TILE_STRIDE)
    tiles = [padded[y : y + TILE_SIZE, x : x + TILE_SIZE] for y in tops for x in lefts]
    tile_rows = np.split(_upscale_tiles(model, tiles), len(tops))
    sr = np.vstack([np.hstack(list(row)) for row in tile_rows])
    return sr[: height * SCALE, : width * SCALE]


def _upscale_tiles(model: Model, tiles: Sequence[np.ndarray]) -> np.ndarray:
    return np.stack(jax.device_get([_upscale_tile(model, tile) for tile in tiles]))


@jax.jit
def _upscale_tile(model: Model, tile: jax.Array) -> jax.Array:
    """Upscales a uint8 tile, and crops its overlap."""
    sr = model(ops.to_float(tile)[None])[0]
    return ops.crop_border(sr, _TILE_OVERLAP * SCALE)


def _use_cpu() -> AbstractContextManager[object]:
    """Selects the CPU, which is the fastest to compile small programs for each image size."""
    return jax.default_device(jax.devices("cpu")[0])
