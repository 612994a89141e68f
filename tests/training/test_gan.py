"""Perceptual and adversarial training. tests/oracles compares the update itself with BasicSR's."""

from typing import NamedTuple

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxsr
from jaxsr import UserError, losses, weights
from jaxsr.models import UNetDiscriminator, VGGDiscriminator
from jaxsr.training import TrainState, TrainStep, load_config
from jaxsr.training.setup import build_loss_terms
from tests.support.helpers import assert_close, assert_same_weights, build_random_model, crop_photo
from tests.support.perceptual_weights import (
    create_lpips_head_tensors,
    create_vgg_tensors,
    write_tensors,
)
from tests.support.training_runs import read_metric_records
from tests.training.helpers import ShallowDiscriminator, build_recording_sgd

VGG_LAYERS = {"conv1_2": 0.5}


class GANSetup(NamedTuple):
    model: nnx.Module
    loss: dict
    discriminator: nnx.Module


@pytest.fixture(scope="module")
def vgg_file(tmp_path_factory):
    return write_tensors(
        tmp_path_factory.mktemp("vgg") / "vgg16.safetensors", create_vgg_tensors(16)
    )


@pytest.fixture(scope="module")
def gan_setup(vgg_file):
    vgg = {"weight": 2, "network": weights.load_vgg(vgg_file), "layers": VGG_LAYERS}
    loss = {"psnr": 0.01, "vgg": vgg, "gan": {"weight": 0.5, "kind": "least_squares"}}
    model = build_random_model("MiniSR", scale=2, channels=4, blocks=1)
    return GANSetup(model, loss, ShallowDiscriminator(rngs=nnx.Rngs(0)))


@pytest.fixture(scope="module")
def batch():
    hr = np.stack([crop_photo(16, 16, seed) for seed in range(8)])
    return hr[:, ::2, ::2], hr


def run_one_step(gan_setup, batch, **options):
    """Returns the step, the text of its program, and the resulting (state, metrics)."""
    model, loss, discriminator = gan_setup
    step = TrainStep(
        model, build_recording_sgd(), loss=loss, discriminator=discriminator, **options
    )
    arguments = step.init(), jax.device_put(batch, step.batch_sharding), step.frozen_weights
    program = step.compiled.lower(*arguments).compile()
    return step, program.as_text(), program(*arguments)


@pytest.fixture(scope="module")
def one_device_result(gan_setup, batch):
    return run_one_step(gan_setup, batch, devices=jax.devices()[:1], micro_batches=1)


def test_each_network_gets_the_gradient_of_its_own_loss(one_device_result, gan_setup, batch):
    step, _, (state, metrics) = one_device_result
    model, loss, discriminator = gan_setup
    graph, params, buffers = nnx.split(discriminator, nnx.Param, ...)
    lr, hr = step.prepare_pair(batch, 0)

    def compute_generator_loss(model):
        sr = model(lr)
        terms = {
            "psnr_loss": losses.psnr(sr, hr),
            "vgg": losses.vgg(sr, hr, loss["vgg"]["network"], VGG_LAYERS),
            "gan": losses.gan(sr, hr, discriminator, "least_squares"),
        }
        return 0.01 * terms["psnr_loss"] + 2 * terms["vgg"] + 0.5 * terms["gan"], terms

    def compute_discriminator_loss(params):
        network = nnx.merge(graph, params, buffers, copy=True)
        return losses.gan_discriminator(network(hr), network(model(lr)), "least_squares")

    (total, terms), gradients = jax.jit(jax.value_and_grad(compute_generator_loss, has_aux=True))(
        model
    )
    terms["discriminator"], discriminator_gradients = jax.jit(
        jax.value_and_grad(compute_discriminator_loss)
    )(params)
    assert_close({name: metrics[name] for name in ["loss", *terms]}, terms | {"loss": total}, 1e-5)
    assert_close(
        [state.optimizer, state.discriminator.optimizer], [gradients, discriminator_gradients], 1e-4
    )
    assert not np.allclose(step.discriminator(state).head.u[...], discriminator.head.u[...])


def test_device_and_micro_batch_counts_do_not_change_the_result(
    one_device_result, gan_setup, batch
):
    _, program, result = run_one_step(gan_setup, batch, devices=jax.devices()[:4], micro_batches=2)
    _, _, expected = one_device_result
    assert_close(result, expected, 1e-4)
    assert "all-gather" not in program


def test_the_generator_runs_once_and_vgg_is_an_argument(gan_setup, batch):
    calls = []

    class CallRecorder(nnx.Module):
        scale = 1

        def __init__(self):
            self.gain = nnx.Param(np.float32(1))

        def __call__(self, x):
            calls.append(x.shape)
            return x * self.gain[...]

    step = TrainStep(
        CallRecorder(), optax.sgd(1), loss=gan_setup.loss, discriminator=gan_setup.discriminator
    )
    state = jax.eval_shape(step.init)
    traced = step.compiled.trace(state, (batch[1], batch[1]), step.frozen_weights)
    assert [shape[0] for shape in calls[1:]] == [1]  # The first call is `mixes_samples`.
    assert len(step.frozen_weights) == 26
    assert all(np.size(constant) < 10 for constant in traced.jaxpr.consts)
    assert (3, 3, 16, 16) not in [x.shape for x in jax.tree.leaves(state)]


@pytest.mark.parametrize(
    ("discriminator_class", "kind", "is_split"),
    [
        (UNetDiscriminator, "hinge", True),
        (UNetDiscriminator, "relativistic", False),
        (VGGDiscriminator, "hinge", False),
    ],
)
def test_batch_statistics_disable_automatic_micro_batches(discriminator_class, kind, is_split):
    options = {
        "loss": {"gan": {"kind": kind}},
        "discriminator": nnx.eval_shape(lambda: discriminator_class(channels=2, rngs=nnx.Rngs(0))),
        "devices": jax.devices()[:1],
    }
    batch_sizes = []

    class BatchSizeRecorder(nnx.Module):
        scale = 1

        def __call__(self, x):
            if len(x) > 4:  # The trace of `mixes_samples`.
                return x
            batch_sizes.append(len(x))
            raise InterruptedError

    step = TrainStep(BatchSizeRecorder(), optax.sgd(1), **options)
    images = np.zeros((4, 128, 128, 3))
    with pytest.raises(InterruptedError):
        step.compiled.trace(TrainState(0, *[nnx.State({})] * 4), (images, images))
    assert batch_sizes == [1 if is_split else 4]
    assert step.compares_samples != is_split


def test_batch_statistics_span_the_devices_within_each_micro_batch(gan_setup, batch):
    class BatchNormDiscriminator(nnx.Module):
        def __init__(self):
            self.norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return nnx.relu(self.norm(x)).mean((1, 2, 3)) * 9

    gan_setup = GANSetup(
        gan_setup.model, {"gan": {"kind": "relativistic"}}, BatchNormDiscriminator()
    )
    step, _, (_, metrics) = run_one_step(
        gan_setup, batch, devices=jax.devices()[:4], micro_batches=2
    )
    lr, hr = step.prepare_pair(batch, 0)
    sr = gan_setup.model(lr)
    discriminator = BatchNormDiscriminator()

    def compute_loss(rows):
        real_logits = discriminator(hr[rows])
        return losses.gan_discriminator(real_logits, discriminator(sr[rows]), "relativistic")

    expected = np.mean([compute_loss(slice(offset, None, 2)) for offset in (0, 1)])
    assert_close(metrics["discriminator"], expected, 1e-5)
    assert not np.isclose(expected, compute_loss(slice(None)))


@pytest.fixture
def config(photo_directory, vgg_file, tmp_path):
    return {
        "model": {"name": "MiniSR", "scale": 2, "channels": 4, "blocks": 1},
        "data": {
            "train": photo_directory / "train",
            "val": photo_directory / "val",
            "batch_size": 8,
            "patch_size": 16,
        },
        "loss": {"ssim": 1, "vgg": {"network": vgg_file, "layers": VGG_LAYERS}, "gan": 0.1},
        "discriminator": {"name": "ShallowDiscriminator", "channels": 2, "learning_rate": 1e-2},
        "steps": 4,
        "log_every": 1,
        "workdir": tmp_path / "run",
    }


def test_a_resumed_run_equals_an_uninterrupted_one(config, tmp_path):
    expected_model = jaxsr.train(config, {"workdir": tmp_path / "uninterrupted"})
    jaxsr.train(config, {"steps": 2})
    assert_same_weights(jaxsr.train(config), expected_model)
    actual_records = read_metric_records(tmp_path / "run")
    expected_records = read_metric_records(tmp_path / "uninterrupted")
    for name in ("loss", "ssim_loss", "vgg", "gan", "discriminator", "real_logit", "fake_logit"):
        actual = [record[name] for record in actual_records]
        assert actual == [record[name] for record in expected_records]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"loss.vgg.layers": {"conv5_4": 1}}, "VGG16 has no layer 'conv5_4'"),
        ({"loss.vgg.netwrok": "x"}, "Did you mean 'loss.vgg.network'"),
        ({"loss.vgg.network": "absent.pth"}, "loss.vgg: There is no model at absent.pth"),
        ({"loss.gan.wieght": 1}, "Did you mean 'loss.gan.weight'"),
        ({"loss.gan.kind": "wasserstein"}, "'hinge' or 'least_squares'"),
        ({"loss.charbonnier.epsilon": 0}, "Invalid value 0 for 'loss.charbonnier.epsilon'"),
        ({"loss.colour": 1}, "Did you mean 'color'"),
        ({"loss.color": 1}, "loss.color: 16x16 pixels is too small"),
        ({"loss": {"l1": 0}}, "No loss"),
        ({"model.image_channels": 1}, r"discriminator do not fit: .* \(N, H, W, 3\)"),
        ({"discriminator.chanels": 4}, "Did you mean 'discriminator.channels'"),
        ({"discriminator.source": "net_d.pth"}, "leave out discriminator.channels"),
        ({"discriminator": "VGGDiscriminator", "data.patch_size": 24}, "power of two"),
    ],
)
def test_invalid_settings_raise_before_the_run_starts(config, overrides, message):
    with pytest.raises(UserError, match=message):
        jaxsr.train(config, overrides)
    assert not config["workdir"].exists()


def test_lpips_takes_its_files_from_the_config(config, vgg_file, tmp_path):
    heads = write_tensors(tmp_path / "heads", create_lpips_head_tensors())
    config = load_config(config, {"loss": {"LPIPS": {"vgg": vgg_file, "heads": heads}}})
    term = build_loss_terms(config, 3)["LPIPS"]
    assert_same_weights(term["network"], weights.load_lpips(vgg_file, heads))
