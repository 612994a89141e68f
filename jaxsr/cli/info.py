"""`jaxsr info`: describes a model, proposes one for a budget, or lists the known names."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jaxsr._utils.errors import UserError
from jaxsr.cli import common

if TYPE_CHECKING:
    from jaxsr.models import Model, ModelSummary

_DEFAULT_SCALE = 4
_COUNT_MULTIPLIERS = {"": 1, "k": 1e3, "m": 1e6}


def _parse_count(text: str) -> float:
    """Returns the positive number in a text such as "500k", "1.5M" or "1,000,000"."""
    match = re.fullmatch(r"([\d.e]+)([km]?)", re.sub("[,_]", "", text.lower()))
    if not match or float(match[1]) <= 0:
        raise ValueError(f"{text} is not a count such as 500k or 1.5M")
    number, suffix = match.groups()
    return float(number) * _COUNT_MULTIPLIERS[suffix]


def parse_size(text: str) -> tuple[int, int]:
    """Returns (height, width) from "WxH", or from one number for a square."""
    match = re.fullmatch(r"([1-9]\d*)(?:[x\u00d7]([1-9]\d*))?", text.lower())
    if not match:
        raise ValueError(f"{text} is not a size such as 320x180")
    width, height = match.groups()
    return int(height or width), int(width)


@click.command("info", cls=common.Command)
@click.argument("name", required=False, metavar="[M]")
@click.option("--preset", metavar="NAME", help="One of the network's published configurations.")
@click.option("--scale", type=common.POSITIVE_INT, metavar="N", help="[default: the model's, or 4]")
@click.option(
    "--size",
    type=parse_size,
    default="320x180",
    show_default=True,
    metavar="WxH",
    help="The input size for which to count FLOPs.",
)
@click.option(
    "--max-params", type=_parse_count, metavar="N", help="A parameter budget, such as 500k or 1.5M."
)
@click.option(
    "--max-gflops",
    type=click.FloatRange(0, min_open=True),
    metavar="N",
    help="A compute budget, for an input of --size.",
)
@click.option("-o", "--output", type=common.PATH, help="Where to write the proposed config.")
@common.model_options
def info_command(
    name: str | None,
    preset: str | None,
    scale: int | None,
    size: tuple[int, int],
    max_params: float | None,
    max_gflops: float | None,
    output: Path | None,
    load_options: dict[str, Any],
) -> None:
    """Describe a model, or propose one for a budget.

    M is a network's name, a config, a model file or a run directory. With a budget instead, it
    prints a config that fits. With neither, it lists the networks, configs and devices.
    """
    has_budget = bool(max_params or max_gflops)
    if (name and has_budget) or (output and not has_budget):
        raise click.UsageError("Pass either a model, or a budget with an optional --output.")
    common.print_devices()
    if has_budget:
        _print_proposal(scale or _DEFAULT_SCALE, size, max_params, max_gflops, output)
    elif name:
        _print_summary(_resolve_model(name, preset, scale, load_options), size)
    else:
        _print_catalog()


def _resolve_model(
    name: str, preset: str | None, scale: int | None, load_options: dict[str, Any]
) -> "Model":
    """Returns the network that the argument M and the options specify."""
    from jaxsr.config.catalog import find_architecture
    from jaxsr.models import check_scale

    overrides: dict[str, Any] = {}
    if preset is not None:
        overrides["preset"] = preset
    if scale is not None:
        overrides["scale"] = scale
    overrides.update(map(common.parse_setting, load_options["settings"]))
    architecture = find_architecture(name, overrides)
    if architecture is not None:
        return architecture
    if preset is not None:
        raise UserError("--preset applies to a network's name, not to a file.")
    model = common.open_model(name, scale, load_options)
    check_scale(model, scale)
    return model


def _print_summary(model: "Model", size: tuple[int, int]) -> None:
    from jaxsr.models import summarize_model

    summary = summarize_model(model, *size)
    click.echo(summary.name)
    for name, value in summary.arguments.items():
        click.echo(f"  {name}: {value}")
    for line in _format_costs(summary, size):
        click.echo(line)


def _print_proposal(
    scale: int,
    size: tuple[int, int],
    max_parameters: float | None,
    max_gflops: float | None,
    output_path: Path | None,
) -> None:
    """Prints a config that fits the budgets, and writes it to `output_path` if that is set."""
    from jaxsr._utils.files import write_atomically
    from jaxsr.config.design import propose_config
    from jaxsr.config.loading import dump_yaml
    from jaxsr.models import build_abstract_model, summarize_model

    if output_path and output_path.exists():
        raise UserError(f"{output_path} exists. Choose another name.")
    config = propose_config(scale, size, max_parameters=max_parameters, max_gflops=max_gflops)
    summary = summarize_model(build_abstract_model(config["model"]), *size)
    header = "".join(f"# {line}\n" for line in _format_costs(summary, size))
    text = header + dump_yaml(config).decode()
    click.echo(text, nl=False)
    if output_path:
        write_atomically(output_path, text.encode())
        click.echo(f"Wrote {output_path}; `jaxsr train` takes it as its config.", err=True)


def _print_catalog() -> None:
    from jaxsr.config.catalog import list_names, list_presets

    click.echo("networks and their presets:")
    for network, presets in list_presets().items():
        click.echo(f"  {network:<16} {', '.join(presets)}".rstrip())
    for category, names in list_names().items():
        click.echo(f"{category}: {', '.join(names)}")


def _format_costs(summary: "ModelSummary", size: tuple[int, int]) -> list[str]:
    """Returns one line each for the parameter count, the FLOPs and the receptive field."""
    height, width = size
    gflops = f"{summary.flops / 1e9:,.2f}, at two per multiply-add"
    if summary.folded_flops < summary.flops:
        gflops += f" ({summary.folded_flops / 1e9:,.2f} with the tail folded)"
    receptive_field = "the whole image"
    if summary.receptive_field is not None:
        receptive_field = f"{summary.receptive_field} input pixels wide"
    return [
        f"Parameters: {summary.parameter_count:,}",
        f"GFLOPs for a {width}x{height} input: {gflops}",
        f"Receptive field: {receptive_field}",
    ]
