"""The file that identifies a run directory and states its format."""

from pathlib import Path
from typing import Any

import pydantic

from jaxsr._utils.files import RUN_MARKER, write_atomically

FORMAT_VERSION = 3


class RunMarker(pydantic.BaseModel):
    """The content of the marker. A missing or damaged marker has the default values.

    Attributes:
        format_version: the version of the run directory's layout.
        id: the run's identifier.
        given: the fingerprints, which formats 1 and 2 store here.
    """

    format_version: int = 0
    id: str | None = None
    given: dict[str, Any] = {}


def parse_marker(content: bytes) -> RunMarker:
    """Parses the JSON `content` of a marker file."""
    try:
        return RunMarker.model_validate_json(content)
    except pydantic.ValidationError:
        return RunMarker()


def read_marker(run_directory: Path) -> RunMarker:
    """Reads the marker of `run_directory`."""
    path = run_directory / RUN_MARKER
    if not path.exists():
        return RunMarker()
    return parse_marker(path.read_bytes())


def write_marker(run_directory: Path, run_id: str) -> None:
    """Writes a marker of the current format to `run_directory`."""
    marker = RunMarker(format_version=FORMAT_VERSION, id=run_id)
    write_atomically(run_directory / RUN_MARKER, marker.model_dump_json(exclude={"given"}).encode())
