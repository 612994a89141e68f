"""Formats the results as Markdown tables."""

import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from scipy import stats

from benchmarks.studies.ablations.variants import CLAIMS

ResultsBySeed = Mapping[int, Mapping[str, Any]]

_CHECKERBOARD_STAGES = ("start", "early", "end")


def format_report(results: Mapping[str, ResultsBySeed], test_names: Sequence[str]) -> str:
    """Returns a table of the variants, and one of the claims whose two variants have results."""
    results = {variant: by_seed for variant, by_seed in results.items() if by_seed}
    return (
        "PSNR in dB, with its standard deviation over the seeds. "
        "Tint and checkerboard are in 8-bit values.\n\n"
        f"{_format_variant_table(results, test_names)}\n\n"
        "The mean of the seeds' differences in dB, with its 95% confidence interval. "
        "It is within noise if the interval contains zero.\n\n"
        f"{_format_claim_table(results, test_names)}\n"
    )


def format_gain(variant_psnrs: Mapping[int, float], baseline_psnrs: Mapping[int, float]) -> str:
    """Formats the mean paired difference over the common seeds, with Student's 95% interval."""
    seeds = variant_psnrs.keys() & baseline_psnrs.keys()
    differences = [variant_psnrs[seed] - baseline_psnrs[seed] for seed in seeds]
    if not differences:
        return ""
    if len(differences) == 1:
        return f"{differences[0]:+.3f} (one seed)"
    mean = statistics.fmean(differences)
    margin = stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)
    text = f"{mean:+.3f} ± {margin:.3f}"
    if abs(mean) > margin:
        return f"**{text}**"
    return f"{text} (noise)"


def _format_variant_table(results: Mapping[str, ResultsBySeed], test_names: Sequence[str]) -> str:
    header = ["Variant", "Parameters", "Seeds", *map(_escape_markdown, test_names), "Tint"]
    header += [f"Checkerboard, {stage}" for stage in _CHECKERBOARD_STAGES]
    rows = [_format_variant_row(name, by_seed, test_names) for name, by_seed in results.items()]
    return _format_table(header, rows)


def _format_variant_row(
    variant: str, results: ResultsBySeed, test_names: Sequence[str]
) -> list[str]:
    converged = [result for result in results.values() if not result["diverged"]]
    diverged_count = len(results) - len(converged)
    seeds_cell = str(len(converged))
    if diverged_count:
        seeds_cell += f", and {diverged_count} diverged"
    parameter_count = next(iter(results.values()))["parameters"]
    cells = [f"`{variant}`", f"{parameter_count:,}", seeds_cell]
    for name in test_names:
        cells.append(_format_mean_and_stdev(list(_get_psnrs(results, name).values())))
    tints = [result["scores"][name]["tint"] for result in converged for name in test_names]
    cells.append(_format_mean(tints))
    checkerboards = [result["checkerboard"] for result in converged]
    for stage in _CHECKERBOARD_STAGES:
        cells.append(_format_mean([values[stage] for values in checkerboards if stage in values]))
    return cells


def _format_claim_table(results: Mapping[str, ResultsBySeed], test_names: Sequence[str]) -> str:
    rows = []
    for claim in CLAIMS:
        if claim.variant not in results or claim.baseline not in results:
            continue
        row = [claim.change, f"`{claim.variant}` - `{claim.baseline}`", claim.expected_effect]
        for name in test_names:
            variant_psnrs = _get_psnrs(results[claim.variant], name)
            baseline_psnrs = _get_psnrs(results[claim.baseline], name)
            row.append(format_gain(variant_psnrs, baseline_psnrs))
        rows.append(row)
    header = ["Change", "Variants", "Claimed", *map(_escape_markdown, test_names)]
    return _format_table(header, rows)


def _get_psnrs(results: ResultsBySeed, test_name: str) -> dict[int, float]:
    """Returns the PSNR of each seed that did not diverge."""
    return {
        seed: result["scores"][test_name]["psnr"]
        for seed, result in results.items()
        if not result["diverged"]
    }


def _format_mean(values: Sequence[float]) -> str:
    return f"{statistics.fmean(values):.2f}" if values else ""


def _format_mean_and_stdev(values: Sequence[float]) -> str:
    if not values:
        return ""
    text = f"{statistics.fmean(values):.3f}"
    if len(values) > 1:
        text += f" ± {statistics.stdev(values):.3f}"
    return text


def _escape_markdown(text: str) -> str:
    return re.sub(r"([^\w /.-]|_)", r"\\\1", text)


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    separator = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, separator, *rows])
