"""Reads one network's tensors from a PyTorch or safetensors file. Nothing in a file is executed."""

import json
import os
import re
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxsr._utils.errors import UserError, escape_text, prefix_errors
from jaxsr.weights.torch import state_dicts
from jaxsr.weights.torch.converter import StateDict, to_float32
from jaxsr.weights.torch.reader import is_torch_file, open_torch_file

SETTINGS_KEY = "jaxsr"
"""The metadata key of the JSON header in a model file or an exported state dict."""

# What the parsers raise on malformed input, where any value may have any type.
_PARSER_ERRORS = (
    *(ArithmeticError, AttributeError, EOFError, LookupError, RuntimeError, TypeError, ValueError),
    *(safetensors.SafetensorError, zipfile.BadZipFile, zlib.error),
)

# The NumPy interface of safetensors cannot return these types.
_SAFETENSORS_FLOAT8_DTYPES = {
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E4M3FNUZ": jnp.float8_e4m3fnuz,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E5M2FNUZ": jnp.float8_e5m2fnuz,
    "F8_E8M0": jnp.float8_e8m0fnu,
}

# From a pattern for the first bytes of a file to the rest of the sentence "This file ...".
_UNSUPPORTED_FILE_TYPES = {
    rb"$": "is empty. Download it again.",
    rb"version https://git-lfs": (
        "is a Git LFS pointer, which does not contain the weights. "
        "Run 'git lfs pull', or use the site's download link."
    ),
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml|!--)": (
        "is an HTML page, such as a preview, a sign-in form or an error page. "
        "Download the file itself, in a browser if necessary."
    ),
    rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF|BM|II\*\x00|MM\x00\*": "is an image, not a model.",
    rb"\x1f\x8b|7z\xbc\xaf|Rar!|BZh|\xfd7zXZ": "is a compressed archive. Unpack it first.",
    rb"\x89HDF": "is an HDF5 file, as Keras writes; jaxsr reads PyTorch and safetensors files.",
    rb"7767517": "is an ncnn model; jaxsr reads the PyTorch file that it was made from.",
    rb"\x08[\x03-\x14][\x12:]": "is an ONNX model, which jaxsr writes but does not read.",
    rb"\x80[\x02-\x05]": "is a pickle that torch.save did not write, or the damaged start of one.",
    rb"\s*\{\s*\"": "is JSON text, such as a config or a server's error message, not weights.",
}


@dataclass(frozen=True)
class Checkpoint:
    """The content of a weights file.

    Attributes:
        tensors: the tensors of one network, in their stored dtypes.
        metadata: the string values in the metadata of the file or of its state dict.
        notes: lines for the user about how the tensors were selected.
        has_torch_keys: whether `tensors` is a PyTorch state dict, not the arrays of a model file.
    """

    tensors: dict[str, np.ndarray]
    metadata: dict[str, str]
    notes: list[str]
    has_torch_keys: bool

    @property
    def header(self) -> str | None:
        """The JSON header, if jaxsr wrote the file."""
        return self.metadata.get(SETTINGS_KEY)


def read_tensors(path: str | os.PathLike[str], entry: str | None = None) -> dict[str, np.ndarray]:
    """Reads the state dict in a PyTorch or safetensors file, without executing anything in it.

    Wrappers such as `params_ema`, prefixes such as `module.`, profiler buffers and training-only
    modules such as `loss` are removed.

    Args:
        path: the file.
        entry: the key of one of the file's state dicts, such as "params". By default, the EMA.

    Returns:
        The tensors by key, with floats of every width as float32. They may be read-only.
    """
    with prefix_errors(path):
        tensors = read_checkpoint(Path(path).expanduser(), entry).tensors
    return {key: to_float32(tensor) for key, tensor in tensors.items()}


def read_checkpoint(path: Path, entry: str | None = None) -> Checkpoint:
    """Reads a weights file, whose format is detected from its content and not from its suffix."""
    if not path.is_file():
        raise UserError("There is no such file.")
    with path.open("rb") as file:
        first_bytes = file.read(512)
    if is_torch_file(first_bytes):
        format_name = "PyTorch"
        read_file = _read_torch_file
    elif _is_safetensors_file(first_bytes):
        format_name = "safetensors"
        read_file = _read_safetensors_file
    else:
        raise UserError(_describe_unsupported_file(first_bytes))
    try:
        return read_file(path, entry)
    except UserError:
        raise
    except _PARSER_ERRORS as error:
        raise UserError(
            f"This {format_name} file is truncated or damaged ({escape_text(str(error))}). "
            "If it was downloaded, download it again."
        ) from None


def compute_checksum(tensors: StateDict, header_fields: Sequence[Any] = ()) -> str:
    """Returns the CRC-32 of `tensors` and of JSON-serializable `header_fields`, as 8 hex digits."""
    keys = sorted(tensors)
    tensor_types = [(key, tensors[key].dtype.name, tensors[key].shape) for key in keys]
    description = json.dumps([*header_fields, tensor_types], sort_keys=True)
    checksum = zlib.crc32(description.encode())
    for key in keys:
        checksum = zlib.crc32(tensors[key].tobytes(), checksum)
    return f"{checksum:08x}"


def _is_safetensors_file(first_bytes: bytes) -> bool:
    """Looks for the high bytes of the 64-bit header length, followed by a JSON object."""
    return first_bytes[4:9] == b"\0\0\0\0{"


def _describe_unsupported_file(first_bytes: bytes) -> str:
    for pattern, description in _UNSUPPORTED_FILE_TYPES.items():
        if re.match(pattern, first_bytes):
            return f"This file {description}"
    return "This file is damaged, or is neither PyTorch nor safetensors."


def _read_torch_file(path: Path, entry: str | None) -> Checkpoint:
    content = path.read_bytes()
    # Compression, shared storages and strides of zero all let a small file declare huge tensors.
    max_tensor_bytes = 2**26 + 16 * len(content)
    file = open_torch_file(content, max_tensor_bytes)

    tree = state_dicts.build_tensor_tree(file.saved_object)
    state_dict, wrapper_keys = state_dicts.select_state_dict(tree, entry)
    prefix_entry = None if entry in wrapper_keys else entry
    tensor_calls, prefixes = state_dicts.strip_prefixes(state_dict.tensors, prefix_entry)
    selected_keys = wrapper_keys + prefixes
    state_dicts.check_entry(entry, selected_keys, available_keys=list(tree.children))

    tensors = {key: file.read_tensor(call) for key, call in tensor_calls.items()}
    if not tensors:
        raise UserError("This PyTorch file holds no named tensors, so it is not a model.")
    float32_bytes = 4 * sum(tensor.size for tensor in tensors.values())
    if float32_bytes > max_tensor_bytes:
        raise UserError(f"It claims {float32_bytes:,} bytes of tensors, far more than it holds.")
    metadata = _select_string_values(state_dict.metadata)
    notes = state_dicts.describe_ema_selection(selected_keys)
    return Checkpoint(tensors, metadata, notes, has_torch_keys=True)


def _read_safetensors_file(path: Path, entry: str | None) -> Checkpoint:
    with safetensors.safe_open(path, framework="numpy") as file:
        metadata = _select_string_values(file.metadata())
        has_torch_keys = SETTINGS_KEY not in metadata
        stored_keys = {key: key for key in file.offset_keys()}
        prefixes: list[str] = []
        if has_torch_keys:  # In a model file, `net.` is an attribute of the network.
            stored_keys, prefixes = state_dicts.strip_prefixes(stored_keys, entry)
        state_dicts.check_entry(entry, prefixes, available_keys=[])

        stored_dtypes = {file.get_slice(key).get_dtype() for key in stored_keys.values()}
        float8_tensors = {}
        if stored_dtypes & _SAFETENSORS_FLOAT8_DTYPES.keys():
            float8_tensors = _read_float8_tensors(path)
        tensors = {}
        for key, stored_key in stored_keys.items():
            if stored_key in float8_tensors:
                tensors[key] = float8_tensors[stored_key]
            else:
                tensors[key] = file.get_tensor(stored_key)
    notes = state_dicts.describe_ema_selection(prefixes)
    return Checkpoint(tensors, metadata, notes, has_torch_keys)


def _read_float8_tensors(path: Path) -> dict[str, np.ndarray]:
    tensors = {}
    for key, record in safetensors.deserialize(path.read_bytes()):
        if record["dtype"] in _SAFETENSORS_FLOAT8_DTYPES:
            dtype = _SAFETENSORS_FLOAT8_DTYPES[record["dtype"]]
            tensors[key] = np.frombuffer(record["data"], dtype).reshape(record["shape"])
    return tensors


def _select_string_values(metadata: Any) -> dict[str, str]:
    if not isinstance(metadata, dict):
        return {}
    return {key: value for key, value in metadata.items() if isinstance(value, str)}
