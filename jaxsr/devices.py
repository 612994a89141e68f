"""The devices that jaxsr runs on, and the programs compiled for them."""

import contextlib
import ctypes
import os
import platform
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxsr import backend
from jaxsr._utils.files import get_cache_directory
from jaxsr._utils.types import PyTree

_THRESHOLD = "jax_persistent_cache_min_compile_time_secs"
_MAX_CACHE_BYTES = 2 * 2**30


def describe_devices(devices: Sequence[jax.Device] | None = None) -> str:
    """The line that every run starts with, such as 'Devices: 8 x TPU v4 (JAX 0.12.1)'."""
    devices = devices or jax.devices()
    return f"Devices: {len(devices)} x {devices[0].device_kind} (JAX {jax.__version__})"


def get_abstract_arrays(tree: PyTree, sharding: jax.sharding.Sharding) -> Any:
    """Returns `tree` with a `jax.ShapeDtypeStruct` of this `sharding` for each array."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding, weak_type=x.weak_type),
        jax.eval_shape(lambda arrays: arrays, tree),
    )


def release_compiler_memory() -> None:
    """Hands back the hundreds of megabytes that XLA frees after compiling, which glibc keeps."""
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def enable_compilation_cache() -> None:
    """Caches compiled programs for later processes, unless JAX's own settings say otherwise.

    The directory is private, because whoever can write to it can run code as its owner.

    A job of several processes has no default cache. JAX writes entries in process 0 alone, so with
    node-local home directories only that process would skip a compilation, and the others would
    wait for its share of XLA's autotuning.
    """
    if jax.process_count() > 1:
        if backend.is_host_platform(jax.devices()):
            disable_compilation_cache()  # A cached CPU program that spans processes deadlocks.
        return
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is None and settings["jax_enable_compilation_cache"]:
        with contextlib.suppress(OSError):  # A read-only home only makes starting slower.
            cache_directory = get_cache_directory(None, "compiled")
            jax.config.update("jax_compilation_cache_dir", str(cache_directory))
            if settings[_THRESHOLD] == 1 and _THRESHOLD.upper() not in os.environ:
                jax.config.update(_THRESHOLD, 0.1)  # JAX's 1 s would exclude most networks.
            _prune_cache(cache_directory)


def disable_compilation_cache() -> None:
    """Disables JAX's persistent cache, also if this process has already used it."""
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()


def _prune_cache(directory: Path) -> None:
    """Deletes the least recently read programs and autotuning results beyond `_MAX_CACHE_BYTES`.

    JAX's `jax_compilation_cache_max_size` would instead scan the directory at every write, under a
    lock that all processes share.
    """
    paths = [path for path in directory.rglob("*") if path.is_file()]
    total_bytes = 0
    with contextlib.suppress(FileNotFoundError):  # Another process is pruning it.
        for path in sorted(paths, key=os.path.getatime, reverse=True):
            total_bytes += path.stat().st_size
            if total_bytes > _MAX_CACHE_BYTES:
                path.unlink()
