"""Parsing and serializing the config fields that specify images, such as `data.train`."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, SerializationInfo

from jaxsr.data import tfds
from jaxsr.data.named_datasets import DATASET_NAMES

PYTHON_SOURCE_PREFIX = "python:"
"""In a saved config, the prefix of the placeholder for a sequence that was passed from Python."""


@dataclasses.dataclass(frozen=True)
class ImageSources:
    """The parsed value of a field such as `data.train`.

    Attributes:
        entries: absolute paths, glob patterns and dataset names, or a single sequence of images.
    """

    entries: tuple[Any, ...]

    @property
    def name(self) -> str:
        """A short label for the first entry, which is valid as a directory name."""
        first_entry = self.entries[0]
        if not isinstance(first_entry, str):
            return "arrays"
        path_before_wildcard = first_entry.split("*")[0].removeprefix(tfds.PREFIX)
        return Path(path_before_wildcard).name.replace(":", "-")

    def format_entries(self) -> list[str]:
        """Returns each entry as a string, with a placeholder for a sequence of images."""
        return [_format_entry(entry) for entry in self.entries]

    def __str__(self) -> str:
        return ", ".join(self.format_entries())


class _OpaqueSequence:
    """Wraps a user's sequence, so that Pydantic neither copies nor converts it in a dump."""

    def __init__(self, items: Any) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Any:
        return self._items[index]


def _format_entry(entry: Any) -> str:
    if isinstance(entry, str):
        return entry
    return f"{PYTHON_SOURCE_PREFIX}{len(entry)} items"


def _parse_sources(value: Any) -> ImageSources:
    """Parses a path or name, a list or comma-separated string of those, or a sequence of images."""
    if isinstance(value, ImageSources):
        return value
    if isinstance(value, str) and not Path(value).expanduser().exists():
        value = value.split(",")
    if _is_path_or_name(value):
        value = [value]
    if isinstance(value, list | tuple) and value and all(map(_is_path_or_name, value)):
        return ImageSources(tuple(_resolve_entry(entry) for entry in value))
    is_indexable = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    if not is_indexable or isinstance(value, Mapping) or len(value) == 0:
        raise ValueError("give a directory, a name, a list of those, or a sequence of images")
    return ImageSources((value,))


def _is_path_or_name(value: Any) -> bool:
    """Accepts integers too, since YAML parses a directory name such as `2024` as one."""
    return isinstance(value, str | os.PathLike) or type(value) is int


def _resolve_entry(entry: Any) -> str:
    """Returns a dataset name unchanged, and a path as an absolute one."""
    text = str(entry)
    if not text:
        raise ValueError("a directory name is empty")
    is_dataset_name = text.lower() in DATASET_NAMES and not Path(text).exists()
    if is_dataset_name or text.startswith((tfds.PREFIX, PYTHON_SOURCE_PREFIX)):
        return text
    return str(Path(text).expanduser().resolve())


def _serialize_sources(sources: ImageSources, info: SerializationInfo) -> Any:
    """Returns a value that `_parse_sources` accepts. A single entry is not wrapped in a list."""
    entries = list(sources.entries)
    if info.mode == "json":
        entries = sources.format_entries()
    if len(entries) != 1:
        return entries
    entry = entries[0]
    if not isinstance(entry, str):
        return _OpaqueSequence(entry)
    if "," in entry:  # Outside a list, it would be split at the comma.
        return entries
    return entry


ImageSourcesField = Annotated[
    ImageSources, PlainValidator(_parse_sources), PlainSerializer(_serialize_sources)
]
