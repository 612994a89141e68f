"""LPIPS as a metric."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxsr.metrics.fidelity import prepare_image_pair
from jaxsr.models import LPIPS, set_compute_dtype

_MIN_IMAGE_SIZE = 16


@jax.jit
def lpips(sr: ArrayLike, hr: ArrayLike, network: LPIPS) -> Array:
    """Computes the perceptual distance (Zhang et al., CVPR 2018) of each image.

    It is computed in float32 at the highest matmul precision, whatever the dtype of `network`.

    Args:
        sr: (..., H, W, C) grayscale or RGB outputs: uint8, uint16 or floats in [0, 1].
        hr: the targets, of the same shape.
        network: from `jaxsr.weights.load_lpips()`.

    Returns:
        The distances, of shape (...). The distance of identical images is 0.
    """
    return compute_lpips(sr, hr, network)


def compute_lpips(sr: ArrayLike, hr: ArrayLike, network: LPIPS) -> Array:
    """Computes `lpips` without its `jit`, for callers that manage their own executables."""
    network = nnx.clone(network)
    set_compute_dtype(network, jnp.float32)
    sr, hr = prepare_image_pair(sr, hr, y=False, crop=0, min_size=_MIN_IMAGE_SIZE)
    batch_shape = sr.shape[:-3]
    image_shape = sr.shape[-3:]
    with jax.default_matmul_precision("highest"):
        distances = network(sr.reshape(-1, *image_shape), hr.reshape(-1, *image_shape))
    return distances.reshape(batch_shape)
