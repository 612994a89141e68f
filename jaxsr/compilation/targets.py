"""The GPUs that programs can be compiled for, and compile-only devices that represent them."""

import dataclasses
import importlib.metadata
import math
import re
from typing import Any

import jax
from jax.experimental import topologies

from jaxsr._utils.errors import UserError, suggest_name

PREALLOCATED_FRACTION = 0.75
"""The fraction of a card's memory that JAX uses, unless XLA_PYTHON_CLIENT_MEM_FRACTION is set."""

_MAX_DEVICE_COUNT = 4096
_MAX_DEVICES_PER_HOST = 8
_KIB = 2**10
_MIB = 2**20


@dataclasses.dataclass(frozen=True)
class GPUSpec:
    """The properties of a GPU that XLA's compiler reads.

    Attributes:
        device_kind: the name that the driver reports.
        compute_capability: the (major, minor) version of the architecture.
        memory_mib: the memory that CUDA can allocate, which is less than the nominal size.
        bandwidth_gb_per_second: the peak bandwidth of that memory.
        core_count: the number of streaming multiprocessors.
        fpus_per_core: the float32 units of each multiprocessor.
        threads_per_core: the maximum number of resident threads of each multiprocessor.
        shared_memory_kib: the shared memory of each multiprocessor.
    """

    device_kind: str
    compute_capability: tuple[int, int]
    memory_mib: int
    bandwidth_gb_per_second: int
    l2_cache_mib: int
    clock_ghz: float
    core_count: int
    fpus_per_core: int
    threads_per_core: int
    shared_memory_kib: int

    @property
    def memory_bytes(self) -> int:
        return self.memory_mib * _MIB


_A100 = GPUSpec("NVIDIA A100-SXM4-40GB", (8, 0), 40_326, 1555, 40, 1.41, 108, 64, 2048, 164)
_H100 = GPUSpec("NVIDIA H100 80GB HBM3", (9, 0), 81_008, 3352, 50, 1.98, 132, 128, 2048, 228)

GPU_SPECS = {
    "t4": GPUSpec("Tesla T4", (7, 5), 15_095, 320, 4, 1.59, 40, 64, 1024, 64),
    "l4": GPUSpec("NVIDIA L4", (8, 9), 22_478, 300, 48, 2.04, 58, 128, 1536, 100),
    "a100": _A100,
    "a100-40gb": _A100,
    "a100-80gb": dataclasses.replace(
        _A100, device_kind="NVIDIA A100-SXM4-80GB", memory_mib=81_038, bandwidth_gb_per_second=2039
    ),
    "h100": _H100,
    "h200": dataclasses.replace(
        _H100, device_kind="NVIDIA H200", memory_mib=143_156, bandwidth_gb_per_second=4800
    ),
}
"""The cards by target name."""


@dataclasses.dataclass(frozen=True)
class Target:
    """A number of identical cards."""

    card: GPUSpec
    device_count: int = 1


def parse_target(text: str) -> Target:
    """Parses `CARD` or `CARD:COUNT`, where `CARD` is a key of `GPU_SPECS`.

    Args:
        text: the name of a GPU, with an optional device count.

    Returns:
        The GPU's properties and the count, which is 1 by default.

    >>> target = parse_target("h100:8")
    >>> target.card.device_kind, target.device_count
    ('NVIDIA H100 80GB HBM3', 8)
    """
    name, separator, count_text = text.lower().partition(":")
    if name not in GPU_SPECS:
        raise UserError(
            f"Unknown card {name!r} in target {text!r}. {suggest_name(name, GPU_SPECS)}"
        )
    if not separator:
        return Target(GPU_SPECS[name])
    if not re.fullmatch(r"[0-9]{1,4}", count_text) or not 1 <= int(count_text) <= _MAX_DEVICE_COUNT:
        raise UserError(
            f"The device count in target {text!r} must be an integer from 1 to "
            f"{_MAX_DEVICE_COUNT}, as in '{name}:8'."
        )
    return Target(GPU_SPECS[name], int(count_text))


def get_target_devices(target: Target | str) -> list[Any]:
    """Creates devices that programs can be compiled for, but cannot run on.

    Args:
        target: a `Target`, or text such as "h100:8".

    Returns:
        The devices. More than eight are divided equally among several hosts.

    Raises:
        UserError: if JAX's CUDA plugin is not installed or did not load.
    """
    if isinstance(target, str):
        target = parse_target(target)
    devices_per_host = target.device_count
    if target.device_count > _MAX_DEVICES_PER_HOST:
        devices_per_host = math.gcd(target.device_count, _MAX_DEVICES_PER_HOST)
    host_count = target.device_count // devices_per_host
    if not is_cuda_plugin_installed():
        raise UserError(
            "Compiling for a GPU needs JAX's CUDA plugin, which needs Linux but no GPU. "
            "Install the cuda extra, from a checkout of jaxsr: pip install '.[cuda]'"
        )
    jax.devices()  # Loads the plugins.
    try:
        topology = topologies.get_topology_desc(
            platform="cuda",
            target_config=_format_target_config(target.card),
            topology=f"1x{host_count}x{devices_per_host}",
        )
    except RuntimeError as error:
        raise UserError(
            f"JAX's CUDA plugin is installed but did not load: {error}. Without a GPU, set "
            "JAX_PLATFORMS=cpu before JAX starts. The plugin's version must equal jaxlib's."
        ) from None
    return topology.devices


def is_cuda_plugin_installed() -> bool:
    """Whether the `cuda` or the `cuda12` extra is installed."""
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    return any("cuda" in name for name in plugins.names)


def _format_target_config(card: GPUSpec) -> str:
    """Returns XLA's `GpuTargetConfigProto` for `card`, in the text format of Protocol Buffers."""
    major, minor = card.compute_capability
    capability = f"major: {major} minor: {minor}"
    if major >= 9:
        capability += " feature_extension: ACCELERATED_FEATURES"
    block_shared_memory_kib = card.shared_memory_kib
    if major >= 8:
        block_shared_memory_kib -= 1  # From Ampere on, CUDA reserves 1 KiB in each block.
    device_info = {
        "name": f'"{card.device_kind}"',
        "cuda_compute_capability": f"{{ {capability} }}",
        "device_memory_size": card.memory_bytes,
        "memory_bandwidth": card.bandwidth_gb_per_second * 10**9,
        "l2_cache_size": card.l2_cache_mib * _MIB,
        "clock_rate_ghz": card.clock_ghz,
        "core_count": card.core_count,
        "fpus_per_core": card.fpus_per_core,
        "threads_per_core_limit": card.threads_per_core,
        "shared_memory_per_core": card.shared_memory_kib * _KIB,
        "shared_memory_per_block_optin": block_shared_memory_kib * _KIB,
        # The remaining limits are the same on all cards.
        "shared_memory_per_block": 48 * _KIB,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "thread_dim_limit_x": 1024,
        "thread_dim_limit_y": 1024,
        "thread_dim_limit_z": 64,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "driver_version": '"13.0.0"',
        "runtime_version": '"13.0.0"',
        "dnn_version": '"9.19.0"',
    }
    fields = " ".join(f"{name}: {value}" for name, value in device_info.items())
    return (
        f'platform_name: "CUDA" device_description_str: "{card.device_kind}" '
        f"dnn_version_info {{ major: 9 minor: 19 }} gpu_device_info {{ {fields} }}"
    )
