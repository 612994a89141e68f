"""Implementations of the operations that use only JAX's own primitives, and any image size.

ONNX export and padded inference trace them with a symbolic height and width, so no code here may
branch on those.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsr.ops import xla_conv

Operation = TypeVar("Operation", bound=Callable[..., Any])

_is_portable = jax.make_user_context(False)  # Unlike a plain variable, it keys `jit`'s caches.
_DIMENSION_NUMBERS = ("NHWC", "HWIO", "NHWC")
_SPATIAL_AXES = (1, 2)


def use_portable_ops() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which operations run their portable implementations."""
    return _is_portable(True)


def with_portable_implementation(
    implementation: Callable[..., Any],
) -> Callable[[Operation], Operation]:
    """Returns a decorator that makes an operation call `implementation` in `use_portable_ops`."""

    def decorate(operation: Operation) -> Operation:
        @functools.wraps(operation)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if _is_portable.value:
                return implementation(*args, **kwargs)
            return operation(*args, **kwargs)

        return cast(Operation, wrapper)

    return decorate


def conv2d(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    *,
    stride: int = 1,
    padding: xla_conv.Padding | int | None = None,
    depthwise: bool = False,
) -> Array:
    """Implements `ops.conv2d`."""
    padding = xla_conv.resolve_padding(padding, kernel.shape)
    y = xla_conv.convolve(x, kernel.astype(x.dtype), padding, depthwise, stride)
    return xla_conv.add_bias(y, bias)


def conv_transpose2d(
    x: Array, kernel: Array, bias: Array | None = None, *, stride: int, padding: int = 0
) -> Array:
    """Implements `ops.conv_transpose2d`."""
    forward_padding = xla_conv.resolve_padding(padding, kernel.shape)
    y = lax.conv_general_dilated(
        x,
        xla_conv.transpose_kernel(kernel).astype(x.dtype),
        window_strides=(1, 1),
        padding=xla_conv.transpose_padding(forward_padding, kernel.shape[:2]),
        lhs_dilation=(stride, stride),
        dimension_numbers=_DIMENSION_NUMBERS,
    )
    return xla_conv.add_bias(y, bias)


def pad_to_multiple(image: Array, multiple: int, mode: str = "constant") -> Array:
    """Implements `ops.pad_to_multiple` for (N, H, W, C), as a gather along each axis."""
    if multiple == 1:
        return image
    for axis in _SPATIAL_AXES:
        padded_length = (image.shape[axis] + multiple - 1) // multiple * multiple
        indices = lax.iota(np.int32, padded_length)
        if mode == "reflect":
            period = jnp.maximum(2 * _get_length(image, axis) - 2, 1)
            indices = _compute_remainder(indices, period)
            indices = jnp.minimum(indices, period - indices)
        else:
            image = _pad_axis(image, axis, (0, 1), mode)
            indices = jnp.minimum(indices, _get_length(image, axis) - 1)
        image = jnp.take(image, indices, axis=axis)  # The exporter needs `axis` as a keyword.
    return image


def enlarge(image: Array, factor: int, kernel: Callable[[np.ndarray], np.ndarray]) -> Array:
    """Interpolates (N, H, W, C) by an integer `factor`, with reflected edges.

    `kernel` maps distances to weights, and is zero from a distance of 2.
    """
    batch_size, height, width, channels = image.shape
    for axis in _SPATIAL_AXES:
        period = 2 * _get_length(image, axis)
        indices = lax.iota(np.int32, image.shape[axis] + 4) + period - 2
        indices = _compute_remainder(indices, period)
        indices = jnp.minimum(indices, period - 1 - indices)
        image = jnp.take(image, indices, axis=axis)

    phases = (np.arange(factor) + 0.5) / factor - 0.5
    distances = np.abs(np.arange(-2, 3)[:, None] - phases)
    taps = kernel(distances).astype(np.float32)
    weights = np.einsum("yi,xj,cd->yxcijd", taps, taps, np.eye(channels, dtype=np.float32))
    with jax.default_matmul_precision("highest"):
        cells = conv2d(image, weights.reshape(5, 5, channels, -1), padding=0)
    cells = cells.reshape(batch_size, height, width, factor, factor * channels)
    rows = cells.transpose(0, 1, 3, 2, 4)
    return rows.reshape(batch_size, height * factor, width * factor, channels)


def average_pool(x: Array, window: int | None = None) -> Array:
    """Implements `ops.average_pool`. With a `window`, the result always has the shape of `x`."""
    if window is None:
        return x.mean(_SPATIAL_AXES, keepdims=True)
    for axis in _SPATIAL_AXES:
        mean = x.mean(axis, keepdims=True)
        length = _get_length(x, axis)
        window_size = jnp.minimum(length, window)
        starts = lax.iota(np.int32, x.shape[axis]) - (window - 1) // 2
        starts = jnp.minimum(jnp.maximum(starts, 0), length - window_size)
        sums = lax.cumsum(_pad_axis(x - mean, axis, (1, 0)), axis)
        sums_at_end = jnp.take(sums, starts + window_size, axis=axis)
        sums_at_start = jnp.take(sums, starts, axis=axis)
        x = (sums_at_end - sums_at_start) / window_size.astype(x.dtype) + mean
    return x


def _pad_axis(x: Array, axis: int, widths: tuple[int, int], mode: str = "constant") -> Array:
    pad_widths = [(0, 0)] * x.ndim
    pad_widths[axis] = widths
    return jnp.pad(x, pad_widths, mode)


def _get_length(x: Array, axis: int) -> Array:
    return jnp.asarray(x.shape[axis], np.int32)


def _compute_remainder(dividend: Array, divisor: Array) -> Array:
    return dividend - lax.div(dividend, divisor) * divisor  # jax2onnx's `rem` needs a fixed shape.
