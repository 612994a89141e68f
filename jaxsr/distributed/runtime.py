"""Connects the processes of a job in JAX's distributed runtime."""

import os
from typing import Any

import jax

from jaxsr._utils.errors import UserError
from jaxsr._utils.logging import get_logger
from jaxsr.config.defaults import DEFAULT_HOST_TIMEOUT_SECONDS
from jaxsr.distributed.cluster import CLOUD_TPU, Cluster, detect_cluster
from jaxsr.distributed.preemption import restore_sigterm_in_single_process

logger = get_logger(__name__)

_LOOPBACK_HOSTNAMES = ("127.0.0.1", "localhost", "[::1]")
_CONNECTION_TIMEOUT_SECONDS = 300
_has_joined = False


def join_hosts(
    coordinator: str | None = None,
    hosts: int | None = None,
    host_index: int | None = None,
    *,
    timeout: int = DEFAULT_HOST_TIMEOUT_SECONDS,
) -> None:
    """Initializes JAX's distributed runtime if this process is one of several in a job.

    Calls after the first have no effect.

    `train` calls it. Call it yourself if your program uses JAX before that, as building a model
    does. On Cloud TPU and under Slurm, Open MPI and Kubernetes it needs no arguments.

    Args:
        coordinator: "address:port" of host 0, with any free port. The default is
            `JAX_COORDINATOR_ADDRESS`.
        hosts: the number of processes. 1 disables the detection of a cluster.
        host_index: the index of this process, from 0.
        timeout: seconds without a heartbeat after which a host counts as dead and the others exit.

    Raises:
        UserError: if the arguments contradict each other or the launcher, or the connection fails.
    """
    global _has_joined
    if _has_joined:
        return
    if hosts != 1 and not jax.distributed.is_initialized():
        cluster = _resolve_cluster(coordinator, hosts, host_index)
        if cluster is not None:
            _initialize_runtime(cluster, coordinator, timeout)
    if jax.distributed.is_initialized():
        restore_sigterm_in_single_process()
    _has_joined = True


def _resolve_cluster(
    coordinator: str | None, hosts: int | None, host_index: int | None
) -> Cluster | None:
    """Combines the arguments of `join_hosts` with the environment. None means a single process."""
    if hosts is not None and host_index is not None:
        if not 0 <= host_index < hosts:
            raise UserError(
                f"With {hosts} hosts, --host-index is 0 to {hosts - 1}, not {host_index}."
            )
        if _get_coordinator_address(coordinator):
            return Cluster(None, hosts, host_index)
    cluster = detect_cluster()
    if cluster is None:
        if (coordinator, hosts, host_index) != (None, None, None):
            raise UserError("Give --coordinator, --hosts and --host-index together.")
        return None
    if cluster.process_count is None:
        return Cluster(cluster.name, hosts, host_index)
    if hosts not in (None, cluster.process_count):
        raise UserError(
            f"{cluster.name} started {cluster.process_count} tasks, but --hosts is {hosts}."
        )
    if host_index not in (None, cluster.process_index):
        raise UserError(
            f"{cluster.name} gave this task rank {cluster.process_index}, "
            f"but --host-index is {host_index}."
        )
    return cluster


def _get_coordinator_address(coordinator: str | None) -> str | None:
    address = coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")
    if not address:
        return None
    hostname, _, port = address.rpartition(":")
    if not (hostname and port.isdecimal() and 0 < int(port) < 2**16):
        raise UserError(f"The coordinator is ADDRESS:PORT, as in node1:8476, not {address}.")
    return address


def _build_runtime_options(cluster: Cluster, address: str | None) -> dict[str, Any]:
    """Returns the arguments of `jax.distributed.initialize` that identify the job."""
    options: dict[str, Any] = {
        "coordinator_address": address,
        "num_processes": cluster.process_count,
        "process_id": cluster.process_index,
        "local_device_ids": cluster.local_device_ids,
    }
    if cluster.name is None:
        options["cluster_detection_method"] = "deactivate"
    if address and address.rpartition(":")[0] in _LOOPBACK_HOSTNAMES:
        options["coordinator_bind_address"] = address  # JAX would listen on every interface.
    return {name: value for name, value in options.items() if value is not None}


def _initialize_runtime(cluster: Cluster, coordinator: str | None, timeout: int) -> None:
    address = _get_coordinator_address(coordinator)
    job_description = f"at {address}" if address else f"of this {cluster.name} job"
    logger.warning(
        f"Waiting up to {_CONNECTION_TIMEOUT_SECONDS} s for the other hosts {job_description}. "
        "Every host must run this command."
    )
    try:
        jax.distributed.initialize(
            **_build_runtime_options(cluster, address),
            initialization_timeout=_CONNECTION_TIMEOUT_SECONDS,
            heartbeat_timeout_seconds=timeout,
            shutdown_timeout_seconds=timeout,
        )
    except (ValueError, OSError, RuntimeError) as error:  # OSError: a failed metadata request.
        if "must be called before" not in str(error):
            raise UserError(
                f"Cannot join the other hosts: {str(error).rstrip('.')}. Pass --coordinator, "
                "--hosts and --host-index, or --hosts 1 if this process is the only one."
            ) from None
        if cluster.name == CLOUD_TPU and jax.process_count() == 1:
            return  # The TPU runtime reports a single VM.
        raise UserError(
            "JAX was used before the hosts were joined. Start the program with "
            "jaxsr.training.join_hosts(), or with join_hosts(hosts=1) for separate runs."
        ) from None
