"""Starts `jaxsr train` processes on this machine, and reads their run directories."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
from safetensors.numpy import save_file

from jaxsr.models.vgg import CONVS_PER_STAGE

_TIMEOUT_SECONDS = 600
_REPOSITORY_ROOT = Path(__file__).parents[2]


class TrainProcess(subprocess.Popen[bytes]):
    """A `jaxsr train` process with `device_count` virtual CPU devices."""

    def __init__(self, arguments: Sequence[object], device_count: int) -> None:
        self._log_file = tempfile.TemporaryFile()  # noqa: SIM115 (It lives as long as the process.)
        super().__init__(
            [sys.executable, "-m", "jaxsr", "train", *map(str, arguments)],
            cwd=_REPOSITORY_ROOT,
            env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)},
            stdout=self._log_file,
            stderr=self._log_file,
        )

    def read_output(self) -> str:
        """Waits for the process to exit, and returns its stdout and stderr."""
        self.wait(_TIMEOUT_SECONDS)
        self._log_file.seek(0)
        return self._log_file.read().decode()

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Polls `condition` until it is true. Raises if the process exits or times out first."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not condition():
            if self.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"The process exited or timed out:\n{self.read_output()}")
            time.sleep(0.005)


@contextlib.contextmanager
def start_train_processes(
    arguments: Sequence[object], hosts: int = 1, devices: int = 1
) -> Iterator[list[TrainProcess]]:
    """Yields `hosts` processes with `devices` devices each, and kills them on exit.

    They form a cluster on the loopback interface.
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    options = ["--hosts", hosts, "--coordinator", f"127.0.0.1:{free_port}"]
    options += ["--host-timeout", _TIMEOUT_SECONDS]  # A loaded machine can miss heartbeats.
    processes = [
        TrainProcess([*options, *arguments, "--host-index", index], devices)
        for index in range(hosts)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def read_metric_records(workdir: Path) -> list[dict[str, Any]]:
    """Returns the complete lines of the run's `metrics.jsonl`."""
    path = workdir / "metrics.jsonl"
    if not path.exists():
        return []
    complete_lines = path.read_text().split("\n")[:-1]
    return [json.loads(line) for line in complete_lines]


def list_saved_steps(workdir: Path) -> list[int]:
    """Returns the steps of the run's complete checkpoints, in increasing order."""
    names = [path.name for path in (workdir / "checkpoints").glob("*")]
    return sorted(int(name) for name in names if name.isdecimal())


def read_saved_state(workdir: Path, step: int) -> dict[str, np.ndarray]:
    """Returns the arrays of a checkpoint, read with Orbax instead of jaxsr."""
    with ocp.PyTreeCheckpointer() as checkpointer:
        return checkpointer.restore(workdir.resolve() / "checkpoints" / str(step) / "default")


def write_random_vgg19(path: Path, channels: int) -> Path:
    """Writes a VGG19 with random weights under torchvision's keys, and returns `path`."""
    rng = np.random.default_rng(0)
    tensors = {}
    layer_index = 0
    in_channels = 3
    for multiplier, conv_count in zip((1, 2, 4, 8, 8), CONVS_PER_STAGE[19], strict=True):
        out_channels = channels * multiplier
        for _ in range(conv_count):
            kernel = rng.normal(0, (4.5 * in_channels) ** -0.5, (out_channels, in_channels, 3, 3))
            tensors[f"features.{layer_index}.weight"] = kernel.astype(np.float32)
            tensors[f"features.{layer_index}.bias"] = np.full(out_channels, 0.1, np.float32)
            layer_index += 2  # The convolution and its ReLU.
            in_channels = out_channels
        layer_index += 1  # The pooling layer.
    save_file(tensors, path)
    return path
