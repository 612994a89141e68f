"""The record of how each file in an output directory was made."""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxsr._utils.errors import UserError

MANIFEST_NAME = ".jaxsr-outputs.jsonl"

_OVERWRITE_HINT = "Choose another output, or pass --overwrite instead of --resume."


class Entry(NamedTuple):
    """One line of a manifest. The last line for an output supersedes the earlier ones.

    Attributes:
        output, input: paths relative to the manifest's directory.
        command: "upscale" or "degrade".
        settings: everything besides the input that determines the output.
        input_digest: the SHA-256 of the input file, or None until the output is written.
    """

    output: str
    input: str
    command: str
    settings: dict[str, Any]
    input_digest: str | None


class Manifest:
    """Records the outputs of one command in `directory`. Threads and processes may share it."""

    def __init__(self, directory: Path, command: str, settings: Mapping[str, Any]) -> None:
        self._directory = directory
        self._resolved_directory = directory.resolve()
        self._command = command
        self._settings = json.loads(json.dumps(settings, default=str))  # Equal to a stored entry's.

    def find_current_outputs(self, plan: Mapping[Path, Path]) -> set[Path]:
        """Returns the outputs that were written with these settings from their present inputs.

        Args:
            plan: the input path for each output path.

        Raises:
            UserError: an existing output has other or unknown settings, or another input file.
        """
        entries = read_entries(self._directory)
        current_outputs = set()
        for output_path, input_path in plan.items():
            if not output_path.exists():
                continue
            entry = entries.get(self._get_output_name(output_path))
            if entry is None:
                raise UserError(
                    f"{output_path} exists, but there is no record of the settings that wrote it. "
                    "If they are the same, add --adopt to keep it. Otherwise, choose another "
                    "output or pass --overwrite instead of --resume."
                )
            if entry.command != self._command:
                raise UserError(
                    f"{output_path} was written by `jaxsr {entry.command}`. {_OVERWRITE_HINT}"
                )
            if self._is_current(output_path, input_path, entry):
                current_outputs.add(output_path)
        return current_outputs

    def adopt_outputs(self, plan: Mapping[Path, Path]) -> None:
        """Records each existing output that has no entry as written with these settings."""
        entries = read_entries(self._directory)
        for output_path, input_path in plan.items():
            if output_path.exists() and self._get_output_name(output_path) not in entries:
                self.record_written(output_path, input_path)

    def record_pending(self, plan: Mapping[Path, Path]) -> None:
        """Records that the outputs of `plan` are about to be written."""
        entries = [
            self._create_entry(output_path, input_path, input_digest=None)
            for output_path, input_path in plan.items()
        ]
        self._append(entries)

    def record_written(self, output_path: Path, input_path: Path) -> None:
        """Records that `output_path` is complete."""
        self._append([self._create_entry(output_path, input_path, _hash_file(input_path))])

    def _is_current(self, output_path: Path, input_path: Path, entry: Entry) -> bool:
        """Whether an existing output is up to date. Raises unless it is safe to write it again."""
        # Without a digest, an interrupted command was about to replace the output.
        if entry.input_digest is not None:
            self._check_settings(output_path, entry)
            if entry.input_digest == _hash_file(input_path):
                return True
        if entry.input != self._get_input_name(input_path):
            recorded_input = os.path.normpath(self._resolved_directory / entry.input)
            raise UserError(
                f"{output_path} is the output for {recorded_input}, not for {input_path}. "
                f"{_OVERWRITE_HINT}"
            )
        return False

    def _check_settings(self, output_path: Path, entry: Entry) -> None:
        changes = [
            f"{name}={entry.settings.get(name)} (now {self._settings.get(name)})"
            for name in entry.settings | self._settings
            if entry.settings.get(name) != self._settings.get(name)
        ]
        if changes:
            raise UserError(
                f"{output_path} was written with {', '.join(changes)}. {_OVERWRITE_HINT}"
            )

    def _get_output_name(self, output_path: Path) -> str:
        return output_path.relative_to(self._directory).as_posix()

    def _get_input_name(self, input_path: Path) -> str:
        path = input_path.parent.resolve() / input_path.name
        with contextlib.suppress(ValueError):  # On Windows, it may be on another drive.
            path = Path(os.path.relpath(path, self._resolved_directory))
        return path.as_posix()

    def _create_entry(self, output_path: Path, input_path: Path, input_digest: str | None) -> Entry:
        output_name = self._get_output_name(output_path)
        input_name = self._get_input_name(input_path)
        return Entry(output_name, input_name, self._command, self._settings, input_digest)

    def _append(self, entries: list[Entry]) -> None:
        if not entries:
            return
        # The leading newline ends a line that a killed process left incomplete.
        text = "".join(f"\n{json.dumps(entry._asdict())}" for entry in entries)
        self._directory.mkdir(parents=True, exist_ok=True)
        with (self._directory / MANIFEST_NAME).open("ab") as file:
            file.write(text.encode())


def read_entries(directory: Path) -> dict[str, Entry]:
    """Returns the entry for each output name in the manifest of `directory`, if it has one."""
    entries = {}
    with contextlib.suppress(FileNotFoundError), (directory / MANIFEST_NAME).open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, TypeError):  # The line is empty or incomplete.
                entry = Entry(**json.loads(line))
                entries[entry.output] = entry
    return entries


def _hash_file(path: Path) -> str:
    """Returns the digest of `path`, or an empty string if it cannot be read."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return ""
