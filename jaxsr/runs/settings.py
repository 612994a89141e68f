"""The settings that a checkpoint was trained with, and the check of a resumed run against them."""

import json
import uuid
import zlib
from collections.abc import Collection
from typing import Any, NamedTuple

from jaxsr.config.loading import load_config
from jaxsr.config.schema import Config, Role, find_fields_with_role, list_changed_settings
from jaxsr.runs.fingerprints import Fingerprints

RUN_CONFIG_FILE = "config.yaml"
"""A readable copy of the config. Resuming reads it only in run formats 1 and 2."""


class RunSettings(NamedTuple):
    """All that identifies a run. Each checkpoint holds a copy, with a checksum."""

    run_id: str
    config: Config
    fingerprints: Fingerprints


def create_run_id() -> str:
    """Returns a random identifier of 12 hexadecimal digits."""
    return uuid.uuid4().hex[:12]


def serialize_settings(settings: RunSettings) -> bytes:
    """Serializes `settings` as JSON, with a checksum."""
    content = {
        "id": settings.run_id,
        "config": settings.config.model_dump(mode="json"),
        "fingerprints": settings.fingerprints,
    }
    return json.dumps({"checksum": _compute_checksum(content), "content": content}).encode()


def parse_settings(serialized: bytes) -> RunSettings | None:
    """Reverses `serialize_settings`. Returns None if `serialized` is damaged or was edited."""
    try:
        document = json.loads(serialized)
        content = document["content"]
        is_intact = document["checksum"] == _compute_checksum(content)
    except (KeyError, TypeError, ValueError):
        return None
    if not is_intact:
        return None
    return RunSettings(content["id"], load_config(content["config"]), content["fingerprints"])


def list_forbidden_changes(
    saved: Config, requested: Config, fixed_settings: Collection[str], *, images_match: bool
) -> list[str]:
    """Lists the differences between two configs that prevent resuming.

    Args:
        saved: the config that the run was trained with.
        requested: the config to resume with.
        fixed_settings: resumable fields that this particular run may not change.
        images_match: whether the training images were compared by content and are equal.

    Returns:
        A string for each such difference, such as "seed (0 -> 1)".
    """
    changeable_fields = find_fields_with_role(Role.RESUMABLE).difference(fixed_settings)
    if images_match:
        changeable_fields |= find_fields_with_role(Role.FINGERPRINTED)
    return list_changed_settings(
        saved.model_dump(mode="json"), requested.model_dump(mode="json"), ignore=changeable_fields
    )


def _compute_checksum(content: Any) -> int:
    return zlib.crc32(json.dumps(content).encode())
