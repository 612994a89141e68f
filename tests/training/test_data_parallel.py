"""The device count changes a step only by rounding, and gradients cross devices once."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jaxsr import backend, losses
from jaxsr.compilation import count_program
from jaxsr.layers import Stack
from jaxsr.training import TrainStep, finetune
from jaxsr.training.data_parallel import DataParallel
from jaxsr.training.network import TrainableNetwork, mixes_samples
from tests.support.helpers import assert_close, build_random_model
from tests.training.helpers import build_recording_sgd


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(3, 3, bias_init=nnx.initializers.normal(0.3), rngs=rngs)

    def __call__(self, x):
        return x + jnp.tanh(self.linear(x))


class PixelNetwork(nnx.Module):
    """A stack of per-pixel layers, with `make_layer(rngs)` between the head and the stack."""

    scale = 1

    def __init__(self, make_layer=lambda rngs: jnp.sin, seed=0):
        rngs = nnx.Rngs(seed)
        self.head = Block(rngs)
        self.layer = make_layer(rngs)
        self.body = Stack(Block, 5, rngs=rngs)

    def __call__(self, x):
        return self.body(self.layer(self.head(x)))


@losses.register
def summed_error(sr, hr):
    return jnp.square(sr - hr).sum()


@losses.register
def batch_variance_error(sr, hr):
    return jnp.abs(sr.var(0) - hr.var(0)).max()


def make_batch(size=(3, 5)):
    return tuple(np.random.default_rng(0).uniform(size=(2, 16, *size, 3)).astype(np.float32))


def run_step(model, device_count, batch=None, **options):
    """Returns the new state with the metrics, and the counts of the program that computed them."""
    devices = jax.devices("cpu")[:device_count]
    step = TrainStep(
        model, build_recording_sgd(), devices=devices, augment=lambda key, pair: pair, **options
    )
    batch = jax.device_put(batch or make_batch(), step.batch_sharding)
    program = step.lower(batch).compile()
    state, metrics = program(step.flatten_state(step.init()), batch, step.frozen_weights)
    float_arrays = [array for array in state.leaves if array.dtype == np.float32]
    return (float_arrays, metrics), count_program(program.as_text())


@functools.cache
def get_reference():
    return run_step(PixelNetwork(), 1)[0]


def count_bytes(module):
    return sum(x.nbytes for x in jax.tree.leaves(nnx.state(module, nnx.Param)))


@pytest.mark.parametrize(
    "step_backend", [backend.CPU, backend.GPU, backend.TPU], ids=lambda b: b.name
)
def test_micro_batches_share_one_all_reduce(step_backend):
    model = PixelNetwork()
    expected = get_reference()
    with backend.use_backend(step_backend):
        actual, counts = run_step(model, 8, micro_batches=2)
    assert_close(actual, expected, 1e-5)
    assert counts.collective_count == 1
    assert counts.collective_bytes == count_bytes(model) + 2 * 4  # With `loss` and `l1`.


def test_frozen_gradients_are_not_sent():
    model = PixelNetwork()
    mask = finetune.build_freeze_mask(model, ["body"])
    (arrays, _), counts = run_step(model, 4, mask=mask)
    # The state has the parameters and then their gradients, each with `body` before `head`.
    assert not any(np.any(gradient) for gradient in arrays[4:6])
    assert_close(arrays[6:8], get_reference()[0][6:8], 1e-5)
    assert counts.collective_bytes == count_bytes(model.head) + 2 * 4


def test_custom_losses_see_the_whole_batch():
    model = PixelNetwork()
    loss = {"summed_error": 0.01, "batch_variance_error": 2, "l1": 1}
    actual, counts = run_step(model, 8, loss=loss)
    assert_close(actual, run_step(model, 1, loss=loss)[0], 1e-5)
    assert counts.collectives.keys() == {"all-reduce"}


@pytest.mark.parametrize(
    "make_layer",
    [
        lambda rngs: nnx.BatchNorm(3, rngs=rngs),
        lambda rngs: nnx.Dropout(0.5, rngs=rngs),
        lambda rngs: lambda x: x / x.std(0, keepdims=True),
    ],
    ids=["batch_norm", "dropout", "stateless_statistics"],
)
def test_layers_that_mix_samples_match_one_device(make_layer):
    model = PixelNetwork(make_layer)
    actual, counts = run_step(model, 8)
    assert_close(actual, run_step(model, 1)[0], 1e-4)
    if isinstance(model.layer, nnx.BatchNorm):
        assert counts.collective_count <= 3  # The statistics, their cotangents and the gradients.


def test_a_relativistic_gan_matches_one_device():
    options = {"loss": {"gan": {"kind": "relativistic"}}, "discriminator": PixelNetwork(seed=1)}
    actual, counts = run_step(PixelNetwork(), 8, **options)
    assert_close(actual, run_step(PixelNetwork(), 1, **options)[0], 1e-5)
    assert counts.collective_count <= 4


@pytest.mark.parametrize(("mean_axis", "expected"), [(1, (2, True)), (0, (16, False))])
def test_fused_convolutions_are_selected_only_inside_shard_map(mean_axis, expected):
    calls = []

    def record_call(x):
        calls.append((len(x), backend.infer_backend().fused_conv))
        return x - x.mean(mean_axis, keepdims=True)

    with backend.use_backend(backend.HOPPER):
        step = TrainStep(PixelNetwork(lambda rngs: record_call), optax.sgd(1))
    step.lower(make_batch((4, 4)))
    assert calls[-1] == expected


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x[:, ::-1].cumsum(1) - x.mean((1, 2), keepdims=True), False),
        (lambda x: jnp.sort(x.reshape(-1, 3)).reshape(x.shape), False),
        (lambda x: x * jax.random.normal(jax.random.key(0), x.shape[1:])[None], False),
        (lambda x: x * jax.random.normal(jax.random.key(0), x.shape), True),
        (lambda x: jax.jit(lambda x: x - x.mean())(x), True),
        (lambda x: x[::-1], True),
        (lambda x: x - x[:1], True),
        (lambda x: x.cumsum(0), True),
        (lambda x: jnp.sort(x, 0), True),
        (lambda x: jnp.roll(x, 1, 0), True),
        (lambda x: x[np.arange(len(x))[::-1]], True),
        (lambda x: jnp.einsum("ahwc,bhwc,bhwc->ahwc", x, x, x), True),
        (lambda x: x.reshape(4, -1)[::-1].reshape(x.shape), True),
        (lambda x: x.reshape(4, -1, 4, 5, 3).reshape(x.shape), True),
        (
            lambda x: jax.lax.scan(lambda total, y: (total + y,) * 2, jnp.zeros((4, 5, 3)), x)[1],
            True,
        ),
    ],
)
def test_mixes_samples_detects_operations_across_the_batch(function, expected):
    batch = np.zeros((8, 4, 5, 3), np.float32)
    assert mixes_samples(lambda weights, x: (function(x), None), None, batch) == expected


def test_a_custom_module_of_built_in_layers_does_not_mix_samples():
    rcan = build_random_model("RCAN", scale=2, channels=16, groups=1, blocks=1, norm="batch")
    network = TrainableNetwork(nnx.Sequential(rcan, jnp.tanh), DataParallel(jax.devices()))
    assert not network.mixes_samples(np.zeros((8, 7, 9, 3), np.float32))


@pytest.mark.parametrize(
    "name", ["l1", "l2", "charbonnier", "psnr", "ssim", "fft", "total_variation", "color"]
)
def test_built_in_losses_are_sample_means(name):
    sr, hr = make_batch((19, 21))
    loss = jax.jit(losses.LOSSES[name])
    sr[:8] /= 4
    mean_of_halves = (loss(sr[:8], hr[:8]) + loss(sr[8:], hr[8:])) / 2
    np.testing.assert_allclose(mean_of_halves, loss(sr, hr), rtol=1e-4)
