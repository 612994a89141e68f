"""Models and oracles for the inference tests."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from flax import nnx
from scipy import ndimage

import jaxsr
from jaxsr import backend

SMALL_GPU = dataclasses.replace(
    backend.GPU, tile_sizes=(16, 32), max_tile_size=32, batch_pixels=4 * 32 * 32
)
"""The GPU backend, with tiles small enough for a CPU."""


class LocalModel(nnx.Module):
    """A user's module with one convolution, which compiles quickly."""

    scale = 2
    receptive_radius = 2

    def __init__(self, rngs):
        self.conv = nnx.Conv(3, 12, (5, 5), rngs=rngs)

    def __call__(self, x):
        return 0.5 + 0.2 * jaxsr.ops.pixel_shuffle(jnp.tanh(self.conv(x)), 2)


class PoolingModel(LocalModel):
    """A user's module that pools over the image."""

    receptive_radius = None

    def __call__(self, x):
        return super().__call__(x - x.mean((1, 2), keepdims=True))


class MeanModel(nnx.Module):
    """Fills each tile with its mean color, so any seam is a step."""

    scale = 1

    def __call__(self, x):
        return jnp.broadcast_to(x.mean((1, 2), keepdims=True), x.shape)


def apply_to_whole_image(model, image):
    return np.asarray(model(image[None]))[0].clip(0, 1)


def compute_reference(model, image):
    """Returns the float64 output of a `LocalModel` or `PoolingModel` for uint8 RGB, by SciPy."""
    lr = image / 255
    if isinstance(model, PoolingModel):
        lr = lr - lr.mean((0, 1))
    kernel = np.asarray(model.conv.kernel[...], np.float64)
    planes = [ndimage.correlate(lr, kernel[..., i], mode="constant")[..., 1] for i in range(12)]
    features = np.tanh(np.dstack(planes) + np.asarray(model.conv.bias[...]))
    height, width, _ = image.shape
    cells = features.reshape(height, width, 3, 2, 2).transpose(0, 3, 1, 4, 2)
    return 255 * (0.5 + 0.2 * cells.reshape(2 * height, 2 * width, 3))


def assert_matches_reference(model, image, actual):
    np.testing.assert_allclose(actual, compute_reference(model, image), atol=0.501)
