"""Formats the results of the CPU benchmark: `python -m benchmarks.speed.report FILE`."""

from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

import click

from benchmarks.speed.harness.cases import HELD_OUT_CASES
from benchmarks.speed.harness.results import CaseResult, read_results

TABLE_HEADER = (
    "| Case | jaxsr, ms | PyTorch, ms | Its best setting | Speed-up | OpenVINO, ms | ncnn, ms "
    "| First call, s | Peak memory, MB |\n|---|--:|--:|---|--:|--:|--:|--:|--:|"
)
# The label, mode and peer library of each geometric mean in the summary.
_COMPARISONS = (
    ("forward", "forward", "torch"),
    ("train", "train", "torch"),
    ("forward against the faster of OpenVINO and ncnn", "forward", "runtime"),
)


def format_table(results: Sequence[CaseResult]) -> str:
    """Returns a Markdown table, with a section for each set of cases and each mode."""
    lines = [TABLE_HEADER]
    for set_name, set_results in _group_by_set(results).items():
        for mode in ("forward", "train"):
            rows = [format_row(result) for result in set_results if result.case.mode == mode]
            if rows:
                lines.append(f"| **{set_name}, {mode}** {'| ' * 8}|")
                lines += rows
    return "\n".join(lines)


def format_row(result: CaseResult) -> str:
    """Returns the row of one case, with the columns of `TABLE_HEADER`."""
    jax_setting = result.find_fastest_setting("jax")
    torch_setting = result.find_fastest_setting("torch")
    speedup = result.compute_speedup("torch")
    compared = [result.measurements[name] for name in (jax_setting, torch_setting) if name]
    cells = [
        result.case.name,
        _format_milliseconds(result, "jaxsr"),
        _format_milliseconds(result, torch_setting),
        torch_setting or "",
        f"**{speedup:.2f}x**" if speedup else "",
        _format_milliseconds(result, "openvino"),
        _format_milliseconds(result, "ncnn"),
        " / ".join(f"{measurements['first']:.1f}" for measurements in compared),
        " / ".join(f"{measurements['peak'] / 1e6:.0f}" for measurements in compared),
    ]
    return f"| {' | '.join(cells)} |"


def format_summary(results: Sequence[CaseResult]) -> str:
    """Returns a Markdown list of the mean speed-ups, memory, largest difference and versions."""
    lines = [
        *_summarize_speedups(results),
        *_summarize_memory(results),
        *_summarize_workers(results),
    ]
    return "\n".join(f"- {line}" for line in lines)


def _format_milliseconds(result: CaseResult, setting_name: str | None) -> str:
    if setting_name not in result.measurements:
        return ""
    measurements = result.measurements[setting_name]
    error = measurements.get("error", "")
    if "cannot convert" in error:
        return "not converted"
    if "results differ" in error:
        return "differs"
    if error:
        return "failed"
    if "seconds" not in measurements:
        return ""
    return f"{measurements['seconds'] * 1e3:.0f}"


def _group_by_set(results: Sequence[CaseResult]) -> dict[str, list[CaseResult]]:
    return {
        "Main cases": [result for result in results if result.case not in HELD_OUT_CASES],
        "Held-out cases": [result for result in results if result.case in HELD_OUT_CASES],
    }


def _summarize_speedups(results: Sequence[CaseResult]) -> list[str]:
    lines = []
    for set_name, set_results in _group_by_set(results).items():
        means = []
        for label, mode, library in _COMPARISONS:
            mode_results = [result for result in set_results if result.case.mode == mode]
            speedups = list(filter(None, (r.compute_speedup(library) for r in mode_results)))
            if speedups:
                details = f"{len(speedups)} cases, lowest {min(speedups):.2f}x"
                means.append(f"{label} {geometric_mean(speedups):.2f}x ({details})")
        if means:
            lines.append(f"{set_name}, geometric means: {'; '.join(means)}.")
    return lines


def _summarize_memory(results: Sequence[CaseResult]) -> list[str]:
    large_results = [r for r in results if r.case.is_large and r.compute_speedup("torch")]
    if not large_results:
        return []
    below_fastest_count = 0
    below_smallest_count = 0
    for result in large_results:
        jax_peak = result.measurements["jaxsr"]["peak"]
        torch_seconds = result.get_seconds_by_setting("torch")
        fastest_first = sorted(torch_seconds, key=torch_seconds.__getitem__)
        torch_peaks = [result.measurements[name]["peak"] for name in fastest_first]
        below_fastest_count += jax_peak <= torch_peaks[0]
        below_smallest_count += jax_peak <= min(torch_peaks)
    return [
        f"Of {len(large_results)} large cases, jaxsr's peak memory is at most that of PyTorch's "
        f"fastest setting in {below_fastest_count}, and at most that of every setting in "
        f"{below_smallest_count}."
    ]


def _summarize_workers(results: Sequence[CaseResult]) -> list[str]:
    differences = []
    descriptions = set()
    for result in results:
        for measurements in result.measurements.values():
            if "seconds" not in measurements:
                continue
            descriptions.add(measurements["description"])
            if "difference" in measurements:
                differences.append(measurements["difference"])
    lines = []
    if differences:
        lines.append(f"The largest difference from a timed peer is {max(differences):.0e}.")
    if descriptions:
        lines.append("; ".join(sorted(descriptions)) + ".")
    return lines


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--chart", "chart_path", type=Path, help="Also plot the speed-ups, as SVG or PNG.")
def main(file: Path, chart_path: Path | None) -> None:
    """Print the Markdown table of the results in FILE."""
    results = list(read_results(file).values())
    print(f"{format_table(results)}\n\n{format_summary(results)}")
    if chart_path:
        from benchmarks.speed.harness.chart import save_chart  # Matplotlib is optional.

        save_chart(results, chart_path)


if __name__ == "__main__":
    main()
