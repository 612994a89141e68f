"""Checks that depend on whether the hosts of a job share a file system.

Every process must call these functions, and `check_*` inside `collectives.synchronize_errors`.
"""

import contextlib
import tempfile
import time
from pathlib import Path

import jax

from jaxsr import backend
from jaxsr._utils.errors import UserError
from jaxsr.distributed import collectives

_VISIBILITY_TIMEOUT_SECONDS = 5.0
_POLL_INTERVAL_SECONDS = 0.1


def check_pod_workdir_is_shared(workdir: Path | str | None) -> None:
    """Raises a `UserError` if a TPU pod's run directory is on the disk of a single worker.

    Only process 0 reads and writes the run directory. The TPU runtime assigns that index regardless
    of worker numbers and `--host-index`, and can assign it to another worker at a restart.

    Args:
        workdir: this process's run directory, or the URL of a bucket.
    """
    if jax.process_count() == 1 or backend.select_backend(jax.devices()) != backend.TPU:
        return
    is_bucket = collectives.gather_from_processes(not isinstance(workdir, Path))[0]
    if not is_bucket and not _is_shared_directory(Path(str(workdir))):
        raise UserError(
            f"The workdir {workdir} is not shared by all hosts. On a TPU pod another worker can "
            "become host 0 at a restart, and would not find the checkpoints. Pass --workdir "
            "gs://BUCKET/RUN or a directory that all workers mount; copy an existing run there."
        )


def check_compilation_cache_is_safe() -> None:
    """Raises a `UserError` if the persistent compilation cache could deadlock several processes."""
    if jax.process_count() == 1:
        return
    if backend.is_host_platform(jax.devices()):
        if not any(_gather_cache_locations()):
            return
        cause = "cached programs deadlock on several CPU hosts"
    elif has_unshared_compilation_cache():
        cause = "the hosts do not share its directory"
    else:
        return
    raise UserError(
        f"JAX's compilation cache cannot be used: {cause}. "
        "Set JAX_ENABLE_COMPILATION_CACHE=false on every host."
    )


def has_unshared_compilation_cache() -> bool:
    """Returns whether any process has a compilation cache that is not shared by all processes.

    Such a cache causes a deadlock. A process that compiles a GPU program waits for the autotuning
    results of the others, which never arrive from one that has loaded the program from its cache.
    """
    if not jax.distributed.is_initialized() or jax.process_count() == 1:
        return False
    locations = _gather_cache_locations()
    if not any(locations):
        return False
    return not (all(locations) and _is_shared_cache(locations))


def _gather_cache_locations() -> list[str]:
    """Returns the path or URL of each process's compilation cache, or "" if it has none."""
    location = ""
    if jax.config.values["jax_enable_compilation_cache"]:
        location = jax.config.values["jax_compilation_cache_dir"] or ""
    return collectives.gather_from_processes(location)


def _is_shared_cache(locations: list[str]) -> bool:
    """Returns whether `locations`, with one entry for each process, names a single directory."""
    if any("://" in location for location in locations):
        return len(set(locations)) == 1
    try:
        with collectives.synchronize_errors():
            return _is_shared_directory(Path(locations[jax.process_index()]))
    except (OSError, UserError):  # A read-only cache must not end the run.
        return False


def _is_shared_directory(directory: Path) -> bool:
    """Returns whether a file that process 0 creates in `directory` appears in every process."""
    with contextlib.ExitStack() as cleanup:
        probe_name = None
        if collectives.is_primary_process():
            directory.mkdir(parents=True, exist_ok=True)
            probe = tempfile.NamedTemporaryFile(dir=directory, prefix=".probe-")  # noqa: SIM115
            probe_name = Path(cleanup.enter_context(probe).name).name
        probe_name = collectives.gather_from_processes(probe_name)[0]
        is_visible = _wait_for_file(directory / probe_name)
        return all(collectives.gather_from_processes(is_visible))


def _wait_for_file(path: Path) -> bool:
    """Returns whether `path` appears in time. A network file system can show it after a delay."""
    deadline = time.monotonic() + _VISIBILITY_TIMEOUT_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_INTERVAL_SECONDS)
    return True
