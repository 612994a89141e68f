"""`jaxsr convert`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jaxsr._utils.errors import UserError
from jaxsr.cli import common
from jaxsr.cli.info import parse_size

if TYPE_CHECKING:
    from jaxsr.models import Generator
    from jaxsr.weights.torch.converter import StateDict

_FORMATS_BY_SUFFIX = {".safetensors": "jaxsr", ".pth": "PyTorch", ".pt": "PyTorch", ".onnx": "ONNX"}


@click.command("convert", cls=common.Command)
@click.argument("source")
@click.argument("target", type=common.PATH)
@click.option("--verify", is_flag=True, help="Compare with PyTorch code; needs the verify extra.")
@click.option("--scale", type=common.POSITIVE_INT, metavar="N", help="For SRCNN and VDSR.")
@common.model_options
@click.option("--to-layout", metavar="NAME", help="The PyTorch implementation to export for.")
@click.option("--size", type=parse_size, metavar="WxH", help="For ONNX: a fixed input size.")
@click.option("--overwrite", is_flag=True, help="Replace an existing TARGET; never the SOURCE.")
def convert_command(
    source: str,
    target: Path,
    verify: bool,
    scale: int | None,
    load_options: dict[str, Any],
    to_layout: str | None,
    size: tuple[int, int] | None,
    overwrite: bool,
) -> None:
    """Convert a model from PyTorch, or to PyTorch or ONNX.

    SOURCE is anything that --model takes. TARGET ends in .safetensors for a jaxsr file, in .pth
    or .pt for PyTorch, or in .onnx.

    \b
      jaxsr convert RealESRGAN_x4plus.pth model.safetensors --verify
      jaxsr convert runs/edsr_baseline_x4 edsr.onnx
    """
    target_format = _FORMATS_BY_SUFFIX.get(target.suffix.lower())
    if target_format is None:
        raise UserError(f"End the name of {target} in one of {', '.join(_FORMATS_BY_SUFFIX)}.")
    if to_layout and target_format != "PyTorch":
        raise UserError("--to-layout is for a target that ends in .pth or .pt.")
    if size and target_format != "ONNX":
        raise UserError("--size is for a target that ends in .onnx.")
    from jaxsr import weights
    from jaxsr.models.registry import check_scale

    common.print_devices()
    target = target.expanduser()
    sources = [source]
    if load_options["blend"]:
        sources.append(load_options["blend"][0])
    _check_target(target, sources, overwrite)
    model, state_dict, notes = common.load_model(source, scale, **load_options)
    check_scale(model, scale)

    if verify and state_dict:
        _verify_tensors(model, state_dict, "The source's tensors")
    if target_format == "jaxsr":
        if verify and not state_dict:
            subject = "No single PyTorch source to compare with. jaxsr's own export of the model"
            _verify_tensors(model, weights.to_state_dict(model), subject)
        weights.save(model, target, notes=[f"From {Path(source).name}.", *notes])
    elif target_format == "PyTorch":
        if verify:
            _verify_tensors(model, weights.to_state_dict(model, to_layout), "The exported tensors")
        click.echo("\n".join(weights.export_torch(model, target, to_layout)))
    else:  # An ONNX file is always verified.
        click.echo(weights.export_onnx(model, target, size=size))
    click.echo(f"Wrote {target}")


def _check_target(target: Path, sources: list[str], overwrite: bool) -> None:
    """Raises a `UserError` if `target` is one of `sources`, or exists without `overwrite`."""
    from jaxsr.weights import locate
    from jaxsr.weights.loading import is_bicubic

    if not target.exists():
        return
    for source in sources:
        if not is_bicubic(source) and target.samefile(locate(source)):
            raise UserError(f"{target} is a source of this conversion. Choose another name.")
    if not overwrite:
        raise UserError(f"{target} exists. Pass --overwrite to replace it.")


def _verify_tensors(model: "Generator", tensors: "StateDict", subject: str) -> None:
    """Prints the comparison of `model` with a PyTorch module of `tensors`; raises if it fails."""
    from jaxsr.weights import upstream_module, verify

    result = verify(model, upstream_module(model, tensors))
    if not result.ok:
        raise UserError(f"{subject}: {result} Nothing was written.")
    click.echo(f"{subject}: {result}")
