"""The hook that detects non-finite steps and exploding losses."""

import dataclasses
import math
from collections.abc import Callable, Mapping

from jaxsr._utils.errors import UserError
from jaxsr._utils.logging import get_logger
from jaxsr.config.schema import Config
from jaxsr.runs.checkpoints import TrainingStatus
from jaxsr.training.hooks import Hook, StepReport

logger = get_logger(__name__)

# The running mean of the loss spans about this many steps.
_MEAN_WINDOW_STEPS = 100
# The first batches may hold only flat patches, whose loss is near 0. For this many steps, a loss
# has therefore exploded only if it also exceeds 1.
_INITIAL_STEP_COUNT = 10
# These metrics are non-finite whenever a loss term is, so they do not identify the cause.
_AGGREGATE_METRICS = ("loss", "gradient_norm", "discriminator_gradient_norm")


class DivergenceError(UserError):
    """Training became non-finite or its loss exploded, so resuming would fail again."""


class DivergenceMonitor(Hook):
    """Updates the loss statistics in a report's `status`, and sets its `error` on divergence.

    Args:
        config: its `stop` group gives the limits.
        get_loss: maps a step's metrics to the loss that must not explode.
    """

    def __init__(self, config: Config, get_loss: Callable[[Mapping[str, float]], float]) -> None:
        self._max_non_finite_steps = min(config.stop.non_finite_steps, config.steps)
        self._max_exploded_steps = config.stop.exploded_steps
        self._explosion_factor = config.stop.explosion_factor
        self._get_loss = get_loss
        self._checked_step = 0

    def on_report(self, report: StepReport) -> StepReport:
        status = report.status.model_copy()
        skipped_steps = []
        error = None
        for step, metrics in report.step_metrics.items():
            loss = self._get_loss(metrics)
            non_finite_terms = find_non_finite_terms(metrics)
            if non_finite_terms:
                status.skipped += 1
                status.non_finite += 1
                skipped_steps.append(f"step {step} ({', '.join(non_finite_terms)})")
            else:
                self._add_finite_loss(status, loss)
            error = self._detect_divergence(status, step, loss, non_finite_terms)
            if error is not None:
                break
        if skipped_steps and error is None:
            _log_skipped_steps(skipped_steps, status.skipped)
        self._checked_step = report.step
        return dataclasses.replace(report, status=status, error=error)

    def on_failure(self, report: StepReport) -> StepReport:
        """Checks the remaining steps, so that a diverged state is not saved as a good one."""
        if report.step > self._checked_step:
            return self.on_report(report)
        return report

    def _add_finite_loss(self, status: TrainingStatus, loss: float) -> None:
        """Updates `status` in place. An exploded `loss` is counted, but not averaged."""
        status.non_finite = 0
        if self._has_exploded(status, loss):
            status.exploded += 1
            return
        status.exploded = 0
        status.sound += 1
        status.mean += (loss - status.mean) / min(status.sound, _MEAN_WINDOW_STEPS)
        if status.lowest is None or status.sound <= _MEAN_WINDOW_STEPS:
            status.lowest = status.mean
        else:
            status.lowest = min(status.lowest, status.mean)

    def _has_exploded(self, status: TrainingStatus, loss: float) -> bool:
        if status.lowest is None:
            return False
        min_threshold = 0.0  # A negative loss has exploded when it becomes positive.
        if status.sound < _INITIAL_STEP_COUNT:
            min_threshold = 1.0
        return loss > max(self._explosion_factor * status.lowest, min_threshold)

    def _detect_divergence(
        self, status: TrainingStatus, step: int, loss: float, non_finite_terms: list[str]
    ) -> DivergenceError | None:
        """Returns an error if the consecutive bad steps up to `step` have reached their limit."""
        if status.non_finite >= self._max_non_finite_steps:
            cause = (
                f"Training stopped being finite, in {', '.join(non_finite_terms)}, "
                f"for the {status.non_finite} steps up to step {step} (stop.non_finite_steps)."
            )
        elif status.exploded >= self._max_exploded_steps:
            cause = (
                f"The loss exploded from {status.lowest:.3g} to {loss:.3g}, and stayed high "
                f"for the {status.exploded} steps up to step {step} (stop.exploded_steps)."
            )
        else:
            return None
        return DivergenceError(
            f"{cause} Try a lower optimizer.learning_rate, or set optimizer.clip_norm."
        )


def find_non_finite_terms(metrics: Mapping[str, float]) -> list[str]:
    """Returns the names of a step's non-finite loss terms, or else of any non-finite metrics."""
    names = [name for name, value in metrics.items() if not math.isfinite(value)]
    term_names = [name for name in names if name not in _AGGREGATE_METRICS]
    return term_names or names


def _log_skipped_steps(descriptions: list[str], total_count: int) -> None:
    steps = descriptions[0]
    if len(descriptions) > 1:
        steps += f" and {len(descriptions) - 1} more"
    logger.warning(f"Not finite, so skipped: {steps}; {total_count} in all")
