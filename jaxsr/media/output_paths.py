"""Choosing an output path for each input, without collisions and without replacing an input."""

import collections
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from jaxsr._utils.errors import UserError
from jaxsr.media.discovery import find_images
from jaxsr.media.formats import COMPARISON_SUFFIX, IMAGE_FORMATS, get_image_format
from jaxsr.media.image_lists import is_image_list, read_image_list
from jaxsr.media.output_manifest import read_entries

_PathPair = tuple[Path, Path]  # An input and its output.


def plan_outputs(
    inputs: Sequence[Path], output: Path, command: str, suffix: str | None = None
) -> dict[Path, Path]:
    """Chooses the output path of each input image. Pass the outputs to `check_outputs`.

    Args:
        inputs: files, directories, and text files that list them. A directory's layout is mirrored.
        output: a file, if it has an extension and the input is one file; else a directory.
        command: files that this command made from an input directory's images are not inputs.
        suffix: replaces the extension of the files in an output directory.

    Returns:
        The input path for each output path.
    """
    for path in inputs:
        if not path.exists():
            raise UserError(f"No such file or directory: {path}")
    inputs = list(_expand_image_lists(inputs))
    has_extension = output.suffix[1:2].isalpha()  # Unlike `x1.5`.
    if len(inputs) == 1 and inputs[0].is_file() and has_extension and not output.is_dir():
        get_image_format(output)
        return {output: inputs[0]}
    if output.is_file() or (output.suffix.lower() in IMAGE_FORMATS and not output.is_dir()):
        raise UserError(f"Several images need an output directory, but {output} names a file.")
    path_pairs = []
    for path in inputs:
        path_pairs += _mirror_paths(path, output, command)
    if not path_pairs:
        raise UserError(f"There are no images apart from earlier outputs and those in {output}.")
    if suffix:
        path_pairs = list(_replace_suffixes(path_pairs, suffix))
    plan: dict[Path, Path] = {}
    for input_path, output_path in path_pairs:
        first_input = plan.setdefault(output_path, input_path)
        if first_input != input_path:
            raise UserError(
                f"Both {first_input} and {input_path} would be written to {output_path}."
            )
    return plan


def check_outputs(
    output_paths: Iterable[Path], input_paths: Iterable[Path], overwrite_hint: str | None
) -> None:
    """Raises a `UserError` if writing `output_paths` would replace a file that must be kept.

    Args:
        output_paths: the files that are about to be written.
        input_paths: these are never replaced, under any name.
        overwrite_hint: the flags that would allow replacing other files; None if that is allowed.
    """
    input_ids = {_get_file_id(path) for path in input_paths if path.exists()}
    for path in filter(Path.exists, output_paths):
        if _get_file_id(path) in input_ids:
            raise UserError(f"{path} is one of the inputs; choose another output.")
        if overwrite_hint:
            raise UserError(f"{path} exists. Choose another output, or pass {overwrite_hint}.")


def _expand_image_lists(inputs: Sequence[Path]) -> Iterable[Path]:
    for path in inputs:
        if is_image_list(path):
            yield from read_image_list(path)
        else:
            yield path


def _mirror_paths(source: Path, output: Path, command: str) -> list[_PathPair]:
    """Returns each image of the file or directory `source`, with its path under `output`."""
    if source.is_file():
        return [(source, output / source.name)]
    paths = find_images(source)
    earlier_outputs = find_derived_outputs(source, paths, command)
    paths = [path for path in paths if path not in earlier_outputs]
    # The output may be a subdirectory of the input, or the target of a link there.
    for normalize in (Path.resolve, Path.absolute):
        output_directory = normalize(output)
        if normalize(source) in output_directory.parents:
            paths = [path for path in paths if output_directory not in normalize(path).parents]
    return [(path, output / path.relative_to(source)) for path in paths]


def find_derived_outputs(
    source: Path, paths: Sequence[Path], command: str | None = None
) -> set[Path]:
    """Finds the files in `source` that its output manifests record as made from any of `paths`.

    Args:
        source: a directory.
        paths: the images in `source` and its subdirectories.
        command: "upscale" or "degrade" to find only that command's outputs; None for both.

    Returns:
        The paths of the outputs and of their comparison images.
    """
    directories: set[Path] = set()
    for path in paths:
        directories.update(source / parent for parent in path.relative_to(source).parents)
    resolved_directories = {directory: directory.resolve() for directory in directories}
    inputs = {resolved_directories[path.parent] / path.name for path in paths}
    outputs = set()
    for directory, resolved_directory in resolved_directories.items():
        for entry in read_entries(directory).values():
            input_path = Path(os.path.normpath(resolved_directory / entry.input))
            if command in (None, entry.command) and input_path in inputs:
                outputs.add(directory / entry.output)
                outputs.add(directory / (entry.output + COMPARISON_SUFFIX))
    return outputs


def _replace_suffixes(path_pairs: list[_PathPair], suffix: str) -> Iterable[_PathPair]:
    """Gives each output `suffix`. Beside an `a.png`, an `a.jpg` becomes `a.jpg.png`."""

    def get_stem(path: Path) -> str:
        return str(path.with_suffix("")).casefold()  # Many file systems ignore case.

    stem_counts = collections.Counter(get_stem(output_path) for _, output_path in set(path_pairs))
    for input_path, output_path in path_pairs:
        if stem_counts[get_stem(output_path)] > 1 and output_path.suffix != suffix:
            yield input_path, output_path.with_suffix(output_path.suffix + suffix)
        else:
            yield input_path, output_path.with_suffix(suffix)


def _get_file_id(path: Path) -> tuple[int, int]:
    """Returns the device and inode, which are the same for every name of one file."""
    status = path.stat()
    return status.st_dev, status.st_ino
