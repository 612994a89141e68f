import itertools

import jax
import numpy as np
import pytest

from jaxsr import degrade

KEY = jax.random.key(0)


def create_pair(lr):
    return lr, lr.repeat(3, axis=1).repeat(3, axis=2)


@pytest.mark.parametrize(
    ("flip", "rotate", "transform_count"),
    [(True, True, 8), (True, False, 2), (False, True, 4), (False, False, 1)],
)
def test_input_and_target_get_the_same_flip_and_rotation(flip, rotate, transform_count):
    batch = np.broadcast_to(np.arange(4.0).reshape(2, 2, 1), (128, 2, 2, 1))
    lr, hr = degrade.augment(KEY, create_pair(batch), flip=flip, rotate=rotate)
    np.testing.assert_array_equal(lr, hr[:, ::3, ::3])
    assert len(np.unique(np.asarray(lr), axis=0)) == transform_count


def test_input_and_target_get_the_same_channel_permutation():
    batch = np.broadcast_to(np.float32([1, 2, 3]), (64, 2, 2, 3))
    lr, hr = degrade.augment(KEY, create_pair(batch), shuffle_channels=True)
    np.testing.assert_array_equal(lr, hr[:, ::3, ::3])
    channel_orders = {tuple(pixel) for pixel in np.reshape(lr, (-1, 3)).tolist()}
    assert channel_orders == set(itertools.permutations((1, 2, 3)))
