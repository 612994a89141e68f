"""An open run, through which the training loop writes its logs, checkpoints and model files."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import numpy as np
import optax

from jaxsr.config.schema import Config
from jaxsr.distributed import collectives
from jaxsr.runs import host_storage
from jaxsr.runs.checkpoint_writer import AsyncCheckpointWriter, ModelFiles
from jaxsr.runs.checkpoints import CHECKPOINTS_DIRECTORY, Arrays, Checkpoint, TrainingStatus
from jaxsr.runs.directory import RunDirectory, keep_model, open_run
from jaxsr.runs.fingerprints import Fingerprints, RunIdentity
from jaxsr.runs.metric_writer import MetricWriter

_UPLOAD_INTERVAL_SECONDS = 60


class Run(contextlib.ExitStack):
    """The run in `config.workdir`. `close` waits for the last save, uploads it and unlocks it.

    Only the primary process opens the directory. Every process may call `open`, `close`,
    `write_metrics`, `keep_model` and `locate_checkpoint`; the other writing methods need `is_open`.

    Attributes:
        config: the resolved config.
        is_open: whether this process can write to the run.
        fingerprints: identify the training images and the objects given from Python.
        saved_step: the step of the newest checkpoint that was restored or submitted, or 0.
        last_good_step: the same among the checkpoints of good steps, or None.
        suppressed_errors: the errors that `suppress_errors` has caught.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.is_open = False
        self.fingerprints: Fingerprints = {}
        self.saved_step = 0
        self.last_good_step: int | None = None
        self.suppressed_errors: list[Exception] = []
        self._directory: RunDirectory | None = None

    @property
    def path(self) -> Path:
        """The run directory on this machine. For a run in a bucket, it is the local copy."""
        assert self._directory is not None
        return self._directory.path

    def open(
        self,
        identity: RunIdentity,
        fixed_settings: Collection[str],
        template: Arrays,
        schedule: optax.Schedule,
    ) -> Checkpoint | None:
        """Starts or resumes the run. Every process must call it, with the arguments of `open_run`.

        Returns:
            The newest intact checkpoint, in every process, or None for a new run.
        """
        workdir = self.config.workdir
        assert workdir is not None
        checkpoint = None
        with collectives.synchronize_errors():
            host_checkpoints = host_storage.gather_host_checkpoints(workdir)
            if isinstance(workdir, Path):
                host_storage.check_primary_has_newest(host_checkpoints)
            if collectives.is_primary_process():
                opened_run = open_run(self.config, identity, fixed_settings, template, schedule)
                directory, checkpoint = self.enter_context(opened_run)
                self._open_writers(directory, checkpoint)
                if isinstance(workdir, str):
                    host_storage.report_newer_local_copies(host_checkpoints, self.saved_step)
        self.fingerprints = collectives.gather_from_processes(self.fingerprints)[0]
        return _broadcast_checkpoint(checkpoint, template)

    def write_metrics(
        self, step: int, metrics: Mapping[str, float], comparison_image: np.ndarray | None
    ) -> None:
        """Writes one log line, with an optional (H, W, 3) uint8 image."""
        if not self.is_open:
            return
        with self._checkpoint_writer.wrap_write_errors():
            self._metric_writer.write(step, metrics, comparison_image)

    def write_comparison_image(self, step: int, comparison_image: np.ndarray) -> None:
        """Writes an (H, W, 3) uint8 image without a log line."""
        self.wait()
        with self._checkpoint_writer.wrap_write_errors():
            self._metric_writer.write_comparison_image(step, comparison_image)

    def submit_checkpoint(self, checkpoint: Checkpoint, model_files: ModelFiles) -> None:
        """Waits for the previous save, and starts writing these files in the background."""
        self._checkpoint_writer.submit(checkpoint, model_files)
        self.saved_step = checkpoint.step
        self.last_good_step = checkpoint.status.last_good_save

    def submit_model_files(self, model_files: ModelFiles) -> None:
        """Waits for the previous save, and starts writing `model_files` in the background."""
        self._checkpoint_writer.submit(None, model_files)

    def poll(self) -> None:
        """Raises if the last save has failed, and starts a periodic upload if one is due."""
        self._checkpoint_writer.poll(_UPLOAD_INTERVAL_SECONDS)

    def wait(self) -> None:
        """Waits for the last save, and raises if it failed."""
        self._checkpoint_writer.wait()

    def keep_model(self, file_name: str, step: int) -> str | None:
        """Copies a model file and pins the checkpoint of its `step`. Returns the copy's name."""
        if not self.is_open:
            return None
        self.wait()
        with self._checkpoint_writer.wrap_write_errors():
            return keep_model(self.path, file_name, step)

    def locate_checkpoint(self, max_step: int) -> tuple[int, str] | None:
        """Returns the step and the path or URL of the newest checkpoint up to `max_step`.

        Call it after `close`, when all writes and uploads have ended.
        """
        if self._directory is None:
            return None
        local_checkpoint = self._checkpoint_writer.find_checkpoint(max_step)
        if local_checkpoint is not None:
            step, path = local_checkpoint
            return step, str(path)
        if self._directory.bucket is None:
            return None
        for step in reversed(self._directory.bucket.list_uploaded_steps()):
            if step <= max_step:
                return step, f"{self.config.workdir}/{CHECKPOINTS_DIRECTORY}/{step}"
        return None

    @contextlib.contextmanager
    def suppress_errors(self) -> Iterator[None]:
        """Records an exception in `suppressed_errors`, so that cleanup after a failure goes on."""
        try:
            yield
        except Exception as error:
            self.suppressed_errors.append(error)

    def _open_writers(self, directory: RunDirectory, checkpoint: Checkpoint | None) -> None:
        """Creates the writers and registers their cleanup, which runs in reverse order."""
        self.fingerprints = directory.settings.fingerprints
        if checkpoint is not None:
            self.saved_step = checkpoint.step
            self.last_good_step = checkpoint.status.last_good_save
        if directory.bucket is not None:
            self.callback(directory.bucket.upload_with_retries)
        self._checkpoint_writer = AsyncCheckpointWriter(directory)
        self._directory = directory
        with self._checkpoint_writer.wrap_write_errors():
            self._metric_writer = MetricWriter(
                directory.path, self.saved_step, self.config, directory.settings.run_id
            )
        self.callback(self._close_metric_writer)
        self.callback(self._close_checkpoint_writer)
        self.is_open = True

    def _close_checkpoint_writer(self) -> None:
        self.is_open = False
        self._checkpoint_writer.close()

    def _close_metric_writer(self) -> None:
        with self._checkpoint_writer.wrap_write_errors():
            self._metric_writer.close()


def _broadcast_checkpoint(checkpoint: Checkpoint | None, template: Arrays) -> Checkpoint | None:
    """Returns the primary process's `checkpoint`. The others receive it into `template`'s types."""
    header = None
    arrays = template
    if checkpoint is not None:
        header = [checkpoint.step, checkpoint.status.model_dump()]
        arrays = checkpoint.arrays
    header = collectives.gather_from_processes(header)[0]
    if header is None:
        return None
    step, status_fields = header
    arrays = {name: collectives.broadcast_from_primary(array) for name, array in arrays.items()}
    return Checkpoint(step, arrays, TrainingStatus(**status_fields))
