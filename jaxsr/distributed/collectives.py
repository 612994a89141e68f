"""Collective operations on host values. With a single process, none of them uses a device."""

import contextlib
import json
import logging
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxsr._utils.errors import UserError
from jaxsr._utils.types import PyTree

# Set on an exception that every process has received, so that `synchronize_errors` can be nested.
_BROADCAST_ATTRIBUTE = "jaxsr_was_broadcast"


class _BroadcastError(UserError):
    """The failure of one process, as raised in every process."""

    jaxsr_was_broadcast = True


def is_primary_process() -> bool:
    """Returns whether this process logs progress, and reads and writes the run directory."""
    return jax.process_index() == 0


@contextlib.contextmanager
def suppress_non_primary_stdout() -> Iterator[None]:
    """Drops jaxsr's log records below `WARNING`, which go to stdout, in non-primary processes."""
    if is_primary_process():
        yield
        return
    package_logger = logging.getLogger("jaxsr")
    previous_level = package_logger.level
    package_logger.setLevel(max(previous_level, logging.WARNING))
    try:
        yield
    finally:
        package_logger.setLevel(previous_level)


@contextlib.contextmanager
def synchronize_errors() -> Iterator[None]:
    """Synchronizes all processes on exit. An exception in one process is raised in every process.

    The other processes raise a `UserError` with its message. Inside the context, processes may
    call `gather_from_processes`, but may not compute on each other's devices.
    """
    try:
        yield
    except Exception as error:
        if jax.process_count() > 1 and not hasattr(error, _BROADCAST_ATTRIBUTE):
            _broadcast_error(error)
        raise
    gather_from_processes(None)


def gather_from_processes(value: Any) -> list[Any]:
    """Gathers one value from each process. Every process must call it.

    Args:
        value: this process's value, which must be serializable as JSON.

    Returns:
        The values of all processes, ordered by process index.
    """
    if jax.process_count() == 1:
        return [value]
    return _exchange_messages(value, error_message=None)


def broadcast_from_primary(array: np.ndarray) -> np.ndarray:
    """Sends an array from the primary process to all others. Every process must call it.

    Args:
        array: the array to send, or in another process any array of the same shape and dtype.

    Returns:
        A bitwise copy of the primary process's `array`.
    """
    if jax.process_count() == 1:
        return array
    # The other processes contribute zeros, so the maximum of each byte is the primary's.
    content = array.tobytes() if is_primary_process() else bytes(array.nbytes)
    received_bytes = _combine_rows(_reduce_max, np.frombuffer(content, np.uint8))
    return received_bytes.view(array.dtype).reshape(array.shape)


def replicate_on_devices(tree: PyTree, sharding: NamedSharding) -> Any:
    """Copies arrays to every device, without communication between processes.

    Args:
        tree: a pytree of arrays that are equal in all processes.
        sharding: a fully replicated sharding.

    Returns:
        `tree`, with each array on `sharding`.
    """
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)

    # `device_put` would gather the copies of all processes on each device, to compare them.
    def replicate_array(array: Any) -> Array:
        return jax.make_array_from_callback(np.shape(array), sharding, lambda _: array)

    return jax.tree.map(replicate_array, tree)


def _broadcast_error(error: Exception) -> None:
    """Raises a `_BroadcastError` in the other processes, and for expected errors in this one."""
    if isinstance(error, (UserError, OSError)):
        _exchange_messages(None, str(error))
    else:  # This process re-raises `error`, whose traceback locates the bug.
        setattr(error, _BROADCAST_ATTRIBUTE, True)
        with contextlib.suppress(_BroadcastError):
            _exchange_messages(None, f"{type(error).__name__}: {error}")


def _exchange_messages(value: Any, error_message: str | None) -> list[Any]:
    """Returns the `value` of every process, or raises if any of them passed an `error_message`."""
    messages = _gather_bytes(json.dumps([value, error_message]).encode())
    values, error_messages = zip(*map(json.loads, messages), strict=True)
    for process_index, message in enumerate(error_messages):
        if message is None:
            continue
        if all(error_messages):
            raise _BroadcastError(message)
        raise _BroadcastError(f"On host {process_index}: {message}")
    return list(values)


def _gather_bytes(message: bytes) -> list[bytes]:
    """Returns the `message` of every process, padded with spaces, ordered by process index."""
    length = np.array([len(message)], np.int32)
    max_length = int(_combine_rows(_reduce_max, length)[0])
    padded_length = 16
    while padded_length <= max_length:  # Powers of 16, since each length needs a compilation.
        padded_length *= 16
    rows = _combine_rows(_keep_all_rows, np.frombuffer(message.ljust(padded_length), np.uint8))

    messages = {}
    for device, row in zip(jax.devices(), rows, strict=True):
        messages[device.process_index] = row.tobytes()
    return [messages[process_index] for process_index in sorted(messages)]


def _combine_rows(combine: Callable[[Array], Array], row: np.ndarray) -> np.ndarray:
    """Applies `combine` to a matrix in which each device holds the `row` of its process.

    This connects the same devices as the train step. JAX's `multihost_utils` connect a different
    set, so the first train step would time out while another process is still compiling.

    Args:
        combine: a function of an array of shape (device_count, N).
        row: an array of shape (N,).

    Returns:
        The result of `combine`, which is equal in all processes.
    """
    mesh = Mesh(jax.devices(), ("all",))
    row_sharding = NamedSharding(mesh, PartitionSpec("all"))
    replicated_sharding = NamedSharding(mesh, PartitionSpec())
    rows = jax.make_array_from_callback((mesh.size, len(row)), row_sharding, lambda _: row[None])
    result = jax.jit(combine, out_shardings=replicated_sharding)(rows)
    return np.asarray(result.block_until_ready())


# These are not lambdas, because `jax.jit` caches programs by the identity of the function.
def _reduce_max(rows: Array) -> Array:
    return rows.max(axis=0)


def _keep_all_rows(rows: Array) -> Array:
    return rows
