"""The local copy of a run in a bucket, and the record of which of its files are uploaded."""

import contextlib
import json
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from jaxsr._utils.files import get_cache_directory, hash_text, write_atomically
from jaxsr.runs.checkpoints import CHECKPOINTS_DIRECTORY

FileVersions = dict[str, list[int]]
"""The size and modification time of each file, by its path in the run directory."""

_MANIFEST_FILE = ".uploaded.json"


class LocalCopy:
    """The working directory, in jaxsr's cache, of the run at `url`.

    Attributes:
        directory: the local run directory, which is created and removed atomically.
        lock_file: excludes other processes on this machine from `directory`.
        uploaded: the version of each file that the bucket holds.
    """

    def __init__(self, url: str) -> None:
        self.directory = get_cache_directory(None, "runs") / hash_text(url)
        self.lock_file = self.directory.with_suffix(".lock")
        self.uploaded: FileVersions = {}
        self._temp_directory = self.directory.with_suffix(".partial")

    def list_files(self) -> FileVersions:
        """Returns the current version of every file, except hidden and incomplete ones."""
        return _list_files(self.directory)

    def list_pending_files(self) -> list[str]:
        """Returns the files whose current version is not in the bucket."""
        files = self.list_files()
        return [name for name in files if files[name] != self.uploaded.get(name)]

    def has_pending_weights(self) -> bool:
        """Returns whether a checkpoint or a model file has not been uploaded."""
        return any(
            name.startswith(f"{CHECKPOINTS_DIRECTORY}/") or name.endswith(".safetensors")
            for name in self.list_pending_files()
        )

    def read_manifest(self) -> None:
        """Loads `uploaded` from the manifest. Without a manifest, every file is pending."""
        try:
            self.uploaded = json.loads((self.directory / _MANIFEST_FILE).read_bytes())
        except (FileNotFoundError, ValueError):
            self.uploaded = {}

    def write_manifest(self) -> None:
        """Stores `uploaded` for the next process."""
        # A stale manifest only repeats uploads, so a full disk must not fail one that succeeded.
        with contextlib.suppress(OSError):
            _write_manifest(self.directory, self.uploaded)

    @contextlib.contextmanager
    def create(self) -> Iterator[Path]:
        """Yields an empty directory to download into, which then becomes `directory`."""
        shutil.rmtree(self._temp_directory, ignore_errors=True)
        self._temp_directory.mkdir()
        yield self._temp_directory
        self.uploaded = _list_files(self._temp_directory)
        _write_manifest(self._temp_directory, self.uploaded)
        self._temp_directory.rename(self.directory)

    def remove(self) -> None:
        """Removes `directory`, if it exists."""
        shutil.rmtree(self._temp_directory, ignore_errors=True)
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.directory.rename(self._temp_directory), ignore_errors=True)

    def archive(self) -> Path:
        """Renames the directory, so that no later run changes it, and returns the new path."""
        return self.directory.rename(self.directory.with_suffix(f".kept-{uuid.uuid4().hex[:8]}"))


def _list_files(directory: Path) -> FileVersions:
    versions = {}
    for path in directory.rglob("[!.]*"):
        name = path.relative_to(directory).as_posix()
        with contextlib.suppress(FileNotFoundError):  # Loggers remove their temporary files.
            if path.is_file() and not path.is_symlink() and ".partial/" not in name:
                file_stat = path.stat()
                versions[name] = [file_stat.st_size, file_stat.st_mtime_ns]
    return versions


def _write_manifest(directory: Path, uploaded: FileVersions) -> None:
    write_atomically(directory / _MANIFEST_FILE, json.dumps(uploaded).encode())
