"""Records which cache entries are in use, so that no process evicts them.

Each process holds a lock on `leases/ID.lock` and lists its entries in `leases/ID.*.json`. The
operating system releases the lock when the process ends, which invalidates those lists.
"""

import contextlib
import json
import uuid
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from jaxsr._utils.files import get_cache_directory, write_atomically

_process_locks: dict[Path, filelock.BaseFileLock] = {}


class Lease:
    """Protects `entries` in the cache at `root` until this object is garbage-collected."""

    def __init__(self, root: Path, entries: Iterable[Path]) -> None:
        names = [_get_entry_name(entry) for entry in entries]
        with _lock_leases(root) as directory:
            lock_path = _acquire_process_lock(directory)
            list_path = lock_path.with_suffix(f".{uuid.uuid4().hex}.json")
            write_atomically(list_path, json.dumps(names).encode())
        weakref.finalize(self, list_path.unlink, missing_ok=True)


@contextlib.contextmanager
def lock_leased_entries(root: Path) -> Iterator[set[Path]]:
    """Yields the entries that live processes have leased. New leases wait until the block ends."""
    with _lock_leases(root) as directory:
        for lock_path in directory.glob("*.lock"):
            _delete_leases_if_unlocked(lock_path)
        entries: set[Path] = set()
        for list_path in directory.glob("*.json"):
            with contextlib.suppress(FileNotFoundError):  # The lease has just been released.
                entries.update(root / name for name in json.loads(list_path.read_bytes()))
        yield entries


def _get_entry_name(entry: Path) -> str:
    """Returns the path relative to the cache root, which hosts may mount at different paths."""
    return "/".join(entry.parts[-3:])


@contextlib.contextmanager
def _lock_leases(root: Path) -> Iterator[Path]:
    directory = get_cache_directory(root, "leases")
    with filelock.FileLock(directory / "mutex"):
        yield directory


def _acquire_process_lock(directory: Path) -> Path:
    lock = _process_locks.get(directory)
    if lock is None or not Path(lock.lock_file).exists():
        lock = filelock.FileLock(directory / f"{uuid.uuid4().hex}.lock", thread_local=False)
        lock.acquire()
        _process_locks[directory] = lock
    return Path(lock.lock_file)


def _delete_leases_if_unlocked(lock_path: Path) -> None:
    own_lock = _process_locks.get(lock_path.parent)
    if own_lock is not None and Path(own_lock.lock_file) == lock_path:
        return
    with contextlib.suppress(filelock.Timeout):
        with filelock.FileLock(lock_path, blocking=False):
            for list_path in lock_path.parent.glob(f"{lock_path.stem}.*.json"):
                list_path.unlink(missing_ok=True)
        lock_path.unlink(missing_ok=True)
