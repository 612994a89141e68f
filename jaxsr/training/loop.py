"""The training loop: `train` sets up or resumes a run, and `run_steps` executes its steps.

Every process runs this code and takes the same branches.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import optax

from jaxsr import models
from jaxsr._utils.logging import get_logger
from jaxsr.config.defaults import DEFAULT_CONFIG
from jaxsr.config.loading import ConfigSource, load_config
from jaxsr.config.schema import Config
from jaxsr.devices import describe_devices
from jaxsr.distributed import shared_storage
from jaxsr.distributed.collectives import (
    gather_from_processes,
    suppress_non_primary_stdout,
    synchronize_errors,
)
from jaxsr.distributed.preemption import defer_interrupts
from jaxsr.distributed.runtime import join_hosts
from jaxsr.runs.checkpoints import check_runtime_supports_checkpoints
from jaxsr.runs.fingerprints import RunIdentity
from jaxsr.runs.run import Run
from jaxsr.training import checkpointing, summary
from jaxsr.training.batch_stream import BatchStream
from jaxsr.training.checkpointing import CheckpointHook
from jaxsr.training.divergence import DivergenceMonitor
from jaxsr.training.flops import count_flops_per_patch
from jaxsr.training.hooks import Hook, LoggingHook, ProfilerHook, StepReport, ValidationHook
from jaxsr.training.inputs import TrainingSet, build_validation
from jaxsr.training.optimizer import build_schedule
from jaxsr.training.setup import build_model, build_train_step
from jaxsr.training.step import Batch, FlatState, Metrics, TrainState, TrainStep

logger = get_logger(__name__)


def train(
    config: ConfigSource = DEFAULT_CONFIG,
    overrides: Mapping[str, Any] | None = None,
    *,
    model: models.Model | None = None,
    optimizer: optax.GradientTransformation | None = None,
) -> models.Generator:
    """Trains on all devices of all hosts, or resumes the run in the config's `workdir`.

    Args:
        config: a YAML file, the name of a built-in config, a mapping or a `Config`.
        overrides: settings by dotted name, such as `{"data.train": "photos", "steps": 1000}`.
        model: an NNX module to train instead of the config's model, from its current weights.
        optimizer: an Optax optimizer to use instead of the config's optimizer and schedule.

    Returns:
        A new model with the EMA weights, which the run directory also holds.
    """
    join_hosts()
    check_runtime_supports_checkpoints()
    with suppress_non_primary_stdout():
        if jax.process_count() == 1:
            logger.info(describe_devices())
        else:
            logger.info(f"{describe_devices()} on {jax.process_count()} hosts")
        # This first collective also connects the devices, before compilation delays any host.
        with synchronize_errors():
            config = load_config(config, overrides)
            shared_storage.check_compilation_cache_is_safe()
            shared_storage.check_pod_workdir_is_shared(config.workdir)
        return _run_training(config, model, optimizer)


def _run_training(
    config: Config,
    user_model: models.Model | None,
    user_optimizer: optax.GradientTransformation | None,
) -> models.Generator:
    # Build everything that can reject the config, before the run directory is created.
    with synchronize_errors():
        model, config = build_model(config, user_model)
        train_step = build_train_step(config, model, user_optimizer)
        training_set = TrainingSet(config, train_step.degradation)
        compute_loss_term = train_step.objective.compute_term
        identity = RunIdentity(
            config, user_model, user_optimizer, model, training_set, compute_loss_term
        )
        identity.check_hosts_agree()
        validation = build_validation(config, model.scale)
    patch_flops = count_flops_per_patch(train_step, model, config.data.patch_size)
    schedule = None
    if user_optimizer is None:
        schedule = jax.jit(build_schedule(config))

    with Run(config) as run, summary.report_checkpoint_on_failure(run):
        # Start the run, or resume it from its newest checkpoint.
        state, status = checkpointing.open_and_restore(run, train_step, identity)
        start_step = int(state.step)
        with synchronize_errors():
            batches = training_set.build_batches(run.fingerprints)
            validation.check_memory(train_step.model(state))
            status = checkpointing.keep_best_of_other_validation_set(run, status, validation)
        summary.log_run_start(config, model, start_step)

        # Train. Each hook receives the report that the previous one returned.
        validation_hook = ValidationHook(config, train_step, validation)
        hooks = [
            DivergenceMonitor(config, train_step.objective.sum_non_gan_terms),
            validation_hook,
            LoggingHook(run, start_step, patch_flops, schedule),
            CheckpointHook(run, train_step),
            ProfilerHook(run),
        ]
        report = StepReport(start_step, state, status)
        batch_stream = BatchStream(batches, start_step, train_step.batch_sharding)
        with contextlib.closing(batch_stream), defer_interrupts() as should_stop:
            report = run_steps(run, train_step, batch_stream, hooks, report, should_stop)
            if report.step < config.steps:
                logger.info(f"Stopping at step {report.step}.")
                with synchronize_errors():  # A launcher kills all hosts when the first one exits.
                    run.close()
                raise KeyboardInterrupt

        # The hooks have written the final outputs, unless no step remained or the last was bad.
        trained_model = train_step.model(report.state)
        result = validation_hook.latest_result
        with synchronize_errors():
            if result is None or not report.status.is_good:
                result = result or validation.run(trained_model)
                comparison_image = validation.draw_comparison(result)
                checkpointing.write_final_outputs(run, train_step, report, comparison_image)
            run.close()

    summary.log_run_end(config, model, report.status.best, validation.format_summary(result))
    return trained_model


def run_steps(
    run: Run,
    train_step: TrainStep,
    batch_stream: BatchStream,
    hooks: Sequence[Hook],
    report: StepReport,
    should_stop: Callable[[], bool],
) -> StepReport:
    """Executes train steps and calls the hooks, up to the config's `steps` or an interrupt.

    Args:
        run: gives the config, and collects the errors that follow a failure.
        train_step: maps a state and a batch to the next state.
        batch_stream: the batches after `report.step`.
        hooks: called in order, and closed at the end.
        report: the step, the state and the status to start from.
        should_stop: returns whether the run was interrupted, equally in every process.

    Returns:
        The report of the last executed step.
    """
    config = run.config
    state = train_step.flatten_state(report.state)
    interval = _ReportInterval(report.step)
    try:
        for step in range(report.step + 1, config.steps + 1):
            batch = interval.wait_for_batch(batch_stream)
            for hook in hooks:
                hook.before_step(step, state)
            state, metrics = train_step(state, batch)
            interval.add_step(step, metrics)
            for hook in hooks:
                hook.after_step(step, metrics)

            is_final = should_stop() or step == config.steps
            if not is_final and not _is_report_due(config, step):
                continue
            batch_stream.raise_deferred_error()
            report = interval.create_report(report, train_step.unflatten_state(state), is_final)
            with synchronize_errors():
                for hook in hooks:
                    report = hook.on_report(report)
                    if report.error is not None:
                        break
            if report.error is not None:
                raise report.error
            if is_final:
                break
            interval = _ReportInterval(step)
    except BaseException:
        report = _create_failure_report(run, train_step, state, interval, report)
        for hook in hooks:
            with run.suppress_errors():
                report = hook.on_failure(report)
        if report.error is not None:
            run.suppressed_errors.append(report.error)
        raise
    finally:
        with contextlib.ExitStack() as cleanup:
            for hook in hooks:
                cleanup.callback(hook.close)
    return report


def _is_report_due(config: Config, step: int) -> bool:
    periods = (config.log_every, config.val_every, config.save_every)
    return step == 1 or any(step % period == 0 for period in periods)


class _ReportInterval:
    """The steps since the previous report. Their metrics stay on the devices until the next one.

    Attributes:
        last_step: the last step that was dispatched to the devices.
    """

    def __init__(self, reported_step: int) -> None:
        self.last_step = reported_step
        self._device_metrics: dict[int, Metrics] = {}
        self._start_time = time.perf_counter()
        self._data_wait_seconds = 0.0

    def wait_for_batch(self, batch_stream: BatchStream) -> Batch:
        """Returns the next batch. The wait is counted only if the devices became idle."""
        start_time = time.perf_counter()
        batch = batch_stream.read_batch()
        last_metrics: Any = self._device_metrics.get(self.last_step)
        if last_metrics is None or last_metrics["loss"].is_ready():
            self._data_wait_seconds += time.perf_counter() - start_time
        return batch

    def add_step(self, step: int, metrics: Metrics) -> None:
        self._device_metrics[step] = metrics
        self.last_step = step

    def create_report(self, previous: StepReport, state: TrainState, is_final: bool) -> StepReport:
        """Waits for the dispatched steps and copies their metrics. Every process must call it."""
        step_metrics = jax.tree.map(float, jax.device_get(self._device_metrics))
        seconds = time.perf_counter() - self._start_time
        return StepReport(
            step=self.last_step,
            state=state,
            status=previous.status,
            is_final=is_final,
            step_metrics=step_metrics,
            seconds=seconds,
            data_wait=max(gather_from_processes(self._data_wait_seconds / seconds)),
        )


def _create_failure_report(
    run: Run, train_step: TrainStep, state: FlatState, interval: _ReportInterval, report: StepReport
) -> StepReport:
    """Extends `report` to the last completed step, and determines whether `state` can be saved."""
    is_state_valid = False
    with run.suppress_errors():
        # With several processes, unreported steps may have repeated a batch, or may never finish.
        if interval.last_step > report.step and jax.process_count() == 1:
            report = interval.create_report(report, train_step.unflatten_state(state), True)
        # A failed step may have consumed the arrays, and Ctrl-C may have preceded `add_step`.
        if interval.last_step == report.step and not state.step.is_deleted():
            is_state_valid = int(state.step) == report.step
    return dataclasses.replace(report, is_state_valid=is_state_valid)
