"""The model file: safetensors, with the settings, a format version and a checksum as metadata."""

import json
import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import safetensors.numpy
from flax import nnx

from jaxsr._utils.errors import UserError
from jaxsr._utils.files import write_atomically
from jaxsr.models import Model
from jaxsr.models.registry import get_model_config
from jaxsr.weights.checkpoint import SETTINGS_KEY, Checkpoint, compute_checksum
from jaxsr.weights.torch.converter import StateDict
from jaxsr.weights.variables import (
    ModuleT,
    get_arrays,
    get_random_state,
    load_state_dict,
    set_random_state,
)

FORMAT_VERSION = 1


def save(
    model: Model | nnx.Module, path: str | os.PathLike[str], *, notes: Sequence[str] = ()
) -> None:
    """Writes the weights, and every setting needed to run them, to one safetensors file.

    Args:
        model: the network.
        path: the file to create or replace.
        notes: text for the file's header, such as what a conversion assumed.
    """
    if not isinstance(model, nnx.Module):
        raise UserError(f"model must be a Flax NNX module, not {type(model).__name__}.")
    if Path(path).suffix.lower() in (".pth", ".pt", ".onnx"):
        raise UserError(
            f"jaxsr.save writes safetensors. For {Path(path).name}, call "
            "jaxsr.weights.export_torch or export_onnx."
        )
    header = _create_header(model, notes)
    name = header["model"]["name"]
    if name.startswith("edited "):
        hint = "Its settings no longer rebuild it: read it with jaxsr.load(path, model=instance)."
        warnings.warn(f"Saving an {name}. {hint}", stacklevel=2)
    arrays = get_arrays(model)
    random_state = get_random_state(model)
    if random_state:
        header["random_state"] = random_state
    header["checksum"] = _compute_model_checksum(header, arrays)
    content = safetensors.numpy.save(arrays, {SETTINGS_KEY: json.dumps(header)})
    write_atomically(Path(path).expanduser(), content)


def create_metadata(model: nnx.Module) -> dict[str, str]:
    """Returns file metadata with the header from which `parse_model_config` reads the settings."""
    return {SETTINGS_KEY: json.dumps(_create_header(model))}


def restore_model(
    model: ModuleT, checkpoint: Checkpoint, skipped_paths: Collection[str] = ()
) -> ModuleT:
    """Loads the weights and random streams of a model file, and verifies its checksum.

    Args:
        model: the network, which is changed in place.
        checkpoint: a model file whose header `parse_model_config` has accepted.
        skipped_paths: the paths of constants that keep the value that they have in `model`.

    Returns:
        `model`.
    """
    tensors = checkpoint.tensors
    load_state_dict(model, {path: tensors[path] for path in tensors if path not in skipped_paths})
    header = json.loads(checkpoint.metadata[SETTINGS_KEY])
    if "checksum" in header and header["checksum"] != _compute_model_checksum(header, tensors):
        raise UserError(
            "This file is damaged: its tensors or settings do not match its checksum. Copy or "
            "download it again. If you edited it on purpose, delete `checksum` from its header."
        )
    set_random_state(model, header.get("random_state", {}))
    return model


def parse_model_config(header_json: str) -> dict[str, Any]:
    """Returns the network's name and constructor arguments from a file's header."""
    try:
        header = json.loads(header_json)
        if header["format_version"] <= FORMAT_VERSION:
            return {**header["model"], "name": str(header["model"]["name"])}
    except (KeyError, RecursionError, TypeError, ValueError):
        raise UserError("Its header is damaged, or is not one that jaxsr wrote.") from None
    raise UserError("It was written by a newer jaxsr; upgrade to read it.")


def _create_header(model: nnx.Module, notes: Sequence[str] = ()) -> dict[str, Any]:
    header = {"format_version": FORMAT_VERSION, "model": get_model_config(cast(Model, model))}
    if notes:
        header["notes"] = list(notes)
    return header


def _compute_model_checksum(header: Mapping[str, Any], arrays: StateDict) -> str:
    """Returns the checksum of everything that determines the network's output."""
    return compute_checksum(arrays, [header["model"], header.get("random_state")])
