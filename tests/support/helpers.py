"""Test images, randomly initialized modules and assertions on pytrees."""

import jax
import numpy as np
from flax import nnx
from PIL import Image

from jaxsr.data import BUILT_IN_PHOTOS
from jaxsr.models import MODELS

_PHOTO_SIZE = 512
_MIN_CHANNEL_RANGE = 15  # Excludes the black and gray regions of the photo.


def crop_photo(height, width, seed=0):
    """Returns a random, colorful (height, width, 3) uint8 crop of a bundled photo."""
    pixels = load_with_pillow(BUILT_IN_PHOTOS / "train" / "astronaut.png")
    rng = np.random.default_rng(seed)
    while True:
        top, left = rng.integers([_PHOTO_SIZE - height, _PHOTO_SIZE - width])
        crop = pixels[top : top + height, left : left + width]
        if np.ptp(crop, axis=-1).mean() > _MIN_CHANNEL_RANGE:
            return crop


def save_with_pillow(path, pixels, **options):
    """Writes an image file, independently of jaxsr's encoders, and returns `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def load_with_pillow(path):
    """Returns the pixels of an image file, independently of jaxsr's decoders."""
    with Image.open(path) as image:
        return np.asarray(image)


def build_randomized(build_module, dtype=np.float32, seed=0):
    """Returns `build_module(rngs)` with random variables, so that none is zero or one."""
    rng = np.random.default_rng(seed)
    abstract_module = nnx.eval_shape(lambda: build_module(nnx.Rngs(0)))
    graphdef, params, other_state = nnx.split(abstract_module, nnx.Param, ...)

    def sample_param(path, param):
        stddev = 0.3
        if "kernel" in jax.tree_util.keystr(path):
            fan_in = np.prod(param.shape[-4:-1])
            stddev = 0.6 / np.sqrt(fan_in)
        return jax.device_put(rng.normal(0, stddev, param.shape).astype(dtype))

    def sample_statistic(statistic):
        return jax.device_put(rng.uniform(0.5, 1, statistic.shape).astype(dtype))

    other_state = jax.tree.map(sample_statistic, other_state)
    params = jax.tree.map_with_path(sample_param, params)
    return nnx.merge(graphdef, params, other_state)


def build_random_model(name, weight_dtype=np.float32, **arguments):
    """Returns the registered model `name` with random variables."""
    return build_randomized(lambda rngs: MODELS[name](**arguments, rngs=rngs), weight_dtype)


def assert_close(actual, expected, tolerance):
    """Asserts that each leaf's largest error is at most `tolerance` times its largest value."""
    leaves = zip(jax.tree.leaves(actual), jax.tree.leaves_with_path(expected), strict=True)
    for actual_leaf, (path, expected_leaf) in leaves:
        actual_values = np.asarray(actual_leaf, np.float64)
        expected_values = np.asarray(expected_leaf, np.float64)
        assert actual_values.shape == expected_values.shape, path
        magnitude = np.abs(expected_values).max()
        assert magnitude > 0, f"{path} is all zeros, so the comparison is vacuous"
        assert np.abs(actual_values - expected_values).max() <= tolerance * magnitude, path


def assert_same_weights(actual, expected):
    """Asserts that two pytrees, such as models, have exactly equal leaves."""
    leaves = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    for actual_leaf, expected_leaf in leaves:
        np.testing.assert_array_equal(actual_leaf, expected_leaf)
