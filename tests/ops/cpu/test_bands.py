from functools import partial

import jax
import numpy as np
import pytest

from jaxsr.ops import conv2d
from jaxsr.ops.cpu.bands import apply_in_bands
from tests.support.helpers import assert_close


def apply_network(kernel, x):
    return conv2d(jax.nn.relu(conv2d(x, kernel)) + 1, kernel)


def apply_network_in_bands(kernel, x):
    return apply_in_bands(partial(apply_network, kernel), x, radius=2)


@pytest.mark.parametrize("height", [33, 71])
def test_bands_match_the_whole_image_and_loop_only_on_cpus(height, rng):
    x = np.float32(rng.normal(size=(2, height, 1100, 2)))
    kernel = np.float32(rng.normal(size=(3, 3, 2, 2)))

    def differentiate(network):
        def compute_loss(kernel):
            y = network(kernel, x)
            return (y**2).mean(), y

        return jax.jit(jax.grad(compute_loss, has_aux=True))

    banded = differentiate(apply_network_in_bands)
    assert_close(banded(kernel), differentiate(apply_network)(kernel), 1e-4)
    for platform in ("cpu", "tpu"):
        text = banded.trace(kernel).lower(lowering_platforms=(platform,)).as_text()
        assert ("stablehlo.while" in text) == (platform == "cpu")
