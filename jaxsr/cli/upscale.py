"""`jaxsr upscale`."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from jaxsr._utils.errors import UserError
from jaxsr.cli import batch, common

_FORMATS = click.Choice(["png", "jpg", "webp", "tif", "bmp"], case_sensitive=False)
_PRECISIONS = click.Choice(["highest", "float32", "bfloat16"], case_sensitive=False)
_SCALE = click.FloatRange(0, 1000, min_open=True)
_SIZE_PATTERN = re.compile(r"([1-9]\d*)?[x\u00d7]([1-9]\d*)?")


def _parse_size(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> tuple[int | None, int | None] | None:
    """Converts `--size WxH` to (height, width), with None for a length that is omitted."""
    if text is None:
        return None
    match = _SIZE_PATTERN.fullmatch(text.lower())
    if match is None or not any(match.groups()):
        raise click.BadParameter(f"write it as 3840x2160, 3840x or x2160, not '{text}'.")
    width, height = (int(length) if length else None for length in match.groups())
    return height, width


@click.command("upscale", cls=common.Command)
@click.argument("inputs", nargs=-1, required=True, type=common.PATH, metavar="INPUT...")
@click.option("-o", "--output", required=True, type=common.PATH, help="A file, or a directory.")
@click.option(
    "--model", default="mini-photo", show_default=True, metavar="M", help=common.MODEL_HELP
)
@click.option("--scale", type=_SCALE, metavar="N", help="Such as 1.5.  [default: the model's]")
@click.option(
    "--size",
    callback=_parse_size,
    metavar="WxH",
    help="The output size; Wx or xH keeps the aspect ratio.",
)
@click.option(
    "--format", "extension", type=_FORMATS, help="For a directory.  [default: each input's]"
)
@common.tile_option
@common.ensemble_option
@click.option(
    "--precision",
    type=_PRECISIONS,
    help="Of the network.  [default: float32; highest for 16-bit images]",
)
@click.option("--compare", is_flag=True, help="Also write each result beside bicubic upscaling.")
@batch.resume_option
@batch.adopt_option
@batch.overwrite_option
@common.model_options
def upscale_command(
    inputs: Sequence[Path],
    output: Path,
    model: str,
    extension: str | None,
    compare: bool,
    resume: bool,
    adopt: bool,
    overwrite: bool,
    load_options: Mapping[str, Any],
    **options: Any,
) -> None:
    """Upscale image files or directories, keeping their channels, bit depth and color profile."""
    scale = options["scale"]
    overwrite_hint = batch.get_overwrite_hint(resume, overwrite, adopt)
    if scale and options["size"]:
        raise click.UsageError("Give only one of --scale and --size.")
    if scale and math.isnan(scale):
        raise click.UsageError("--scale takes a number.")
    from jaxsr.inference import Upscaler
    from jaxsr.inference.files import compute_model_id, get_comparison_path, upscale_files

    common.initialize_devices()
    plan = _plan_outputs(inputs, output, extension, compare, overwrite_hint)
    network = common.open_model(model, scale and math.ceil(scale), load_options)
    upscaler = Upscaler(network, progress=True, **options)
    # `tile` is left out, so that a file that ran out of memory can be resumed with a smaller one.
    settings = {
        "model": compute_model_id(network),
        "scale": scale or network.scale,
        "size": options["size"],
        "ensemble": options["ensemble"],
        "precision": options["precision"],
    }
    summary = batch.write_outputs(
        functools.partial(upscale_files, upscaler, compare=compare),
        plan,
        output,
        command="upscale",
        settings=settings,
        resume=resume,
        adopt=adopt,
        is_complete=lambda path: not compare or get_comparison_path(path).exists(),
    )
    click.echo(summary)


def _plan_outputs(
    inputs: Sequence[Path],
    output: Path,
    extension: str | None,
    compare: bool,
    overwrite_hint: str | None,
) -> dict[Path, Path]:
    """Returns the input path for each output path, after checking that all can be written."""
    from jaxsr.inference.files import get_comparison_path
    from jaxsr.media.discovery import find_unsupported_images
    from jaxsr.media.formats import IMAGE_FORMATS, get_image_format
    from jaxsr.media.output_paths import check_outputs, plan_outputs

    suffix = extension and f".{extension}"
    plan = plan_outputs(inputs, output, "upscale", suffix)
    if suffix and output in plan and get_image_format(output) is not IMAGE_FORMATS[suffix]:
        raise UserError(f"The name {output} contradicts --format {extension}.")
    comparison_paths = []
    if compare:
        comparison_paths = [get_comparison_path(output_path) for output_path in plan]
    conflicts = plan.keys() & comparison_paths
    if conflicts:
        raise UserError(f"{min(conflicts)} would be both a result and a comparison.")
    check_outputs([*plan, *comparison_paths], plan.values(), overwrite_hint)
    skipped_paths: list[Path] = []
    for directory in filter(Path.is_dir, inputs):
        skipped_paths += find_unsupported_images(directory)
    if skipped_paths:
        message = (
            f"Skipped {len(skipped_paths)} in unsupported formats, such as {skipped_paths[0]}."
        )
        click.echo(message, err=True)
    return plan
