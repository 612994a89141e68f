"""Non-finite steps, exploding losses, and the best score in the training status."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxsr
from jaxsr.runs.checkpoints import (
    BestScore,
    TrainingStatus,
    build_state_from_arrays,
    copy_state_to_host,
)
from jaxsr.training import Config, TrainStep
from jaxsr.training.checkpointing import set_validation_set
from jaxsr.training.divergence import DivergenceMonitor, find_non_finite_terms
from jaxsr.training.hooks import StepReport, update_best_score
from tests.support.training_runs import list_saved_steps, read_metric_records


class StatefulModel(nnx.Module):
    """Has batch statistics and a random stream. Its gradient is infinite for an input of 0."""

    scale = 1

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.gain = nnx.Param(jnp.ones(()))
        self.norm = nnx.BatchNorm(3, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(x)) + jnp.sqrt(jnp.abs(self.gain * x))


@pytest.fixture(scope="module")
def gan_step():
    return TrainStep(
        StatefulModel(),
        optax.adam(0.1),
        loss={"l1": 1, "gan": 1},
        discriminator=StatefulModel(),
        devices=jax.devices()[:2],
    )


@pytest.mark.parametrize(
    ("pair_index", "value", "expected_name"),
    [(1, np.nan, "l1"), (0, np.inf, "l1"), (0, 0, "gradient_norm")],
)
def test_a_non_finite_step_changes_only_the_step_count(
    gan_step, rng, pair_index, value, expected_name
):
    batch = tuple(rng.uniform(0.1, 1, (2, 4, 5, 5, 3)).astype(np.float32))
    state, metrics = gan_step(gan_step.init(), batch)
    assert not find_non_finite_terms(jax.device_get(metrics))
    arrays = copy_state_to_host(state)
    state = gan_step.replicate_state(build_state_from_arrays(arrays, state))
    batch[pair_index][3, 2, 2, 0] = value
    state, metrics = gan_step(state, batch)
    assert expected_name in find_non_finite_terms(jax.device_get(metrics))
    np.testing.assert_equal(copy_state_to_host(state), arrays | {"step": 2})


def monitor_losses(losses):
    """Returns the status after steps with these L1 losses, or raises if they diverge."""
    monitor = DivergenceMonitor(Config(), lambda metrics: metrics["l1"])
    step_metrics = {step: {"l1": loss} for step, loss in enumerate(losses, 1)}
    initial_report = StepReport(len(losses), None, TrainingStatus(), step_metrics=step_metrics)
    report = monitor.on_report(initial_report)
    assert initial_report.status == TrainingStatus()  # A hook must not modify its argument.
    if report.error is not None:
        raise report.error
    return report.status


def test_noisy_losses_and_brief_spikes_do_not_stop_a_run(rng):
    decreasing_losses = np.geomspace(1, 1e-3, 3000) * rng.lognormal(0, 1, 3000)
    assert monitor_losses([1e-2, *decreasing_losses[1000:]]).skipped == 0
    assert monitor_losses([0, *[0.03] * 300]).is_good  # The first batch has only flat patches.
    assert monitor_losses([*decreasing_losses, *[5] * 199, 1e-3]).is_good
    assert monitor_losses(np.linspace(5, -40, 1000) + rng.normal(0, 3, 1000)).is_good
    assert monitor_losses([1, *[np.nan] * 19, 1, np.inf, 1]).skipped == 20


@pytest.mark.parametrize(
    ("losses", "message"),
    [
        ([1, *[np.nan] * 20], "in l1, for the 20 steps up to step 21"),
        ([0.1, *[2] * 200], "from 0.1 to 2, and stayed high for the 200 steps"),
        ([*[-30] * 200, *[12] * 200], "exploded from -30 to 12"),
        ([*[1] * 200, *np.geomspace(1, 100, 2000)], "exploded"),
    ],
)
def test_consecutive_bad_steps_stop_a_run(losses, message):
    with pytest.raises(jaxsr.UserError, match=message):
        monitor_losses(losses)


def test_the_best_score_belongs_to_one_validation_set():
    def create_score(step, psnr):
        return BestScore(step=step, psnr=psnr, baseline=28)

    format_2_status = TrainingStatus(best=create_score(1, 30))  # Format 2 has no digest.
    assert set_validation_set(format_2_status, "second", baseline_psnr=22).best is None
    status = set_validation_set(format_2_status, "first", baseline_psnr=28.001)
    assert status.best == create_score(1, 30)
    for psnr, expected_psnr in [(29, 30), (31, 31), (math.nan, 31)]:
        status = update_best_score(status, create_score(2, psnr))
        assert status.best.psnr == expected_psnr
    assert set_validation_set(status, "first", baseline_psnr=28).best == create_score(2, 31)

    status = set_validation_set(status, "second", baseline_psnr=28)
    assert status.best is None
    for psnr in (25, 24):
        status = update_best_score(status, create_score(3, psnr))
        assert status.best == create_score(3, 25)


def corrupt_batches(monkeypatch, corrupt_steps, factor):
    """Multiplies the targets of the steps in `corrupt_steps` by `factor`."""
    run_step = TrainStep.__call__

    def run_corrupted_step(self, state, batch):
        hr = np.float32(batch) / 255
        lr = hr[:, ::2, ::2]
        if int(state.step) + 1 in corrupt_steps:
            hr = hr * factor
        return run_step(self, state, (lr, hr))

    monkeypatch.setattr(TrainStep, "__call__", run_corrupted_step)


def test_a_skipped_step_is_reported_and_not_saved(tiny, monkeypatch, tmp_path, one_device, capsys):
    corrupt_batches(monkeypatch, {4}, np.nan)
    jaxsr.train("default", tiny | {"workdir": tmp_path, "steps": 6, "save_every": 4})
    assert "skipped: step 4 (l1)" in capsys.readouterr().err
    skipped_counts = [record["skipped_steps"] for record in read_metric_records(tmp_path)]
    assert skipped_counts == [0, 0, 0, 1, 1, 1]
    assert list_saved_steps(tmp_path) == [5, 6]


def test_an_explosion_keeps_the_last_good_checkpoint(tiny, monkeypatch, tmp_path, one_device):
    corrupt_batches(monkeypatch, range(3, 99), 1e3)
    overrides = {"workdir": tmp_path, "steps": 99, "save_every": 2, "stop.exploded_steps": 12}
    with pytest.raises(jaxsr.UserError, match=r"exploded .* checkpoint of step 2 is intact"):
        jaxsr.train("default", tiny | overrides)
    assert list_saved_steps(tmp_path) == [2]
