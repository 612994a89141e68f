"""Signals, also under JAX's real distributed runtime on the loopback interface."""

import signal
import socket
import subprocess
import sys
from unittest import mock

import pytest

from jaxsr.distributed.preemption import defer_interrupts

# As on a single TPU VM, the runtime starts with one process. No metadata server is queried.
SINGLE_TPU_VM_PROGRAM = """
import os, signal, sys
import jax
from jaxsr.distributed import join_hosts

initialize = jax.distributed.initialize

def initialize_single_process(**options):
    jax.config.update("jax_platforms", "cpu")
    address = sys.argv[1]
    initialize(
        address, 1, 0, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    print("initialized", flush=True)

jax.distributed.initialize = initialize_single_process
jax.config.update("jax_platforms", "tpu,cpu")
os.environ["TPU_ML_PLATFORM"] = "JAX"
os.environ.pop("TPU_SKIP_MDS_QUERY", None)
join_hosts()
signal.raise_signal(signal.SIGTERM)
print("survived")
"""


def test_sigterm_during_start_up_stops_a_single_tpu_vm():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    command = [sys.executable, "-c", SINGLE_TPU_VM_PROGRAM, address]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.stdout.split() == ["initialized"], result.stderr
    assert result.returncode == -signal.SIGTERM


@pytest.mark.parametrize(("handler", "expected"), [(mock.Mock(), True), (signal.SIG_IGN, False)])
def test_sighup_requests_a_stop_unless_it_is_ignored(handler, expected):
    original_handler = signal.signal(signal.SIGHUP, handler)
    try:
        with defer_interrupts() as should_stop:
            signal.raise_signal(signal.SIGHUP)
            assert should_stop() == expected
        assert signal.getsignal(signal.SIGHUP) == handler
    finally:
        signal.signal(signal.SIGHUP, original_handler)
