"""Convolution with a quarter to a sixth of the multiplies: Winograd's F(m x m, k x k).

Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", CVPR 2016. Each m x m output
tile comes from an n x n input tile, n = m + k - 1, through n² matrix products over the channels.

Each of the n rows of the transformed tile is an independent chain of operations. XLA's CPU runtime
runs a chain on one core, so its intermediates stay in that core's cache.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial.polynomial import polyfromroots

from jaxsr.ops import xla_conv
from jaxsr.ops.xla_conv import Padding

# Larger tiles move less memory for each pixel, which pays once the features exceed the cache.
MIN_PIXELS_FOR_LARGE_TILES = 24_000

# Of all symmetric sets of multiples of 1/8, these interpolation points amplify rounding least.
_SMALL_TILE_POINTS = (0, 0.625, -0.625, 1.5, -1.5)
_LARGE_TILE_POINTS = (0, 0.5, -0.5, 1, -1, 2, -2)


class Transforms(NamedTuple):
    """The three matrices of F(m x m, k x k).

    Attributes:
        inputs: (n, n), the paper's Bᵀ, applied along each axis of an input tile.
        outputs: (m, n), the paper's Aᵀ, applied along each axis of a tile of products.
        kernel: (n², k²), the paper's G ⊗ G, applied to the flattened kernel.
    """

    inputs: np.ndarray
    outputs: np.ndarray
    kernel: np.ndarray

    @property
    def input_tile_size(self) -> int:
        return len(self.inputs)

    @property
    def output_tile_size(self) -> int:
        return len(self.outputs)


def convolve(x: Array, kernel: Array, padding: Padding) -> Array:
    """Computes `xla_conv.convolve` for a square kernel, at stride 1."""
    kernel_size, _, input_channels, output_channels = kernel.shape
    transforms = _select_transforms(kernel_size, x)
    n = transforms.input_tile_size
    taps = kernel.reshape(kernel_size * kernel_size, -1)
    tile_rows = _transform_input(x, padding, transforms)
    kernel_transform_rows = np.split(transforms.kernel, n)

    output_rows = []
    for tiles, kernel_transform in zip(tile_rows, kernel_transform_rows, strict=True):
        kernels = jnp.asarray(kernel_transform, x.dtype) @ taps
        kernels = kernels.reshape(n, input_channels, output_channels)
        products = tiles.reshape(n, -1, input_channels) @ kernels
        products = products.reshape(*tiles.shape[:-1], output_channels)
        output_row = _combine_along_new_axis(transforms.outputs, list(products), axis=3)
        output_rows.append(lax.optimization_barrier(output_row))

    y = _combine_along_new_axis(transforms.outputs, output_rows, axis=2)
    y = y.reshape(len(x), y.shape[1] * transforms.output_tile_size, -1, output_channels)
    height, width = xla_conv.infer_output_size(x.shape, kernel.shape, padding)
    return y[:, :height, :width]


def compute_kernel_gradient(x: Array, cotangent: Array, padding: Padding) -> Array:
    """Computes `xla_conv.compute_kernel_gradient` for a square kernel.

    It differentiates the convolution that maps the cotangent to the input's gradient, so that XLA
    shares the cotangent's input transform between the two gradients.
    """
    _, height, width, input_channels = x.shape
    output_channels = cotangent.shape[-1]
    kernel_size = xla_conv.infer_kernel_size(x.shape, cotangent.shape, padding)
    transforms = _select_transforms(kernel_size[0], cotangent)
    n = transforms.input_tile_size
    m = transforms.output_tile_size

    x = xla_conv.pad(x, ((0, -height % m), (0, -width % m)))
    x_rows = _transform_tiles(x, transforms.outputs.T, stride=m)
    cotangent_padding = xla_conv.transpose_padding(padding, kernel_size)
    cotangent_rows = _transform_input(cotangent, cotangent_padding, transforms)

    products = []
    for x_tiles, cotangent_tiles in zip(x_rows, cotangent_rows, strict=True):
        x_tiles = x_tiles.reshape(n, -1, input_channels)
        cotangent_tiles = cotangent_tiles.reshape(n, -1, output_channels)
        products.append(jnp.einsum("nti,nto->nio", x_tiles, cotangent_tiles))
    gradient = jnp.asarray(transforms.kernel.T, x.dtype) @ jnp.stack(products).reshape(n * n, -1)
    return gradient.reshape(*kernel_size, input_channels, -1)[::-1, ::-1]


def _select_transforms(kernel_size: int, x: Array) -> Transforms:
    if kernel_size == 3 and xla_conv.count_pixels(x) < MIN_PIXELS_FOR_LARGE_TILES:
        return _build_transforms(kernel_size, _SMALL_TILE_POINTS)
    return _build_transforms(kernel_size, _LARGE_TILE_POINTS)


def _build_transforms(kernel_size: int, points: Sequence[float]) -> Transforms:
    """Returns the Toom-Cook transforms that evaluate polynomials at `points` and at infinity."""
    input_rows = []
    denominators: list[float] = []
    for point in points:
        other_points = [other for other in points if other != point]
        input_rows.append([*polyfromroots(other_points), 0])
        denominators.append(float(np.prod(np.subtract(point, other_points))))
    input_rows.append(list(polyfromroots(points)))
    denominators.append(1)

    output_tile_size = len(input_rows) - kernel_size + 1
    kernel = _build_vandermonde(points, kernel_size) / np.array(denominators)[:, None]
    return Transforms(
        inputs=np.array(input_rows),
        outputs=_build_vandermonde(points, output_tile_size).T,
        kernel=np.kron(kernel, kernel),
    )


def _build_vandermonde(points: Sequence[float], term_count: int) -> np.ndarray:
    """Returns the matrix that evaluates a polynomial at `points` and then at infinity."""
    finite_rows = np.vander(points, term_count, increasing=True)
    return np.vstack([finite_rows, np.eye(term_count)[-1]])


def _transform_input(x: Array, padding: Padding, transforms: Transforms) -> list[Array]:
    """Pads `x`, extends its bottom and right edges to whole tiles, and transforms the tiles."""
    n = transforms.input_tile_size
    m = transforms.output_tile_size
    _, height, width, _ = x.shape
    (top, bottom), (left, right) = padding
    bottom += (n - height - top - bottom) % m
    right += (n - width - left - right) % m
    padded = xla_conv.pad(x, ((top, bottom), (left, right)))
    return _transform_tiles(padded, transforms.inputs, stride=m)


def _transform_tiles(x: Array, matrix: np.ndarray, stride: int) -> list[Array]:
    """Computes `matrix @ tile @ matrix.T` for the tiles of (N, H, W, C), `stride` pixels apart.

    Returns:
        The n rows of the result, each of shape (n, N, tile rows, tile columns, C).
    """
    tile_size = matrix.shape[1]

    def transform_axis(x: Array, axis: int) -> list[Array]:
        start_count = x.shape[axis] - tile_size + 1
        slices = [
            lax.slice_in_dim(x, offset, offset + start_count, stride, axis)
            for offset in range(tile_size)
        ]
        return _combine_linearly(matrix, slices)

    # Without the barrier, XLA recomputes each row for every column that reads it.
    rows = lax.optimization_barrier(transform_axis(x, 1))
    return [jnp.stack(transform_axis(row, 2)) for row in rows]


def _combine_linearly(matrix: np.ndarray, arrays: Sequence[Array]) -> list[Array]:
    """Computes `matrix @ arrays` as elementwise sums, which XLA fuses with adjacent operations."""
    results = []
    for coefficients in matrix.tolist():
        terms = []
        for coefficient, array in zip(coefficients, arrays, strict=True):
            if coefficient == 1:
                terms.append(array)
            elif coefficient != 0:
                terms.append(coefficient * array)
        results.append(sum(terms[1:], terms[0]))
    return results


def _combine_along_new_axis(matrix: np.ndarray, arrays: Sequence[Array], axis: int) -> Array:
    """Computes `jnp.stack(_combine_linearly(matrix, arrays), axis)`, by broadcasting.

    Unlike a stack, this fuses with the bias and the activation that follow.
    """
    column_shape = [1] * (arrays[0].ndim + 1)
    column_shape[axis] = -1
    terms = [
        jnp.expand_dims(array, axis) * jnp.asarray(column, array.dtype).reshape(column_shape)
        for array, column in zip(arrays, matrix.T, strict=True)
    ]
    return sum(terms[1:], terms[0])
