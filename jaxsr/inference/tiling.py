"""Splitting an image into overlapping tiles of one shape.

A network pads each of its layers at the image's edge, so an edge of the image has to be an edge of
a tile. The last tile is therefore shifted inward, and an image smaller than the tile is extended
by a gap at its center instead of padding. Both need only the network's receptive radius.
"""

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

import numpy as np


class Window(NamedTuple):
    """Along one axis: the pixels of a tile, and those of them whose output is kept."""

    read: range
    keep: range


@dataclasses.dataclass(frozen=True)
class AxisTiling:
    """An axis of `length` pixels in tiles of `tile_size`, with `overlap` pixels of context.

    Tiles start on a `multiple`, which divides `overlap` and `length - tile_size`.
    """

    length: int
    tile_size: int
    overlap: int
    multiple: int = 1

    @classmethod
    def from_max_size(
        cls, length: int, max_size: int, overlap: int, multiple: int = 1
    ) -> "AxisTiling":
        """Returns the fewest tiles of at most about `max_size`, as small as they can be."""
        overlap += -overlap % multiple
        if length <= max(max_size, 2 * overlap + multiple):
            return cls(length, length, overlap, multiple)
        cell_count = length // multiple - 2 * overlap // multiple
        max_cells_per_tile = max((max_size - 2 * overlap) // multiple, 1)
        tile_count = math.ceil(cell_count / max_cells_per_tile)
        tile_size = math.ceil(cell_count / tile_count) * multiple + 2 * overlap + length % multiple
        return cls(length, tile_size, overlap, multiple)

    def with_tile_size(self, tile_size: int) -> "AxisTiling":
        """Returns a tiling with about `tile_size`, or `self` if that size cannot tile the axis."""
        context_size = 2 * self.overlap
        if tile_size % self.multiple or context_size >= tile_size or context_size > self.length:
            return self
        return dataclasses.replace(self, tile_size=tile_size + self.length % self.multiple)

    @property
    def span(self) -> int:
        """The length of the axis after `insert_gap`."""
        if self.tile_size <= self.length:
            return self.length
        return max(self.tile_size, self.length + 2 * self.overlap)

    @functools.cached_property
    def windows(self) -> list[Window]:
        """The tiles along `span`. Their `keep` ranges partition it."""
        last_start = self.span - self.tile_size
        stride = self.tile_size - 2 * self.overlap - self.length % self.multiple
        starts = [*range(0, last_start, max(stride, 1)), last_start]
        boundaries = [0, *(start + self.overlap for start in starts[1:]), self.span]
        return [
            Window(range(start, start + self.tile_size), range(*keep))
            for start, keep in zip(starts, itertools.pairwise(boundaries), strict=True)
        ]

    def insert_gap(self, image: np.ndarray, axis: int) -> np.ndarray:
        """Extends `image` along `axis` to `span`; each half keeps `overlap` pixels of context."""
        gap_size = self.span - self.length
        if not gap_size:
            return image
        indices = np.arange(self.span)
        indices[self.length // 2 + self.overlap :] -= gap_size
        return image.take(indices, axis, mode="clip")

    def get_output_slices(self, index: int, scale: int) -> list[tuple[slice, slice]]:
        """Returns pairs of a slice of the output of tile `index` and its slice of the image.

        There is one pair for each side of the gap on which the tile has kept pixels.
        """
        read, keep = self.windows[index]
        gap_size = self.span - self.length
        segments = [(0, self.span, 0)]
        if gap_size:
            center = self.length // 2
            segments = [(0, center, 0), (center + gap_size, self.span, gap_size)]
        pairs = []
        for segment_start, segment_stop, shift in segments:
            start = max(keep.start, segment_start)
            stop = min(keep.stop, segment_stop)
            if start < stop:
                source = slice((start - read.start) * scale, (stop - read.start) * scale)
                destination = slice((start - shift) * scale, (stop - shift) * scale)
                pairs.append((source, destination))
        return pairs


class TileGrid(NamedTuple):
    """The tiling of both axes. Tiles are indexed in row-major order."""

    rows: AxisTiling
    columns: AxisTiling

    @property
    def tile_count(self) -> int:
        return len(self.rows.windows) * len(self.columns.windows)

    @property
    def pixel_count(self) -> int:
        """The total number of pixels in all tiles."""
        return self.tile_count * self.rows.tile_size * self.columns.tile_size

    def with_tile_size(self, tile_size: int) -> "TileGrid":
        """Applies `AxisTiling.with_tile_size` to both axes."""
        return TileGrid(self.rows.with_tile_size(tile_size), self.columns.with_tile_size(tile_size))

    def split_image(self, image: np.ndarray) -> list[np.ndarray]:
        """Returns the tiles of an (H, W, C) image, as views."""
        image = self.columns.insert_gap(self.rows.insert_gap(image, 0), 1)
        return [
            image[row.read.start : row.read.stop, column.read.start : column.read.stop]
            for row, column in itertools.product(self.rows.windows, self.columns.windows)
        ]
