"""The options, error handling and model loading that the subcommands share."""

import atexit
import functools
import gc
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jaxsr._utils.errors import UserError
from jaxsr._utils.registry import import_file

if TYPE_CHECKING:
    from jaxsr.models import Model
    from jaxsr.weights.loading import LoadResult

PATH = click.Path(path_type=Path, readable=False)
POSITIVE_INT = click.IntRange(min=1)
MODEL_HELP = (
    "A jaxsr or PyTorch file, a run directory, a name such as realesrgan-x4plus, or 'bicubic'."
)
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None, "none": None}

tile_option = click.option(
    "--tile",
    type=POSITIVE_INT,
    metavar="N",
    help="The tile size in input pixels; smaller needs less memory.",
)
ensemble_option = click.option(
    "--ensemble",
    is_flag=True,
    help="Average over eight flips and rotations: better, and 8x slower.",
)
_MODEL_OPTIONS = {
    "settings": click.option(
        "--set",
        "settings",
        multiple=True,
        metavar="NAME=VALUE",
        help="Override a setting of the model, such as an assumed one.",
    ),
    "layout": click.option(
        "--layout",
        metavar="NAME",
        help="The PyTorch implementation, such as original or super-image.",
    ),
    "entry": click.option(
        "--entry", metavar="KEY", help="Which weights in a PyTorch file.  [default: the EMA]"
    ),
    "blend": click.option(
        "--blend",
        type=(str, click.FloatRange(0, 1)),
        metavar="M AMOUNT",
        help="Interpolate the weights toward those of model M, by AMOUNT from 0 to 1.",
    ),
    "denoise": click.option(
        "--denoise",
        type=click.FloatRange(0, 1),
        metavar="S",
        help="For realesr-general-x4v3.  [default: 0.5]",
    ),
}


class Command(click.Command):
    """A command that takes `--import`, and reports a `UserError` without a traceback."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        import_option = click.Option(
            ["--import", "imports"],
            type=PATH,
            metavar="FILE",
            multiple=True,
            help="A Python file that registers your own networks, layers, losses or degradations.",
        )
        self.params.append(import_option)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            for path in ctx.params.pop("imports"):
                import_file(path)
            return super().invoke(ctx)
        except (UserError, OSError) as error:
            raise click.ClickException(str(error)) from None
        except MemoryError as error:
            raise click.ClickException(f"Out of memory. {error}") from None


def print_devices() -> None:
    """Prints the devices that JAX uses to stderr."""
    from jaxsr.devices import describe_devices

    click.echo(describe_devices(), err=True)


def initialize_devices() -> None:
    """Enables the persistent compilation cache, and prints the devices."""
    from jaxsr.devices import enable_compilation_cache

    enable_compilation_cache()
    atexit.register(gc.freeze)  # Collecting JAX's objects at exit would take half a second.
    print_devices()


def model_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options for reading a model. The command receives a dictionary, `load_options`."""

    @functools.wraps(command)
    def wrapper(**options: Any) -> Any:
        load_options = {name: options.pop(name) for name in _MODEL_OPTIONS}
        return command(load_options=load_options, **options)

    for option in reversed(_MODEL_OPTIONS.values()):
        wrapper = option(wrapper)
    return wrapper


def open_model(
    source: str, scale: int | None, load_options: Mapping[str, Any] | None = None
) -> "Model":
    """Returns the model that `--model` names. `model_options` supplies `load_options`."""
    return load_model(source, scale, **(load_options or {})).model


def load_model(
    source: str, scale: int | None, *, settings: Sequence[str] = (), **options: Any
) -> "LoadResult":
    """Loads a model, and prints what was detected and assumed.

    Args:
        source: as for `jaxsr.load`.
        scale: the value of `--scale`.
        settings: the values of `--set`, each NAME=VALUE.
        options: the other values of `model_options`.

    Returns:
        The result of `load_with_notes`.
    """
    from jaxsr.weights.loading import load_with_notes, log_notes

    options["requested_scale"] = scale
    options.update(map(parse_setting, settings))
    result = load_with_notes(source, **options)
    log_notes(source, result.notes)
    return result


def parse_setting(text: str) -> tuple[str, Any]:
    """Returns the name and value of `--set NAME=VALUE`. A value that is not JSON is a string."""
    name, separator, value_text = text.partition("=")
    if not separator:
        raise UserError(f"--set takes NAME=VALUE, as in scale=2 or sigma=25, not '{text}'.")
    name = name.replace("-", "_")
    if value_text in _PYTHON_CONSTANTS:
        return name, _PYTHON_CONSTANTS[value_text]
    try:
        return name, json.loads(value_text)
    except ValueError:
        return name, value_text
