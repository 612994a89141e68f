"""Blur kernels, computed on the device. Each is square and centered, and sums to 1.

A kernel's `size` is a static odd integer, and every other argument may be traced. For a traced
size, compute the kernel at the largest size and `truncate` it.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

Sigmas = tuple[ArrayLike, ArrayLike]


def gaussian(size: int, sigmas: Sigmas, angle: ArrayLike = 0.0, beta: ArrayLike = 1.0) -> Array:
    """Computes the kernel exp(-q^beta / 2), where q is the squared Mahalanobis distance.

    >>> gaussian(3, (0.5, 0.5)).round(2)[1].tolist() == jnp.array([0.08, 0.62, 0.08]).tolist()
    True

    Args:
        size: the height and width of the kernel.
        sigmas: the standard deviations along `angle` and perpendicular to it, in pixels.
        angle: in radians, from the x axis toward the y axis.
        beta: the shape exponent. A value other than 1 gives the generalized Gaussian.

    Returns:
        The (size, size) kernel.
    """
    squared_distance = _compute_squared_distance(size, sigmas, angle)
    return _normalize(jnp.exp(-0.5 * squared_distance**beta))


def plateau(size: int, sigmas: Sigmas, angle: ArrayLike = 0.0, beta: ArrayLike = 1.0) -> Array:
    """Computes the kernel 1 / (1 + q^beta), where q is the squared Mahalanobis distance.

    It has a flat top and long tails.

    Args:
        size: the height and width of the kernel.
        sigmas: the scales along `angle` and perpendicular to it, in pixels.
        angle: in radians, from the x axis toward the y axis.
        beta: the shape exponent.

    Returns:
        The (size, size) kernel.
    """
    squared_distance = _compute_squared_distance(size, sigmas, angle)
    return _normalize(1 / (1 + squared_distance**beta))


def sinc(size: int, cutoff: ArrayLike) -> Array:
    """Computes the ideal circular low-pass filter, which causes ringing.

    Args:
        size: the height and width of the kernel.
        cutoff: the cutoff frequency in radians per pixel, at most pi.

    Returns:
        The (size, size) kernel.
    """
    x = cutoff * jnp.hypot(*_compute_rotated_offsets(size, 0.0))
    # The kernel is J1(x) / x, and `jax.scipy.special.bessel_jn` returns NaN in float32 on part of
    # this range. Poisson's integral has a periodic integrand, so the midpoint rule converges fast.
    node_count = 2 * size + 8
    angles = (np.arange(node_count, dtype=np.float32) + 0.5) * np.pi / node_count
    angles = angles[:, None, None]
    integrand = jnp.cos(x[None] * np.cos(angles)) * np.sin(angles) ** 2
    return _normalize(integrand.sum(axis=0))


def motion(size: int, length: ArrayLike, angle: ArrayLike = 0.0) -> Array:
    """Computes a linear motion blur: an antialiased line segment.

    Args:
        size: the height and width of the kernel.
        length: the length of the segment, in pixels.
        angle: its direction in radians, from the x axis toward the y axis.

    Returns:
        The (size, size) kernel.
    """
    parallel, perpendicular = _compute_rotated_offsets(size, angle)
    distance_past_end = jnp.maximum(jnp.abs(parallel) - (jnp.asarray(length) - 1) / 2, 0)
    distance = jnp.hypot(distance_past_end, perpendicular)
    return _normalize(jnp.maximum(1 - distance, 0))


def truncate(kernel: Array, size: ArrayLike) -> Array:
    """Sets the weights outside a central square to zero, and normalizes the rest.

    Args:
        kernel: a square kernel.
        size: the odd height and width of the square. It may be traced.

    Returns:
        A kernel with the shape of `kernel`.
    """
    x, y = _compute_rotated_offsets(len(kernel), 0.0)
    distance = jnp.maximum(jnp.abs(x), jnp.abs(y))
    is_inside = 2 * distance < jnp.asarray(size, jnp.float32)
    return _normalize(jnp.where(is_inside, kernel, 0))


def _compute_rotated_offsets(size: int, angle: ArrayLike) -> tuple[Array, Array]:
    """Returns each weight's offset from the center, parallel and perpendicular to `angle`."""
    y, x = jnp.indices((size, size), jnp.float32) - size // 2
    parallel = x * jnp.cos(angle) + y * jnp.sin(angle)
    perpendicular = y * jnp.cos(angle) - x * jnp.sin(angle)
    return parallel, perpendicular


def _compute_squared_distance(size: int, sigmas: Sigmas, angle: ArrayLike) -> Array:
    """Returns each weight's squared Mahalanobis distance from the center."""
    parallel, perpendicular = _compute_rotated_offsets(size, angle)
    return (parallel / sigmas[0]) ** 2 + (perpendicular / sigmas[1]) ** 2


def _normalize(kernel: Array) -> Array:
    return kernel / kernel.sum()
