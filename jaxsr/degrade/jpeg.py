"""Simulates the lossy steps of JPEG compression on the device."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.fft import dct

from jaxsr.degrade.distributions import sample_uniform
from jaxsr.degrade.padded_image import PaddedImage, Shape, compute_luma, crop_or_pad
from jaxsr.degrade.settings import Range, limit_range
from jaxsr.degrade.stage import Stage, register_stage

Quality = Annotated[Range, limit_range(1, 100)]
Subsampling = Literal["4:2:0", "4:2:2", "4:4:4"]
Codec = Literal["libjpeg", "diffjpeg"]

# The quantization tables K.1 and K.2 of ITU-T T.81.
_LUMA_TABLE = np.array(
    [
        [16, 11, 10, 16, 24, 40, 51, 61],
        [12, 12, 14, 19, 26, 58, 60, 55],
        [14, 13, 16, 24, 40, 57, 69, 56],
        [14, 17, 22, 29, 51, 87, 80, 62],
        [18, 22, 37, 56, 68, 109, 103, 77],
        [24, 35, 55, 64, 81, 104, 113, 92],
        [49, 64, 78, 87, 103, 121, 120, 101],
        [72, 92, 95, 98, 112, 100, 103, 99],
    ]
)
_CHROMA_TABLE = np.pad(
    [[17, 18, 24, 47], [18, 21, 26, 66], [24, 26, 56, 99], [47, 66, 99, 99]],
    (0, 4),
    constant_values=99,
)
_DCT_1D = dct(np.eye(8), axis=0, norm="ortho")
_DCT_2D = np.kron(_DCT_1D, _DCT_1D)  # (64, 64): it transforms a flattened 8x8 block.
_SUBSAMPLING_FACTORS = {"4:2:0": (2, 2), "4:2:2": (1, 2), "4:4:4": (1, 1)}
_MACROBLOCK_SIZE = 16


@register_stage
@dataclass(frozen=True)
class JPEG(Stage):
    """Adds the artifacts of JPEG compression.

    Attributes:
        quality: from 1 to 100.
        subsampling: the chroma subsampling.
        codec: "libjpeg" matches the files of cameras and editors. "diffjpeg" is Real-ESRGAN's
            implementation, which has stronger artifacts: it transposes the luma table, pads with
            zeros, upsamples chroma by repetition, and rounds neither tables nor samples.
    """

    quality: Quality = (30.0, 95.0)
    subsampling: Subsampling = "4:2:0"
    codec: Codec = "libjpeg"

    def compute_quantization_tables(self, quality: Array) -> tuple[Array, Array]:
        """Scales the standard quantization tables as `codec` does.

        Args:
            quality: a scalar from 1 to 100.

        Returns:
            The (8, 8) quantization steps of the luma and of the chroma.
        """
        if self.codec == "diffjpeg":
            factor = jnp.where(quality < 50, 50 / quality, jnp.maximum(2 - quality / 50, 1e-4))
            tables = factor * jnp.array([_LUMA_TABLE.T, _CHROMA_TABLE], jnp.float32)
        else:
            quality = jnp.round(quality).astype(jnp.int32)
            percent = jnp.where(quality < 50, 5000 // quality, 200 - 2 * quality)
            tables = (percent * jnp.array([_LUMA_TABLE, _CHROMA_TABLE], jnp.int32) + 50) // 100
            tables = tables.clip(1, 255).astype(jnp.float32)
        luma_table, chroma_table = tables
        return luma_table, chroma_table

    def apply(self, key: Array, image: PaddedImage) -> PaddedImage:
        quality = sample_uniform(key, self.quality)
        luma_table, chroma_table = self.compute_quantization_tables(quality)

        def compress_pixels(cropped: PaddedImage) -> Array:
            return self._encode_and_decode(cropped, luma_table, chroma_table).clip(0, 255) / 255

        return image.map_pixels(compress_pixels)

    def _encode_and_decode(
        self, image: PaddedImage, luma_table: Array, chroma_table: Array
    ) -> Array:
        """Returns (C, H, W) values on 0-255, padded to whole macroblocks."""
        pixels = self._pad_to_macroblocks(image)
        pixels = self._round_samples(pixels.clip(0, 1) * 255)
        if len(pixels) == 1:
            return self._round_samples(_quantize_blocks(pixels, luma_table))

        luma, chroma = _rgb_to_luma_and_chroma(pixels)
        factors = _SUBSAMPLING_FACTORS[self.subsampling]
        chroma = self._round_samples(chroma)
        chroma = self._round_samples(_average_pool(chroma, factors))
        chroma = self._round_samples(_quantize_blocks(chroma, chroma_table))
        chroma = self._upsample_chroma(chroma, image, factors)
        luma = self._round_samples(luma)
        luma = self._round_samples(_quantize_blocks(luma, luma_table))
        return self._round_samples(_luma_and_chroma_to_rgb(luma, chroma))

    def _pad_to_macroblocks(self, image: PaddedImage) -> Array:
        height, width = image.buffer_shape
        padded_height = math.ceil(height / _MACROBLOCK_SIZE) * _MACROBLOCK_SIZE
        padded_width = math.ceil(width / _MACROBLOCK_SIZE) * _MACROBLOCK_SIZE
        if self.codec == "libjpeg":
            return image.extend_edges((padded_height, padded_width), "repeat")
        pixels = jnp.where(image.compute_valid_mask(), image.pixels, 0)
        return crop_or_pad(pixels, (padded_height, padded_width))

    def _round_samples(self, samples: Array) -> Array:
        """Rounds to 8-bit values, if `codec` stores intermediate results in 8 bits."""
        if self.codec == "diffjpeg":
            return samples
        # Ties round to even, since libjpeg alternates its rounding to avoid a color bias.
        return jnp.round(samples).clip(0, 255)

    def _upsample_chroma(self, chroma: Array, image: PaddedImage, factors: Shape) -> Array:
        """Upsamples the (2, H, W) `chroma` of `image` by `factors`, which are 1 or 2."""
        if self.codec == "diffjpeg":
            return chroma.repeat(factors[0], axis=1).repeat(factors[1], axis=2)
        for dimension, factor in enumerate(factors):
            if factor == 1:
                continue
            # The triangle filter weights the nearest sample by 3/4 and the second nearest by 1/4.
            axis = dimension + 1
            output_indices = jnp.arange(2 * chroma.shape[axis], dtype=jnp.int32)
            last_index = (image.size[dimension] - 1) // 2
            neighbor_indices = output_indices // 2 + output_indices % 2 * 2 - 1
            neighbor_indices = jnp.clip(neighbor_indices, 0, last_index)
            chroma = 0.75 * chroma.repeat(2, axis) + 0.25 * chroma.take(neighbor_indices, axis)
        return self._round_samples(chroma)


def _rgb_to_luma_and_chroma(rgb: Array) -> tuple[Array, Array]:
    """Converts (3, H, W) RGB on 0-255 to JFIF's (1, H, W) Y and (2, H, W) CbCr."""
    luma = compute_luma(rgb)
    cb = (rgb[2:] - luma) / 1.772
    cr = (rgb[:1] - luma) / 1.402
    return luma, jnp.concatenate([cb, cr]) + 128


def _luma_and_chroma_to_rgb(luma: Array, chroma: Array) -> Array:
    """Inverts `_rgb_to_luma_and_chroma`."""
    y = luma[0]
    blue_offset = 1.772 * (chroma[0] - 128)
    red_offset = 1.402 * (chroma[1] - 128)
    green_offset = -(0.299 * red_offset + 0.114 * blue_offset) / 0.587
    return jnp.stack([y + red_offset, y + green_offset, y + blue_offset])


def _average_pool(planes: Array, window_shape: Shape) -> Array:
    """Averages (C, H, W) `planes` over non-overlapping windows."""
    row_step, column_step = window_shape
    phases = [planes[:, y::row_step, x::column_step] for y, x in np.ndindex(window_shape)]
    return sum(phases[1:], start=phases[0]) / len(phases)


def _quantize_blocks(planes: Array, table: Array) -> Array:
    """Rounds the DCT coefficients of each 8x8 block of (C, H, W) `planes` to the steps `table`."""
    _, _, width = planes.shape
    blocks = (planes - 128).reshape(-1, 8, width // 8, 8).swapaxes(1, 2).reshape(-1, 64)
    basis = jnp.asarray(_DCT_2D, planes.dtype)
    steps = table.astype(planes.dtype).reshape(1, 64)
    coefficients = jnp.matmul(blocks, basis.T, precision="highest")
    coefficients = jnp.round(coefficients / steps) * steps
    blocks = jnp.matmul(coefficients, basis, precision="highest")
    return blocks.reshape(-1, width // 8, 8, 8).swapaxes(1, 2).reshape(planes.shape) + 128
