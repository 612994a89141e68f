"""Opening a run directory: locking it, and checking that it holds the requested run."""

import contextlib
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import filelock
import optax

from jaxsr._utils.errors import UserError
from jaxsr._utils.files import RUN_MARKER, open_atomic, write_atomically
from jaxsr.config.loading import dump_config
from jaxsr.config.schema import Config
from jaxsr.runs import migrations
from jaxsr.runs.bucket import Bucket
from jaxsr.runs.checkpoints import Arrays, Checkpoint, CheckpointStore
from jaxsr.runs.fingerprints import RunIdentity
from jaxsr.runs.marker import FORMAT_VERSION, RunMarker, read_marker, write_marker
from jaxsr.runs.recovery import import_recovered_state
from jaxsr.runs.settings import (
    RUN_CONFIG_FILE,
    RunSettings,
    create_run_id,
    list_forbidden_changes,
    parse_settings,
    serialize_settings,
)
from jaxsr.weights import RUN_MODEL_FILE

_NEW_WORKDIR_HINT = "Choose another workdir (--workdir DIR) to start a new run."


class RunDirectory(NamedTuple):
    """A locked run directory.

    Attributes:
        path: the local directory. For a run in a bucket, it is the local copy.
        settings: the settings that new checkpoints store.
        bucket: the remote storage, or None for a local run.
    """

    path: Path
    settings: RunSettings
    bucket: Bucket | None


@contextlib.contextmanager
def open_run(
    config: Config,
    identity: RunIdentity,
    fixed_settings: Collection[str],
    template: Arrays,
    schedule: optax.Schedule,
) -> Iterator[tuple[RunDirectory, Checkpoint | None]]:
    """Starts a run in `config.workdir` or reopens the one there, and locks it.

    Args:
        config: the requested config.
        identity: the requested training images, and the model and optimizer passed from Python.
        fixed_settings: resumable fields that this particular run may not change.
        template: arrays with the names, shapes and dtypes of the training state.
        schedule: the learning rate schedule of `config`, to check runs of formats 1 and 2.

    Yields:
        The run, and its newest intact checkpoint if it has any.

    Raises:
        UserError: if the directory is locked, or holds another run or unrelated files.
    """
    assert config.workdir is not None
    with _lock_workdir(config.workdir) as (path, bucket):
        marker = read_marker(path)
        if marker.format_version > FORMAT_VERSION:
            raise UserError(f"{config.workdir} was written by a newer jaxsr; upgrade to resume it.")
        if marker.id:
            import_recovered_state(marker.id, path)
        checkpoints = CheckpointStore(path)
        saved_settings = _read_settings(checkpoints)
        needs_migration = saved_settings is None
        if checkpoints.list_steps():
            settings = _resolve_resumed_settings(
                path, marker, saved_settings, config, identity, fixed_settings, schedule
            )
        elif (path / RUN_MODEL_FILE).exists():
            raise UserError(
                f"{config.workdir} holds a trained model but no checkpoint to resume from. "
                + _NEW_WORKDIR_HINT
            )
        else:
            settings = RunSettings(create_run_id(), config, identity.compare(None).fingerprints)

        checkpoint = checkpoints.restore(template)
        if checkpoint is not None and needs_migration:
            keep_model(path, RUN_MODEL_FILE, checkpoint.step)
            checkpoints.write_settings(serialize_settings(settings))
        write_marker(path, settings.run_id)
        write_atomically(path / RUN_CONFIG_FILE, dump_config(config))
        if bucket is not None:  # A bucket that rejects writes is reported before step 1.
            bucket.upload_with_retries()
        yield RunDirectory(path, settings, bucket), checkpoint


def keep_model(run_directory: Path, file_name: str, step: int) -> str | None:
    """Pins the checkpoint of `step`, and copies a model file to a name that includes `step`.

    Args:
        run_directory: the local run directory.
        file_name: the name of a model file, such as "best.safetensors".
        step: the step at which that file was written.

    Returns:
        The name of the copy, or None if there is no such model file.
    """
    CheckpointStore(run_directory).pin(step)
    source = run_directory / file_name
    target = source.with_stem(f"{source.stem}-step-{step}")
    if not target.exists():
        if not source.exists():
            return None
        with open_atomic(target) as temp_path:
            shutil.copyfile(source, temp_path)
    return target.name


def _read_settings(checkpoints: CheckpointStore) -> RunSettings | None:
    """Returns the settings of the newest checkpoint whose copy is intact."""
    for serialized in checkpoints.read_settings():
        settings = parse_settings(serialized)
        if settings is not None:
            return settings
    return None


def _resolve_resumed_settings(
    path: Path,
    marker: RunMarker,
    saved_settings: RunSettings | None,
    config: Config,
    identity: RunIdentity,
    fixed_settings: Collection[str],
    schedule: optax.Schedule,
) -> RunSettings:
    """Returns the settings to resume the run in `path` with, or raises if it is another run."""
    is_legacy_run = saved_settings is None
    if saved_settings is None:
        if marker.format_version >= migrations.FIRST_FORMAT_WITH_SETTINGS:
            raise UserError(
                f"The settings in every checkpoint of {config.workdir} are damaged or were edited. "
                "Nothing was changed. To continue from its model, give this run as "
                "finetune.source in another workdir."
            )
        saved_settings = migrations.read_legacy_settings(path, marker)
    comparison = identity.compare(saved_settings.fingerprints)
    changes = list_forbidden_changes(
        saved_settings.config, config, fixed_settings, images_match=comparison.images_match
    )
    if is_legacy_run and not changes:
        changes = migrations.list_config_edits(path, config, schedule)
    changes += comparison.changes
    step = CheckpointStore(path).get_newest_step()
    if step > config.steps:
        changes.append(f"steps ({step} done -> {config.steps})")
    if changes:
        raise UserError(
            f"{config.workdir} holds a run with other settings: {', '.join(changes)}. "
            + _NEW_WORKDIR_HINT
        )
    return RunSettings(saved_settings.run_id, config, comparison.fingerprints)


@contextlib.contextmanager
def _lock_workdir(workdir: Path | str) -> Iterator[tuple[Path, Bucket | None]]:
    """Locks `workdir`, and yields its local path and its bucket, if it is a URL."""
    if isinstance(workdir, str):
        bucket = Bucket(workdir)
        _check_is_run_or_empty(workdir, bucket.list_entries())
        with bucket.open():
            yield bucket.local_copy.directory, bucket
        return
    _check_is_run_or_empty(workdir, [path.name for path in workdir.glob("*")])
    workdir.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(workdir / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another process is training in {workdir}.") from None
    with lock:
        for temp_path in workdir.glob(".*.partial"):  # Left by a process that was killed.
            temp_path.unlink()
        yield workdir, None


def _check_is_run_or_empty(workdir: Path | str, names: list[str]) -> None:
    """Raises a `UserError` if `names` includes visible files but no run marker."""
    if RUN_MARKER not in names and any(not name.startswith(".") for name in names):
        raise UserError(f"{workdir} holds other files. Choose a new or empty --workdir.")
