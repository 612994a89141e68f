"""`jaxsr compile`."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jaxsr._utils.errors import UserError
from jaxsr.cli import common
from jaxsr.cli.train import parse_config_arguments

if TYPE_CHECKING:
    from jaxsr.backend import Backend

_TRAINING_MEMORY_HINT = "Lower data.batch_size, raise micro_batches, or set remat to true."
_FORWARD_MEMORY_HINT = "Pass a smaller --tile to jaxsr upscale."


def _parse_size(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"([1-9][0-9]{0,4})x([1-9][0-9]{0,4})", text.lower())
    if match is None:
        raise click.BadParameter(f"expected HEIGHTxWIDTH, as in 480x640, not {text!r}.")
    return int(match[1]), int(match[2])


@click.command("compile", cls=common.Command, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, metavar="[CONFIG] [--FIELD VALUE]...")
@click.option(
    "--target",
    "target_name",
    required=True,
    metavar="CARD[:N]",
    help="t4, l4, a100 (40 GB), a100-80gb, h100 or h200, and the device count, as in h100:8.",
)
@click.option(
    "--forward",
    "forward_size",
    callback=_parse_size,
    metavar="HxW",
    help="Compile the forward pass for an input of this size, instead of the train step.",
)
@click.option(
    "--convolutions",
    type=click.Choice(["xla", "fused"]),
    help="cuDNN through XLA, or the Pallas kernels for Hopper.  [default: as in training]",
)
@click.option("--scale", type=int, metavar="N", help="Short for --model.scale.")
@click.option("--data", metavar="DIR", help="Accepted as in jaxsr train, but not read.")
@click.option("--hlo", "hlo_path", type=common.PATH, metavar="FILE", help="Write the compiled HLO.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def compile_command(
    arguments: Sequence[str],
    target_name: str,
    forward_size: tuple[int, int] | None,
    convolutions: str | None,
    scale: int | None,
    data: str | None,
    hlo_path: Path | None,
    as_json: bool,
) -> None:
    """Compile a train step or a forward pass for a GPU, without one.

    It reports the memory, kernel launches and collectives of the program that jaxsr train or jaxsr
    upscale would run. It needs the cuda extra, but no data. Settings are those of jaxsr train:

    \b
      jaxsr compile rcan_x4 --target h100:8 --precision bfloat16 --data.batch_size 128
    """
    with _isolate_from_gpus():
        import jax

        from jaxsr import backend, compilation
        from jaxsr._utils.files import write_atomically
        from jaxsr.compilation import summary
        from jaxsr.config import load_config

        target = compilation.parse_target(target_name)
        shortcuts = {"model.scale": scale, "data.train": data}
        config_name, overrides = parse_config_arguments(arguments, shortcuts)
        config = load_config(config_name, overrides)
        if hlo_path is not None and (hlo_path.is_dir() or not hlo_path.parent.is_dir()):
            raise UserError(f"--hlo must be a file in an existing directory, not {hlo_path}.")
        devices = compilation.get_target_devices(target)

        selected_backend = _select_backend(convolutions, devices)
        with backend.use_backend(selected_backend):
            if forward_size is None:
                lowered = compilation.lower_train_step(config, devices)
                program = f"train step, batch size {config.data.batch_size}"
                memory_hint = _TRAINING_MEMORY_HINT
            else:
                lowered = compilation.lower_upscale(config, *forward_size, devices)
                program = f"forward pass, {forward_size[0]}x{forward_size[1]}, on one device"
                memory_hint = _FORWARD_MEMORY_HINT
        report = compilation.compile_program(lowered)

    if hlo_path is not None:
        write_atomically(hlo_path, report.hlo_text.encode())
    if as_json:
        header = {
            "config": config_name,
            "program": program,
            "precision": config.precision,
            "jax_version": jax.__version__,
        }
        click.echo(json.dumps(header | summary.summarize_report(report, target)))
        return
    click.echo(f"Program: {config_name}, {program}, {config.precision}")
    click.echo(f"Target: {target.device_count} x {target.card.device_kind} (JAX {jax.__version__})")
    click.echo(f"\n{summary.format_report(report, target, memory_hint)}")


@contextlib.contextmanager
def _isolate_from_gpus() -> Iterator[None]:
    """Starts JAX on the CPU, hides this machine's GPUs and silences XLA's logs."""
    variables = {
        "CUDA_VISIBLE_DEVICES": "",
        "TF_CPP_MIN_LOG_LEVEL": os.environ.get("TF_CPP_MIN_LOG_LEVEL", "3"),
    }
    previous_environment = dict(os.environ)
    os.environ.update(variables)
    try:
        import jax

        jax.config.update("jax_platforms", "cpu")
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(previous_environment)


def _select_backend(convolutions: str | None, devices: Sequence[Any]) -> "Backend":
    from jaxsr import backend

    if convolutions is None:
        return backend.select_backend(devices[:1])
    if convolutions == "xla":
        return backend.GPU
    if devices[0].compute_capability != "9.0":
        raise UserError(
            f"--convolutions fused needs the target h100 or h200, not {devices[0].device_kind}."
        )
    if not backend.jax_supports_fused_conv():
        raise UserError(
            "--convolutions fused needs a newer JAX. Upgrade it, on Python 3.12 or later."
        )
    return backend.HOPPER
