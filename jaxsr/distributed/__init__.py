"""Jobs of several processes: cluster detection, collectives on the host, and preemption."""

from jaxsr.distributed.runtime import join_hosts

__all__ = ["join_hosts"]
