"""Serializes a state dict as `torch.save` does, without PyTorch.

The pickle is assembled from opcodes, because `pickle` cannot refer to a function that it cannot
import.
"""

import io
import math
import pickle
import zipfile
from collections.abc import Mapping

import numpy as np

_EMPTY_ORDERED_DICT = b"ccollections\nOrderedDict\n" + pickle.EMPTY_TUPLE + pickle.REDUCE
_REBUILD_TENSOR = b"ctorch._utils\n_rebuild_tensor_v2\n"
_STORAGE_CLASSES = {"f": b"ctorch\nFloatStorage\n", "i": b"ctorch\nLongStorage\n"}


def serialize_state_dict(
    tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str], wrapper_key: str | None
) -> bytes:
    """Returns the content of a file that `torch.load(weights_only=True)` reads.

    Args:
        tensors: the state dict. Integers are stored as int64, and all else as float32.
        metadata: stored in the state dict's `_metadata`, which a strict load accepts.
        wrapper_key: if not None, the file holds `{wrapper_key: state_dict}`.
    """
    storages = {}
    pickled_items = []
    for index, (key, tensor) in enumerate(tensors.items()):
        array = _to_storage_dtype(np.asarray(tensor))
        storages[f"data/{index}"] = array.tobytes()
        pickled_items.append(_pickle_value(key) + _pickle_tensor(str(index), array))

    pickled = _EMPTY_ORDERED_DICT + pickle.MARK + b"".join(pickled_items) + pickle.SETITEMS
    pickled += _pickle_value({"_metadata": dict(metadata)}) + pickle.BUILD
    if wrapper_key:
        pickled = pickle.EMPTY_DICT + _pickle_value(wrapper_key) + pickled + pickle.SETITEM

    records = {
        "data.pkl": pickle.PROTO + b"\x02" + pickled + pickle.STOP,
        "byteorder": b"little",
        "version": b"3\n",
        **storages,
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, record in records.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), record)
    return buffer.getvalue()


def _to_storage_dtype(array: np.ndarray) -> np.ndarray:
    if np.issubdtype(array.dtype, np.integer):
        return array.astype("<i8", copy=False)
    return array.astype("<f4", copy=False)


def _pickle_tensor(storage_key: str, array: np.ndarray) -> bytes:
    """Returns the opcodes that rebuild a contiguous tensor like `array` from a storage."""
    storage_id = _pickle_tuple(
        _pickle_value("storage"),
        _STORAGE_CLASSES[array.dtype.kind],
        _pickle_value(storage_key),
        _pickle_value("cpu"),
        _pickle_value(array.size),
    )
    strides = tuple(math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim))
    arguments = _pickle_tuple(
        storage_id + pickle.BINPERSID,
        _pickle_value(0),  # storage_offset
        _pickle_value(array.shape),
        _pickle_value(strides),
        _pickle_value(False),  # requires_grad
        _EMPTY_ORDERED_DICT,  # backward_hooks
    )
    return _REBUILD_TENSOR + arguments + pickle.REDUCE


def _pickle_tuple(*pickled_items: bytes) -> bytes:
    return pickle.MARK + b"".join(pickled_items) + pickle.TUPLE


def _pickle_value(value: object) -> bytes:
    """Returns the opcodes for a built-in value, without PROTO and STOP."""
    return pickle.dumps(value, protocol=2)[2:-1]
