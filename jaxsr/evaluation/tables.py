"""Formatting reports as text, Markdown, CSV or JSON.

A format is a function from rows to a string, listed in `TABLE_FORMATTERS`. `jaxsr eval --help`
reads that list, so this module imports nothing slow.
"""

import csv
import dataclasses
import io
import json
import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxsr._utils.errors import UserError, suggest_name
from jaxsr.evaluation.protocols import Report, Score

_LPIPS_PROTOCOL = "VGG v0.1, RGB, uncropped"
_ZERO_WIDTH_JOINERS = "\u200c\u200d"


class TableRow(NamedTuple):
    """The results of one model.

    Attributes:
        model: the model's name.
        reports: the result of `evaluate` for each dataset, by the dataset's name.
    """

    model: str
    reports: Mapping[str, Report]


def format_table(rows: Sequence[TableRow], table_format: str = "text") -> str:
    """Formats results with a row for each model and a column for each dataset, as papers do.

    Args:
        rows: they must all have the same datasets and metrics.
        table_format: "text", "markdown", "csv" or "json". For one model on one dataset, "text"
            has a line for each image, and "json" is one object instead of a list of `results`.

    Returns:
        The table with its protocols, without a final newline.

    >>> from jaxsr.evaluation import Protocol
    >>> report = Report(Protocol(scale=2, crop=2), {"baby.png": Score(37.07, 0.9523)})
    >>> print(format_table([TableRow("bicubic", {"Set5": report})], "markdown"))
    | Model | Scale | Set5 |
    |---|---|---|
    | bicubic | x2 | 37.07 / 0.9523 |
    <BLANKLINE>
    PSNR / SSIM: x2, Y channel, 8-bit, 2 px border cropped, MATLAB bicubic inputs
    """
    if table_format not in TABLE_FORMATTERS:
        hint = suggest_name(table_format, TABLE_FORMATTERS)
        raise UserError(f"There is no table format '{table_format}'. {hint}")
    return TABLE_FORMATTERS[table_format](_align_columns(rows))


def _format_text(rows: Sequence[TableRow]) -> str:
    reports = _list_reports(rows)
    if len(reports) == 1:
        return _format_image_scores(reports[0])
    cells = _build_cells(rows, _escape_control_characters)
    column_widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row_cells, column_widths)).rstrip() for row_cells in cells]
    return "\n".join([*lines, "", *_build_legend(rows)])


def _format_markdown(rows: Sequence[TableRow]) -> str:
    cells = _build_cells(rows, _escape_markdown)
    header, *body = [f"| {' | '.join(row_cells)} |" for row_cells in cells]
    separator = "|---" * len(cells[0]) + "|"
    table = "\n".join([header, separator, *body])
    return "\n\n".join([table, *_build_legend(rows)])


def _format_csv(rows: Sequence[TableRow]) -> str:
    records = []
    for row in rows:
        record = {"model": _escape_formula(row.model), "scale": _format_scales(row)}
        for dataset, report in row.reports.items():
            for metric, value in report.mean.to_dict().items():
                record[f"{_escape_formula(dataset)} {metric}"] = f"{value:.4f}"
        record["protocol"] = _format_protocols(row)
        records.append(record)
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(records[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return buffer.getvalue().rstrip("\n")


def _format_json(rows: Sequence[TableRow]) -> str:
    reports = _list_reports(rows)
    if len(reports) == 1:
        return json.dumps(_serialize_report(reports[0]), indent=2)
    results = []
    for row in rows:
        for dataset, report in row.reports.items():
            results.append({"model": row.model, "data": dataset, **_serialize_report(report)})
    return json.dumps({"results": results}, indent=2)


TABLE_FORMATTERS: dict[str, Callable[[Sequence[TableRow]], str]] = {
    "text": _format_text,
    "markdown": _format_markdown,
    "csv": _format_csv,
    "json": _format_json,
}


def _align_columns(rows: Sequence[TableRow]) -> list[TableRow]:
    """Returns `rows` with their datasets in one order, or raises a `UserError` if they differ."""
    if not rows or not rows[0].reports:
        raise UserError("`rows` must contain at least one report.")
    datasets = list(rows[0].reports)
    aligned_rows = []
    for row in rows:
        if set(row.reports) != set(datasets):
            raise UserError(
                f"All rows must have the same datasets, but {rows[0].model} has {datasets} "
                f"and {row.model} has {list(row.reports)}."
            )
        reports = {dataset: row.reports[dataset] for dataset in datasets}
        aligned_rows.append(TableRow(row.model, reports))
    metric_names = {tuple(report.mean.to_dict()) for report in _list_reports(rows)}
    if len(metric_names) > 1:
        raise UserError(f"All reports must have the same metrics, not {sorted(metric_names)}.")
    return aligned_rows


def _list_reports(rows: Sequence[TableRow]) -> list[Report]:
    return [report for row in rows for report in row.reports.values()]


def _format_image_scores(report: Report) -> str:
    """Returns a line for each image of `report`, and one for the mean."""
    names = [*map(_escape_control_characters, report.images), "mean"]
    scores = [*report.images.values(), report.mean]
    name_width = max(map(len, names))
    lines = []
    for name, score in zip(names, scores, strict=True):
        line = f"{name:<{name_width}}  {score.psnr:6.3f} dB  {score.ssim:.4f} SSIM"
        line += f"  ({report.protocol})"
        if score.lpips is not None:
            line += f"  {score.lpips:.4f} LPIPS ({_LPIPS_PROTOCOL})"
        lines.append(line)
    return "\n".join(lines)


def _build_cells(rows: Sequence[TableRow], escape_name: Callable[[str], str]) -> list[list[str]]:
    """Returns the cells of the header, followed by those of each row."""
    cells = [["Model", "Scale", *map(escape_name, rows[0].reports)]]
    for row in rows:
        scores = [_format_score(report.mean) for report in row.reports.values()]
        cells.append([escape_name(row.model), f"x{_format_scales(row)}", *scores])
    return cells


def _build_legend(rows: Sequence[TableRow]) -> list[str]:
    """Returns a line with the metrics' names for each distinct protocol."""
    first_report = _list_reports(rows)[0]
    metric_names = " / ".join(first_report.mean.to_dict()).upper()
    protocols = dict.fromkeys(map(_format_protocols, rows))
    return [f"{metric_names}: {protocol}" for protocol in protocols]


def _format_score(score: Score) -> str:
    texts = []
    for metric, value in score.to_dict().items():
        decimals = 2 if metric == "psnr" else 4
        texts.append(f"{value:.{decimals}f}")
    return " / ".join(texts)


def _format_scales(row: TableRow) -> str:
    scales = [str(report.protocol.scale) for report in row.reports.values()]
    return "/".join(dict.fromkeys(scales))


def _format_protocols(row: TableRow) -> str:
    descriptions = []
    for report in row.reports.values():
        description = str(report.protocol)
        if report.lpips is not None:
            description += f" (LPIPS: {_LPIPS_PROTOCOL})"
        descriptions.append(description)
    return "; ".join(dict.fromkeys(descriptions))


def _serialize_report(report: Report) -> dict[str, Any]:
    protocol = dataclasses.asdict(report.protocol)
    protocol["description"] = str(report.protocol)
    if report.lpips is not None:
        protocol["lpips"] = _LPIPS_PROTOCOL
    images = [{"name": name, **_serialize_score(score)} for name, score in report.images.items()]
    return {**_serialize_score(report.mean), "protocol": protocol, "images": images}


def _serialize_score(score: Score) -> dict[str, float | None]:
    # JSON has no infinity, which is the PSNR of identical images.
    values = score.to_dict()
    return {metric: value if math.isfinite(value) else None for metric, value in values.items()}


def _escape_control_characters(name: str) -> str:
    """Escapes what a terminal would interpret. Spaces and joiners of any script are kept."""
    characters = []
    for character in name:
        is_space = unicodedata.category(character) == "Zs"
        if character.isprintable() or is_space or character in _ZERO_WIDTH_JOINERS:
            characters.append(character)
        else:
            characters.append(repr(character)[1:-1])
    return "".join(characters)


def _escape_markdown(name: str) -> str:
    return re.sub(r"([\\`*_|\[\]<>&~$])", r"\\\1", _escape_control_characters(name))


def _escape_formula(name: str) -> str:
    """Prefixes a quote to a `name` that a spreadsheet would run as a formula."""
    return re.sub(r"^(?=\s*[=+@-])", "'", _escape_control_characters(name))
