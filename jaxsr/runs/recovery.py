"""Fallback directories for the checkpoints of a run whose own directory is not writable."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxsr._utils.errors import UserError
from jaxsr._utils.files import get_cache_directory, hash_text, open_atomic
from jaxsr._utils.logging import get_logger
from jaxsr.runs.checkpoints import CheckpointStore

logger = get_logger(__name__)


def list_recovery_directories(run_id: str) -> Iterator[Path]:
    """Yields a path in jaxsr's cache and one in the temporary directory. Neither is created."""
    get_roots: list[Callable[[], Path | str]] = [
        lambda: get_cache_directory(None, "runs"),
        tempfile.gettempdir,
    ]
    for get_root in get_roots:
        try:
            root = Path(get_root())
        except OSError:  # Its disk is full or read-only too.
            continue
        yield root / f"jaxsr-recovery-{hash_text(run_id)}"


def import_recovered_state(run_id: str, run_directory: Path) -> None:
    """Moves the checkpoints and model files of the run's recovery directories back into it."""
    checkpoints = CheckpointStore(run_directory)
    for directory in list_recovery_directories(run_id):
        if not os.access(directory, os.W_OK):
            continue
        recovered = CheckpointStore(directory)
        step = recovered.get_newest_step()
        if step == 0 or step < checkpoints.get_newest_step():
            continue
        try:
            checkpoints.copy_from(recovered)
            for model_file in directory.glob("*.safetensors"):
                with open_atomic(run_directory / model_file.name) as temp_path:
                    shutil.copyfile(model_file, temp_path)
        except OSError as error:
            raise UserError(
                f"Cannot move the checkpoint of step {step} to "
                f"{run_directory}: {error}. It is intact in {directory}."
            ) from error
        logger.info(f"Moved the checkpoint of step {step} back from {directory}")
        shutil.rmtree(directory)
