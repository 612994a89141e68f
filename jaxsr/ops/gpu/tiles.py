"""Copying image tiles between global and shared memory with Hopper's tensor memory accelerator.

A load fills pixels outside the image with zeros, which is a convolution's padding. A store skips
them. So no kernel needs a special case for edges, or for sizes that the tile does not divide.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

CHANNELS = 64
"""In bfloat16, a pixel then fills one 128-byte row of the tensor cores' swizzled layout."""

DTYPE = jnp.bfloat16
MULTIPROCESSOR_COUNT = 132  # Of the H100 SXM and the H200. It affects only the speed.
COMPILER_PARAMS = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
_SWIZZLE = plgpu.SwizzleTransform(128)


class Position(NamedTuple):
    """The image that holds a tile, and the tile's first row and column."""

    image: Array
    top: Array
    left: Array

    def shift(self, rows: int, columns: int | Array) -> "Position":
        return Position(self.image, self.top + rows, self.left + columns)


class Tiling(NamedTuple):
    """A batch of `image_count` images of `height` x `width` pixels, divided into tiles."""

    image_count: int
    height: int
    width: int
    tile_height: int
    tile_width: int

    @classmethod
    def from_shapes(cls, batch_shape: tuple[int, ...], tile_shape: tuple[int, int]) -> "Tiling":
        image_count, height, width, _ = batch_shape
        return cls(image_count, height, width, *tile_shape)

    @property
    def row_count(self) -> int:
        return pl.cdiv(self.height, self.tile_height)

    @property
    def column_count(self) -> int:
        return pl.cdiv(self.width, self.tile_width)

    @property
    def tile_count(self) -> int:
        return self.image_count * self.row_count * self.column_count

    @property
    def tile_pixels(self) -> int:
        return self.tile_height * self.tile_width

    def locate_tile(self, tile_index: Array) -> Position:
        """Tiles are numbered row by row, and image by image."""
        column = lax.rem(tile_index, self.column_count)
        batch_row = lax.div(tile_index, self.column_count)
        row = lax.rem(batch_row, self.row_count)
        image = lax.div(batch_row, self.row_count)
        return Position(image, row * self.tile_height, column * self.tile_width)


def allocate_matrix(*shape: int) -> Any:
    """Returns the type of a shared-memory operand (*shape, CHANNELS) for the tensor cores."""
    transforms = (plgpu.TilingTransform((8, CHANNELS)), _SWIZZLE)
    return plgpu.SMEM((*shape, CHANNELS), DTYPE, transforms=transforms)


def allocate_tiles(slot_count: int, height: int, width: int) -> Any:
    """Returns the type of `slot_count` tiles in shared memory, with two views of the same bytes.

    Copies use the first view, (slot, height, width, C), which may start at any column. The tensor
    cores use the second, (slot, pixel, C).
    """
    images = plgpu.SMEM((slot_count, height, width, CHANNELS), DTYPE, transforms=(_SWIZZLE,))
    return plgpu.RefUnion(images, allocate_matrix(slot_count, height * width))


def get_matrix(buffers: Any, slot: Array) -> Any:
    """Returns the (pixel, C) view of one tile of `allocate_tiles`."""
    return buffers[1].at[slot]


def start_load(source: Any, position: Position, buffers: Any, slot: Array, barrier: Any) -> None:
    """Starts to copy a tile of `source`, (N, H, W, C), into `slot`. It completes `barrier`."""
    destination = buffers[0].at[slot]
    window = _get_window(source, position, destination)
    plgpu.copy_gmem_to_smem(window, destination, barrier, oob_mode=plgpu.OOBFillMode.ZEROS)


def start_store(
    destination: Any, position: Position, buffers: Any, slot: Array, halo: int = 0
) -> None:
    """Starts to copy `slot`, less `halo` rows at its top and bottom, into (N, H, W, C)."""
    height = buffers[0].shape[1] - 2 * halo
    source = buffers[0].at[slot, pl.ds(halo, height)]
    plgpu.copy_smem_to_gmem(source, _get_window(destination, position, source))


def _get_window(images: Any, position: Position, tile: Any) -> Any:
    height, width, _ = tile.shape
    return images.at[position.image, pl.ds(position.top, height), pl.ds(position.left, width)]
