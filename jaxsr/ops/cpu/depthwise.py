"""Depthwise convolution as shifted multiply-adds. On CPUs, XLA's grouped one is 30 times slower."""

import itertools

import jax.numpy as jnp
from jax import Array

from jaxsr.ops.xla_conv import Padding, infer_kernel_size, pad

_MAX_ROW_GROUPS = 8


def convolve(x: Array, kernel: Array, padding: Padding) -> Array:
    """Computes `xla_conv.convolve` for a depthwise kernel of shape (h, w, 1, C)."""
    taps = kernel.reshape(-1, 1, 1, 1, kernel.shape[-1])
    windows = _get_shifted_windows(x, kernel.shape[:2], padding)
    terms = [window * tap for window, tap in zip(windows, taps, strict=True)]
    return sum(terms[1:], terms[0])


def compute_kernel_gradient(x: Array, cotangent: Array, padding: Padding) -> Array:
    """Computes `xla_conv.compute_kernel_gradient` for a depthwise kernel."""
    kernel_size = infer_kernel_size(x.shape, cotangent.shape, padding)
    windows = _get_shifted_windows(x, kernel_size, padding)
    partial_sums = [_add_row_groups(window * cotangent) for window in windows]
    return jnp.stack(partial_sums).sum((1, 2, 3)).reshape(*kernel_size, 1, -1)


def _add_row_groups(x: Array) -> Array:
    """Splits (N, H, W, C) into equal groups of rows, and adds the groups.

    XLA fuses these additions with the product before them, whereas it stores the input of `sum`.
    """
    height = x.shape[1]
    group_count = max(count for count in range(1, _MAX_ROW_GROUPS + 1) if height % count == 0)
    groups = jnp.split(x, group_count, axis=1)
    return sum(groups[1:], groups[0])


def _get_shifted_windows(x: Array, kernel_size: tuple[int, ...], padding: Padding) -> list[Array]:
    """Returns the slice of the padded input that each tap reads, in row-major order."""
    x = pad(x, padding)
    kernel_height, kernel_width = kernel_size
    height = x.shape[1] - kernel_height + 1
    width = x.shape[2] - kernel_width + 1
    offsets = itertools.product(range(kernel_height), range(kernel_width))
    return [x[:, top : top + height, left : left + width] for top, left in offsets]
