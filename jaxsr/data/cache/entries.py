"""The file format of one decoded image: a `.npy` file, then a line of JSON metadata."""

import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxsr._utils.files import open_atomic
from jaxsr.data.digests import compute_pixel_digest

_MAX_METADATA_BYTES = 2**15


class EntryMetadata(NamedTuple):
    """Describes the pixels of a cache entry.

    Attributes:
        offset: the byte at which the pixels start.
        digest: `compute_pixel_digest` of the pixels.
        origin: the absolute path of the local file that the entry depends on, if there is one.
        origin_version: `get_file_version` of `origin` before it was decoded.
    """

    shape: list[int]
    dtype: str
    offset: int
    digest: str
    origin: str | None
    origin_version: str | None

    def is_orphan(self) -> bool:
        """Returns whether `origin` was deleted or modified after the entry was written."""
        if self.origin is None:
            return False
        try:
            return get_file_version(Path(self.origin)) != self.origin_version
        except OSError:
            return True


def get_file_version(path: Path) -> str:
    """Returns a string that changes whenever the file is written or replaced."""
    status = path.stat()
    # Archivers restore the mtime, but cannot set the ctime. Hosts that share a cache may each
    # have their own file at `path`, which the inode distinguishes.
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}-{status.st_ino}"


def write_entry(
    entry: Path, pixels: np.ndarray, origin: Path | None, origin_version: str | None
) -> EntryMetadata:
    """Creates or replaces `entry` atomically, and returns its metadata."""
    pixels = np.ascontiguousarray(pixels)
    with open_atomic(entry) as temp_path, temp_path.open("wb") as file:
        np.save(file, pixels)
        metadata = EntryMetadata(
            shape=list(pixels.shape),
            dtype=pixels.dtype.name,
            offset=file.tell() - pixels.nbytes,
            digest=compute_pixel_digest(pixels),
            origin=str(origin) if origin else None,
            origin_version=origin_version,
        )
        file.write(b"\n" + json.dumps(metadata._asdict()).encode())
    return metadata


def read_entry_metadata(entry: Path) -> EntryMetadata | None:
    """Returns the metadata of `entry`, or None if it is missing, truncated or in another format."""
    try:
        with entry.open("rb", buffering=0) as file:
            byte_count = file.seek(0, os.SEEK_END)
            file.seek(max(byte_count - _MAX_METADATA_BYTES, 0))
            last_line = file.read().rpartition(b"\n")[2]
        return EntryMetadata(**json.loads(last_line.decode("ascii")))
    except (OSError, ValueError, TypeError):
        return None
