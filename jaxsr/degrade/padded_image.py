"""An image whose size is known only at run time, in a buffer whose shape is static."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsr.degrade.per_sample import is_batched
from jaxsr.ops import rgb_to_gray

Shape = tuple[int, int]
EdgeMode = Literal["mirror", "repeat"]
Result = TypeVar("Result")

# More size buckets compute less padding, but take longer to compile.
_MAX_SIZE_FOR_ONE_BUCKET = 160
_MAX_SIZE_FOR_THREE_BUCKETS = 512


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PaddedImage:
    """The image that a `Stage` receives and returns.

    A random resize makes an image's size a traced value. The image is then stored in the top left
    corner of a buffer that has the largest possible size, so that one program serves all sizes.

    Attributes:
        pixels: the (C, H, W) float buffer. The padding holds arbitrary finite values.
        dynamic_size: the (2,) height and width of the image, or None if it fills the buffer.
        lr_size: the height and width of the network's input, at which the pipeline must end.
    """

    pixels: Array
    dynamic_size: Array | None
    lr_size: Shape = field(metadata={"static": True})

    @property
    def buffer_shape(self) -> Shape:
        """The static height and width of `pixels`."""
        return self.pixels.shape[1], self.pixels.shape[2]

    @property
    def size(self) -> Array:
        """The (2,) height and width of the image, without the padding."""
        if self.dynamic_size is None:
            return jnp.array(self.buffer_shape, jnp.int32)
        return self.dynamic_size

    def has_static_size(self, size: Shape) -> bool:
        """Returns whether the image is known at compile time to have this height and width."""
        return self.dynamic_size is None and self.buffer_shape == size

    def compute_valid_mask(self) -> Array:
        """Returns a (1, H, W) mask that is True in the image and False in the padding."""
        _, rows, columns = jnp.indices((1, *self.buffer_shape), jnp.int32, sparse=True)
        return (rows < self.size[0]) & (columns < self.size[1])

    def extend_edges(self, shape: Shape, edge_mode: EdgeMode, offset: int = 0) -> Array:
        """Fills an array with the image, extended beyond its edges.

        Args:
            shape: the height and width of the result.
            edge_mode: "mirror" reflects about the edge pixel, and "repeat" replicates it.
            offset: the row and the column at which the image starts in the result.

        Returns:
            (C, *shape) pixels.
        """
        pixels = self.pixels
        for dimension, length in enumerate(shape):
            indices = jnp.arange(length, dtype=jnp.int32) - offset
            last_index = self.size[dimension] - 1
            if edge_mode == "mirror":
                period = jnp.maximum(2 * last_index, 1)
                indices = last_index - jnp.abs(indices % period - last_index)
            indices = jnp.clip(indices, 0, last_index)
            pixels = jnp.take(pixels, indices, axis=dimension + 1, mode="clip")
        return pixels

    def call_on_size_bucket(self, function: Callable[["PaddedImage"], Result]) -> Result:
        """Crops the buffer to the smallest size bucket that contains the image; calls `function`.

        Args:
            function: it is traced once for each bucket, and must return the same shapes for all.

        Returns:
            The result of `function`.
        """

        def call_on_cropped(bucket_shape: Shape) -> Result:
            height, width = bucket_shape
            return function(replace(self, pixels=self.pixels[:, :height, :width]))

        return switch_on_size_bucket(self.dynamic_size, self.buffer_shape, call_on_cropped)

    def map_pixels(self, function: Callable[["PaddedImage"], Array]) -> "PaddedImage":
        """Replaces the pixels and keeps the size. Most of the padding is not computed.

        Args:
            function: maps this image, cropped to its size bucket, to new (C, H, W) pixels.

        Returns:
            An image with the size and the buffer shape of this one.
        """

        def compute_buffer(cropped: PaddedImage) -> Array:
            return crop_or_pad(function(cropped), self.buffer_shape)

        return replace(self, pixels=self.call_on_size_bucket(compute_buffer))


def switch_on_size_bucket(
    size: Array | None, buffer_shape: Shape, function: Callable[[Shape], Result]
) -> Result:
    """Calls `function` with the smallest size bucket that contains `size`.

    The batched implementation always uses `buffer_shape`, since it would execute every branch.
    """
    buckets = _list_size_buckets(buffer_shape)
    if size is None or len(buckets) == 1 or is_batched():
        return function(buffer_shape)
    branches = [partial(function, bucket) for bucket in buckets]
    return lax.switch(_find_bucket_index(size, buckets), branches)


def select_size_bucket(size: Array | None, buffer_shape: Shape) -> Array:
    """Returns the (2,) shape that `switch_on_size_bucket` selects in the serial implementation."""
    buckets = _list_size_buckets(buffer_shape)
    if size is None or len(buckets) == 1:
        return jnp.array(buffer_shape, jnp.int32)
    return lax.select_n(_find_bucket_index(size, buckets), *jnp.array(buckets, jnp.int32))


def compute_luma(pixels: Array) -> Array:
    """Converts (3, H, W) RGB to (1, H, W) luma."""
    return rgb_to_gray(pixels.transpose(1, 2, 0))[None, ..., 0]


def crop_or_pad(pixels: Array, shape: Shape) -> Array:
    """Crops or zero-pads (C, H, W) `pixels` at the bottom and the right to (C, *shape)."""
    extra_rows = shape[0] - pixels.shape[1]
    extra_columns = shape[1] - pixels.shape[2]
    padding = [(0, 0, 0), (0, extra_rows, 0), (0, extra_columns, 0)]
    return lax.pad(pixels, jnp.zeros((), pixels.dtype), padding)


def _list_size_buckets(buffer_shape: Shape) -> list[Shape]:
    """Returns evenly spaced shapes in increasing order. The last one is `buffer_shape`."""
    if max(buffer_shape) <= _MAX_SIZE_FOR_ONE_BUCKET:
        return [buffer_shape]
    bucket_count = 3 if max(buffer_shape) <= _MAX_SIZE_FOR_THREE_BUCKETS else 6
    height, width = buffer_shape
    return [
        (math.ceil(height * multiple / bucket_count), math.ceil(width * multiple / bucket_count))
        for multiple in range(1, bucket_count + 1)
    ]


def _find_bucket_index(size: Array, buckets: list[Shape]) -> Array:
    """Returns the index of the first of `buckets` that contains `size`."""
    is_too_small = (jnp.array(buckets, jnp.int32) < size[None]).any(axis=1)
    return is_too_small.sum()
