"""Assembling an image from the outputs of its tiles."""

import itertools

import numpy as np

from jaxsr.inference.tiling import AxisTiling, TileGrid


class Stitcher:
    """Copies each tile's kept pixels to `output`. Tiles may come in any order, from any thread."""

    requires_order = False

    def __init__(self, grid: TileGrid, scale: int, channel_count: int, dtype: np.dtype) -> None:
        self._grid = grid
        self._scale = scale
        shape = (grid.rows.length * scale, grid.columns.length * scale, channel_count)
        self.output = np.empty(shape, dtype)

    def add_tile(self, index: int, tile: np.ndarray) -> None:
        """Writes `tile`, the network's output for tile `index` of the grid."""
        row_index, column_index = divmod(index, len(self._grid.columns.windows))
        row_slices = self._grid.rows.get_output_slices(row_index, self._scale)
        column_slices = self._grid.columns.get_output_slices(column_index, self._scale)
        for rows, columns in itertools.product(row_slices, column_slices):
            sources, destinations = zip(rows, columns, strict=True)
            self.output[destinations] = tile[sources]


class BlendingStitcher(Stitcher):
    """Cross-fades adjacent tiles, whose outputs differ if the network pools over each tile.

    Tiles must come in index order, and the grid must have no gap.
    """

    requires_order = True

    def __init__(self, grid: TileGrid, scale: int, channel_count: int, dtype: np.dtype) -> None:
        super().__init__(grid, scale, channel_count, dtype)
        self._tile_row = np.empty_like(self.output[: grid.rows.tile_size * scale])

    def add_tile(self, index: int, tile: np.ndarray) -> None:
        rows, columns = self._grid
        row_index, column_index = divmod(index, len(columns.windows))
        self._blend_tile(columns, column_index, tile.swapaxes(0, 1), self._tile_row.swapaxes(0, 1))
        if column_index == len(columns.windows) - 1:
            self._blend_tile(rows, row_index, self._tile_row, self.output)

    def _blend_tile(
        self, tiling: AxisTiling, index: int, tile: np.ndarray, output: np.ndarray
    ) -> None:
        """Writes `tile` along the first axis of `output`, fading in over the preceding tile."""
        start, stop = self._get_output_range(tiling, index)
        fade_stop = start
        if index > 0:
            _, fade_stop = self._get_output_range(tiling, index - 1)
        tile_start = tiling.windows[index].read.start * self._scale
        pixels = tile[start - tile_start : stop - tile_start]
        fade_size = fade_stop - start
        weights = np.linspace(0, 1, fade_size + 2, dtype=np.float32)[1:-1, None, None]
        blend = output[start:fade_stop] * (1 - weights) + pixels[:fade_size] * weights
        if output.dtype.kind != "f":
            blend = np.rint(blend)
        output[start:fade_stop] = blend
        output[fade_stop:stop] = pixels[fade_size:]

    def _get_output_range(self, tiling: AxisTiling, index: int) -> tuple[int, int]:
        """Returns the output pixels of tile `index`: its kept ones and half of each overlap."""
        read, keep = tiling.windows[index]
        start = max(keep.start - tiling.overlap // 2, 0)
        stop = min(keep.stop + tiling.overlap // 2, read.stop)
        return start * self._scale, stop * self._scale
