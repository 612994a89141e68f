"""A run directory in a bucket. The run works in a local copy, which is kept until it is synced."""

import collections
import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock
import fsspec
import tenacity

from jaxsr._utils.errors import UserError
from jaxsr._utils.files import RUN_MARKER
from jaxsr._utils.logging import get_logger
from jaxsr.runs.checkpoints import ARRAYS_DIRECTORY, CHECKPOINTS_DIRECTORY
from jaxsr.runs.lease import Lease
from jaxsr.runs.local_copy import LocalCopy
from jaxsr.runs.marker import parse_marker, read_marker
from jaxsr.runs.metric_writer import IMAGES_DIRECTORY, TENSORBOARD_DIRECTORY
from jaxsr.weights import RUN_MODEL_FILE

logger = get_logger(__name__)

LEASE_TIMEOUT_SECONDS = 20.0
"""A lease that has not been renewed for this long belongs to a dead process."""

_UPLOAD_ATTEMPTS = 6
_FIRST_RETRY_DELAY_SECONDS = 1.0
_LEASE_FILE = ".lease"
_INCOMPLETE_FLAG = ".uploading"
_UPLOAD_ONLY_PREFIXES = (f"{IMAGES_DIRECTORY}/", f"{TENSORBOARD_DIRECTORY}/", "wandb/")


class StorageError(UserError):
    """A failure of the object store or of the network, which may be transient."""


class Bucket:
    """Synchronizes a run in an object store with its local copy.

    Args:
        url: the run's URL, with any protocol that fsspec supports.

    Attributes:
        local_copy: the directory that the run reads and writes.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self.local_copy = LocalCopy(url)
        self._flagged_checkpoints: set[str] = set()
        with self._wrap_errors():
            self._file_system, root = fsspec.url_to_fs(url, use_listings_cache=False)
        self._root = root.rstrip("/")

    def list_entries(self) -> list[str]:
        """Returns the names at the top level of the run."""
        with self._wrap_errors():
            if not self._file_system.exists(self._root):
                return []
            paths = self._file_system.ls(self._root, detail=False)
        return [Path(path).name for path in paths if path.strip("/") != self._root.strip("/")]

    def list_uploaded_steps(self) -> list[int]:
        """Returns the steps of the checkpoints in the bucket, in ascending order."""
        return _list_steps(self.local_copy.uploaded)

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Locks the run, and brings the local copy and the bucket to the same state.

        On exit, the local copy is removed only if the bucket has all of it.
        """
        with self._lock():
            self._synchronize()
            try:
                yield
            finally:
                if not self.local_copy.list_pending_files():
                    self.local_copy.remove()

    def upload(self) -> None:
        """Uploads new and changed files, and then removes those that the local copy no longer has.

        A checkpoint is flagged as incomplete until it and the logs have arrived. The model file
        follows, so that the bucket never has one without a checkpoint.
        """
        files = self.local_copy.list_files()
        uploaded = self.local_copy.uploaded
        pending = {name for name in files if files[name] != uploaded.get(name)}
        # Other files, such as the flag of a pin, are also added to complete checkpoints.
        new_checkpoints = _group_by_checkpoint(
            name for name in pending if f"/{ARRAYS_DIRECTORY}/" in name
        )

        def upload_files(names: Iterable[str]) -> None:
            for name in names:
                self._write(name, (self.local_copy.directory / name).read_bytes())
                uploaded[name] = files[name]

        with self._wrap_errors():
            if not self._lease.is_held():
                raise UserError(f"Another process has taken over {self._url}.")
            for checkpoint in new_checkpoints:
                self._flagged_checkpoints.add(checkpoint)
                self._write(_get_flag_name(checkpoint), b"")
            upload_files(pending & {RUN_MARKER})
            upload_files(pending - {RUN_MARKER, RUN_MODEL_FILE})
            self._remove_flags(self._flagged_checkpoints.intersection(_group_by_checkpoint(files)))
            upload_files(pending & {RUN_MODEL_FILE})
            for name in uploaded.keys() - files.keys():
                self._remove([name])
                del uploaded[name]
            self._remove_flags(self._flagged_checkpoints)  # Pruned before they were complete.
        self.local_copy.write_manifest()

    def upload_with_retries(self) -> None:
        """Calls `upload`, and retries a `StorageError` with exponential backoff."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(StorageError),
            wait=tenacity.wait_exponential(_FIRST_RETRY_DELAY_SECONDS),
            stop=tenacity.stop_after_attempt(_UPLOAD_ATTEMPTS),
            before_sleep=_log_retry,
            reraise=True,
        )
        retrying(self.upload)

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        """Acquires the lease, and a lock on the local copy for when an outage expires the lease."""
        busy_error = UserError(f"Another process is training in {self._url}.")
        try:
            local_lock = filelock.FileLock(self.local_copy.lock_file).acquire(blocking=False)
        except filelock.Timeout:
            raise busy_error from None
        with local_lock:
            self._lease = Lease(
                self._file_system, self._get_path(_LEASE_FILE), LEASE_TIMEOUT_SECONDS
            )
            with self._wrap_errors():
                if not self._lease.acquire():
                    raise busy_error
            try:
                yield
            finally:
                self._lease.release()

    def _synchronize(self) -> None:
        """Uploads what an earlier process left in the local copy, or else downloads the run."""
        self.local_copy.read_manifest()
        with self._wrap_errors():
            remote_names = self._list_complete_files()
            should_upload = self._should_upload_local_copy(remote_names)
        if should_upload:
            logger.info(f"Uploading the local copy in {self.local_copy.directory} to {self._url}")
            self._record_uploaded_checkpoints(remote_names)
            self.upload_with_retries()
            return
        if self.local_copy.has_pending_weights():
            logger.warning(
                f"{self._url} holds a later state or another run than this host's local copy. "
                f"That copy was not uploaded, and is kept in {self.local_copy.archive()}"
            )
        self._download(remote_names)

    def _download(self, remote_names: list[str]) -> None:
        """Replaces the local copy with those of `remote_names` that resuming needs."""
        self.local_copy.remove()
        with self._wrap_errors(), self.local_copy.create() as directory:
            for name in remote_names:
                if not name.startswith(_UPLOAD_ONLY_PREFIXES):
                    (directory / name).parent.mkdir(parents=True, exist_ok=True)
                    self._file_system.get_file(self._get_path(name), str(directory / name))

    def _should_upload_local_copy(self, remote_names: list[str]) -> bool:
        """Returns whether the local copy has pending files of the bucket's run and is no older."""
        local_step = max(_list_steps(self.local_copy.list_files()), default=0)
        remote_step = max(_list_steps(remote_names), default=0)
        if local_step == 0 or local_step < remote_step or not self.local_copy.list_pending_files():
            return False
        if remote_step == 0:
            return RUN_MODEL_FILE not in remote_names and self.local_copy.has_pending_weights()
        remote_marker = parse_marker(self._file_system.cat_file(self._get_path(RUN_MARKER)))
        return remote_marker.id == read_marker(self.local_copy.directory).id

    def _record_uploaded_checkpoints(self, remote_names: list[str]) -> None:
        """Rebuilds the manifest from the bucket, which another host may have written to since."""
        files = self.local_copy.list_files()
        local_checkpoints = _group_by_checkpoint(files)
        self.local_copy.uploaded = {}
        for checkpoint, names in _group_by_checkpoint(remote_names).items():
            # Orbax gives its data files random names, so equal names mean the same save.
            is_same_save = names == local_checkpoints.get(checkpoint)
            for name in names:
                self.local_copy.uploaded[name] = files[name] if is_same_save else []

    def _list_complete_files(self) -> list[str]:
        """Removes checkpoints whose upload was interrupted, and returns the other visible files."""
        paths = self._file_system.find(self._root)
        names = [path[len(self._root) + 1 :] for path in paths if not path.endswith("/")]
        incomplete_names: set[str] = set()
        for checkpoint, checkpoint_names in _group_by_checkpoint(names).items():
            flag = _get_flag_name(checkpoint)
            if flag in checkpoint_names:
                self._remove([*checkpoint_names - {flag}, flag])
                incomplete_names |= checkpoint_names
        return [name for name in names if name not in incomplete_names and _is_run_file(name)]

    def _remove_flags(self, checkpoints: set[str]) -> None:
        self._remove(map(_get_flag_name, checkpoints))
        self._flagged_checkpoints = self._flagged_checkpoints - checkpoints

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # An earlier attempt removed it.
                self._file_system.rm_file(self._get_path(name))

    def _write(self, name: str, content: bytes) -> None:
        self._file_system.pipe_file(self._get_path(name), content)

    def _get_path(self, name: str) -> str:
        return f"{self._root}/{name}"

    @contextlib.contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # Each fsspec backend has its own exception types.
            message = f"Cannot use {self._url}: {str(error).rstrip('.')}."
            if self.local_copy.directory.exists():
                message += f" The run is kept in {self.local_copy.directory} until it is uploaded."
            raise StorageError(message) from error


def _group_by_checkpoint(names: Iterable[str]) -> dict[str, set[str]]:
    """Maps the name of each checkpoint directory to those of `names` that are inside it."""
    groups = collections.defaultdict(set)
    for name in names:
        if name.startswith(f"{CHECKPOINTS_DIRECTORY}/"):
            groups[name.split("/")[1]].add(name)
    return dict(groups)


def _list_steps(names: Iterable[str]) -> list[int]:
    return sorted(int(name) for name in _group_by_checkpoint(names) if name.isdecimal())


def _get_flag_name(checkpoint: str) -> str:
    return f"{CHECKPOINTS_DIRECTORY}/{checkpoint}/{_INCOMPLETE_FLAG}"


def _is_run_file(name: str) -> bool:
    """Returns whether the object `name` is not hidden and lies inside the run directory."""
    return not name.startswith((".", "/")) and ".." not in Path(name).parts


def _log_retry(state: tenacity.RetryCallState) -> None:
    assert state.outcome is not None
    error = state.outcome.exception()
    logger.warning(f"{error} The upload will be tried again in {state.upcoming_sleep:g} s.")
