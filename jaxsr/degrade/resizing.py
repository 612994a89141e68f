"""The stages that resize. They keep pixel centers aligned for any factor."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from pydantic import BeforeValidator, Field

from jaxsr._utils.errors import UserError
from jaxsr.degrade.bicubic import resize_as_uint8
from jaxsr.degrade.distributions import sample_around_one, sample_index, sample_uniform
from jaxsr.degrade.padded_image import PaddedImage, Shape, crop_or_pad, switch_on_size_bucket
from jaxsr.degrade.settings import Probability, Range, get_bounds, limit_range
from jaxsr.degrade.stage import Stage, register_stage


def _convert_name_to_tuple(value: Any) -> Any:
    if isinstance(value, str):
        return (value,)
    return value


Factor = Annotated[Range, limit_range(0.01, 8)]
Mode = Literal["area", "bilinear", "bicubic"]
Modes = Annotated[tuple[Mode, ...], BeforeValidator(_convert_name_to_tuple), Field(min_length=1)]


@register_stage
@dataclass(frozen=True)
class Resize(Stage):
    """Resizes as PyTorch's `interpolate` does, without antialiasing.

    Attributes:
        factor: multiplies the height and the width, which are then rounded down.
        of: the size that `factor` multiplies: the "current" one, or that of the network's "input".
        mode: "area", "bilinear" or "bicubic", or several of them to sample from.
        down_up: the probabilities of a factor below 1 and above 1; otherwise it is exactly 1.
            If this is None or `factor` does not contain 1, the factor is sampled uniformly.
    """

    factor: Factor = 1.0
    of: Literal["current", "input"] = "current"
    mode: Modes = ("area", "bilinear", "bicubic")
    down_up: tuple[Probability, Probability] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.down_up and sum(self.down_up) > 1 + 1e-9:
            raise UserError(
                f"Resize: the probabilities `down_up`={self.down_up} sum to more than 1."
            )

    def apply(self, key: Array, image: PaddedImage) -> PaddedImage:
        factor_key, mode_key = jax.random.split(key)
        buffer_shape = self._compute_buffer_shape(image)
        output_size = jnp.array(buffer_shape, jnp.int32)
        dynamic_size = None
        if self._has_dynamic_output_size(image):
            output_size = jnp.clip(self._sample_size(factor_key, image), 1, output_size)
            dynamic_size = output_size
        mode_index = sample_index(mode_key, (1.0,) * len(self.mode))

        def compute_matrix(source: PaddedImage, bucket_shape: Shape, dimension: int) -> Array:
            matrix_shape = (bucket_shape[dimension], source.buffer_shape[dimension])
            candidates = [
                _compute_resize_matrix(
                    mode, source.size[dimension], output_size[dimension], matrix_shape
                )
                for mode in self.mode
            ]
            return lax.select_n(mode_index, *candidates).astype(source.pixels.dtype)

        def resize_to_bucket(source: PaddedImage, bucket_shape: Shape) -> Array:
            row_matrix = compute_matrix(source, bucket_shape, dimension=0)
            column_matrix = compute_matrix(source, bucket_shape, dimension=1)
            pixels = jnp.einsum("chw,xw->chx", source.pixels, column_matrix, precision="highest")
            row_matrix = jnp.broadcast_to(row_matrix, (len(pixels), *row_matrix.shape))
            pixels = jnp.matmul(row_matrix, pixels, precision="highest")
            return crop_or_pad(pixels, buffer_shape)

        def resize_cropped(source: PaddedImage) -> Array:
            resize_source = partial(resize_to_bucket, source)
            return switch_on_size_bucket(dynamic_size, buffer_shape, resize_source)

        return PaddedImage(image.call_on_size_bucket(resize_cropped), dynamic_size, image.lr_size)

    def _compute_buffer_shape(self, image: PaddedImage) -> Shape:
        """Returns the largest height and width that the output can have."""
        _, max_factor = get_bounds(self.factor)
        height, width = image.lr_size if self.of == "input" else image.buffer_shape
        return max(int(height * max_factor), 1), max(int(width * max_factor), 1)

    def _has_dynamic_output_size(self, image: PaddedImage) -> bool:
        min_factor, max_factor = get_bounds(self.factor)
        if min_factor < max_factor:
            return True
        return self.of == "current" and image.dynamic_size is not None

    def _sample_size(self, key: Array, image: PaddedImage) -> Array:
        """Samples a factor, and returns the (2,) height and width that result from it."""
        base_size = jnp.array(image.lr_size) if self.of == "input" else image.size
        base_size = base_size.astype(jnp.float32)
        if self.down_up:
            factor = sample_around_one(key, self.factor, *self.down_up)
        else:
            factor = sample_uniform(key, self.factor)
        return (base_size * factor).astype(jnp.int32)


@register_stage
@dataclass(frozen=True)
class Shrink(Stage):
    """Resizes to the size of the network's input as `Bicubic` does: antialiased, in 8 bits."""

    def apply(self, key: Array, image: PaddedImage) -> PaddedImage:
        if image.dynamic_size is not None:
            raise UserError("Shrink cannot follow a random resize; use {name: Resize, of: input}.")
        if image.buffer_shape == image.lr_size:
            return image
        planes = image.pixels[..., None]  # A batch of one-channel images, which needs no transpose.
        return replace(image, pixels=resize_as_uint8(planes, image.lr_size)[..., 0])


def _compute_resize_matrix(
    mode: Mode, source_length: Array, output_length: Array, shape: Shape
) -> Array:
    """Computes the matrix that resizes one axis of a padded image.

    Args:
        mode: the interpolation method.
        source_length: the traced number of valid source pixels.
        output_length: the traced number of valid output pixels.
        shape: the lengths of the output buffer and of the source buffer.

    Returns:
        The float32 weight of each source pixel in each output pixel, with this `shape`.
    """
    output_indices, source_indices = jnp.indices(shape, jnp.int32, sparse=True)
    if mode == "area":
        start = output_indices * source_length // output_length
        stop = -(-(output_indices + 1) * source_length // output_length)  # Ceiling division.
        weight = 1 / (stop - start).astype(jnp.float32)
        return jnp.where((start <= source_indices) & (source_indices < stop), weight, 0)

    # Source coordinates are integer fractions: float32 has errors of 1e-3 pixels in a large image.
    numerators = (2 * output_indices + 1) * source_length - output_length
    left_indices, remainders = jnp.divmod(numerators, 2 * output_length)
    fractions = remainders.astype(jnp.float32) / (2 * output_length).astype(jnp.float32)
    taps, compute_weight = _INTERPOLATION_FILTERS[mode]
    matrix = jnp.zeros(shape, jnp.float32)
    for tap in taps:
        weight = compute_weight(jnp.abs(fractions - tap))
        tap_indices = jnp.clip(left_indices + tap, 0, source_length - 1)
        matrix += jnp.where(source_indices == tap_indices, weight, 0)
    return matrix


def _compute_linear_weight(distance: Array) -> Array:
    return 1 - distance


def _compute_cubic_weight(distance: Array) -> Array:
    """Evaluates PyTorch's kernel, Keys' with a = -0.75, up to distance 2. MATLAB's has a = -0.5."""
    is_inner = distance <= 1
    inner = (1.25 * distance - 2.25) * distance**2 + 1
    outer = -0.75 * (distance - 1) * (distance - 2) ** 2
    return jnp.where(is_inner, inner, outer)


# For each mode: the taps' offsets from the source pixel on the left, and the filter kernel.
_INTERPOLATION_FILTERS = {
    "bilinear": ((0, 1), _compute_linear_weight),
    "bicubic": ((-1, 0, 1, 2), _compute_cubic_weight),
}
