import numpy as np
import pytest

from jaxsr.ops import average_pool
from tests.support.helpers import assert_close


def get_window_start(position, window, length):
    return np.clip(position - (window - 1) // 2, 0, max(length - window, 0))


@pytest.mark.parametrize("window", [3, 4, 8, 20])
def test_local_pooling_averages_a_window_inside_the_image(window, rng):
    x = rng.random((2, 7, 11, 3), np.float32)
    expected = np.empty_like(x)
    for row, column in np.ndindex(7, 11):
        top = get_window_start(row, window, 7)
        left = get_window_start(column, window, 11)
        expected[:, row, column] = x[:, top : top + window, left : left + window].mean((1, 2))
    assert_close(np.broadcast_to(average_pool(x, window), x.shape), expected, 1e-5)
