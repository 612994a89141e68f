"""`jaxsr eval`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jaxsr.cli import common
from jaxsr.evaluation.protocols import PROTOCOL_PRESETS
from jaxsr.evaluation.tables import TABLE_FORMATTERS, TableRow, format_table

if TYPE_CHECKING:
    from jaxsr.models import LPIPS, Model

_GENERIC_NAMES = ("hr", "gt", "model.safetensors")


@click.command("eval", cls=common.Command)
@click.argument("datasets", nargs=-1, required=True, type=common.PATH, metavar="HR_DIR...")
@click.option("--model", "model_sources", multiple=True, metavar="M", help=common.MODEL_HELP)
@click.option(
    "--sr",
    "sr_directories",
    multiple=True,
    type=common.PATH,
    help="A directory of saved outputs to score.",
)
@click.option(
    "--lr",
    "lr_directories",
    multiple=True,
    type=common.PATH,
    help="Each dataset's inputs.  [default: made by bicubic]",
)
@click.option("--scale", type=common.POSITIVE_INT, metavar="N", help="[default: the model's]")
@click.option(
    "--protocol",
    type=click.Choice(list(PROTOCOL_PRESETS), case_sensitive=False),
    default="y",
    help="The channels and the border.  [default: y]",
)
@click.option("--y/--rgb", default=None, help="Override the protocol's channels.")
@click.option("--crop", type=click.IntRange(0), metavar="N", help="Override the protocol's border.")
@click.option("--lpips", is_flag=True, help="Add LPIPS. Its first use downloads VGG16 (550 MB).")
@click.option("--lpips-vgg", metavar="FILE", help="Your copy of VGG16, for LPIPS.")
@click.option("--lpips-heads", metavar="FILE", help="Your copy of LPIPS's vgg.pth.")
@click.option(
    "--check-pairs/--no-check-pairs",
    default=True,
    help="Reject files in --lr or --sr that do not show their target.  [default: on]",
)
@common.tile_option
@common.ensemble_option
@click.option("--format", "table_format", type=click.Choice(list(TABLE_FORMATTERS)), default="text")
@click.option("--json", "as_json", is_flag=True, help="Short for --format json.")
@common.model_options
def eval_command(
    datasets: Sequence[Path],
    model_sources: Sequence[str],
    sr_directories: Sequence[Path],
    lr_directories: Sequence[Path],
    lpips: bool,
    lpips_vgg: str | None,
    lpips_heads: str | None,
    table_format: str,
    as_json: bool,
    load_options: Mapping[str, Any],
    **options: Any,
) -> None:
    """Score models, or saved outputs, by PSNR, SSIM and LPIPS as the papers do.

    Several datasets, or --model or --sr given several times, make a table.

    \b
      jaxsr eval Set5 Set14 --model bicubic --model runs/default --format markdown
    """
    if not (model_sources or sr_directories):
        raise click.UsageError("Give either --model or --sr, or several of them.")
    if lr_directories and not (model_sources and len(lr_directories) == len(datasets)):
        raise click.UsageError("Give one --lr for each dataset, in their order, and a --model.")
    from jaxsr.data.named_datasets import locate_dataset
    from jaxsr.evaluation import evaluate
    from jaxsr.media import find_images
    from jaxsr.weights.loading import is_bicubic

    common.initialize_devices()
    for hr in datasets:  # Reports a missing dataset before the first one's long evaluation.
        find_images(locate_dataset(hr))
    options["lpips"] = _load_lpips(lpips, lpips_vgg, lpips_heads)
    column_names = _get_column_names(datasets, lr_directories)
    sources: list[str | Path] = [*model_sources, *sr_directories]
    row_names = dict(zip(sources, _shorten_paths(sources), strict=True))
    is_only_bicubic = bool(model_sources) and all(map(is_bicubic, model_sources))
    if options["protocol"] == "restoration" and is_only_bicubic and not load_options["settings"]:
        options["scale"] = options["scale"] or 1

    rows = []
    for source, model in _load_models(model_sources, options["scale"], load_options):
        reports = {}
        for index, column_name in enumerate(column_names):
            lr = lr_directories[index] if lr_directories else None
            reports[column_name] = evaluate(datasets[index], model, lr=lr, **options)
        row_name = row_names[source]
        if options["ensemble"]:
            row_name += "+"  # As in the papers.
        rows.append(TableRow(row_name, reports))
    for directory in sr_directories:
        reports = {}
        for column_name, hr in zip(column_names, datasets, strict=True):
            sr = directory
            if len(datasets) > 1:
                sr = _find_dataset_outputs(directory, column_name)
            reports[column_name] = evaluate(hr, sr=sr, **options)
        rows.append(TableRow(row_names[directory], reports))
    click.echo(format_table(rows, "json" if as_json else table_format))


def _load_lpips(is_requested: bool, vgg: str | None, heads: str | None) -> "LPIPS | None":
    """Returns the LPIPS network if any of its three options is given."""
    from jaxsr.weights import load_lpips

    files = {}
    if vgg:
        files["vgg"] = vgg
    if heads:
        files["heads"] = heads
    if is_requested or files:
        return load_lpips(**files)
    return None


def _load_models(
    sources: Sequence[str], scale: int | None, load_options: Mapping[str, Any]
) -> "list[tuple[str, Model]]":
    """Returns each source with its model, ordered by scale and then as given.

    Beside other models, bicubic appears once at each of their scales.
    """
    from jaxsr.weights.loading import is_bicubic

    networks = {}
    for source in sources:
        if not is_bicubic(source):
            networks[source] = common.open_model(source, scale, load_options)
    if not networks:
        return [(source, common.open_model(source, scale, load_options)) for source in sources]
    models = []
    for model_scale in sorted({network.scale for network in networks.values()}):
        for source in sources:
            if is_bicubic(source):
                models.append((source, common.open_model(source, model_scale)))
            elif networks[source].scale == model_scale:
                models.append((source, networks[source]))
    return models


def _get_column_names(datasets: Sequence[Path], lr_directories: Sequence[Path]) -> list[str]:
    """Returns the datasets' names or, if one is scored with several inputs, the inputs' names."""
    has_repeats = len(set(datasets)) < len(datasets)
    if has_repeats and lr_directories:
        names = _shorten_paths(lr_directories)
    else:
        names = _shorten_paths(datasets)
    if len(set(names)) < len(datasets):
        raise click.UsageError("A dataset is given twice.")
    return names


def _find_dataset_outputs(sr_directory: Path, dataset_name: str) -> Path:
    """Returns the subdirectory `dataset_name` if it exists, and otherwise `sr_directory`."""
    name = Path(dataset_name)
    # A name may be a whole path, which could lead out of `sr_directory` and to the targets.
    is_inside = not name.is_absolute() and ".." not in name.parts
    if is_inside and (sr_directory / name).is_dir():
        return sr_directory / name
    return sr_directory


def _shorten_paths(paths: Sequence[str | Path]) -> list[str]:
    """Returns the short name of each path, or the whole path if its short name is not unique."""
    short_names = [_get_short_name(Path(path)) for path in paths]
    return [
        name if short_names.count(name) == 1 else str(path)
        for name, path in zip(short_names, paths, strict=True)
    ]


def _get_short_name(path: Path) -> str:
    """Returns the last component of `path`, or its parent's if that is generic, as in Set5/HR."""
    absolute_path = Path(os.path.normpath(Path.cwd() / path))
    if absolute_path.name.lower() in _GENERIC_NAMES and len(path.parts) > 1:
        return absolute_path.parent.name
    return absolute_path.name
