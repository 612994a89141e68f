"""Decodes images once and stores them on disk, so that a dataset need not fit in memory."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from jaxsr._utils.errors import UserError, prefix_errors
from jaxsr._utils.files import get_cache_directory, hash_text
from jaxsr.data.cache.entries import (
    EntryMetadata,
    get_file_version,
    read_entry_metadata,
    write_entry,
)
from jaxsr.data.cache.eviction import DECODED_DIRECTORY, evict_unused_entries
from jaxsr.data.cache.leases import Lease
from jaxsr.data.digests import compute_pixel_digest
from jaxsr.media.images import read_pixels


@dataclass(frozen=True, slots=True)
class CachedImage:
    """A `StoredImage` in the cache. Its entry is not evicted while this object exists.

    Attributes:
        source: the image's file, or its name in a TFDS dataset.
        entry: the cache file.
        shape: (H, W, 1) or (H, W, 3).
        dtype: uint8 or uint16.
        offset: the byte of `entry` at which the pixels start.
        digest: the hash of the pixels.
        lease: protects `entry` from eviction.
    """

    source: Path | str
    entry: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int
    digest: str
    lease: Lease = field(compare=False, repr=False)

    def read_pixels(self) -> np.ndarray:
        """Returns the memory-mapped pixels, so that only the accessed rows are read from disk."""
        try:
            mapped = np.memmap(str(self.entry), self.dtype, "r", self.offset, self.shape)
        except (OSError, ValueError):  # Another program has deleted or truncated the entry.
            with prefix_errors(
                f"The cache entry of {self.source} is unreadable and cannot be rebuilt"
            ):
                return self._rebuild_entry()
        return np.asarray(mapped)

    def _rebuild_entry(self) -> np.ndarray:
        if not isinstance(self.source, Path):
            raise UserError("TFDS images are only decoded at start-up. Run the command again.")
        pixels = read_pixels(self.source)
        has_same_type = (pixels.shape, pixels.dtype) == (self.shape, self.dtype)
        if not has_same_type or compute_pixel_digest(pixels) != self.digest:
            raise UserError("the image has changed since it was opened.")
        get_cache_directory(self.entry.parents[2], DECODED_DIRECTORY)  # Recreates it as private.
        write_entry(self.entry, pixels, self.source.resolve(), self.entry.stem)
        return pixels


def cache_images(
    paths: Sequence[str | os.PathLike[str]], cache: Path | None = None
) -> list[CachedImage]:
    """Decodes the files that are new or have changed, and evicts unused entries.

    Args:
        paths: image files.
        cache: the cache directory. By default `$JAXSR_CACHE`, or else the platform's.

    Returns:
        One image for each path, in order.

    Raises:
        UserError: one error that names every unreadable file.
    """
    directory = get_cache_directory(cache, DECODED_DIRECTORY)
    sources = [Path(path) for path in paths]
    entries = {}
    errors = {}
    for source in sources:
        try:
            entries[source] = _get_entry_path(directory, source)
        except UserError as error:
            errors[source] = str(error)
    lease = lease_entries(directory.parent, list(entries.values()))
    images = {source: open_entry(source, entry, lease) for source, entry in entries.items()}

    def decode_file(source: Path) -> None:
        try:
            pixels = read_pixels(source)
        except UserError as error:
            errors[source] = str(error)
            return
        entry = entries[source]
        metadata = write_entry(entry, pixels, source.resolve(), entry.stem)
        images[source] = _create_image(source, entry, metadata, lease)

    cache_misses = [source for source, image in images.items() if image is None]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(decode_file, cache_misses)
        list(tqdm(results, "Decoding", len(cache_misses), leave=False, unit="file", delay=1))
    if errors:
        raise UserError("\n".join(errors[source] for source in sources if source in errors))
    ordered_images = [images[source] for source in sources]
    return [image for image in ordered_images if image is not None]


def lease_entries(root: Path, entries: Sequence[Path]) -> Lease:
    """Leases `entries`, which need not exist yet, and then evicts unused ones from `root`."""
    lease = Lease(root, entries)
    evict_unused_entries(root, len(entries))
    return lease


def open_entry(source: Path | str, entry: Path, lease: Lease) -> CachedImage | None:
    """Returns the image in `entry` and marks it as recently used, or None on a cache miss."""
    metadata = read_entry_metadata(entry)
    if metadata is None:
        return None
    os.utime(entry)
    return _create_image(source, entry, metadata, lease)


def _get_entry_path(directory: Path, source: Path) -> Path:
    """Returns the entry under `directory` for the current version of the file `source`."""
    try:
        version = get_file_version(source)
    except OSError as error:
        cause = "it is a broken link" if source.is_symlink() else error.strerror
        raise UserError(f"Cannot read {source}: {cause}.") from None
    return directory / hash_text(os.path.realpath(source)) / f"{version}.npy"


def _create_image(
    source: Path | str, entry: Path, metadata: EntryMetadata, lease: Lease
) -> CachedImage:
    shape = tuple(metadata.shape)
    dtype = np.dtype(metadata.dtype)
    return CachedImage(source, entry, shape, dtype, metadata.offset, metadata.digest, lease)
