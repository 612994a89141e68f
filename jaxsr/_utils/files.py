"""Cache directories and atomic file writes."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

import platformdirs

RUN_MARKER = "jaxsr-run.json"
"""The name of the file that identifies a run directory."""


def get_cache_root(cache: Path | None) -> Path:
    """Returns `cache`, else `$JAXSR_CACHE`, else the platform's cache directory for jaxsr."""
    root = cache or os.environ.get("JAXSR_CACHE") or platformdirs.user_cache_dir("jaxsr")
    return Path(root).expanduser().absolute()


def get_cache_directory(cache: Path | None, name: str) -> Path:
    """Creates and returns the subdirectory `name` of `get_cache_root(cache)`."""
    directory = get_cache_root(cache) / name
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # The images may be private.
    return directory


def hash_text(text: str | Path) -> str:
    """Returns the first 32 hexadecimal digits of the SHA-256 of `text`, for use as a file name."""
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


def write_atomically(path: Path, content: bytes) -> None:
    """Creates or replaces the file `path`, and creates any missing parent directories."""
    with open_atomic(path) as temp_path:
        temp_path.write_bytes(content)


@contextlib.contextmanager
def open_atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary path, and renames it to `path` if the block raises no exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temp_path
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)
