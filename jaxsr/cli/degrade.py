"""`jaxsr degrade`."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jaxsr._utils.errors import UserError
from jaxsr.cli import batch, common

if TYPE_CHECKING:
    from jaxsr.degrade import Degradation


@click.command("degrade", cls=common.Command)
@click.argument("inputs", nargs=-1, required=True, type=common.PATH, metavar="INPUT...")
@click.option("-o", "--output", type=common.PATH, help="A file, or a directory for PNG files.")
@click.option("--recipe", default="bicubic", metavar="R", help="A name, or a config's YAML file.")
@click.option("--set", "settings", multiple=True, metavar="NAME=VALUE", help="A recipe's setting.")
@click.option("--scale", type=common.POSITIVE_INT, metavar="N", help="[default: the recipe's]")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, metavar="N")
@click.option("--preview", type=common.PATH, metavar="FILE", help="Write a grid of samples.")
@batch.resume_option
@batch.adopt_option
@batch.overwrite_option
def degrade_command(
    inputs: Sequence[Path],
    output: Path | None,
    recipe: str,
    settings: Sequence[str],
    scale: int | None,
    seed: int,
    preview: Path | None,
    resume: bool,
    adopt: bool,
    overwrite: bool,
) -> None:
    """Write low-quality versions of images. The same seed gives the same files.

    The recipes are bicubic (the default), BD, DN, denoising, deblurring, jpeg-removal and
    real-esrgan. A config file gives its `degradation`.

    \b
      jaxsr degrade photos -o noisy --recipe denoising --set sigma=50
      jaxsr degrade photos --recipe real-esrgan --preview preview.png
    """
    if not (output or preview):
        raise click.UsageError("Give -o for the images, --preview for a grid of samples, or both.")
    overwrite_hint = batch.get_overwrite_hint(resume, overwrite, adopt)
    from jaxsr import degrade
    from jaxsr.data import degraded_files
    from jaxsr.media.output_paths import check_outputs, plan_outputs

    common.initialize_devices()
    recipe_settings, scale = _read_recipe(recipe, settings, scale)
    degradation = degrade.build_degradation(recipe_settings, scale)
    plan = {}
    if output:
        plan = plan_outputs(inputs, output, "degrade", ".png")  # JPEG would add its own artifacts.
    check_outputs(plan, plan.values(), overwrite_hint)
    if preview:
        _write_preview(degradation, inputs, plan, preview, seed, overwrite_hint)
    if output is None:
        return

    def write_files(
        pending: batch.OutputPlan, on_written: Callable[[Path, Path], None]
    ) -> Iterator[UserError | None]:
        for output_path, input_path in pending.items():
            name = input_path.stem
            if output_path != output:
                name = output_path.relative_to(output).with_suffix("").as_posix()
            try:
                degraded_files.degrade_file(degradation, input_path, output_path, seed, name)
            except UserError as error:
                yield error
            else:
                on_written(output_path, input_path)
                yield None

    output_settings = {"recipe": recipe_settings, "scale": degradation.scale, "seed": seed}
    summary = batch.write_outputs(
        write_files,
        plan,
        output,
        command="degrade",
        settings=output_settings,
        resume=resume,
        adopt=adopt,
    )
    click.echo(f"{summary} (x{degradation.scale}, seed {seed})")


def _write_preview(
    degradation: "Degradation",
    inputs: Sequence[Path],
    plan: batch.OutputPlan,
    preview: Path,
    seed: int,
    overwrite_hint: str | None,
) -> None:
    from jaxsr.data.degraded_files import render_preview
    from jaxsr.media import DecodedImage, find_images, write_image
    from jaxsr.media.output_paths import check_outputs

    input_paths = list(plan.values())
    if not plan:
        for source in inputs:
            input_paths += find_images(source)
    check_outputs([preview], input_paths, overwrite_hint)
    if preview.resolve() in {path.resolve() for path in plan}:
        raise UserError(f"{preview} is one of the outputs; choose another name for --preview.")
    write_image(preview, DecodedImage(render_preview(degradation, input_paths, seed)))
    click.echo(f"Wrote {preview} (each row: the original, then five random degradations)")


def _read_recipe(
    recipe: str, settings: Sequence[str], scale: int | None
) -> tuple[dict[str, Any], int | None]:
    """Returns the arguments of `degrade.build_degradation`."""
    recipe_settings = {"name": recipe}
    if Path(recipe).suffix in (".yaml", ".yml"):
        from jaxsr.config.loading import load_config
        from jaxsr.config.model_config import load_model_config
        from jaxsr.models.registry import resolve_model_config

        config = load_config(recipe)
        recipe_settings = config.degradation.model_dump()
        scale = scale or resolve_model_config(**load_model_config(config)).get("scale")
    overrides = dict(map(common.parse_setting, settings))
    return recipe_settings | overrides, scale
