"""Writing metrics and comparison images to files, TensorBoard and Weights & Biases."""

import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from jaxsr._utils.errors import UserError
from jaxsr._utils.files import write_atomically
from jaxsr.config.schema import Config
from jaxsr.media import DecodedImage, write_image

TENSORBOARD_DIRECTORY = "tensorboard"
IMAGES_DIRECTORY = "pictures"
_METRICS_FILE = "metrics.jsonl"


class MetricWriter:
    """Appends to `metrics.jsonl`, to TensorBoard and, if configured, to Weights & Biases.

    Args:
        run_directory: the local run directory.
        step: the step that the run resumes from. Lines that a killed process wrote for later
            steps are removed.
        config: the run's config.
        run_id: identifies the run in Weights & Biases across restarts.
    """

    def __init__(self, run_directory: Path, step: int, config: Config, run_id: str) -> None:
        self._run_directory = run_directory
        self._wandb_run = None
        if config.wandb:
            self._wandb_run = _start_wandb_run(run_directory, config, run_id)

        self._metrics_path = run_directory / _METRICS_FILE
        write_atomically(self._metrics_path, b"".join(read_metric_lines(run_directory, step)))

        # `SummaryWriter` writes in a thread, and hangs if a full disk terminates that thread.
        events_directory = run_directory / TENSORBOARD_DIRECTORY
        events_directory.mkdir(exist_ok=True)
        self._events_writer = EventsWriter(str(events_directory / "events"), f".{step}")
        self._write_event(step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(
        self, step: int, metrics: Mapping[str, float], comparison_image: np.ndarray | None
    ) -> None:
        """Writes the metrics of one step to every destination.

        Args:
            step: the number of completed steps.
            metrics: scalars by name.
            comparison_image: a uint8 array of shape (H, W, 3), or None.
        """
        self._append_json_line(step, metrics)
        for name, value in metrics.items():
            self._write_event(step, summary=summary.scalar(name, value))
        if comparison_image is not None:
            self.write_comparison_image(step, comparison_image)
        self._events_writer.flush()
        if self._wandb_run is not None:
            _log_to_wandb(self._wandb_run, step, metrics, comparison_image)

    def write_comparison_image(self, step: int, image: np.ndarray) -> None:
        """Writes `image`, a uint8 array of shape (H, W, 3), as a PNG file and to TensorBoard."""
        write_image(self._run_directory / get_comparison_image_name(step), DecodedImage(image))
        self._write_event(step, summary=summary.image("comparison", image, dataformats="HWC"))

    def close(self) -> None:
        """Finishes the Weights & Biases run and closes the TensorBoard event file."""
        if self._wandb_run is not None:
            self._wandb_run.finish()
        self._events_writer.close()

    def _append_json_line(self, step: int, metrics: Mapping[str, float]) -> None:
        record: dict[str, float | None] = {"step": step}
        for name, value in metrics.items():
            # JSON has no infinity, which is the PSNR of two equal images.
            record[name] = value if math.isfinite(value) else None
        with self._metrics_path.open("a") as file:
            file.write(json.dumps(record) + "\n")
            file.flush()
            os.fsync(file.fileno())  # After a power failure, it must not lag the checkpoint.

    def _write_event(self, step: int, **event_fields: Any) -> None:
        self._events_writer.write_event(Event(wall_time=time.time(), step=step, **event_fields))


def read_metric_lines(run_directory: Path, max_step: int) -> list[bytes]:
    """Returns the complete lines of `metrics.jsonl` up to and including `max_step`."""
    path = run_directory / _METRICS_FILE
    if not path.exists():
        return []
    lines = path.read_bytes().splitlines(keepends=True)
    return [line for line in lines if _parse_step(line) <= max_step]


def get_comparison_image_name(step: int) -> str:
    """Returns the path of the comparison image of `step`, relative to the run directory."""
    return f"{IMAGES_DIRECTORY}/step_{step:07d}.png"


def _parse_step(line: bytes) -> float:
    """Returns the step of a line of `metrics.jsonl`, or infinity if the line is truncated."""
    if not line.endswith(b"\n"):
        return math.inf
    try:
        return json.loads(line)["step"]
    except ValueError:
        return math.inf


def _start_wandb_run(run_directory: Path, config: Config, run_id: str) -> Any:
    try:
        import wandb
    except ImportError:
        raise UserError("The setting 'wandb' needs that package: pip install wandb") from None
    entity, _, project = str(config.wandb).rpartition("/")
    try:
        return wandb.init(
            entity=entity or None,
            project=project,
            id=run_id,
            resume="allow",
            name=Path(str(config.workdir)).name,
            dir=run_directory,
            config=config.model_dump(mode="json"),
            allow_val_change=True,
        )
    except wandb.Error as error:
        raise UserError(f"Weights & Biases: {error}") from None


def _log_to_wandb(
    wandb_run: Any, step: int, metrics: Mapping[str, float], comparison_image: np.ndarray | None
) -> None:
    import wandb

    record: dict[str, Any] = dict(metrics)
    if comparison_image is not None:
        record["comparison"] = wandb.Image(comparison_image)
    wandb_run.log(record, step=step, commit=True)
