"""When a training state is saved, and how it is restored. `jaxsr.runs` writes the files."""

import functools
import math
import time
from typing import NamedTuple

import jax
import numpy as np

from jaxsr import weights
from jaxsr._utils.logging import get_logger
from jaxsr.runs.checkpoint_writer import BEST_MODEL_FILE, ModelFiles
from jaxsr.runs.checkpoints import (
    Checkpoint,
    TrainingStatus,
    build_state_from_arrays,
    copy_state_to_host,
)
from jaxsr.runs.fingerprints import RunIdentity
from jaxsr.runs.run import Run
from jaxsr.training.divergence import DivergenceError
from jaxsr.training.hooks import Hook, StepReport
from jaxsr.training.optimizer import build_schedule
from jaxsr.training.step import TrainState, TrainStep
from jaxsr.training.summary import format_run_path
from jaxsr.training.validation import Validation
from jaxsr.weights import RUN_MODEL_FILE
from jaxsr.weights.discriminators import RUN_DISCRIMINATOR_FILE, SAVABLE_DISCRIMINATORS

logger = get_logger(__name__)

# Taking snapshots may cost this many seconds, plus this fraction of the training time.
_INITIAL_SNAPSHOT_BUDGET_SECONDS = 1.0
_MAX_SNAPSHOT_TIME_FRACTION = 0.005


class _Snapshot(NamedTuple):
    """A copy of a good state in host memory. `template` gives its structure, but no values."""

    checkpoint: Checkpoint
    template: TrainState


class CheckpointHook(Hook):
    """Saves every `save_every` steps, at each best score, at the last step and after a failure.

    Scheduled saves are postponed during bad steps. At the other reports the hook takes a snapshot,
    which it saves if the state on the devices is later lost or diverges. It keeps two: a step's
    loss is computed before its update, so only a later report verifies that a state is good.
    """

    def __init__(self, run: Run, train_step: TrainStep) -> None:
        self._run = run
        self._train_step = train_step
        self._is_save_due = False
        self._latest_snapshot: _Snapshot | None = None
        self._verified_snapshot: _Snapshot | None = None
        self._start_time = time.monotonic()
        self._snapshot_seconds = 0.0

    def on_report(self, report: StepReport) -> StepReport:
        if not self._run.is_open:
            return report
        self._run.poll()
        if report.step % self._run.config.save_every == 0:
            self._is_save_due = True
        if _is_best_step(report.status, report.step):
            self._is_save_due = True

        if report.is_final:
            self._save_state(report)
            self._run.wait()
        elif report.status.is_good and self._is_save_due:
            self._save_state(report)
            self._is_save_due = False
        elif report.status.is_good:
            self._take_snapshot(report)
        return report

    def on_failure(self, report: StepReport) -> StepReport:
        """Saves the state on the devices if it is valid and good, or else the newest snapshot."""
        run = self._run
        if not run.is_open:
            return report
        with run.suppress_errors():
            run.wait()
        if report.is_state_valid and report.status.is_good:
            with run.suppress_errors():
                self._save_state(report)
        with run.suppress_errors():
            self._save_snapshot(report.status)
        run.wait()
        return report

    def _save_state(self, report: StepReport) -> None:
        """Copies the state to the host and starts writing it. A bad one gets no model files."""
        if report.step <= self._run.saved_step:
            return
        if not report.status.is_good:
            self._save_snapshot(report.status)
        self._run.wait()  # The previous save releases its copy of the state first.
        checkpoint = self._create_checkpoint(report)
        # The step skips non-finite gradients, but finite ones can still overflow in the optimizer.
        if not _has_finite_parameters(checkpoint):
            raise DivergenceError(
                f"The optimizer's update stopped being finite by step {checkpoint.step}."
            )
        self._submit_checkpoint(checkpoint, self._get_model_files(checkpoint, report.state))

    def _take_snapshot(self, report: StepReport) -> None:
        """Copies a good state to the host, unless snapshots have exceeded their time budget."""
        self._verified_snapshot = self._latest_snapshot
        now = time.monotonic()
        training_seconds = now - self._start_time
        budget = _INITIAL_SNAPSHOT_BUDGET_SECONDS + _MAX_SNAPSHOT_TIME_FRACTION * training_seconds
        if self._snapshot_seconds > budget:
            return
        self._latest_snapshot = _Snapshot(self._create_checkpoint(report), report.state)
        self._snapshot_seconds += time.monotonic() - now

    def _save_snapshot(self, status: TrainingStatus) -> None:
        """Saves the newest trustworthy snapshot, if it is newer than the last checkpoint."""
        snapshot = self._select_snapshot(status)
        if snapshot is None or snapshot.checkpoint.step <= self._run.saved_step:
            return
        checkpoint = snapshot.checkpoint
        # The checkpoint comes first, because the model files need a device, which may have failed.
        self._submit_checkpoint(checkpoint, {})
        state = jax.device_put(build_state_from_arrays(checkpoint.arrays, snapshot.template))
        self._submit_checkpoint(checkpoint, self._get_model_files(checkpoint, state))

    def _select_snapshot(self, status: TrainingStatus) -> _Snapshot | None:
        candidates = [self._verified_snapshot]
        if status.is_good:
            candidates.insert(0, self._latest_snapshot)
        for snapshot in candidates:
            if snapshot is not None and _has_finite_parameters(snapshot.checkpoint):
                return snapshot
        return None

    def _create_checkpoint(self, report: StepReport) -> Checkpoint:
        last_good_step = self._run.last_good_step
        if report.status.is_good:
            last_good_step = report.step
        status = report.status.model_copy(update={"last_good_save": last_good_step})
        return Checkpoint(report.step, copy_state_to_host(report.state), status)

    def _submit_checkpoint(self, checkpoint: Checkpoint, model_files: ModelFiles) -> None:
        self._run.submit_checkpoint(checkpoint, model_files)
        self._latest_snapshot = None
        self._verified_snapshot = None

    def _get_model_files(self, checkpoint: Checkpoint, state: TrainState) -> ModelFiles:
        if not checkpoint.status.is_good:
            return {}
        model_files = dict(_get_network_files(self._train_step, state))
        if _is_best_step(checkpoint.status, checkpoint.step):
            model_files[BEST_MODEL_FILE] = model_files[RUN_MODEL_FILE]
        return model_files


def open_and_restore(
    run: Run, train_step: TrainStep, identity: RunIdentity
) -> tuple[TrainState, TrainingStatus]:
    """Opens `run`, and restores its newest checkpoint. Every process must call it.

    Returns:
        The state, on every device, and its status. For a new run they are the initial ones.
    """
    fixed_settings = []
    if train_step.compares_samples:
        fixed_settings.append("micro_batches")
    state = train_step.init()
    template = copy_state_to_host(state)
    checkpoint = run.open(identity, fixed_settings, template, build_schedule(run.config))
    if checkpoint is None:
        return state, TrainingStatus()
    restored_state = build_state_from_arrays(checkpoint.arrays, state)
    return train_step.replicate_state(restored_state), checkpoint.status


def keep_best_of_other_validation_set(
    run: Run, status: TrainingStatus, validation: Validation
) -> TrainingStatus:
    """Keeps a copy of the best model if it was scored on other images than those of `validation`.

    Returns:
        The status to continue with.
    """
    new_status = set_validation_set(status, validation.digest, validation.baseline.report.psnr)
    if status.best is None or new_status.best is not None:
        return new_status
    file_name = run.keep_model(BEST_MODEL_FILE, status.best.step)
    if file_name is not None:
        logger.info(
            f"The validation set has changed. The earlier best, {status.best.psnr:.2f} dB at step "
            f"{status.best.step}, is kept in {format_run_path(run.config, file_name)}"
        )
    return new_status


def set_validation_set(status: TrainingStatus, digest: str, baseline_psnr: float) -> TrainingStatus:
    """Returns a copy of `status` for a validation set, without a best score from another set.

    Args:
        status: that of a checkpoint.
        digest: the hash of the set's pixels.
        baseline_psnr: bicubic's PSNR on the set, which identifies it in run format 2.
    """
    is_same_set = status.validation_digest == digest
    if status.validation_digest is None and status.best is not None:
        is_same_set = math.isclose(status.best.baseline, baseline_psnr, abs_tol=0.01)
    new_status = status.model_copy(update={"validation_digest": digest})
    if not is_same_set:
        new_status.best = None
    return new_status


def write_final_outputs(
    run: Run, train_step: TrainStep, report: StepReport, comparison_image: np.ndarray | None
) -> None:
    """Writes the comparison image and the model files of a run whose last checkpoint exists.

    If the last steps were bad, the model file from before them is first copied to another name.
    """
    if not run.is_open or comparison_image is None:
        return
    if not report.status.is_good and run.last_good_step is not None:
        file_name = run.keep_model(RUN_MODEL_FILE, run.last_good_step)
        if file_name is not None:
            logger.warning(
                "The last steps were not finite or had an exploded loss. The model from before "
                f"them is kept in {format_run_path(run.config, file_name)}"
            )
    run.write_comparison_image(report.step, comparison_image)
    run.submit_model_files(_get_network_files(train_step, report.state))


def _get_network_files(train_step: TrainStep, state: TrainState) -> ModelFiles:
    """Returns the writers of the generator's file and, in a GAN run, the discriminator's."""
    model_files = {RUN_MODEL_FILE: functools.partial(weights.save, train_step.model(state))}
    if state.discriminator is None:
        return model_files
    discriminator = train_step.discriminator(state)
    if isinstance(discriminator, SAVABLE_DISCRIMINATORS):
        save_discriminator = functools.partial(weights.save_discriminator, discriminator)
        model_files[RUN_DISCRIMINATOR_FILE] = save_discriminator
    return model_files


def _is_best_step(status: TrainingStatus, step: int) -> bool:
    return status.best is not None and status.best.step == step


def _has_finite_parameters(checkpoint: Checkpoint) -> bool:
    for name, array in checkpoint.arrays.items():
        if name.startswith("params.") and not np.isfinite(array).all():
            return False
    return True
