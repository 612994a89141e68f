"""Choosing tile and batch sizes: few programs, little overlap, and within the device's memory."""

import collections
import functools
import math
from typing import NamedTuple

import numpy as np

from jaxsr import backend, memory
from jaxsr.inference.buckets import list_size_buckets
from jaxsr.inference.predictor import TilePredictor, TileType
from jaxsr.inference.tiling import AxisTiling, TileGrid

MAX_OVERLAP = 80
"""More than the radius of EDSR large. RRDBNet's full radius, 349, would multiply its time."""

MAX_BATCH_SIZE = 32

_TUNED_SCALE = 4
_MAX_UNCHECKED_PIXELS = 256 * 256
_MAX_BATCHED_POOLING_PIXELS = 256 * 256  # Larger images are pooled fastest one at a time.
_MIN_BYTES_PER_PIXEL = 256  # One map of 64 float32 features.
_MAX_BYTES_PER_PIXEL = 32 * 1024  # Two maps of 256 float32 features, enlarged x4.
# A program for square tiles also serves other sizes and, through the disk cache, later processes.
_SHARED_PROGRAM_COST_FRACTION = 1 / 8


class TilePlan(NamedTuple):
    """How one image runs.

    Attributes:
        grid: its tiles.
        tile_type: the type of their program.
        inexact_tile_size: if the tiles change the output, the `tile` option that reproduces them.
    """

    grid: TileGrid
    tile_type: TileType
    inexact_tile_size: int | None


class TilePlanner:
    """Chooses the tiles and batches for a sequence of images.

    It prefers the programs that it has already used. It switches to another once the multiplies
    that this would have saved add up to the cost of compiling it.

    Args:
        predictor: the model and its device.
        tile, repeats: as in `Upscaler`.

    Attributes:
        available_bytes: the device memory that running programs may use together.
        batch_pixels: the input pixels of a full batch.
    """

    def __init__(self, predictor: TilePredictor, tile: int | None = None, repeats: int = 1) -> None:
        self.predictor = predictor
        self.available_bytes = memory.get_available_memory(predictor.device)
        self._tile = tile
        self._repeats = repeats
        self._overlap = MAX_OVERLAP
        if predictor.radius is not None:
            self._overlap = min(predictor.radius, MAX_OVERLAP)
        self._has_exact_tiles = self._overlap == predictor.radius
        # Beyond the tuned scale, the output determines a tile's memory, so tiles are smaller.
        self._size_divisor = math.ceil(predictor.scale / _TUNED_SCALE)
        self.batch_pixels = predictor.backend.batch_pixels // self._size_divisor**2
        self._used_tile_types: set[TileType] = set()
        self._unbatched_tile_types: set[TileType] = set()
        self._batch_sizes: dict[TileType, int] = {}
        self._missed_savings: collections.Counter[tuple[str, TileType]] = collections.Counter()

    def plan_tiles(self, image: np.ndarray) -> TilePlan:
        """Returns the tiles and the program for an (H, W, C) image."""
        max_bytes = self._get_max_program_bytes(image)
        max_size = self._get_max_tile_size(image, max_bytes)
        min_size = 3 * self._overlap
        # The analysis compiles an unbatched program, which batched tiles might never use.
        max_unchecked_pixels = max(max_bytes // _MAX_BYTES_PER_PIXEL, _MAX_UNCHECKED_PIXELS)
        while True:
            grid = self._select_grid(image, max_size)
            tile_type = get_tile_type(grid, image)
            bucket = self._select_bucket(tile_type, image, max_bytes)
            is_small = tile_type.pixel_count * self._size_divisor**2 <= max_unchecked_pixels
            if bucket or self._tile or is_small or max_size <= min_size:
                break
            required_bytes = self.predictor.get_memory_bytes(tile_type)
            if required_bytes <= max_bytes:
                break
            max_pixel_count = tile_type.pixel_count * max_bytes / required_bytes
            max_size = max(int(0.95 * math.sqrt(max_pixel_count)), min_size)
        self._used_tile_types.add(tile_type)
        inexact_tile_size = None
        if grid.tile_count > 1 and not self._has_exact_tiles:
            inexact_tile_size = max_size - 2 * self._overlap
        return TilePlan(grid, bucket or tile_type, inexact_tile_size)

    def get_max_batch_size(self, tile_type: TileType) -> int:
        """Returns how many tiles of `tile_type` occupy the device."""
        if self.predictor.radius is None and tile_type.pixel_count > _MAX_BATCHED_POOLING_PIXELS:
            return 1
        return min(max(self.batch_pixels // tile_type.pixel_count, 1), MAX_BATCH_SIZE)

    def select_batch_size(self, tile_type: TileType, tile_count: int) -> int:
        """Returns the batch size for `tile_count` waiting tiles. The last batch is padded to it.

        A tile type has two batch sizes at most: 1, and a larger one once that many tiles wait.
        """
        is_full = tile_count == self.get_max_batch_size(tile_type)
        if is_full and tile_type not in self._batch_sizes:
            self._batch_sizes[tile_type] = self._fit_batch_size(tile_type, tile_count)
        batch_size = self._batch_sizes.get(tile_type, 1)
        # An unbatched tile is assumed to take twice the time of a tile in a batch.
        saved_pixel_count = (batch_size - 2 * tile_count) * tile_type.pixel_count
        if batch_size > 1 and saved_pixel_count <= 0:
            return batch_size
        if batch_size > 1 and tile_type not in self._unbatched_tile_types:
            key = ("unbatched", tile_type)
            if not self._add_saving(key, saved_pixel_count, _SHARED_PROGRAM_COST_FRACTION):
                return batch_size
        self._unbatched_tile_types.add(tile_type)
        return 1

    def disable_batching(self, tile_type: TileType) -> bool:
        """Makes the batch size of `tile_type` 1 from now on; returns whether that is a change."""
        was_disabled = self._batch_sizes.get(tile_type) == 1
        self._batch_sizes[tile_type] = 1
        return not was_disabled

    def _fit_batch_size(self, tile_type: TileType, batch_size: int) -> int:
        """Halves `batch_size` until its program fits in the device memory."""
        while batch_size > 1:
            # The lower bound comes first, because compiling can itself exhaust the memory.
            required_bytes = batch_size * tile_type.pixel_count * _MIN_BYTES_PER_PIXEL
            if required_bytes <= self.available_bytes:
                required_bytes = self.predictor.get_memory_bytes(tile_type, batch_size)
            if required_bytes <= self.available_bytes:
                break
            batch_size //= 2
        return batch_size

    def _get_max_program_bytes(self, image: np.ndarray) -> int:
        """Returns the memory for a program on `image`. On a CPU, the output competes for it."""
        if not backend.is_host_platform([self.predictor.device]):
            return self.available_bytes
        return max(self.available_bytes - image.nbytes * self.predictor.scale**2, 0)

    def _get_max_tile_size(self, image: np.ndarray, max_bytes: int) -> int:
        """Returns the limit on the tile size, overlap included, before any memory analysis."""
        height, width, _ = image.shape
        if self._tile:
            return self._tile + 2 * self._overlap
        if self.predictor.radius is None:
            max_pixel_count = max_bytes // _MIN_BYTES_PER_PIXEL
            if height * width <= max(max_pixel_count, _MAX_UNCHECKED_PIXELS):
                return max(height, width)
            return max(math.isqrt(max_pixel_count), 3 * self._overlap)
        # The features of a deep network exceed the CPU cache anyway, so its overlap decides.
        overlaps_per_tile = 6 if self._overlap <= 40 else 8
        size_for_overlap = self._overlap * overlaps_per_tile
        if self._requires_reproducible_tiles(image):
            return size_for_overlap
        return max(self.predictor.backend.max_tile_size // self._size_divisor, size_for_overlap)

    def _requires_reproducible_tiles(self, image: np.ndarray) -> bool:
        """Whether the output depends on the tiles, and must not depend on platform or history."""
        if self.predictor.radius is None:
            return True
        return not self._has_exact_tiles and self.predictor.get_precision(image.dtype) == "highest"

    def _list_shared_sizes(self, image: np.ndarray, max_size: int) -> tuple[int, ...]:
        """Returns the sizes of the square tiles that `image` may share with other images."""
        if self._requires_reproducible_tiles(image):
            return ()
        if not self._has_exact_tiles and not self._used_tile_types:
            return ()  # The first image costs one compilation in any case, so it gets fitted tiles.
        sizes = (size // self._size_divisor for size in self.predictor.backend.tile_sizes)
        return tuple(size for size in sizes if 2 * self._overlap < size <= max_size)

    def _select_grid(self, image: np.ndarray, max_size: int) -> TileGrid:
        """Returns the grid with the fewest pixels among those that are worth their compilation."""
        grids = _list_grids(
            image.shape[:2],
            max_size,
            self._overlap,
            self.predictor.size_multiple,
            self._list_shared_sizes(image, max_size),
        )
        *shared_grids, fitted_grid = grids
        used_grids = [grid for grid in grids if get_tile_type(grid, image) in self._used_tile_types]
        selected_grid = min(used_grids or shared_grids or grids, key=lambda grid: grid.pixel_count)
        for grid in grids:
            saved_pixel_count = selected_grid.pixel_count - grid.pixel_count
            if saved_pixel_count <= 0:
                continue
            key = ("tiles", get_tile_type(grid, image))
            if grid is fitted_grid:
                cost_fraction = 1.0
            elif self.predictor.backend.batch_pixels:
                cost_fraction = _SHARED_PROGRAM_COST_FRACTION
            else:  # One tile occupies the device (a CPU), so padding costs more than compiling.
                cost_fraction = 0.0
            if self._add_saving(key, saved_pixel_count, cost_fraction / self._repeats):
                selected_grid = grid
        return selected_grid

    def _select_bucket(
        self, tile_type: TileType, image: np.ndarray, max_bytes: int
    ) -> TileType | None:
        """Returns the size bucket for tiles of `tile_type`, or None for a program of their own."""
        has_shared_tiles = min(image.shape[:2]) >= 2 * self._overlap
        if has_shared_tiles and not self._requires_reproducible_tiles(image):
            return None
        if not self.predictor.should_pad(tile_type):
            return None
        buckets = [
            tile_type._replace(height=height, width=width, is_padded=True)
            for height, width in list_size_buckets(tile_type.height, tile_type.width)
        ]
        candidates = [*buckets, tile_type]
        selected_index = 0
        for index in range(1, len(candidates)):
            candidate = candidates[index]
            saved_pixel_count = candidates[selected_index].pixel_count - candidate.pixel_count
            if self._add_saving(("bucket", candidate), saved_pixel_count, 1 / self._repeats):
                selected_index = index
        for bucket in buckets[selected_index:]:
            if bucket.pixel_count * _MIN_BYTES_PER_PIXEL > max_bytes:
                continue
            required_bytes = self.predictor.compile_bucket(bucket)
            if required_bytes is None:
                return None
            if required_bytes <= max_bytes:
                return bucket
        return None

    def _add_saving(
        self, key: tuple[str, TileType], pixel_count: int, cost_fraction: float
    ) -> bool:
        """Records that program `key` would save `pixel_count`; returns whether to compile it."""
        self._missed_savings[key] += pixel_count * self.predictor.multiplies_per_pixel
        return self._missed_savings[key] >= cost_fraction * self.predictor.backend.compile_cost


def get_tile_type(grid: TileGrid, image: np.ndarray) -> TileType:
    """Returns the type of the tiles that `grid` splits `image` into."""
    return TileType(grid.rows.tile_size, grid.columns.tile_size, image.shape[2], image.dtype)


@functools.lru_cache(128)
def _list_grids(
    image_size: tuple[int, int],
    max_size: int,
    overlap: int,
    multiple: int,
    shared_sizes: tuple[int, ...],
) -> tuple[TileGrid, ...]:
    """Returns a grid for each of `shared_sizes`, followed by the grid fitted to `image_size`."""
    rows, columns = (
        AxisTiling.from_max_size(length, max_size, overlap, multiple) for length in image_size
    )
    fitted_grid = TileGrid(rows, columns)
    return (*map(fitted_grid.with_tile_size, shared_sizes), fitted_grid)
