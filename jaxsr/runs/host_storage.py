"""Finding checkpoints on the disks of non-primary hosts.

The process index of a host can change between two starts of a job.
"""

import socket
from pathlib import Path
from typing import NamedTuple

import jax

from jaxsr._utils.errors import UserError
from jaxsr._utils.logging import get_logger
from jaxsr.distributed import collectives
from jaxsr.runs.checkpoints import CheckpointStore
from jaxsr.runs.local_copy import LocalCopy

logger = get_logger(__name__)


class HostCheckpoint(NamedTuple):
    """The newest checkpoint in one host's run directory. `step` is 0 if there is none."""

    step: int
    host_name: str
    directory: str


def gather_host_checkpoints(workdir: Path | str) -> list[HostCheckpoint]:
    """Gathers the newest checkpoint on the disk of each process. Every process must call it.

    Args:
        workdir: this process's run directory, or the URL of a bucket.

    Returns:
        One entry for each process, ordered by process index. Empty for a single process.
    """
    if jax.process_count() == 1:
        return []
    directory = workdir if isinstance(workdir, Path) else LocalCopy(workdir).directory
    step = CheckpointStore(directory).get_newest_step()
    rows = collectives.gather_from_processes([step, socket.gethostname(), str(directory)])
    return [HostCheckpoint(*row) for row in rows]


def check_primary_has_newest(host_checkpoints: list[HostCheckpoint]) -> None:
    """Raises a `UserError` if another host has a newer checkpoint than the primary process."""
    if not host_checkpoints:
        return
    primary = host_checkpoints[0]
    newest = max(host_checkpoints)
    if newest.step > primary.step:
        raise UserError(
            f"The newest checkpoint, of step {newest.step}, is in {newest.directory} on "
            f"{newest.host_name}. Host 0 is now {primary.host_name}, and would start from step "
            f"{primary.step}. Move that directory to {primary.directory} on {primary.host_name}, "
            "or to a bucket or a shared disk and give that as --workdir."
        )


def report_newer_local_copies(host_checkpoints: list[HostCheckpoint], resumed_step: int) -> None:
    """Logs the local copies on other hosts that have a checkpoint after `resumed_step`."""
    for checkpoint in host_checkpoints[1:]:
        if checkpoint.step > resumed_step:
            logger.warning(
                f"The checkpoint of step {checkpoint.step} was not uploaded, and is kept in "
                f"{checkpoint.directory} on {checkpoint.host_name}. This run starts from step "
                f"{resumed_step}."
            )
