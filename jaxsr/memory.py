"""How much memory this process may use, and errors for work that needs more."""

import contextlib
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import psutil
from jax.errors import JaxRuntimeError

from jaxsr import backend
from jaxsr._utils.errors import UserError

_CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the controller, its limit file, and its statistic of unreclaimable bytes.
_CGROUP_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
_MAX_UNCHECKED_BYTES = 16 * 2**20  # Reading the limits would slow down small allocations.
_THREAD_ADDRESS_BYTES = 384 * 2**20  # The stacks and heaps of the threads that a job starts.
_CONVOLUTION_TYPES = re.compile(
    r"stablehlo\.convolution.*, tensor<([\dx]+)x\w+>\) -> tensor<([\dx]+)x\w+>"
)


class OutOfMemoryError(UserError, MemoryError):
    """A job needs more memory than this process can get."""


def get_available_host_memory() -> int:
    """Returns the free bytes of the host, within the cgroup and resource limits of the process."""
    limits = [psutil.virtual_memory().available, *_iter_cgroup_remaining_bytes()]
    return max(min(*limits, _get_address_space_bytes()), 0)


def get_available_memory(device: jax.Device) -> int:
    """Returns the bytes that running programs may use on `device`, less a reserve for images."""
    statistics = device.memory_stats()
    if statistics:
        return int(0.8 * (statistics["bytes_limit"] - statistics["bytes_in_use"]))
    return int(0.7 * get_available_host_memory())


def estimate_program_bytes(
    lowered: jax.stages.Lowered, executable: jax.stages.Compiled, device: jax.Device
) -> int:
    """Returns how much of the available memory one call needs besides its arguments.

    On a CPU, a convolution also reserves address space for all its input patches. XLA does not
    report that, and aborts if it fails. It counts as the same share of the available memory.
    """
    analysis: Any = executable.memory_analysis()
    if analysis is None:
        return 0
    buffer_bytes = analysis.temp_size_in_bytes + analysis.output_size_in_bytes
    if not backend.is_host_platform([device]):
        return buffer_bytes
    address_bytes = buffer_bytes + _estimate_patch_bytes(lowered)
    memory_per_address = max(get_available_host_memory(), 1) / max(_get_address_space_bytes(), 1)
    return max(buffer_bytes, int(address_bytes * memory_per_address))


def check_host_memory(required_bytes: float, operation: str) -> None:
    """Raises an `OutOfMemoryError` that names `operation` if `required_bytes` cannot be allocated.

    Beyond a cgroup's limit or the host's memory, an allocation succeeds and the process is killed
    later, so the check has to come first. That is Linux's behaviour; other systems are not checked.
    """
    if required_bytes <= _MAX_UNCHECKED_BYTES or sys.platform != "linux":
        return
    host_bytes = psutil.virtual_memory().available + psutil.swap_memory().free
    limits = [host_bytes, *_iter_cgroup_remaining_bytes(), *_iter_rlimit_remaining_bytes()]
    available_bytes = max(min(limits), 0)
    if required_bytes > available_bytes:
        raise OutOfMemoryError(
            f"out of memory: {operation} needs {required_bytes / 1e6:,.0f} MB, "
            f"and {available_bytes / 1e6:,.0f} MB are available."
        )


def is_out_of_memory(error: Exception) -> bool:
    """Whether `error` is a failed allocation on the host or on a device."""
    if isinstance(error, JaxRuntimeError):
        return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
    return isinstance(error, MemoryError)


@contextlib.contextmanager
def convert_allocation_errors(subject: object, hint: str = "") -> Iterator[None]:
    """Raises a failed allocation as an `OutOfMemoryError` that names `subject` and gives `hint`."""
    try:
        yield
    except (MemoryError, JaxRuntimeError) as error:
        if isinstance(error, OutOfMemoryError) or not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(f"{subject}: out of memory. {hint}".strip()) from None


def _estimate_patch_bytes(lowered: jax.stages.Lowered) -> int:
    """Returns the size of the largest float32 patch matrix among the NHWC convolutions."""
    max_bytes = 0
    for shapes in _CONVOLUTION_TYPES.findall(lowered.as_text()):
        kernel_shape, output_shape = (list(map(int, shape.split("x"))) for shape in shapes)
        max_bytes = max(max_bytes, 4 * math.prod(kernel_shape[:-1]) * math.prod(output_shape[:-1]))
    return max_bytes


def _get_address_space_bytes() -> int:
    """Returns the largest allocation that succeeds, even if it is never written."""
    limits = [byte_count - _THREAD_ADDRESS_BYTES for byte_count in _iter_rlimit_remaining_bytes()]
    return min([psutil.virtual_memory().total, *limits])


def _iter_rlimit_remaining_bytes() -> Iterator[int]:
    if sys.platform != "linux":
        return
    process = psutil.Process()
    usage = process.memory_info()
    for resource, used_bytes in [(psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)]:
        limit_bytes, _ = process.rlimit(resource)
        if limit_bytes != psutil.RLIM_INFINITY:
            yield limit_bytes - used_bytes


def _iter_cgroup_remaining_bytes() -> Iterator[int]:
    """Slurm and systemd set the limit on an ancestor of the cgroup, and Docker on the root."""
    memberships = []
    with contextlib.suppress(OSError):  # The system has no cgroups.
        memberships = _CGROUP_MEMBERSHIP_PATH.read_text().splitlines()
    for membership in memberships:
        _, controller, name = membership.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_name, usage_name = _CGROUP_FILES[controller]
        cgroup = Path(name.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            directory = _CGROUP_ROOT / controller / ancestor
            try:
                limit_bytes = int((directory / limit_name).read_text())
                lines = (directory / "memory.stat").read_text().splitlines()
            except (OSError, ValueError):  # It is not mounted here, or its limit is "max".
                continue
            statistics = dict(line.split() for line in lines)
            yield limit_bytes - int(statistics.get(usage_name, 0))
