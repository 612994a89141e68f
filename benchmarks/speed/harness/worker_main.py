"""The entry point of a worker process. It answers each JSON request on stdin with a JSON line."""

import importlib
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed.harness.cases import BenchmarkCase
from benchmarks.speed.harness.job import Job
from benchmarks.speed.harness.memory import get_peak_resident_bytes
from benchmarks.speed.harness.settings import SETTINGS


class JobRunner:
    """Runs and times one job. Each public method is a request, and returns its measurements."""

    def __init__(self, case: BenchmarkCase, setting_name: str, shared_directory: Path) -> None:
        self._case = case
        self._setting_name = setting_name
        self._shared_directory = shared_directory
        # The interpreter may have only this setting's library installed.
        library = SETTINGS[setting_name].library
        self._job_module = importlib.import_module(f"benchmarks.speed.harness.{library}_job")
        self._compile_seconds = 0.0
        self._seconds_per_call = 0.0

    def prepare(self, **options: Any) -> dict[str, Any]:
        """Builds the job."""
        self._job: Job = self._job_module.build_job(
            self._case, self._setting_name, self._shared_directory, **options
        )
        return {"description": self._job.description, "on_gpu": self._job.on_gpu}

    def compile(self) -> dict[str, Any]:
        """Compiles the job."""
        start_time = time.perf_counter()
        self._job.compile()
        self._compile_seconds = time.perf_counter() - start_time
        return {"compiling": self._compile_seconds}

    def check(self) -> dict[str, Any]:
        """Makes the first two calls, and saves their outputs."""
        start_time = time.perf_counter()
        first_outputs = self._job.compute_outputs(0)
        first_call_seconds = time.perf_counter() - start_time
        outputs: dict[str, Any] = first_outputs | self._job.compute_outputs(1)
        np.savez(self._shared_directory / f"{self._setting_name}.npz", **outputs)
        return {"first": self._compile_seconds + first_call_seconds}

    def warm_up(self) -> dict[str, Any]:
        """Autotunes the job, and estimates the time per call."""
        self._job.autotune()
        self._time_calls(3)
        self._seconds_per_call = self._time_calls(3)
        return {}

    def time_single_calls(self, seconds: float) -> dict[str, Any]:
        """Times calls for `seconds`, synchronizing after each one."""
        times = [self._time_calls(1)]
        while sum(times) < seconds:
            times.append(self._time_calls(1))
        return {"times": times, "peak": self._get_peak_bytes()}

    def time_pipelined_calls(self, seconds: float) -> dict[str, Any]:
        """Times calls for about `seconds`, synchronizing only at the end. Requires `warm_up`."""
        call_count = max(5, round(seconds / self._seconds_per_call))
        self._seconds_per_call = self._time_calls(call_count)
        return {"times": [self._seconds_per_call], "peak": self._get_peak_bytes()}

    def _time_calls(self, call_count: int) -> float:
        """Returns the mean seconds per call."""
        start_time = time.perf_counter()
        for _ in range(call_count):
            self._job.run()
        self._job.synchronize()
        return (time.perf_counter() - start_time) / call_count

    def _get_peak_bytes(self) -> int:
        return self._job.get_device_peak_bytes() or get_peak_resident_bytes()


def serve_requests(case_json: str, setting_name: str, shared_directory: str) -> None:
    """Answers requests until stdin closes."""
    # Libraries and compilers print to stdout, so it is redirected and replies use a duplicate.
    reply_file = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    case = BenchmarkCase(**json.loads(case_json))
    runner = JobRunner(case, setting_name, Path(shared_directory))
    for line in sys.stdin:
        method, arguments = json.loads(line)
        reply = getattr(runner, method)(**arguments)
        print(json.dumps(reply), file=reply_file, flush=True)


if __name__ == "__main__":
    serve_requests(*sys.argv[1:])
