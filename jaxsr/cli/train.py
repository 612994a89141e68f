"""The `jaxsr train` command."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import click

from jaxsr._utils.errors import UserError
from jaxsr.cli.common import POSITIVE_INT, Command
from jaxsr.config.defaults import (
    DEFAULT_CONFIG,
    DEFAULT_HOST_TIMEOUT_SECONDS,
    DEFAULT_RUNS_DIRECTORY,
)

_ASSIGNMENT_PATTERN = re.compile(r"(?:--)?(?P<name>[\w.-]+)=(?P<value>.*)", re.DOTALL)
_OPTION_PATTERN = re.compile(r"--(?P<name>[\w.-]+)")


@click.command("train", cls=Command, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, metavar="[CONFIG] [--FIELD VALUE]...")
@click.option(
    "--workdir",
    metavar="DIR",
    help=f"A directory or gs://...  [default: {DEFAULT_RUNS_DIRECTORY}/CONFIG-DATA]",
)
@click.option("--data", metavar="DIR", help="Training images.  [default: built-in photos]")
@click.option("--val", metavar="DIR", help="Validation images.  [default: a built-in photo]")
@click.option("--scale", type=int, metavar="N", help="Short for --model.scale.")
@click.option("--steps", type=int, metavar="N", help="Total number of steps.")
@click.option("--seed", type=int, metavar="N", help="Seed of the weights and the patches.")
@click.option("--coordinator", metavar="ADDRESS:PORT", help="Host 0, if no launcher specifies it.")
@click.option("--hosts", type=POSITIVE_INT, metavar="N", help="Number of processes in the job.")
@click.option("--host-index", type=int, metavar="I", help="Index of this process, from 0.")
@click.option(
    "--host-timeout",
    type=click.IntRange(min=5),
    default=DEFAULT_HOST_TIMEOUT_SECONDS,
    show_default=True,
    metavar="SECONDS",
    help="Time without a heartbeat until a host is considered dead.",
)
def train_command(
    arguments: Sequence[str],
    workdir: str | None,
    data: str | None,
    val: str | None,
    scale: int | None,
    steps: int | None,
    seed: int | None,
    coordinator: str | None,
    hosts: int | None,
    host_index: int | None,
    host_timeout: int,
) -> None:
    """Train a network, or resume its run.

    CONFIG is a YAML file or a built-in name such as edsr_baseline_x4. Without one, a small x4
    network trains in about a minute. Any config field is set by its dotted name:

    \b
      jaxsr train edsr_baseline_x4 --data photos --optimizer.learning_rate 2e-4
    """
    from jaxsr.distributed import join_hosts
    from jaxsr.training import train

    option_values = {
        "workdir": workdir,
        "steps": steps,
        "seed": seed,
        "data.train": data,
        "data.val": val,
        "model.scale": scale,
    }
    config_source, overrides = parse_config_arguments(arguments, option_values)
    join_hosts(coordinator, hosts, host_index, timeout=host_timeout)
    _configure_compilation_cache()
    train(config_source, overrides)


def parse_config_arguments(
    arguments: Sequence[str], option_values: Mapping[str, Any] | None = None
) -> tuple[str, dict[str, Any]]:
    """Parses the command-line arguments that specify a config.

    Args:
        arguments: at most one config file or name, and any number of overrides of the form
            `--name value`, `--name=value` or `name=value`.
        option_values: the values of the command's own options, by dotted field name. They have
            precedence over `arguments`. None means that an option was not passed.

    Returns:
        The `source` and the `overrides` for `load_config`.
    """
    config_sources = []
    overrides = {}
    remaining_arguments = iter(arguments)
    for argument in remaining_arguments:
        match = _ASSIGNMENT_PATTERN.fullmatch(argument) or _OPTION_PATTERN.fullmatch(argument)
        if match is None:
            config_sources.append(argument)
            continue
        text = match.groupdict().get("value")
        if text is None:
            text = next(remaining_arguments, None)
        if text is None or text.startswith("--"):
            raise UserError(f"{argument} needs a value.")
        field_name = match["name"].replace("-", "_")
        overrides[field_name] = _parse_field_value(field_name, text)

    for field_name, value in (option_values or {}).items():
        if value is not None:
            overrides[field_name] = value

    if not config_sources:
        return DEFAULT_CONFIG, overrides
    if len(config_sources) > 1:
        raise UserError(f"Give one config, not {' and '.join(map(repr, config_sources))}.")
    return config_sources[0], overrides


def _parse_field_value(field_name: str, text: str) -> Any:
    from jaxsr.config.loading import parse_yaml
    from jaxsr.config.schema import Role, find_fields_with_role

    if field_name in find_fields_with_role(Role.PATH) and text != "null":
        return text
    return parse_yaml(text, f"'{field_name}'")


def _configure_compilation_cache() -> None:
    """Enables the persistent compilation cache, or disables one that the hosts do not share."""
    from jaxsr import devices
    from jaxsr.distributed import collectives, shared_storage

    devices.enable_compilation_cache()
    if shared_storage.has_unshared_compilation_cache():
        devices.disable_compilation_cache()
        if collectives.is_primary_process():
            click.echo("The compilation cache is disabled: the hosts do not share its directory.")
