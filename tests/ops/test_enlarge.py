import numpy as np
import pytest
from scipy import ndimage

from jaxsr.ops import enlarge
from tests.support.helpers import assert_close


@pytest.mark.parametrize("factor", [2, 3])
@pytest.mark.parametrize(("method", "order"), [("nearest", 0), ("bilinear", 1)])
def test_enlarge_matches_scipy(method, order, factor, rng):
    x = rng.random((2, 4, 7, 3), np.float32)
    expected = ndimage.zoom(x, (1, factor, factor, 1), order=order, mode="nearest", grid_mode=True)
    assert_close(enlarge(x, factor, method), expected, 1e-6)
