"""Reads text files that list images, one path on each line."""

import os
from pathlib import Path

import charset_normalizer

from jaxsr._utils.errors import UserError, escape_text

_LIST_SUFFIXES = (".txt", ".lst", ".list", ".flist")


def is_image_list(path: Path) -> bool:
    """Returns whether `path` is a file whose extension marks it as a list of paths."""
    return path.suffix.lower() in _LIST_SUFFIXES and path.is_file()


def read_image_list(list_path: Path) -> list[Path]:
    """Returns the listed files and directories, in order. Skips blank lines and `#` comments.

    A relative path starts at the list's directory or, if it is not there, at the working directory.

    Raises:
        UserError: if the list is empty, or a listed path does not exist.
    """
    decoded = charset_normalizer.from_path(list_path).best()
    if decoded is None:
        raise UserError(f"{list_path} is not a text file of image paths.")
    paths = []
    missing_lines = []
    for line_number, line in enumerate(str(decoded).splitlines(), 1):
        name = line.strip()
        if not name or name.startswith("#"):
            continue
        path = _resolve_listed_path(name, list_path.parent)
        if path is None:
            missing_lines.append(f"line {line_number}, '{escape_text(name)}'")
        else:
            paths.append(path)
    if missing_lines:
        raise UserError(
            f"{list_path} lists {len(missing_lines)} path(s) that exist neither in "
            f"{list_path.parent.absolute()} nor in the working directory; the first is on "
            f"{missing_lines[0]}. Write one path on each line."
        )
    if not paths:
        raise UserError(f"{list_path} lists no images. Write one path on each line.")
    return paths


def _resolve_listed_path(name: str, list_directory: Path) -> Path | None:
    """Returns the existing path that `name` denotes, or None."""
    name = os.fsdecode(name.encode())  # File names are UTF-8 even under an ASCII locale.
    # Windows quotes a copied path and separates its parts with backslashes.
    posix_name = name.strip('"').replace("\\", "/")
    for candidate in (name, posix_name):
        for directory in (list_directory, Path.cwd()):
            path = directory / os.path.expanduser(candidate)  # noqa: PTH111 - it never raises
            if candidate and os.path.lexists(path):
                return path
    return None
