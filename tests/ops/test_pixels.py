import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.color import rgb2ycbcr

from jaxsr.ops import from_float, pixel_shuffle, pixel_unshuffle, rgb_to_y, to_float
from tests.support import reference
from tests.support.helpers import assert_close, crop_photo


@given(st.tuples(*[st.integers(1, 4)] * 4), st.integers(1, 4))
def test_shuffle_order_and_inverse(shape, factor):
    x = np.random.default_rng(0).random((*shape[:3], shape[3] * factor**2))
    y = pixel_shuffle(x, factor)
    np.testing.assert_array_equal(y, reference.pixel_shuffle(x, factor))
    np.testing.assert_array_equal(pixel_unshuffle(y, factor), x)


def test_y_matches_scikit_image():
    image = crop_photo(9, 13)
    assert_close(rgb_to_y(to_float(image)) * 255, rgb2ycbcr(image)[..., :1], 1e-6)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_every_integer_value_survives_a_round_trip(dtype):
    max_value = np.iinfo(dtype).max
    values = np.arange(max_value + 1).astype(dtype)
    np.testing.assert_array_equal(from_float(to_float(values), dtype), values)
    np.testing.assert_array_equal(from_float(jnp.array([-0.2, 1.3]), dtype), [0, max_value])
