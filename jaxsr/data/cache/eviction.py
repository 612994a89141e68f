"""Deletes decoded images that no process uses: orphans first, then the least recently used."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from pydantic import ByteSize, TypeAdapter, ValidationError

from jaxsr._utils.errors import UserError
from jaxsr.data.cache.entries import read_entry_metadata
from jaxsr.data.cache.leases import lock_leased_entries

DECODED_DIRECTORY = "decoded"
TFDS_DIRECTORY = "tfds-1"
_LIMIT_VARIABLE = "JAXSR_CACHE_LIMIT"
_DEFAULT_LIMIT = "30GB"
# A file without metadata may still be in use by a process that takes no lease. Access times are
# updated about once a day.
_MAX_UNKNOWN_FILE_IDLE_SECONDS = 2 * 24 * 3600
_MAX_ALWAYS_SCANNED_FILES = 500
_MAX_SCANNED_FILES_PER_REQUEST = 100

_requests_until_scan: dict[Path, int] = {}


def evict_unused_entries(root: Path, request_count: int) -> None:
    """Deletes unleased orphans, then the oldest unleased entries beyond the size limit.

    Args:
        root: the cache directory.
        request_count: how many images the caller is opening. The scans of a large cache are
            amortized over the requests, so that opening images one by one takes linear time.
    """
    _requests_until_scan[root] = _requests_until_scan.get(root, 0) - request_count
    if _requests_until_scan[root] > 0:
        return
    max_bytes = min(_get_size_limit(), shutil.disk_usage(root).free)
    with lock_leased_entries(root) as leased_entries:
        files = list(iterate_cache_files(root))
        newest_first = sorted(files, key=lambda file: file[1].st_mtime_ns, reverse=True)
        retained_bytes = 0
        for path, status in newest_first:
            if path in leased_entries:
                continue
            if _is_orphan(path, status):
                path.unlink(missing_ok=True)
                continue
            retained_bytes += status.st_size
            if retained_bytes > max_bytes and path.suffix == ".npy":
                path.unlink(missing_ok=True)
        _delete_empty_directories(root, leased_entries)
    excess_file_count = len(files) - _MAX_ALWAYS_SCANNED_FILES
    _requests_until_scan[root] = excess_file_count // _MAX_SCANNED_FILES_PER_REQUEST


def clear_unused_entries(root: Path) -> None:
    """Deletes every decoded image in the cache at `root` that no live process has leased."""
    with lock_leased_entries(root) as leased_entries:
        leased_directories = {entry.parent for entry in leased_entries}
        for path, _ in list(iterate_cache_files(root)):
            is_being_written = path.suffix == ".partial" and path.parent in leased_directories
            if path not in leased_entries and not is_being_written:
                path.unlink(missing_ok=True)
        _delete_empty_directories(root, leased_entries)


def iterate_cache_files(root: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Yields the path and the status of each file that decoding has written under `root`."""
    for directory in _iterate_entry_directories(root):
        for path in directory.iterdir():
            if path.suffix in (".npy", ".partial", ".checked"):
                with contextlib.suppress(FileNotFoundError):  # Its writer has renamed it.
                    yield path, path.stat()


def _iterate_entry_directories(root: Path) -> Iterator[Path]:
    """Matches only directories named by a digest: `data.cache` may also hold the user's files."""
    for name in (DECODED_DIRECTORY, TFDS_DIRECTORY):
        yield from filter(Path.is_dir, (root / name).glob("[0-9a-f]" * 32))


def _get_size_limit() -> int:
    text = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT
    try:
        return TypeAdapter(ByteSize).validate_python(text)
    except ValidationError:
        raise UserError(f"{_LIMIT_VARIABLE}={text} is not a size such as 100GB.") from None


def _is_orphan(path: Path, status: os.stat_result) -> bool:
    """Returns whether the source of `path` has changed or, if unknown, `path` has been idle."""
    if path.suffix == ".npy":
        metadata = read_entry_metadata(path)
        if metadata is not None:
            return metadata.is_orphan()
        with contextlib.suppress(OSError):  # The read above does not count as a use.
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    idle_seconds = time.time() - max(status.st_atime, status.st_mtime)
    return idle_seconds > _MAX_UNKNOWN_FILE_IDLE_SECONDS


def _delete_empty_directories(root: Path, leased_entries: set[Path]) -> None:
    leased_directories = {entry.parent for entry in leased_entries}
    for directory in set(_iterate_entry_directories(root)) - leased_directories:
        with contextlib.suppress(OSError):  # It is not empty.
            directory.rmdir()
