"""Saving and restoring the training state with Orbax.

Every process holds the whole state, so the primary process saves it as NumPy arrays. A save never
waits for another process, and a checkpoint is independent of the devices that produced it.
"""

import contextlib
import json
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
import pydantic

from jaxsr._utils.errors import UserError
from jaxsr._utils.files import write_atomically
from jaxsr._utils.logging import get_logger
from jaxsr._utils.types import PyTree
from jaxsr.weights.variables import format_key_path

logger = get_logger(__name__)

Arrays = dict[str, np.ndarray]
"""The leaves of a training state by their dotted paths, in the order of `jax.tree.leaves`."""

CHECKPOINTS_DIRECTORY = "checkpoints"
ARRAYS_DIRECTORY = "default"

_RECENT_CHECKPOINT_COUNT = 3
_SETTINGS_FILE = "settings.json"
_METADATA_FILE = "notes.json"
_FORMAT_1_METADATA_FILE = "_CHECKPOINT_METADATA"
_PINNED_FLAG = "pinned"
_TEMP_SUFFIX = ".partial"
_SINGLE_PROCESS_OPTIONS = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})


class BestScore(pydantic.BaseModel):
    """The validation with the highest PSNR.

    Attributes:
        step: the step at which it ran.
        psnr: the model's PSNR in dB.
        baseline: the PSNR of bicubic interpolation on the same images.
    """

    step: int
    psnr: float
    baseline: float


class TrainingStatus(pydantic.BaseModel):
    """The loss statistics and the best score of a run. The field names are keys on disk.

    Attributes:
        skipped: the total number of steps that were skipped because they were not finite.
        non_finite: the number of consecutive non-finite steps up to the current one.
        exploded: the number of consecutive steps with an exploded loss up to the current one.
        sound: the total number of steps that were finite and had not exploded.
        mean: the running mean of the loss over those steps.
        lowest: the minimum of `mean`, or None before the first finite step.
        last_good_save: the step of the newest checkpoint for which `is_good` was true.
        best: the best validation so far.
        validation_digest: the hash of the images that `best` was computed on. None in format 2.
    """

    skipped: int = 0
    non_finite: int = 0
    exploded: int = 0
    sound: int = 0
    mean: float = 0.0
    lowest: float | None = None
    last_good_save: int | None = None
    best: BestScore | None = None
    validation_digest: str | None = None

    @property
    def is_good(self) -> bool:
        """Whether the latest step was finite and its loss had not exploded."""
        return self.non_finite == 0 and self.exploded == 0


class Checkpoint(NamedTuple):
    """The training state after `step` steps, in host memory."""

    step: int
    arrays: Arrays
    status: TrainingStatus


class CheckpointStore:
    """The checkpoints of a run. Each one is written and removed atomically.

    It retains the most recent checkpoints, the best one, the last good one and the pinned ones.

    Args:
        run_directory: the local run directory.
        settings: the serialized `RunSettings`, which `save` stores in each checkpoint.
    """

    def __init__(self, run_directory: Path, settings: bytes = b"") -> None:
        self._directory = run_directory / CHECKPOINTS_DIRECTORY
        self._settings = settings

    def list_steps(self) -> list[int]:
        """Returns the steps of all checkpoints, in ascending order."""
        names = [path.name for path in self._directory.glob("*")]
        return sorted(int(name) for name in names if name.isdecimal())

    def get_newest_step(self) -> int:
        """Returns the step of the newest checkpoint, or 0 if there is none."""
        return max(self.list_steps(), default=0)

    def get_path(self, step: int) -> Path:
        """Returns the directory of the checkpoint of `step`, which need not exist."""
        return self._directory / str(step)

    def save(self, checkpoint: Checkpoint) -> None:
        """Writes `checkpoint` unless its step exists, and only then prunes older checkpoints."""
        if checkpoint.step not in self.list_steps():
            metadata = {
                "checksum": _compute_checksum(checkpoint.arrays),
                "health": checkpoint.status.model_dump(),
            }
            with self._create_checkpoint(checkpoint.step) as temp_path:
                write_atomically(temp_path / _METADATA_FILE, json.dumps(metadata).encode())
                write_atomically(temp_path / _SETTINGS_FILE, self._settings)
                _write_arrays(temp_path / ARRAYS_DIRECTORY, checkpoint.arrays)
        self.prune(checkpoint.status, _RECENT_CHECKPOINT_COUNT)

    def restore(self, template: Arrays) -> Checkpoint | None:
        """Reads the newest intact checkpoint, and renames any newer ones that are damaged.

        Args:
            template: arrays with the names, shapes and dtypes of the training state.

        Returns:
            The checkpoint, or None if the run has no checkpoints.

        Raises:
            UserError: if every checkpoint is damaged.
        """
        for temp_pattern in (f"*{_TEMP_SUFFIX}", "*-checkpoint-tmp*"):
            self._remove_directories(list(self._directory.glob(temp_pattern)))
        error_messages: dict[int, str] = {}
        for step in reversed(self.list_steps()):
            try:
                checkpoint = self._read_checkpoint(step, template)
            except Exception as error:  # Orbax raises many exception types for damaged files.
                error_messages[step] = _summarize_error(error)
                continue
            for damaged_step, message in error_messages.items():
                self._rename_damaged_checkpoint(damaged_step, message, fallback_step=step)
            return checkpoint
        if error_messages:
            lines = ["No checkpoint of this run can be read. None was changed."]
            lines += [f"  step {step}: {message}" for step, message in error_messages.items()]
            raise UserError("\n".join(lines))
        return None

    def prune(self, status: TrainingStatus, recent_count: int) -> list[int]:
        """Removes the checkpoints that are not recent, pinned or referenced by `status`.

        Args:
            status: specifies the best and the last good checkpoint.
            recent_count: the number of newest checkpoints to retain.

        Returns:
            The steps of the removed checkpoints.
        """
        steps = self.list_steps()
        retained_steps = {*steps[-recent_count:], status.last_good_save}
        if status.best is not None:
            retained_steps.add(status.best.step)
        removed_steps = []
        for step in steps:
            is_pinned = (self.get_path(step) / _PINNED_FLAG).exists()
            if step not in retained_steps and not is_pinned:
                removed_steps.append(step)
        self._remove_directories(map(self.get_path, removed_steps))
        return removed_steps

    def pin(self, step: int) -> None:
        """Excludes the checkpoint of `step`, if it exists, from pruning."""
        flag_path = self.get_path(step) / _PINNED_FLAG
        if flag_path.parent.exists() and not flag_path.exists():
            flag_path.touch()

    def copy_from(self, source: "CheckpointStore") -> None:
        """Copies the checkpoints of `source` whose steps are missing from this store."""
        missing_steps = set(source.list_steps()) - set(self.list_steps())
        for step in sorted(missing_steps):
            with self._create_checkpoint(step) as temp_path:
                shutil.copytree(source.get_path(step), temp_path, dirs_exist_ok=True)

    def read_settings(self) -> Iterator[bytes]:
        """Yields the serialized settings of each checkpoint that has any, newest first."""
        for step in reversed(self.list_steps()):
            path = self.get_path(step) / _SETTINGS_FILE
            if path.exists():
                yield path.read_bytes()

    def write_settings(self, settings: bytes) -> None:
        """Adds the serialized `settings` to every checkpoint."""
        for step in reversed(self.list_steps()):
            write_atomically(self.get_path(step) / _SETTINGS_FILE, settings)

    def _read_checkpoint(self, step: int, template: Arrays) -> Checkpoint:
        path = self.get_path(step)
        arrays = _read_arrays(path / ARRAYS_DIRECTORY, template)
        if (path / _FORMAT_1_METADATA_FILE).exists():  # Format 1 has no checksum and no status.
            return Checkpoint(step, arrays, TrainingStatus(last_good_save=step))
        metadata = json.loads((path / _METADATA_FILE).read_bytes())
        if metadata["checksum"] != _compute_checksum(arrays):
            raise ValueError("its arrays do not match their checksum")
        return Checkpoint(step, arrays, TrainingStatus(**metadata["health"]))

    def _rename_damaged_checkpoint(self, step: int, cause: str, fallback_step: int) -> None:
        new_name = f"{step}.damaged-{uuid.uuid4().hex[:4]}"
        self.get_path(step).rename(self._directory / new_name)
        logger.warning(f"The checkpoint of step {step} is damaged ({cause}).")
        logger.warning(
            f"It is now {CHECKPOINTS_DIRECTORY}/{new_name}. Falling back to step {fallback_step}."
        )

    @contextlib.contextmanager
    def _create_checkpoint(self, step: int) -> Iterator[Path]:
        """Yields a temporary path, which is renamed to the checkpoint of `step` on success."""
        temp_path = self._directory / f"{step}{_TEMP_SUFFIX}"
        try:
            yield temp_path
            temp_path.rename(self.get_path(step))
        finally:
            shutil.rmtree(temp_path, ignore_errors=True)

    def _remove_directories(self, paths: Iterable[Path]) -> None:
        """Renames each directory first, so that a crash leaves no incomplete checkpoint."""
        for path in paths:
            temp_path = path.rename(self._directory / f"{uuid.uuid4().hex}{_TEMP_SUFFIX}")
            shutil.rmtree(temp_path)


def check_runtime_supports_checkpoints() -> None:
    """Raises a `UserError` for several processes without the distributed runtime Orbax needs."""
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise UserError(
            f"The devices belong to {jax.process_count()} processes, but those have not joined "
            "JAX's distributed runtime, which saving a checkpoint needs. A host of a TPU slice "
            "cannot train alone: remove --hosts 1, or give --coordinator, --hosts and --host-index."
        )


def copy_state_to_host(state: PyTree) -> Arrays:
    """Copies a training state to a flat mapping that is independent of Flax's and Optax's types.

    Args:
        state: a pytree of fully replicated JAX arrays.

    Returns:
        A NumPy copy of each leaf by its dotted path. PRNG keys are converted to their raw data.
    """
    local_arrays = {}
    for key_path, leaf in jax.tree.leaves_with_path(state):
        local_array = leaf.addressable_data(0)
        if _is_prng_key(leaf):
            local_array = jax.random.key_data(local_array)
        local_arrays[format_key_path(key_path)] = local_array
    jax.copy_to_host_async(local_arrays)
    return {name: np.array(array) for name, array in local_arrays.items()}


def build_state_from_arrays(arrays: Arrays, template: Any) -> Any:
    """Reverses `copy_state_to_host`.

    Args:
        arrays: the leaves, in the order of those of `template`.
        template: a state with the same structure. Only the dtypes of its leaves are read.

    Returns:
        A pytree with the structure of `template` and the values of `arrays`.
    """
    template_leaves, treedef = jax.tree.flatten(template)
    leaves: list[Any] = []
    host_arrays: Iterable[Any] = arrays.values()
    for array, template_leaf in zip(host_arrays, template_leaves, strict=True):
        if _is_prng_key(template_leaf):
            leaves.append(jax.random.wrap_key_data(array, impl=jax.random.key_impl(template_leaf)))
        else:
            leaves.append(array)
    return jax.tree.unflatten(treedef, leaves)


def _is_prng_key(array: jax.Array) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _create_checkpointer() -> ocp.Checkpointer:
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=_SINGLE_PROCESS_OPTIONS)
    return ocp.Checkpointer(handler, multiprocessing_options=_SINGLE_PROCESS_OPTIONS)


def _write_arrays(path: Path, arrays: Arrays) -> None:
    try:
        with _create_checkpointer() as checkpointer:
            checkpointer.save(path, args=ocp.args.StandardSave(arrays))
    except ValueError as error:  # TensorStore reports a failed write as a `ValueError`.
        raise OSError(_summarize_error(error)) from error


def _read_arrays(path: Path, template: Arrays) -> Arrays:
    with _create_checkpointer() as checkpointer:
        restored = checkpointer.restore(path, args=ocp.args.StandardRestore(template))
    arrays = {name: np.asarray(restored[name]) for name in template}
    for name, array in arrays.items():
        if array.shape != template[name].shape:
            raise ValueError(f"{name} has shape {array.shape}, expected {template[name].shape}")
    return arrays


def _compute_checksum(arrays: Arrays) -> int:
    """Returns a CRC-32. Orbax detects a missing or truncated file, but not every changed byte."""
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].tobytes(), checksum)
    return checksum


def _summarize_error(error: BaseException) -> str:
    """Returns the first line of the error's cause, without TensorStore's bracketed details."""
    first_line = str(error.__cause__ or error).split("\n")[0]
    return first_line.split(" [")[0] or type(error).__name__
