"""Times jaxsr against PyTorch, OpenVINO and ncnn on the CPU.

`benchmarks.speed.report` formats the saved results.
"""

import json
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import click

from benchmarks.speed import report
from benchmarks.speed.harness.cases import CASE_SETS, BenchmarkCase, filter_cases
from benchmarks.speed.harness.results import CaseResult, read_results, write_results
from benchmarks.speed.harness.settings import SETTINGS
from benchmarks.speed.harness.workers import Worker, compile_workers, start_workers

PEER_SETTINGS = ("channels-last", "eager", "compile", "openvino", "ncnn")
_SECONDS_PER_ROUND = 0.3
# A setting is no longer timed once it takes this many times as long as its library's fastest.
_MAX_SLOWDOWN = 1.15


def check_outputs(jax_worker: Worker, peers: Sequence[Worker]) -> None:
    """Makes every worker's first calls, and fails each peer that disagrees with `jax_worker`."""
    for worker in (jax_worker, *peers):
        worker.request("check")
    for peer in peers:
        peer.compare_outputs(jax_worker)
        if peer.has_failed or jax_worker.has_failed or peer.matches_reference:
            continue
        reason = f"the results differ by {peer.measurements['difference']:.0e}"
        if not peer.measurements.get("update_agrees", True):
            reason += ", and the updates differ"
        peer.fail(reason)


def time_workers(workers: Sequence[Worker], round_count: int) -> None:
    """Times the workers in round-robin order. Slow settings are dropped after each round."""
    active_workers = [worker for worker in workers if not worker.has_failed]
    for _ in range(round_count):
        for worker in active_workers:
            time.sleep(0.05)  # The previous worker's threads may still be spin-waiting.
            worker.request("time_single_calls", seconds=_SECONDS_PER_ROUND)
        result = collect_result(workers)
        slow_settings = find_slow_settings(result, "torch") | find_slow_settings(result, "runtime")
        active_workers = [w for w in active_workers if w.setting_name not in slow_settings]


def collect_result(workers: Sequence[Worker]) -> CaseResult:
    """Returns the current measurements of one case's workers."""
    measurements = {worker.setting_name: worker.measurements for worker in workers}
    return CaseResult(workers[0].case, measurements)


def find_slow_settings(result: CaseResult, library: str) -> set[str]:
    """Returns the settings of `library` that exceed `_MAX_SLOWDOWN`."""
    seconds = result.get_seconds_by_setting(library)
    return {name for name in seconds if seconds[name] > _MAX_SLOWDOWN * min(seconds.values())}


def select_peer_settings(case: BenchmarkCase, previous_results: Iterable[CaseResult]) -> list[str]:
    """Returns `PEER_SETTINGS` without those that were slow in every result of the same workload."""
    timed_settings: set[str] = set()
    competitive_settings = {"channels-last"}  # Always timed.
    for result in previous_results:
        if result.case.workload != case.workload:
            continue
        names = set(result.get_seconds_by_setting("torch"))
        timed_settings |= names
        competitive_settings |= names - find_slow_settings(result, "torch")
    skipped_settings = timed_settings - competitive_settings
    return [name for name in PEER_SETTINGS if name not in skipped_settings]


def restore_uncached_first_calls(workers: Sequence[Worker], cache_directory: Path) -> None:
    """Replaces each first-call time that the cache shortened with the one measured without it."""
    path = cache_directory / "first_calls.json"
    uncached_seconds = json.loads(path.read_text()) if path.exists() else {}
    for worker in workers:
        uses_cache = worker.setting.compile_scope or worker.setting.library == "runtime"
        if uses_cache and not worker.has_failed:
            key = f"{worker.case.name}, {worker.setting_name}"
            uncached_seconds.setdefault(key, worker.measurements["first"])
            worker.measurements["first"] = uncached_seconds[key]
    path.write_text(json.dumps(uncached_seconds))


def run_case(
    case: BenchmarkCase,
    peer_settings: Sequence[str],
    round_count: int,
    cache_directory: Path,
    torch_python: str,
    compile_serially: bool,
) -> CaseResult:
    """Compiles, checks and times `case` in jaxsr and under each of `peer_settings`."""
    if case.mode == "train":  # The inference runtimes cannot train.
        peer_settings = [name for name in peer_settings if SETTINGS[name].library == "torch"]
    environment = {
        "TORCHINDUCTOR_CACHE_DIR": str(cache_directory / "inductor"),
        "BENCHMARK_CACHE": str(cache_directory),
        "JAX_PLATFORMS": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
    }
    with start_workers(case, ["jaxsr", *peer_settings], torch_python, environment) as workers:
        jax_worker, *peers = workers
        compile_workers([workers], compile_serially)
        check_outputs(jax_worker, peers)
        if not jax_worker.has_failed:
            time_workers(workers, round_count)
    restore_uncached_first_calls(workers, cache_directory)
    return collect_result(workers)


@click.command()
@click.option(
    "--rows",
    "set_names",
    type=click.Choice(["main", "held-out", "smoke"]),
    multiple=True,
    help="The sets of cases. By default main and held-out.",
)
@click.option("--only", "pattern", default="", metavar="REGEX", help="Select cases by name.")
@click.option(
    "--setting",
    "requested_settings",
    type=click.Choice([*PEER_SETTINGS, "compile-whole"]),
    multiple=True,
    help="The peers. By default all except compile-whole and those that were slow earlier.",
)
@click.option("--quick", is_flag=True, help="Time the main cases against channels-last, unsaved.")
@click.option(
    "--rounds", "round_count", type=click.IntRange(1), default=3, help="Timing rounds per worker."
)
@click.option(
    "--json", "output_path", type=Path, help="Save each case here, and skip the saved cases."
)
@click.option("--redo", is_flag=True, help="Time the saved cases again.")
@click.option(
    "--cache",
    "cache_directory",
    type=Path,
    help="Keep the peers' compiled and converted models in this directory.",
)
@click.option(
    "--one-at-a-time",
    "compile_serially",
    is_flag=True,
    help="Compile serially, for accurate first-call times.",
)
@click.option("--torch-python", default=sys.executable, help="The interpreter that has the peers.")
def main(
    set_names: tuple[str, ...],
    pattern: str,
    requested_settings: tuple[str, ...],
    quick: bool,
    round_count: int,
    output_path: Path | None,
    redo: bool,
    cache_directory: Path | None,
    compile_serially: bool,
    torch_python: str,
) -> None:
    """Time the main and held-out cases on the CPU. The machine should be otherwise idle."""
    if quick:
        set_names = set_names or ("main",)
        requested_settings = requested_settings or ("channels-last",)
        output_path = None
    set_names = set_names or ("main", "held-out")
    cases = filter_cases([case for name in set_names for case in CASE_SETS[name]], pattern)
    results = read_results(output_path) if output_path else {}

    print(report.TABLE_HEADER, flush=True)
    with tempfile.TemporaryDirectory() as temp_directory:
        cache_directory = (cache_directory or Path(temp_directory)).resolve()
        cache_directory.mkdir(parents=True, exist_ok=True)
        for case in cases:
            saved_result = results.get(case.name)
            if redo or saved_result is None or saved_result.compute_speedup("torch") is None:
                settings = requested_settings or select_peer_settings(case, results.values())
                results[case.name] = run_case(
                    case, settings, round_count, cache_directory, torch_python, compile_serially
                )
                if output_path:
                    write_results(output_path, results)
            print(report.format_row(results[case.name]), flush=True)

    selected_results = [results[case.name] for case in cases]
    print(f"\n{report.format_summary(selected_results)}")
    failed_names = [result.case.name for result in selected_results if result.has_failed]
    if failed_names:
        raise click.ClickException(f"A worker failed in: {'; '.join(failed_names)}.")


if __name__ == "__main__":
    main()
