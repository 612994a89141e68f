"""`TrainStep` without a discriminator."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jaxsr import UserError
from jaxsr.training import TrainStep
from tests.support.helpers import assert_close, build_random_model, crop_photo
from tests.training.helpers import LEARNING_RATE, build_recording_sgd


@pytest.fixture(scope="module")
def model():
    """Wide and large enough for Winograd and the folded tail."""
    return build_random_model("EDSR", scale=2, channels=32, blocks=2, pixel_range=1)


@pytest.fixture(scope="module")
def batch():
    return np.stack([crop_photo(32, 32, seed) for seed in range(16)])


class TwoSteps(NamedTuple):
    step: TrainStep
    states: list
    losses: list


def run_two_steps(model, batch, **options):
    step = TrainStep(model, build_recording_sgd(), **options)
    first_state, first_metrics = step(step.init(), batch)
    first_state_copy = jax.tree.map(np.array, first_state)
    second_state, second_metrics = step(first_state, batch)
    assert jax.tree.leaves(first_state.params)[0].is_deleted()
    losses = [first_metrics["loss"], second_metrics["loss"]]
    return TwoSteps(step, [first_state_copy, second_state], losses)


@pytest.fixture(scope="module")
def one_device_result(model, batch):
    return run_two_steps(model, batch, devices=jax.devices()[:1], micro_batches=1)


@pytest.mark.optimized
def test_step_is_gradient_descent_on_the_mean_loss(one_device_result, model, batch):
    step, (first_state, second_state), losses = one_device_result
    lr, hr = step.prepare_pair(batch, 0)

    def compute_loss(model):
        return jnp.abs(model(lr) - hr).mean()

    loss, gradients = jax.jit(jax.value_and_grad(compute_loss))(model)
    assert_close([losses[0], first_state.optimizer], [loss, gradients], 1e-5)
    expected_params = jax.tree.map(
        lambda param, gradient: param - LEARNING_RATE * gradient, model, gradients
    )
    assert_close(first_state.params, expected_params, 1e-6)
    expected_ema = jax.tree.map(
        lambda old, new: 0.1 * old + 0.9 * new, first_state.params, second_state.params
    )
    assert_close(second_state.ema, expected_ema, 1e-6)


@pytest.mark.parametrize(("device_count", "micro_batches"), [(8, None), (4, 2)])
def test_device_and_micro_batch_counts_do_not_change_the_result(
    one_device_result, model, batch, device_count, micro_batches
):
    options = {"devices": jax.devices()[:device_count], "micro_batches": micro_batches}
    step, states, losses = run_two_steps(model, batch, **options)
    assert_close([states, losses], [one_device_result.states, one_device_result.losses], 1e-5)
    program = step.compiled.lower(states[1], jax.device_put(batch, step.batch_sharding)).compile()
    assert "all-reduce" in program.as_text()
    assert "all-gather" not in program.as_text()
    assert "all-to-all" not in program.as_text()


def test_step_runs_inside_a_scan(batch):
    model = build_random_model("MiniSR", scale=2, channels=4, blocks=1)
    step, states, losses = run_two_steps(model, batch, devices=jax.devices()[:1])
    state, metrics = jax.lax.scan(step, step.init(), np.stack([batch, batch]))
    assert_close([state, list(metrics["loss"])], [states[1], losses], 1e-5)


def test_bfloat16_keeps_float32_weights(batch):
    results = []
    for dtype in (None, jnp.bfloat16):
        model = build_random_model("MiniSR", scale=2, channels=8, blocks=1, dtype=dtype)
        results.append(run_two_steps(model, batch))
    float32_result, bfloat16_result = results
    parameter_dtypes = {param.dtype for param in jax.tree.leaves(bfloat16_result.states[1].params)}
    assert parameter_dtypes == {np.dtype(np.float32)}
    assert bfloat16_result.losses[1] != float32_result.losses[1]
    assert_close(bfloat16_result.losses, float32_result.losses, 0.02)


def test_buffers_are_updated_and_the_given_model_is_not(batch):
    class BatchNormModel(nnx.Module):
        def __init__(self):
            self.scale = 1
            self.norm = nnx.BatchNorm(3, momentum=0, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.norm(x)

    model = BatchNormModel()
    step, states, _ = run_two_steps(model, batch)
    assert_close(
        step.model(states[1]).norm.mean[...], batch[:, 2:-2, 2:-2].mean((0, 1, 2)) / 255, 1e-4
    )
    assert not np.any(model.norm.mean[...])


@pytest.mark.parametrize(
    ("dtype", "patch_channels", "model_channels"),
    [(np.uint8, 3, 3), (np.uint16, 1, 3), (np.uint16, 3, 1)],
)
def test_pairs_are_augmented_equally_and_not_degraded(dtype, patch_channels, model_channels, rng):
    lr = rng.integers(np.iinfo(dtype).max, size=(8, 6, 6, patch_channels), dtype=dtype)
    model = build_random_model(
        "MiniSR", scale=2, channels=4, blocks=1, image_channels=model_channels
    )
    step = TrainStep(model, optax.sgd(1), devices=jax.devices()[:1])
    batch = lr, lr.repeat(2, 1).repeat(2, 2)
    inputs, targets = jax.jit(step.prepare_pair)(batch, 0)
    np.testing.assert_array_equal(inputs, targets[:, ::2, 1::2])
    pixels = lr / np.iinfo(dtype).max
    if model_channels == 1:
        pixels = pixels @ [[0.299], [0.587], [0.114]]
    pixels = np.broadcast_to(pixels, inputs.shape)
    assert not np.allclose(inputs, pixels, atol=1e-6)
    assert_close(np.sort(inputs.reshape(8, -1)), np.sort(pixels.reshape(8, -1)), 1e-6)
    if patch_channels == model_channels:
        assert_close(
            step(step.init(), batch)[1]["l1"], np.abs(model(inputs) - targets).mean(), 1e-5
        )


def test_an_indivisible_batch_size_raises_with_valid_sizes(model, batch):
    with pytest.raises(UserError, match="8 or 16"):
        TrainStep(model, optax.sgd(1))(None, batch[:12])


def test_at_most_two_steps_are_queued_on_cpus():
    model = build_random_model("MiniSR", scale=2, channels=16, blocks=1)
    step = TrainStep(model, optax.sgd(1e-3), devices=jax.devices()[:2])
    state = step.init()
    losses = []
    for _ in range(50):
        state, metrics = step(state, np.zeros((4, 64, 64, 3), np.uint8))
        losses.append(metrics["loss"])
        assert all(loss.is_ready() for loss in losses[:-2])
