"""The one module that decides by platform.

A `Backend` records which implementation of each operation suits a type of device. It is selected
for the devices that a program is compiled for, which need not be the devices of this process:

- Code that owns a program calls `select_backend(devices)` and traces under `use_backend`.
- Code that is traced calls `dispatch`, which also works inside a user's own `jax.jit`.

All backends compute the same function, up to rounding.
"""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax

from jaxsr._utils.errors import UserError
from jaxsr._utils.types import PyTree

__all__ = [
    "CPU",
    "GPU",
    "HOPPER",
    "PLAIN",
    "TPU",
    "Backend",
    "dispatch",
    "get_compiler_options",
    "select_backend",
    "use_backend",
]

Result = TypeVar("Result")

FUSED_CONV_VARIABLE = "JAXSR_FUSED_CONV"
"""The environment variable that switches the fused convolution on (1) or off (0)."""


@dataclasses.dataclass(frozen=True)
class Backend:
    """The tuning record of one platform. The defaults are plain XLA.

    Attributes:
        name: "cpu", "gpu", "tpu" or "plain".
        cpu_rewrites: use the formulations that work around XLA's CPU compiler: fusion barriers,
            strides folded into channels, pooling by selection, row bands and micro-batches.
        batched_degradation: degrade all samples at once, instead of looping over them.
        unroll_stacks: inline a stack's blocks, as `jaxsr.layers.gpu` implements them, instead of
            scanning over them. It runs faster and takes longer to compile.
        scan_outer_stacks: still scan over a stack of stacks. Without a backward pass that costs a
            few launches for each iteration, and divides the compile time by the depth.
        minimize_launches: prefer formulations with few kernel launches.
        fused_conv: run stacks of 64-channel 3x3 convolutions on the Pallas kernels for Hopper.
        tile_sizes: the sizes, in input pixels, of the square tiles that image sizes share.
        max_tile_size: the size beyond which a larger tile is no faster.
        compile_cost: the multiplies that the device performs in the time of one compilation.
        batch_pixels: the input pixels that one inference call needs to occupy the device.
    """

    name: str
    cpu_rewrites: bool = False
    batched_degradation: bool = True
    unroll_stacks: bool = False
    scan_outer_stacks: bool = False
    minimize_launches: bool = False
    fused_conv: bool = False
    tile_sizes: tuple[int, ...] = (256, 512, 1024)
    max_tile_size: int = 1024
    compile_cost: float = 1e15
    batch_pixels: int = 1024 * 1024


CPU = Backend(
    "cpu",
    cpu_rewrites=True,
    batched_degradation=False,
    tile_sizes=(132, 168, 192, 384),
    max_tile_size=168,  # The features of a small tile stay in the cache.
    compile_cost=2.5e11,
    batch_pixels=0,
)
GPU = Backend("gpu", unroll_stacks=True, minimize_launches=True)
TPU = Backend("tpu")
PLAIN = Backend("plain")
"""Every layer as it is written: for other platforms, for exporters and for counting FLOPs."""
HOPPER = dataclasses.replace(GPU, fused_conv=True)

_BACKEND_BY_PLATFORM = {"cpu": CPU, "gpu": GPU, "cuda": GPU, "rocm": GPU, "tpu": TPU}
_HOPPER_COMPUTE_CAPABILITY = "9.0"
_MIN_JAX_FOR_FUSED_CONV = (0, 11, 2)

_CUDA_GRAPH_OPERATIONS = (
    "CONDITIONAL",
    "CONVOLUTION",
    "CUBLAS",
    "CUBLASLT",
    "CUDNN",
    "CUSTOM_CALL",
    "DYNAMIC_SLICE_FUSION",
    "FUSION",
)
_COMPILER_OPTIONS: dict[Backend, dict[str, Any]] = {
    GPU: {
        # XLA's default list omits convolutions, and so splits a network into many CUDA graphs.
        "xla_gpu_enable_command_buffer": ",".join(_CUDA_GRAPH_OPERATIONS),
        # JAX 0.12.2 enables it. The fusions move more bytes than cuDNN's convolution calls do.
        "xla_gpu_experimental_enable_conv_fusion": False,
    },
}
_TRAINING_COMPILER_OPTIONS: dict[Backend, dict[str, Any]] = {
    # Without it, XLA copies the optimizer's state before it updates that in place. It slows down
    # some forward passes under JAX 0.10.
    CPU: {"xla_cpu_copy_insertion_use_region_analysis": True},
}

_active_backend = jax.make_user_context(None)  # Unlike a plain variable, it keys `jit`'s caches.


def use_backend(backend: Backend) -> contextlib.AbstractContextManager[Any]:
    """Selects the implementations for all programs that are traced within a `with` block.

    Args:
        backend: the backend to trace for, whatever devices run the programs.

    Returns:
        The context manager.
    """
    return _active_backend(backend)


def select_backend(devices: Sequence[jax.Device]) -> Backend:
    """Selects the backend for a program.

    XLA cannot partition the fused kernels, so several devices never get them.

    Args:
        devices: the devices that run the program. Code inside `shard_map` passes only one.

    Returns:
        The backend of an enclosing `use_backend`, or else the one that suits `devices`.
    """
    selected = _active_backend.value
    if selected is None and _uses_fused_conv(devices[0]):
        selected = HOPPER
    if selected is None:
        selected = _get_platform_backend(devices[0].platform)
    if len(devices) > 1:
        return dataclasses.replace(selected, fused_conv=False)
    return selected


def get_compiler_options(devices: Sequence[jax.Device], *, training: bool = True) -> dict[str, Any]:
    """Looks up the XLA options for a program.

    Args:
        devices: the devices that run the program.
        training: whether the program is a train step, rather than only a forward pass.

    Returns:
        The `compiler_options` for the outermost `jax.jit`, without any that `XLA_FLAGS` sets.
    """
    backend = _get_platform_backend(devices[0].platform)
    options = _COMPILER_OPTIONS.get(backend, {})
    if training:
        options = options | _TRAINING_COMPILER_OPTIONS.get(backend, {})
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in options.items() if f"--{name}=" not in flags}


def is_host_platform(devices: Sequence[jax.Device]) -> bool:
    """Whether `devices` are CPUs, which share the host's cores and memory."""
    return devices[0].platform == "cpu"


def dispatch(function: Callable[..., Result], *operands: PyTree) -> Result:
    """Calls `function(backend, *operands)` with the backend of the program being traced.

    If neither `use_backend` nor the operands identify the devices, `function` is traced once for
    each platform, and lowering keeps one of the results. It must therefore be pure.

    Args:
        function: takes a `Backend` and the operands.
        operands: trees of arrays.

    Returns:
        The result of `function`.
    """

    def call_with(backend: Backend, *operands: PyTree) -> Result:
        with use_backend(backend):
            return function(backend, *operands)

    backend = infer_backend(*operands)
    if backend is not None:
        return call_with(backend, *operands)
    return lax.platform_dependent(
        *operands,
        cpu=functools.partial(call_with, CPU),
        tpu=functools.partial(call_with, TPU),
        default=functools.partial(call_with, GPU),
    )


def infer_backend(*operands: PyTree) -> Backend | None:
    """Returns the backend of a computation on `operands`, or None if only lowering can tell."""
    if _active_backend.value is not None:
        return _active_backend.value
    for array in jax.tree.leaves(operands):
        device = jax.typeof(array).sharding.mesh.abstract_device
        if device is not None:
            return _get_platform_backend(device.platform)
    return None


def jax_supports_fused_conv() -> bool:
    """Whether this version of JAX has the Pallas features that the fused convolution uses."""
    return jax.__version_info__ >= _MIN_JAX_FOR_FUSED_CONV


def find_local_hopper_device() -> Any | None:
    """Returns a device of this process that can run the fused convolution, if there is one."""
    return next(filter(_is_hopper, jax.local_devices()), None)


def _get_platform_backend(platform: str) -> Backend:
    return _BACKEND_BY_PLATFORM.get(platform, PLAIN)


def _is_hopper(device: jax.Device) -> bool:
    return getattr(device, "compute_capability", None) == _HOPPER_COMPUTE_CAPABILITY


def _uses_fused_conv(device: jax.Device) -> bool:
    setting = os.environ.get(FUSED_CONV_VARIABLE, "")
    if setting not in ("", "0", "1"):
        raise UserError(f"{FUSED_CONV_VARIABLE} must be 0 or 1, not {setting!r}.")
    if setting != "1" or not _is_hopper(device):
        return False
    if not jax_supports_fused_conv():
        raise UserError(
            f"The fused convolution needs JAX 0.11.2 or newer, not {jax.__version__}. "
            f"Upgrade JAX, which needs Python 3.12, or unset {FUSED_CONV_VARIABLE}."
        )
    return True
