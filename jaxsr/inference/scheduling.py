"""Batching the tiles of successive images, so that the device computes while the host copies.

The calling thread dispatches batches. Worker threads wait for their outputs and stitch them. The
batches depend only on the sequence of images, never on timing, so the results are reproducible.
"""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from jaxsr import backend
from jaxsr._utils.errors import UserError
from jaxsr.inference.planning import MAX_BATCH_SIZE, TilePlanner
from jaxsr.inference.predictor import TileType
from jaxsr.inference.stitching import BlendingStitcher, Stitcher
from jaxsr.inference.tasks import ImageTask
from jaxsr.memory import check_host_memory, is_out_of_memory

Key = TypeVar("Key")

_MAX_RUNNING_BATCHES = 3  # One uploads, one computes and one downloads.
_LOOKAHEAD_BATCHES = _MAX_RUNNING_BATCHES + 1


class _BatchType(NamedTuple):
    planner: TilePlanner
    tile_type: TileType


class _Tile(NamedTuple):
    task: ImageTask
    batch_type: _BatchType
    stitcher: Stitcher
    tile_index: int
    pixels: np.ndarray


class _RunningBatch(NamedTuple):
    tiles: Sequence[_Tile]
    batch_size: int
    memory_bytes: int
    finite_flags: Future[np.ndarray]


def run_tasks(
    tasks: Iterable[tuple[Key, ImageTask]],
    get_planner: Callable[[int], TilePlanner],
    progress: bool,
) -> Iterator[tuple[Key, ImageTask]]:
    """Fills in each task's `outputs` or `error`, and yields the tasks in order.

    Args:
        tasks: each task with a value of the caller's, which is passed through.
        get_planner: returns the planner for a task's `scale`.
        progress: show a progress bar over the tiles of a slow image.
    """
    with ThreadPoolExecutor(_MAX_RUNNING_BATCHES) as executor:
        scheduler: _Scheduler[Key] = _Scheduler(executor, get_planner, progress)
        for key, task in tasks:
            yield from scheduler.add_task(key, task)
        yield from scheduler.finish_tasks()


class _Scheduler(Generic[Key]):
    """A tile waits in an open batch until that is full, or until its task must be yielded."""

    def __init__(
        self, executor: Executor, get_planner: Callable[[int], TilePlanner], progress: bool
    ) -> None:
        self._executor = executor
        self._get_planner = get_planner
        self._progress = progress
        self._max_queued_pixels = 0
        self._queued_tasks: collections.deque[tuple[Key, ImageTask]] = collections.deque()
        self._open_batches: dict[_BatchType, list[_Tile]] = {}
        self._running_batches: collections.deque[_RunningBatch] = collections.deque()

    def add_task(self, key: Key, task: ImageTask) -> Iterator[tuple[Key, ImageTask]]:
        """Queues the tiles of `task`, and yields the tasks that finish meanwhile."""
        tiles = []
        try:
            tiles = self._create_tiles(task)
        except Exception as error:  # `get_result` raises it, after the results of earlier tasks.
            task.error = error
        task.pending_tile_count = len(tiles)
        self._queued_tasks.append((key, task))
        for tile in tqdm(tiles, unit="tile", leave=False, delay=3, disable=not self._progress):
            self._add_tile(tile)
            while self._queued_tasks and not self._queued_tasks[0][1].pending_tile_count:
                yield self._queued_tasks.popleft()
        while self._is_queue_full():
            yield self._finish_oldest_task()

    def finish_tasks(self) -> Iterator[tuple[Key, ImageTask]]:
        """Yields all queued tasks."""
        for batch_type in list(self._open_batches):
            self._dispatch_open_batch(batch_type)
        while self._queued_tasks:
            yield self._finish_oldest_task()

    def _create_tiles(self, task: ImageTask) -> list[_Tile]:
        tiles = []
        for image in task.inputs:
            planner = self._get_planner(task.scale)
            self._max_queued_pixels = _LOOKAHEAD_BATCHES * planner.batch_pixels
            check_host_memory(image.nbytes * task.scale**2, "the upscaled image")
            grid, tile_type, inexact_tile_size = planner.plan_tiles(image)
            task.inexact_tile_size = task.inexact_tile_size or inexact_tile_size
            stitcher_class = Stitcher
            if planner.predictor.radius is None and grid.tile_count > 1:
                stitcher_class = BlendingStitcher
            stitcher = stitcher_class(grid, task.scale, image.shape[2], image.dtype)
            task.outputs.append(stitcher.output)
            batch_type = _BatchType(planner, tile_type)
            for tile_index, pixels in enumerate(grid.split_image(image)):
                tiles.append(_Tile(task, batch_type, stitcher, tile_index, pixels))
        return tiles

    def _add_tile(self, tile: _Tile) -> None:
        if tile.task.error is not None:
            tile.task.pending_tile_count -= 1
            return
        open_batch = self._open_batches.setdefault(tile.batch_type, [])
        open_batch.append(tile)
        planner, tile_type = tile.batch_type
        if len(open_batch) == planner.get_max_batch_size(tile_type):
            self._dispatch_open_batch(tile.batch_type)

    def _is_queue_full(self) -> bool:
        if len(self._queued_tasks) <= 1:  # The device runs it while the caller uses the previous.
            return False
        if len(self._queued_tasks) > _LOOKAHEAD_BATCHES * MAX_BATCH_SIZE:
            return True
        return sum(task.pixel_count for _, task in self._queued_tasks) > self._max_queued_pixels

    def _finish_oldest_task(self) -> tuple[Key, ImageTask]:
        key, task = self._queued_tasks.popleft()
        for batch_type, tiles in list(self._open_batches.items()):
            if tiles[0].task is task:
                self._dispatch_open_batch(batch_type)
        while task.pending_tile_count:
            self._wait_for_oldest_batch()
        return key, task

    def _dispatch_open_batch(self, batch_type: _BatchType) -> None:
        tiles = self._open_batches.pop(batch_type)
        planner, tile_type = batch_type
        try:
            batch_size = planner.select_batch_size(tile_type, len(tiles))
            while tiles:
                self._dispatch_batch(tiles[:batch_size], batch_size)
                tiles = tiles[batch_size:]
        except Exception as error:
            if is_out_of_memory(error) and planner.disable_batching(tile_type):
                self._open_batches[batch_type] = tiles
                self._dispatch_open_batch(batch_type)
            else:
                _fail_tiles(tiles, error)

    def _dispatch_batch(self, tiles: Sequence[_Tile], batch_size: int) -> None:
        planner, tile_type = tiles[0].batch_type
        memory_bytes = planner.predictor.get_memory_bytes(tile_type, batch_size)
        requires_order = any(tile.stitcher.requires_order for tile in tiles)
        while self._running_batches:
            total_bytes = memory_bytes + sum(batch.memory_bytes for batch in self._running_batches)
            has_free_slot = len(self._running_batches) < _MAX_RUNNING_BATCHES
            if has_free_slot and total_bytes <= planner.available_bytes and not requires_order:
                break
            self._wait_for_oldest_batch()
        if backend.is_host_platform([planner.predictor.device]):
            check_host_memory(memory_bytes, f"a tile of {tile_type.width}x{tile_type.height}")
        pixels = [tile.pixels for tile in tiles]
        results = planner.predictor.dispatch_batch(pixels, tile_type, batch_size)
        finite_flags = self._executor.submit(_stitch_batch, tiles, results)
        self._running_batches.append(_RunningBatch(tiles, batch_size, memory_bytes, finite_flags))

    def _wait_for_oldest_batch(self) -> None:
        batch = self._running_batches.popleft()
        try:
            finite_flags = batch.finite_flags.result()
        except Exception as error:
            if is_out_of_memory(error) and batch.batch_size > 1:
                self._retry_unbatched(batch.tiles)
            else:
                _fail_tiles(batch.tiles, error)
            return
        for tile, is_finite in zip(batch.tiles, finite_flags, strict=False):
            tile.task.pending_tile_count -= 1
            if not is_finite:
                message = "The network's output is not finite: its weights have diverged."
                tile.task.error = UserError(message)

    def _retry_unbatched(self, tiles: Sequence[_Tile]) -> None:
        """Runs `tiles` one at a time, after their batch ran out of memory on the device."""
        planner, tile_type = tiles[0].batch_type
        planner.disable_batching(tile_type)
        for tile in tiles:
            try:
                self._dispatch_batch([tile], batch_size=1)
            except Exception as error:
                _fail_tiles([tile], error)


def _stitch_batch(tiles: Sequence[_Tile], results: tuple[Array, Array]) -> np.ndarray:
    """Waits for `results`, writes each output to its image, and returns the finite flags."""
    outputs, finite_flags = jax.device_get(results)
    for tile, output in zip(tiles, outputs, strict=False):
        height, width, _ = tile.pixels.shape
        scale = tile.task.scale
        tile.stitcher.add_tile(tile.tile_index, output[: height * scale, : width * scale])
    return finite_flags


def _fail_tiles(tiles: Sequence[_Tile], error: Exception) -> None:
    for tile in tiles:
        tile.task.pending_tile_count -= 1
        tile.task.error = error
