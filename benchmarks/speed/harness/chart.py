"""Plots each case's speed-up over PyTorch as a bar chart."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from benchmarks.speed.harness.cases import HELD_OUT_CASES
from benchmarks.speed.harness.results import CaseResult

_MAIN_COLOR = "#2f6db5"
_HELD_OUT_COLOR = "#a3c1e6"
_RUNTIME_MARKER: dict[str, Any] = {
    "marker": "D",
    "color": "#d9730d",
    "markersize": 4,
    "linestyle": "",
}


def save_chart(results: Sequence[CaseResult], path: Path) -> None:
    """Writes a chart with a panel for the forward cases and one for the train cases."""
    results_by_mode: dict[str, list[CaseResult]] = {"forward": [], "train": []}
    for result in results:
        if result.compute_speedup("torch"):
            results_by_mode[result.case.mode].append(result)
    bar_count = max(map(len, results_by_mode.values()))
    # The SVG options keep text as text, and make the file reproducible.
    with matplotlib.rc_context({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "jaxsr"}):
        figure = Figure(figsize=(10, 1.2 + 0.19 * bar_count), layout="constrained")
        panels = figure.subplots(1, 2, sharex=True)
        for axes, mode in zip(panels, results_by_mode, strict=True):
            _plot_speedups(axes, results_by_mode[mode])
            axes.set(title=mode.capitalize(), ylim=(bar_count - 0.4, -0.6))
        handles = [
            Patch(color=_MAIN_COLOR, label="Against the best PyTorch setting tried"),
            Patch(color=_HELD_OUT_COLOR, label="The same, on held-out cases"),
            Line2D([], [], label="Against the faster of OpenVINO and ncnn", **_RUNTIME_MARKER),
        ]
        figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(path, dpi=110, metadata={"Date": None})


def _plot_speedups(axes: Axes, results: Sequence[CaseResult]) -> None:
    for index, result in enumerate(results):
        speedup = result.compute_speedup("torch") or 0
        color = _HELD_OUT_COLOR if result.case in HELD_OUT_CASES else _MAIN_COLOR
        axes.barh(index, speedup, 0.72, color=color)
        runtime_speedup = result.compute_speedup("runtime")
        if runtime_speedup:
            axes.plot(runtime_speedup, index, **_RUNTIME_MARKER)
        axes.text(1.01, index, f"{speedup:.2f}x", va="center", transform=axes.get_yaxis_transform())
    labels = [result.case.name.replace(f", {result.case.mode}", ",") for result in results]
    axes.set_yticks(range(len(results)), labels)
    axes.tick_params(axis="y", length=0)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.axvline(2, color="gray", linewidth=0.8, linestyle=":")
    axes.set_xlabel("jaxsr's speed-up")
    axes.spines[["top", "right"]].set_visible(False)
