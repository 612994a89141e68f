"""Detects from the environment whether this process is one of several in a job.

`jax.distributed.initialize` finds the addresses, but cannot be called in every process: it fails
outside a cluster, hides GPUs from a single Slurm task, and queries the metadata server from a
Colab TPU. So this module decides whether to call it, from the variables that JAX reads and in
JAX's order of precedence.
"""

import dataclasses
import importlib.util
import os
from pathlib import Path

import jax

from jaxsr._utils.errors import UserError

CLOUD_TPU = "Cloud TPU"


@dataclasses.dataclass(frozen=True)
class Cluster:
    """A job. `jax.distributed.initialize` determines the numbers that are None.

    Attributes:
        name: the launcher or platform, or None for a job that the user has fully specified.
        process_count: the number of processes in the job.
        process_index: the rank of this process.
        local_device_ids: the GPUs of this process. An empty list selects all of them.
    """

    name: str | None
    process_count: int | None = None
    process_index: int | None = None
    local_device_ids: list[int] | None = None


def detect_cluster() -> Cluster | None:
    """Returns the job that this process belongs to, or None if it is known to be the only process.

    Makes no network request.
    """
    cluster = _detect_launcher()
    if cluster is not None and cluster.process_count != 1:
        return cluster
    if _may_be_tpu_pod():
        return Cluster(CLOUD_TPU)
    if _is_indexed_kubernetes_job():
        return Cluster("Kubernetes")
    return None


def _detect_launcher() -> Cluster | None:
    """Returns the job that Open MPI or Slurm started this process in, if any."""
    environment = os.environ
    if "OMPI_COMM_WORLD_SIZE" in environment:
        process_count = int(environment["OMPI_COMM_WORLD_SIZE"])
        process_index = int(environment["OMPI_COMM_WORLD_RANK"])
        is_only_task = environment.get("OMPI_COMM_WORLD_LOCAL_SIZE") == "1"
        device_ids = _select_local_device_ids(is_only_task, "OMPI_COMM_WORLD_LOCAL_RANK")
        return Cluster("Open MPI", process_count, process_index, device_ids)
    if "SLURM_STEP_NODELIST" in environment:  # Set by srun; a batch script itself is one process.
        process_count = int(environment.get("SLURM_NTASKS", 1))
        process_index = int(environment.get("SLURM_PROCID", 0))
        is_only_task = environment.get("SLURM_STEP_NUM_NODES") == str(process_count)
        device_ids = _select_local_device_ids(is_only_task, "SLURM_LOCALID")
        return Cluster("Slurm", process_count, process_index, device_ids)
    return None


def _select_local_device_ids(is_only_task: bool, local_rank_variable: str) -> list[int] | None:
    """Returns the value for `Cluster.local_device_ids`. None leaves the choice to JAX."""
    if "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    if is_only_task:  # JAX would select one GPU and leave the node's others idle.
        return []
    if local_rank_variable in os.environ:  # Under Open MPI 5, JAX does not read it.
        return [int(os.environ[local_rank_variable])]
    return None


def _may_be_tpu_pod() -> bool:
    """Returns False only if the environment rules out a TPU job of several workers."""
    if "TPU_ML_PLATFORM" not in os.environ:  # Importing JAX sets it on a machine with TPU chips.
        return False
    platforms = jax.config.values["jax_platforms"]
    if platforms and "tpu" not in platforms:
        return False
    if "TPU_SKIP_MDS_QUERY" not in os.environ:  # JAX prefers the metadata server's worker list.
        return True
    worker_addresses = _read_tpu_worker_addresses()
    if worker_addresses is None:
        return False
    slice_count = int(os.environ.get("MEGASCALE_NUM_SLICES") or 1)
    return "," in worker_addresses or slice_count > 1


def _read_tpu_worker_addresses() -> str | None:
    """Returns the comma-separated addresses of this slice's workers, if the environment has any."""
    path = os.environ.get("TPU_PROCESS_ADDRESSES_PATH")
    if not path:
        return os.environ.get("TPU_PROCESS_ADDRESSES", os.environ.get("TPU_WORKER_HOSTNAMES"))
    try:
        addresses = Path(path).read_text("utf-8").strip()
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read TPU_PROCESS_ADDRESSES_PATH={path}: {error}") from None
    if not addresses:
        raise UserError(f"TPU_PROCESS_ADDRESSES_PATH={path} is an empty file.")
    return addresses


def _is_indexed_kubernetes_job() -> bool:
    if "KUBERNETES_SERVICE_HOST" not in os.environ or "JOB_COMPLETION_INDEX" not in os.environ:
        return False
    return importlib.util.find_spec("kubernetes") is not None  # JAX's `k8s` extra.
