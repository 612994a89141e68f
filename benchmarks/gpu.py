"""Times jaxsr against PyTorch on a GPU, on synthetic data: `python -m benchmarks.gpu`.

The workers of all train cases compile in parallel. Then each one in turn makes its first calls, is
timed and exits, which frees its memory. The forward cases follow in the same way.
"""

import contextlib
import json
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import click

from benchmarks.speed.harness.cases import CASE_SETS, BenchmarkCase, filter_cases
from benchmarks.speed.harness.settings import SETTINGS
from benchmarks.speed.harness.workers import Measurements, Worker, compile_workers, start_workers

REFERENCE_SETTING = "exact"
PARITY_SETTINGS = ("jaxsr-exact", REFERENCE_SETTING)
DEFAULT_TIMED_SETTINGS = ("jaxsr", "jaxsr-bfloat16", "eager", "tuned", "graphs")
TIMED_SETTINGS = (*DEFAULT_TIMED_SETTINGS, "jaxsr-fused")
_LOW_PRECISION_TOLERANCE = 0.1  # For TF32 and bfloat16.
_REPEAT_COUNT = 3
_COMPILE_TIME_FRACTION = 0.65  # Of the time that remains until the deadline.


def select_settings(requested_settings: Sequence[str]) -> list[str]:
    """Expands the values of `--setting`. The first result is jaxsr's, which writes the weights."""
    requested_settings = requested_settings or ("parity", *DEFAULT_TIMED_SETTINGS)
    names = [name for name in TIMED_SETTINGS if name in requested_settings]
    if "parity" in requested_settings:
        names = [*PARITY_SETTINGS, *names]
    jax_names = [name for name in names if SETTINGS[name].library == "jax"]
    torch_names = [name for name in names if SETTINGS[name].library != "jax"]
    return (jax_names or ["jaxsr"]) + torch_names


def time_case(workers: Sequence[Worker], seconds: float) -> list[str]:
    """Checks and times one case's workers, prints their results, and returns those that failed."""
    print(f"\n{workers[0].case.name}", flush=True)
    reference = None  # The first worker that completes its check.
    failures = []
    for worker in sorted(workers, key=lambda worker: worker.setting_name != REFERENCE_SETTING):
        worker.request("check")
        if reference is None and not worker.has_failed:
            reference = worker
        worker.compare_outputs(reference or worker)
        if worker.setting_name in TIMED_SETTINGS:
            worker.request("warm_up")
            for _ in range(_REPEAT_COUNT):
                worker.request("time_pipelined_calls", seconds=seconds / _REPEAT_COUNT)
        worker.stop()

        if worker.has_failed:
            line = f"FAILED at {worker.measurements['error']}"
        elif worker.setting_name == REFERENCE_SETTING:
            continue
        elif worker.setting_name in PARITY_SETTINGS:
            line = _format_parity(worker, reference)
        else:
            line = _format_timing(worker.measurements)
        label = "parity" if worker.setting_name in PARITY_SETTINGS else worker.setting_name
        print(f"  {label:15}{line}", flush=True)
        if "FAILED" in line:
            failures.append(f"{worker.case.name}, {worker.setting_name}")
    _print_speedups(workers)
    return failures


def _print_speedups(workers: Sequence[Worker]) -> None:
    timed_workers = [worker for worker in workers if "seconds" in worker.measurements]
    jax_workers = [worker for worker in timed_workers if worker.setting.library == "jax"]
    torch_workers = [worker for worker in timed_workers if worker.setting.library == "torch"]
    if not torch_workers:
        return
    for jax_worker in jax_workers:
        speedups = []
        for torch_worker in torch_workers:
            speedup = torch_worker.measurements["seconds"] / jax_worker.measurements["seconds"]
            speedups.append(f"{speedup:.2f}x {torch_worker.setting_name}")
        print(f"  {jax_worker.setting_name} is {', '.join(speedups)}", flush=True)


def _format_parity(worker: Worker, reference: Worker | None) -> str:
    if reference is worker:
        return "FAILED: PyTorch produced no reference output"
    line = f"difference {worker.measurements['difference']:.0e}"
    if "update_agrees" in worker.measurements:
        outcome = "agrees" if worker.measurements["update_agrees"] else "differs"
        line += f"; the update {outcome}"
    if worker.matches_reference:
        return line
    return f"FAILED: {line}"


def _format_timing(measurements: Measurements) -> str:
    seconds = measurements["seconds"]
    spread = (max(measurements["times"]) - min(measurements["times"])) / seconds
    line = (
        f"{seconds * 1e3:8.2f} ms  spread {spread:3.0%}"
        f"  first call {measurements['first']:3.0f} s  peak {measurements['peak'] / 1e9:4.1f} GB"
        f"  difference {measurements['difference']:.0e}"
    )
    if measurements["difference"] <= _LOW_PRECISION_TOLERANCE:
        return line
    return f"{line} FAILED"


@contextlib.contextmanager
def _fail_on_timeout(
    timeout: float, workers: Sequence[Worker], is_pending: Callable[[Worker], bool]
) -> Iterator[None]:
    """Fails the workers that are pending if the context lasts longer than `timeout` seconds."""

    def fail_pending_workers() -> None:
        for worker in filter(is_pending, workers):
            worker.fail("the deadline")

    timer = threading.Timer(timeout, fail_pending_workers)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextlib.contextmanager
def _start_compiled_workers(
    cases: Sequence[BenchmarkCase],
    setting_names: Sequence[str],
    end_time: float,
    torch_python: str,
    compile_serially: bool,
) -> Iterator[list[list[Worker]]]:
    """Yields the compiled workers of each case. Any that still run at `end_time` are failed."""
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        environment = {"TORCHINDUCTOR_CACHE_DIR": cache, "TORCHINDUCTOR_COMPILE_THREADS": "4"}
        workers_by_case = [
            stack.enter_context(start_workers(case, setting_names, torch_python, environment))
            for case in cases
        ]
        all_workers = [worker for workers in workers_by_case for worker in workers]
        timeout = (end_time - time.monotonic()) * _COMPILE_TIME_FRACTION
        with _fail_on_timeout(timeout, all_workers, lambda worker: not worker.is_compiled):
            compile_workers(workers_by_case, compile_serially)
        timeout = end_time - time.monotonic()
        with _fail_on_timeout(timeout, all_workers, lambda worker: worker.is_running):
            yield workers_by_case


@click.command(context_settings={"show_default": True})
@click.option(
    "--rows",
    "set_name",
    type=click.Choice(["gpu", "smoke"]),
    default="gpu",
    help="The set of cases.",
)
@click.option("--only", "pattern", default="", metavar="REGEX", help="Select cases by name.")
@click.option(
    "--setting",
    "requested_settings",
    type=click.Choice(["parity", *TIMED_SETTINGS]),
    multiple=True,
    help="By default all except 'jaxsr-fused', which needs a Hopper GPU. 'eager' is PyTorch with "
    "BasicSR's defaults; 'tuned' has bfloat16, channels-last and torch.compile; 'graphs' also "
    "replays the whole step as a CUDA graph.",
)
@click.option("--seconds", default=1.5, help="How long each worker is timed.")
@click.option("--deadline", default=470.0, help="The timeout of the whole command, in seconds.")
@click.option(
    "--one-at-a-time",
    "compile_serially",
    is_flag=True,
    help="Compile serially, for accurate autotuning.",
)
@click.option("--json", "output_path", type=Path, default="gpu-benchmark.json")
@click.option(
    "--torch-python",
    default=sys.executable,
    show_default=False,
    help="The interpreter that has PyTorch.",
)
def main(
    set_name: str,
    pattern: str,
    requested_settings: tuple[str, ...],
    seconds: float,
    deadline: float,
    compile_serially: bool,
    output_path: Path,
    torch_python: str,
) -> None:
    """Check parity with PyTorch, then time both. The GPU should be otherwise idle."""
    start_time = time.monotonic()
    selected_cases = filter_cases(CASE_SETS[set_name], pattern)
    setting_names = select_settings(requested_settings)
    results = {}
    failures = []
    for mode in ("train", "forward"):
        cases = [case for case in selected_cases if case.mode == mode]
        if not cases:
            continue
        with _start_compiled_workers(
            cases, setting_names, start_time + deadline, torch_python, compile_serially
        ) as workers_by_case:
            print(f"\nCompiled at {time.monotonic() - start_time:.0f} s.")
            descriptions = {w.measurements.get("description", "") for w in workers_by_case[0]}
            for description in sorted(descriptions - {""}):
                print(description)
            for case, workers in zip(cases, workers_by_case, strict=True):
                failures += time_case(workers, seconds)
                results[case.name] = {w.setting_name: w.measurements for w in workers}
                output_path.write_text(json.dumps(results, indent=1))
    print(f"\nDone in {time.monotonic() - start_time:.0f} s. The results are in {output_path}.")
    if failures:
        raise click.ClickException(f"These workers failed: {'; '.join(failures)}.")


if __name__ == "__main__":
    main()
