"""Reads the containers of `torch.save`: a zip archive or, before PyTorch 1.6, a pickle sequence."""

import functools
import io
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsr._utils.errors import UserError
from jaxsr.weights.torch.unpickler import RecordedCall, parse_pickle

_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_MAX_RANK = 64  # NumPy's limit.
_OUT_OF_RANGE_MESSAGE = "a tensor claims more values than the file holds"
_DTYPES = {
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": jnp.bfloat16,
    "DoubleStorage": np.float64,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
    # Newer types have no storage class: the storage holds bytes, and the tensor names its dtype.
    "UntypedStorage": np.uint8,
    "float8_e4m3fn": jnp.float8_e4m3fn,
    "float8_e4m3fnuz": jnp.float8_e4m3fnuz,
    "float8_e5m2": jnp.float8_e5m2,
    "float8_e5m2fnuz": jnp.float8_e5m2fnuz,
    "float8_e8m0fnu": jnp.float8_e8m0fnu,
    "uint16": np.uint16,
    "uint32": np.uint32,
    "uint64": np.uint64,
}


@dataclass
class TorchFile:
    """An opened PyTorch file.

    Attributes:
        saved_object: the argument of `torch.save`, as `parse_pickle` represents it.
        read_storage: returns the bytes of the storage with a given key.
    """

    saved_object: Any
    read_storage: Callable[[str], bytes | memoryview]

    def read_tensor(self, call: RecordedCall) -> np.ndarray:
        """Returns the result of a `_rebuild_tensor` call, as a view of its storage."""
        storage_id, offset, shape, strides = call.arguments[:4]
        _, type_name, storage_key, _, _, *view_metadata = storage_id
        if call.name.endswith("_v3"):
            type_name = call.arguments[6]
        offset = _check_size(offset)
        if view_metadata and view_metadata[0]:
            # Before PyTorch 0.4, a storage could be a view of another.
            offset += _check_size(view_metadata[0][1])
        dtype = _get_dtype(type_name)
        storage = self.read_storage(_check_string(storage_key))
        shape = [_check_size(size) for size in shape[: _MAX_RANK + 1]]
        strides = [_check_size(stride) for stride in strides[: _MAX_RANK + 1]]
        if 0 in shape:
            return np.empty(shape, dtype)

        # NumPy's own bounds check can overflow, so this one uses Python integers.
        last_index = offset
        for size, stride in zip(shape, strides, strict=True):
            last_index += (size - 1) * stride
        if last_index >= len(storage) // dtype.itemsize:
            raise ValueError(_OUT_OF_RANGE_MESSAGE)
        byte_strides = [stride * dtype.itemsize for stride in strides]
        return np.ndarray(shape, dtype, storage, offset * dtype.itemsize, byte_strides)


def is_torch_file(first_bytes: bytes) -> bool:
    """Returns whether a file starts like one of PyTorch's two containers."""
    is_legacy = first_bytes.startswith(b"\x80") and _LEGACY_MAGIC in first_bytes[:32]
    return is_legacy or first_bytes.startswith(_ZIP_MAGIC)


def open_torch_file(content: bytes, max_unpacked_bytes: int) -> TorchFile:
    """Parses a PyTorch file of either container.

    Args:
        content: the whole file.
        max_unpacked_bytes: the limit on the uncompressed size of a zip archive.

    Returns:
        The file, whose tensors are read on demand.
    """
    if content.startswith(_ZIP_MAGIC):
        return _open_zip_file(content, max_unpacked_bytes)
    return _open_legacy_file(content)


def _open_zip_file(content: bytes, max_unpacked_bytes: int) -> TorchFile:
    archive = zipfile.ZipFile(io.BytesIO(content))
    records = {record.filename.partition("/")[2]: record for record in archive.infolist()}
    if "constants.pkl" in records:
        raise UserError("This is a TorchScript program. Save its state_dict() and load that.")
    if "data.pkl" not in records:
        names = ", ".join(ascii(name[:60]) for name in archive.namelist()[:5])
        raise UserError(f"This is a zip archive of {names}, not a checkpoint. Unpack it first.")
    unpacked_bytes = sum(record.file_size for record in records.values())
    if unpacked_bytes > max_unpacked_bytes:
        raise UserError(
            f"It claims to unpack to {unpacked_bytes:,} bytes, far more than weights would."
        )
    # After `torch.serialization.set_crc32_options(False)`, every record has a CRC of 0.
    if not any(record.CRC for record in records.values()):
        for record in records.values():
            del record.CRC  # `zipfile` skips the check for a record without this attribute.

    @functools.cache
    def read_record(name: str) -> bytes:
        record = records[name]
        if record.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("PyTorch does not read this compression method")
        with archive.open(record) as file:
            return file.read(record.file_size)  # Without a size, decompression is unbounded.

    if "byteorder" in records and read_record("byteorder") == b"big":
        raise UserError("It was saved on a big-endian machine. Save it again as safetensors.")
    saved_object = parse_pickle(io.BytesIO(read_record("data.pkl"))).value
    return TorchFile(saved_object, lambda key: read_record(f"data/{key}"))


def _open_legacy_file(content: bytes) -> TorchFile:
    stream = io.BytesIO(content)
    for _ in ("magic number", "protocol version", "system information"):
        parse_pickle(stream)
    main_pickle = parse_pickle(stream)
    storage_keys = parse_pickle(stream).value

    type_names = {}
    for persistent_id in main_pickle.persistent_ids:
        if persistent_id[0] == "storage":
            type_names[_check_string(persistent_id[2])] = persistent_id[1]

    # Each storage is an 8-byte element count, followed by the elements.
    storages = {}
    position = stream.tell()
    for key in map(_check_string, storage_keys):
        data_start = position + 8
        element_count = int.from_bytes(content[position:data_start], "little")
        position = data_start + element_count * _get_dtype(type_names[key]).itemsize
        if position > len(content):
            raise ValueError("the file ends before its last tensor")
        storages[key] = memoryview(content)[data_start:position]
    return TorchFile(main_pickle.value, storages.__getitem__)


def _get_dtype(type_name: Any) -> np.dtype:
    """Returns the dtype for the dotted name of a PyTorch storage class or dtype."""
    name = _check_string(type_name).rpartition(".")[2]
    if name not in _DTYPES:
        raise UserError(f"It holds tensors of a type that jaxsr does not read: {name[:40]!a}.")
    return np.dtype(_DTYPES[name])


def _check_size(value: Any) -> int:
    if not isinstance(value, int) or not 0 <= value < 2**63:
        raise ValueError(_OUT_OF_RANGE_MESSAGE)
    return value


def _check_string(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("a storage is not named by a string")
    return value
