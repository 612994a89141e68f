"""Writing checkpoints and model files in a background thread, with fallbacks for a full disk."""

import contextlib
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jaxsr._utils.errors import UserError
from jaxsr._utils.logging import get_logger
from jaxsr.runs.bucket import StorageError
from jaxsr.runs.checkpoints import CHECKPOINTS_DIRECTORY, Checkpoint, CheckpointStore
from jaxsr.runs.directory import RunDirectory
from jaxsr.runs.recovery import list_recovery_directories
from jaxsr.runs.settings import serialize_settings

logger = get_logger(__name__)

BEST_MODEL_FILE = "best.safetensors"
_MAX_CONSECUTIVE_UPLOAD_FAILURES = 10

ModelFiles = Mapping[str, Callable[[Path], Any]]
"""For each file name, a function that writes that model to a path."""


class AsyncCheckpointWriter:
    """Runs one job at a time in a thread. A job writes its files and then uploads the run.

    If the run directory rejects a write, that job and all later ones go to a recovery directory,
    and `wait` raises.

    Args:
        run: the open run directory.
    """

    def __init__(self, run: RunDirectory) -> None:
        self._run = run
        self._serialized_settings = serialize_settings(run.settings)
        self._executor = ThreadPoolExecutor(1)
        self._job: Future[None] | None = None
        self._job_start_time = time.monotonic()
        self._upload_failure_count = 0
        self._recovery_directory: Path | None = None

    def submit(self, checkpoint: Checkpoint | None, model_files: ModelFiles) -> None:
        """Waits for the previous job, and starts one that writes these files.

        Args:
            checkpoint: the checkpoint to save, if any.
            model_files: the model files to write.
        """
        self.wait()
        self._job = self._executor.submit(self._run_job, checkpoint, model_files)
        self._job_start_time = time.monotonic()

    def poll(self, upload_interval: float) -> None:
        """Raises if the last job failed, and uploads if none started in `upload_interval` s."""
        if self._job is not None and not self._job.done():
            return
        self.wait()
        if time.monotonic() - self._job_start_time > upload_interval:
            self.submit(None, {})

    def wait(self) -> None:
        """Waits for the current job, and raises its error."""
        if self._job is None:
            return
        self._job.exception()  # If this is interrupted, a later call still waits for the job.
        job = self._job
        self._job = None
        with self.wrap_write_errors():
            job.result()

    def close(self) -> None:
        """Waits for the current job, stops the thread, and raises the job's error."""
        self._executor.shutdown()
        self.wait()

    def find_checkpoint(self, max_step: int) -> tuple[int, Path] | None:
        """Returns the step and the path of the newest local checkpoint up to `max_step`."""
        paths = {}
        for directory in filter(None, [self._recovery_directory, self._run.path]):
            checkpoints = CheckpointStore(directory)
            for step in checkpoints.list_steps():
                if step <= max_step:
                    paths[step] = checkpoints.get_path(step)
        return max(paths.items(), default=None)

    @contextlib.contextmanager
    def wrap_write_errors(self) -> Iterator[None]:
        """Converts an `OSError` to a `UserError` that names the run directory."""
        try:
            yield
        except OSError as error:
            raise UserError(
                f"Cannot write to {self._run.path}: {error}. Earlier checkpoints are intact."
            ) from error

    def _run_job(self, checkpoint: Checkpoint | None, model_files: ModelFiles) -> None:
        if self._recovery_directory is not None:
            self._write_files(self._recovery_directory, checkpoint, model_files)
            return
        try:
            self._write_to_run_directory(checkpoint, model_files)
        except OSError:
            self._write_to_recovery_directory(checkpoint, model_files)
            raise
        self._upload()

    def _write_to_run_directory(
        self, checkpoint: Checkpoint | None, model_files: ModelFiles
    ) -> None:
        try:
            self._write_files(self._run.path, checkpoint, model_files)
        except OSError:
            if checkpoint is None or not self._free_disk_space(checkpoint):
                raise
            self._write_files(self._run.path, checkpoint, model_files)

    def _free_disk_space(self, checkpoint: Checkpoint) -> bool:
        """If the disk is full, removes superseded checkpoints. Returns whether there were any."""
        byte_count = sum(array.nbytes for array in checkpoint.arrays.values())
        if shutil.disk_usage(self._run.path).free > 2 * byte_count:  # Includes the model files.
            return False
        checkpoints = CheckpointStore(self._run.path)
        removed_steps = checkpoints.prune(checkpoint.status, recent_count=1)
        for step in removed_steps:
            logger.warning(f"The disk is full: removed the superseded checkpoint of step {step}.")
        return bool(removed_steps)

    def _write_to_recovery_directory(
        self, checkpoint: Checkpoint | None, model_files: ModelFiles
    ) -> None:
        if checkpoint is None:  # The model files can be written again from the last checkpoint.
            return
        for directory in list_recovery_directories(self._run.settings.run_id):
            with contextlib.suppress(OSError):
                directory.mkdir(mode=0o700, exist_ok=True)
                self._write_files(directory, checkpoint, model_files)
            if checkpoint.step in CheckpointStore(directory).list_steps():
                self._recovery_directory = directory
                return
            for empty_directory in (directory / CHECKPOINTS_DIRECTORY, directory):
                with contextlib.suppress(OSError):
                    empty_directory.rmdir()

    def _write_files(
        self, directory: Path, checkpoint: Checkpoint | None, model_files: ModelFiles
    ) -> None:
        # The best model precedes its checkpoint, since a resumed run would not write it again.
        if BEST_MODEL_FILE in model_files:
            model_files[BEST_MODEL_FILE](directory / BEST_MODEL_FILE)
        if checkpoint is not None:
            checkpoints = CheckpointStore(directory, self._serialized_settings)
            checkpoints.save(checkpoint)
        for name, write_model in model_files.items():
            if name != BEST_MODEL_FILE:
                write_model(directory / name)

    def _upload(self) -> None:
        if self._run.bucket is None:
            return
        try:
            self._run.bucket.upload()
        except StorageError as error:  # The next upload sends whatever this one did not.
            self._upload_failure_count += 1
            if self._upload_failure_count >= _MAX_CONSECUTIVE_UPLOAD_FAILURES:
                raise
            logger.warning(f"{error} The upload will be tried again.")
        else:
            self._upload_failure_count = 0
