from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsr import backend
from jaxsr.ops import fold
from jaxsr.ops.fold import MIN_FOLDED_SIZE, TailStage, apply_folded_tail, apply_tail
from tests.support import reference
from tests.support.helpers import assert_close


def create_weights(rng, factors, channels=4):
    """Returns a (kernel, bias) pair for each stage."""
    output_channels = [channels * factor**2 for factor in factors[:-1]] + [3]
    return [
        (rng.normal(size=(3, 3, channels, count)), rng.normal(size=count))
        for count in output_channels
    ]


def run_tail(implementation, factors, x, weights):
    stages = [TailStage(*pair, factor) for pair, factor in zip(weights, factors, strict=True)]
    return implementation(x, stages)


@pytest.fixture(params=[backend.CPU, backend.GPU], ids=["cpu", "gpu"])
def folding_backend(request, monkeypatch):
    monkeypatch.setattr(fold, "MIN_GPU_FOLDED_SIZE", 0)
    monkeypatch.setattr(fold, "MIN_GPU_FOLDED_PIXELS", 0)
    with backend.use_backend(request.param):
        yield


@pytest.mark.parametrize("factors", [(2, 1), (3, 1), (2, 2, 1), (2, 2, 2, 1), (3, 2, 1)])
def test_folding_preserves_every_pixel_and_gradient(factors, rng, float64, folding_backend):
    x = rng.normal(size=(2, MIN_FOLDED_SIZE, MIN_FOLDED_SIZE + 3, 4))
    weights = create_weights(rng, factors)
    expected = x
    for (kernel, bias), factor in zip(weights, factors, strict=True):
        expected = reference.pixel_shuffle(reference.conv(expected, kernel, bias), factor)
    cotangent = rng.normal(size=expected.shape)

    @partial(jax.jit, static_argnums=0)
    def compute_value_and_gradients(implementation):
        y, backward = jax.vjp(partial(run_tail, implementation, factors), x, weights)
        return y, backward(jnp.asarray(cotangent))

    folded = compute_value_and_gradients(apply_folded_tail)
    assert_close(folded[0], expected, 1e-12)
    assert_close(folded, compute_value_and_gradients(apply_tail), 1e-12)


@pytest.mark.parametrize("image_shape", [(1, 256, 256), (16, 24, 24)], ids=["photo", "patches"])
def test_folding_saves_most_of_the_flops(image_shape, rng):
    factors = (2, 2, 1)
    x = np.zeros((*image_shape, 16), np.float32)
    weights = create_weights(rng, factors, channels=16)

    def count_flops(implementation):
        lowered = jax.jit(partial(run_tail, implementation, factors)).lower(x, weights)
        return lowered.cost_analysis()["flops"]

    assert count_flops(apply_folded_tail) < count_flops(apply_tail) / 2
