"""The interface between the training loop and its hooks, and the hooks that only observe or score.

Hooks hold no references to each other. A hook passes information to the later ones by returning
a modified copy of the immutable `StepReport`.
"""

import dataclasses
import math
import statistics
from collections.abc import Mapping

import jax
import numpy as np
import optax
from tqdm.auto import tqdm

from jaxsr._utils.logging import get_logger
from jaxsr.config.schema import Config
from jaxsr.distributed.collectives import is_primary_process
from jaxsr.runs.checkpoints import BestScore, TrainingStatus
from jaxsr.runs.metric_writer import TENSORBOARD_DIRECTORY
from jaxsr.runs.run import Run
from jaxsr.training.step import FlatState, Metrics, TrainState, TrainStep
from jaxsr.training.validation import Validation, ValidationResult

logger = get_logger(__name__)


@dataclasses.dataclass(frozen=True)
class StepReport:
    """The state of a run at a step where the loop waits for the devices.

    Attributes:
        step: the number of completed steps.
        state: the state after `step`. The next step deletes its arrays.
        status: the loss statistics and the best score, which are saved with each checkpoint.
        is_final: whether the loop ends after this report.
        step_metrics: the metrics of each step since the previous report, by step number.
        seconds: the duration of those steps.
        data_wait: the fraction of `seconds` in which the slowest host waited for batches.
        scores: further values for the log line, such as `psnr`.
        comparison_image: an (H, W, 3) uint8 image for the log.
        error: set by a hook, in every process, to end the run before the later hooks are called.
        is_state_valid: False if a failure has deleted `state` or left it untrustworthy.
    """

    step: int
    state: TrainState
    status: TrainingStatus
    is_final: bool = False
    step_metrics: Mapping[int, Mapping[str, float]] = dataclasses.field(default_factory=dict)
    seconds: float = 0.0
    data_wait: float = 0.0
    scores: Mapping[str, float] = dataclasses.field(default_factory=dict)
    comparison_image: np.ndarray | None = None
    error: Exception | None = None
    is_state_valid: bool = True


class Hook:
    """An extension of the training loop, called in every process. The defaults do nothing."""

    def before_step(self, step: int, state: FlatState) -> None:
        """Runs before `step` is dispatched. Reading `state` stalls the devices."""

    def after_step(self, step: int, metrics: Metrics) -> None:
        """Runs after `step` is dispatched. Reading `metrics` stalls the devices."""

    def on_report(self, report: StepReport) -> StepReport:
        """Runs at step 1, at the last step, and at each logging, validation or saving interval.

        An exception in one process is raised in every process.

        Returns:
            The report for the next hook.
        """
        return report

    def on_failure(self, report: StepReport) -> StepReport:
        """Runs after any exception in the loop, and must not wait for another process.

        Args:
            report: that of the last completed step, which `on_report` may already have received.

        Returns:
            The report for the next hook.
        """
        return report

    def close(self) -> None:
        """Releases the hook's resources when the loop ends, with or without an exception."""


class ValidationHook(Hook):
    """Scores the EMA weights every `val_every` steps and at the last step.

    Attributes:
        latest_result: None until the first validation.
    """

    def __init__(self, config: Config, train_step: TrainStep, validation: Validation) -> None:
        self._config = config
        self._train_step = train_step
        self._validation = validation
        self.latest_result: ValidationResult | None = None

    def on_report(self, report: StepReport) -> StepReport:
        step = report.step
        if step % self._config.val_every != 0 and step != self._config.steps:
            return report
        result = self._validation.run(self._train_step.model(report.state))
        self.latest_result = result
        scores = self._validation.get_metrics(result)
        logger.info(f"Step {step}: {self._validation.format_summary(result)}")
        score = BestScore(step=step, psnr=scores["psnr"], baseline=scores["bicubic_psnr"])
        return dataclasses.replace(
            report,
            status=update_best_score(report.status, score),
            scores={**report.scores, **scores},
            comparison_image=self._validation.draw_comparison(result),
        )


def update_best_score(status: TrainingStatus, score: BestScore) -> TrainingStatus:
    """Returns `status` with `score` as its best, if the PSNR is higher and the step was good."""
    if not status.is_good or math.isnan(score.psnr):
        return status
    if status.best is not None and status.best.psnr >= score.psnr:
        return status
    return status.model_copy(update={"best": score})


class LoggingHook(Hook):
    """Shows the progress bar, and writes one log line for each report.

    Args:
        run: receives the log lines.
        start_step: the number of steps that the run had completed before this process started.
        patch_flops: the FLOPs of one step for each patch of the batch.
        schedule: gives the learning rate to log. It is None for a user's optimizer.
    """

    def __init__(
        self, run: Run, start_step: int, patch_flops: int, schedule: optax.Schedule | None
    ) -> None:
        self._run = run
        self._patch_flops = patch_flops
        self._schedule = schedule
        self._logged_step = start_step
        self._progress_bar = tqdm(
            total=run.config.steps,
            initial=start_step,
            mininterval=1,
            smoothing=0.1,
            bar_format="{percentage:3.0f}%|{bar}| {n}/{total} steps, {remaining} left{postfix}",
            disable=not is_primary_process(),
        )

    def after_step(self, step: int, metrics: Metrics) -> None:
        self._progress_bar.update()

    def on_report(self, report: StepReport) -> StepReport:
        self._logged_step = report.step  # A failed write is not repeated by `on_failure`.
        metrics = self._compute_training_metrics(report)
        self._progress_bar.set_postfix_str(
            f"loss {metrics['loss']:.4f}, {metrics['images_per_second']:.0f} images/s",
            refresh=False,
        )
        self._run.write_metrics(report.step, {**metrics, **report.scores}, report.comparison_image)
        return report

    def on_failure(self, report: StepReport) -> StepReport:
        """Logs the steps that no line covers yet, unless they diverged."""
        if report.step > self._logged_step and report.error is None:
            return self.on_report(report)
        return report

    def close(self) -> None:
        self._progress_bar.close()

    def _compute_training_metrics(self, report: StepReport) -> dict[str, float]:
        metrics = _average_finite_steps(list(report.step_metrics.values()))
        image_count = len(report.step_metrics) * self._run.config.data.batch_size
        metrics["skipped_steps"] = report.status.skipped
        metrics["images_per_second"] = image_count / report.seconds
        metrics["flops_per_second"] = image_count * self._patch_flops / report.seconds
        metrics["data_wait"] = report.data_wait
        if self._schedule is not None:
            # A skipped step does not advance the schedule.
            update_count = report.step - 1 - report.status.skipped
            metrics["learning_rate"] = float(self._schedule(update_count))
        return metrics


def _average_finite_steps(step_metrics: list[Mapping[str, float]]) -> dict[str, float]:
    """Returns each metric's mean over the steps whose metrics are all finite, or NaN if none is."""
    names = step_metrics[0].keys()
    finite_steps = [step for step in step_metrics if all(map(math.isfinite, step.values()))]
    if not finite_steps:
        return dict.fromkeys(names, math.nan)
    return {name: statistics.fmean(step[name] for step in finite_steps) for name in names}


class ProfilerHook(Hook):
    """Traces the steps in the config's `profile` for TensorBoard or Perfetto, in process 0."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._is_tracing = False
        self._traced_steps = range(0)
        if run.config.profile is not None and run.is_open:
            first_step, last_step = run.config.profile
            self._traced_steps = range(first_step, last_step + 1)

    def before_step(self, step: int, state: FlatState) -> None:
        should_trace = step in self._traced_steps
        if should_trace == self._is_tracing:
            return
        jax.block_until_ready(state)  # The devices are some steps behind the host.
        if should_trace:
            jax.profiler.start_trace(self._run.path / TENSORBOARD_DIRECTORY)
            self._is_tracing = True
        else:
            self.close()

    def on_report(self, report: StepReport) -> StepReport:
        if report.is_final:
            self.close()  # Here, an error in writing the trace reaches every process.
        return report

    def on_failure(self, report: StepReport) -> StepReport:
        self.close()  # Here, an error in writing the trace cannot replace the original one.
        return report

    def close(self) -> None:
        if self._is_tracing:
            self._is_tracing = False
            jax.profiler.stop_trace()
