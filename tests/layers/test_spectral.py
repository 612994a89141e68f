"""Spectral normalization against NumPy's singular value."""

import jax
import numpy as np
from flax import nnx

from jaxsr import ops
from jaxsr.layers import SpectralConv
from tests.support.helpers import assert_close


def test_calls_converge_on_the_largest_singular_value_until_eval(rng):
    conv = SpectralConv(3, 5, 4, stride=2, rngs=nnx.Rngs(0))
    x = rng.random((2, 6, 10, 3), np.float32)
    call_conv = nnx.jit(lambda conv, x: conv(x))
    for _ in range(200):
        y = call_conv(conv, x)
    kernel = np.asarray(conv.kernel[...])
    normalized = kernel / np.linalg.norm(kernel.reshape(-1, 5), 2)
    assert_close(y, jax.jit(lambda: ops.conv2d(x, normalized, stride=2, padding=1))(), 1e-4)

    conv.eval()
    converged_u = np.asarray(conv.u[...])
    conv.kernel[...] = kernel[::-1]
    call_conv(conv, x)
    np.testing.assert_array_equal(conv.u[...], converged_u)
