"""Starts worker processes, sends them requests and compares their outputs."""

import contextlib
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed.harness.cases import BenchmarkCase
from benchmarks.speed.harness.job import FIRST_LOSS, SECOND_LOSS, Outputs
from benchmarks.speed.harness.settings import SETTINGS

Measurements = dict[str, Any]
"""What is known about a worker. The result files store it as JSON, under these keys:

description, on_gpu: the library's version and device.
compiling, first: the seconds to compile, and to compile and make the first call.
times, seconds: the seconds per call of each timing, and their median.
peak: the peak memory in bytes.
difference, loss_change, update_agrees: see `Worker.compare_outputs`.
error: the reason for a failure.
"""

_TOLERANCE = 1e-4
_REPOSITORY_ROOT = Path(__file__).parents[3]
# The workers share one GPU, and jaxsr's first call must include its compilation.
_JAX_ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
}


class Worker:
    """A process that runs one case under one setting.

    Args:
        case: the case to run.
        setting_name: a key of `SETTINGS`.
        python: the interpreter of the process.
        shared_directory: where the workers of `case` exchange weights, inputs and outputs.
        environment: additional environment variables.
    """

    def __init__(
        self,
        case: BenchmarkCase,
        setting_name: str,
        python: str,
        shared_directory: Path,
        environment: Mapping[str, str],
    ) -> None:
        self.case = case
        self.setting_name = setting_name
        self.setting = SETTINGS[setting_name]
        self.measurements: Measurements = {}
        self._outputs_path = shared_directory / f"{setting_name}.npz"
        self._log_path = shared_directory / f"{setting_name}.log"
        arguments = [json.dumps(dataclasses.asdict(case)), setting_name, str(shared_directory)]
        with self._log_path.open("w") as log_file:
            self._process = subprocess.Popen(
                [python, "-m", "benchmarks.speed.harness.worker_main", *arguments],
                cwd=_REPOSITORY_ROOT,
                env={**os.environ, **environment, **_JAX_ENVIRONMENT},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                text=True,
            )

    @property
    def has_failed(self) -> bool:
        return "error" in self.measurements

    @property
    def is_compiled(self) -> bool:
        return "compiling" in self.measurements

    @property
    def is_running(self) -> bool:
        return self._process.returncode is None

    @property
    def matches_reference(self) -> bool:
        """Whether `compare_outputs` found the outputs and the first update within tolerance."""
        outputs_match = self.measurements.get("difference", np.inf) <= _TOLERANCE
        return outputs_match and self.measurements.get("update_agrees", True)

    def request(self, method: str, **arguments: Any) -> None:
        """Calls a method of `worker_main.JobRunner`, and adds its reply to `measurements`.

        If the process exits without a reply, the worker fails. A failed worker ignores requests.
        """
        if self.has_failed:
            return
        assert self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            self._fail_with_logged_error(method)
            return
        reply = json.loads(line)
        if "times" in reply:
            reply["times"] = self.measurements.get("times", []) + reply["times"]
            reply["seconds"] = statistics.median(reply["times"])
        self.measurements |= reply

    def _fail_with_logged_error(self, method: str) -> None:
        log = self._log_path.read_text(errors="replace").strip()
        error_lines = [line.strip() for line in log.splitlines() if "Error" in line]
        message = error_lines[-1][:200] if error_lines else "the process exited"
        self.fail(f"{method}: {message}", details=log[-1500:])

    def fail(self, reason: str, details: str = "") -> None:
        """Stops the process. The first `reason` is recorded and printed."""
        if not self.has_failed:
            self.measurements["error"] = reason
            print(f"{self.case.name}, {self.setting_name}: {reason}\n{details}", file=sys.stderr)
        self.stop()

    def stop(self) -> None:
        """Kills the process."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        """Kills the process and closes its pipes."""
        self.stop()
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with contextlib.suppress(BrokenPipeError):
                pipe.close()

    def read_outputs(self) -> Outputs:
        """Returns the outputs that the `check` request saved."""
        return dict(np.load(self._outputs_path))

    def compare_outputs(self, reference: "Worker") -> None:
        """Compares the first two calls with those of `reference`, unless either worker has failed.

        It adds these `measurements`:
            difference: the largest error in the output and the first loss. It is relative for
                values above 1.
            loss_change: the second loss minus the first, for a train step.
            update_agrees: whether `loss_change` is within 5% of the reference's.
        """
        if self.has_failed or reference.has_failed:
            return
        if self.measurements["on_gpu"] != reference.measurements["on_gpu"]:
            self.fail(f"only one of {self.setting_name} and {reference.setting_name} found a GPU")
            return
        actual = self.read_outputs()
        expected = reference.read_outputs()
        differences = []
        for name in (actual.keys() & expected.keys()) - {SECOND_LOSS}:
            magnitude = max(1, np.abs(expected[name]).max())
            differences.append(np.abs(actual[name] - expected[name]).max() / magnitude)
        self.measurements["difference"] = float(np.max(differences))
        if FIRST_LOSS in actual:
            actual_change = float(actual[SECOND_LOSS] - actual[FIRST_LOSS])
            expected_change = float(expected[SECOND_LOSS] - expected[FIRST_LOSS])
            tolerance = abs(expected_change) / 20 + _TOLERANCE / 10
            self.measurements["loss_change"] = actual_change
            self.measurements["update_agrees"] = abs(actual_change - expected_change) <= tolerance


@contextlib.contextmanager
def start_workers(
    case: BenchmarkCase,
    setting_names: Sequence[str],
    torch_python: str,
    environment: Mapping[str, str],
) -> Iterator[list[Worker]]:
    """Yields a worker for each setting, and kills them on exit.

    The first setting must be one of jaxsr's: its worker writes the shared weights and inputs.
    """
    with tempfile.TemporaryDirectory() as shared_directory, contextlib.ExitStack() as stack:
        workers = []
        for name in setting_names:
            python = sys.executable if SETTINGS[name].library == "jax" else torch_python
            worker = Worker(case, name, python, Path(shared_directory), environment)
            stack.callback(worker.close)
            workers.append(worker)
        yield workers


def compile_workers(workers_by_case: Sequence[Sequence[Worker]], serially: bool = False) -> None:
    """Prepares all workers in parallel, and compiles them in parallel or `serially`."""

    def prepare_worker(
        worker: Worker, case_workers: Sequence[Worker], inputs_written: threading.Event
    ) -> None:
        if worker is case_workers[0]:
            try:
                worker.request("prepare", write_inputs=len(case_workers) > 1)
            finally:
                inputs_written.set()
        elif worker.setting.library == "jax":
            worker.request("prepare", write_inputs=False)
        else:
            inputs_written.wait()
            worker.request("prepare")
        if not serially:
            worker.request("compile")

    all_workers = [worker for workers in workers_by_case for worker in workers]
    # Not a `with` block, which would make a KeyboardInterrupt wait for the threads.
    pool = ThreadPoolExecutor(len(all_workers))
    futures = []
    for workers in workers_by_case:
        inputs_written = threading.Event()
        for worker in workers:
            futures.append(pool.submit(prepare_worker, worker, workers, inputs_written))
    for future in futures:
        future.result()
    pool.shutdown()
    if serially:
        for worker in all_workers:
            worker.request("compile")
