"""Finds image files."""

import os
from collections.abc import Iterator
from pathlib import Path

from jaxsr._utils.errors import UserError
from jaxsr._utils.files import RUN_MARKER
from jaxsr.media.formats import IMAGE_FORMATS, UNSUPPORTED_IMAGE_SUFFIXES
from jaxsr.media.image_lists import is_image_list, read_image_list


def find_images(source: str | os.PathLike[str]) -> list[Path]:
    """Lists image files in a deterministic order.

    Args:
        source: a directory, one image file, or a text file that lists those. In a directory and its
            subdirectories, hidden entries and run directories are skipped.

    Returns:
        At least one path, without duplicates.

    Raises:
        UserError: `source` does not exist, or contains no image.
    """
    source = Path(source)
    if not is_image_list(source):
        return _expand_path(source)
    paths = []
    for listed_path in read_image_list(source):
        paths += _expand_path(listed_path)
    return list(dict.fromkeys(paths))


def find_unsupported_images(directory: Path) -> list[Path]:
    """Lists the images under `directory` that `find_images` skips because of their format."""
    paths = _iterate_files(directory)
    return [path for path in paths if path.suffix.lower() in UNSUPPORTED_IMAGE_SUFFIXES]


def _expand_path(source: Path) -> list[Path]:
    """Returns `source` if it is a file, or else the images under it."""
    if source.is_file():
        return [source]
    if not source.is_dir():
        raise UserError(f"There is no file or directory at {source}.")
    paths = [path for path in _iterate_files(source) if path.suffix.lower() in IMAGE_FORMATS]
    if not paths:
        raise UserError(f"There are no images in {source} (looked for {', '.join(IMAGE_FORMATS)}).")
    return paths


def _iterate_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yields files recursively in sorted order. `ancestors` breaks cycles of symbolic links."""
    ancestors = ancestors | {directory.resolve()}
    for path in sorted(directory.iterdir()):
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in ancestors and not (path / RUN_MARKER).exists():
            yield from _iterate_files(path, ancestors)
