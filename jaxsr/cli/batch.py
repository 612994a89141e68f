"""The options and progress output of the commands that write a file for each input."""

import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import click

from jaxsr._utils.errors import UserError

OutputPlan = Mapping[Path, Path]
"""The input path for each output path."""

resume_option = click.option(
    "--resume", is_flag=True, help="Keep outputs made with the same settings; write the rest."
)
adopt_option = click.option(
    "--adopt", is_flag=True, help="With --resume, also keep outputs whose settings are unknown."
)
overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Replace existing outputs; never an input."
)


def get_overwrite_hint(resume: bool, overwrite: bool, adopt: bool = False) -> str | None:
    """Returns the flags that would allow existing outputs, or None if one of them is set."""
    if resume and overwrite:
        raise click.UsageError("Give only one of --resume and --overwrite.")
    if adopt and not resume:
        raise click.UsageError("--adopt needs --resume.")
    if resume or overwrite:
        return None
    return "--resume or --overwrite"


def write_outputs(
    write_files: Callable[[OutputPlan, Callable[[Path, Path], None]], Iterable[UserError | None]],
    plan: OutputPlan,
    output: Path,
    *,
    command: str,
    settings: Mapping[str, Any],
    resume: bool,
    adopt: bool = False,
    is_complete: Callable[[Path], bool] = Path.exists,
) -> str:
    """Writes the outputs of `plan`, and raises a `UserError` at the end if any failed.

    Args:
        write_files: takes a plan and a function to call with each written output and its input.
            It yields each file's error, or None.
        plan: the input path for each output path.
        output: the output directory, or the only output file.
        command, settings: see `output_manifest.Entry`.
        resume: skip the outputs that are up to date.
        adopt: treat existing outputs that the manifest does not list as up to date.
        is_complete: whether all files that belong to an output path exist.

    Returns:
        A summary of what was written.
    """
    from tqdm import tqdm

    from jaxsr.media.output_manifest import MANIFEST_NAME, Manifest

    is_single_file = output in plan
    directory = output.parent if is_single_file else output
    manifest = Manifest(directory, command, settings)
    if adopt:
        manifest.adopt_outputs(plan)
    kept_paths: set[Path] = set()
    if resume:
        kept_paths = set(filter(is_complete, manifest.find_current_outputs(plan)))
    pending = {path: plan[path] for path in plan if path not in kept_paths}
    # A single file does not by itself add a manifest to its directory.
    if not is_single_file or resume or (directory / MANIFEST_NAME).exists():
        manifest.record_pending(pending)
        errors = write_files(pending, manifest.record_written)
    else:
        errors = write_files(pending, lambda output_path, input_path: None)
    failure_count = 0
    for error in tqdm(errors, total=len(pending), unit="image", disable=len(pending) <= 1):
        if error is None:
            continue
        if len(plan) == 1:
            raise error
        failure_count += 1
        tqdm.write(str(error), file=sys.stderr)
    if failure_count:
        raise UserError(
            f"{failure_count} of {len(plan)} images failed; the others are in {output}. "
            "--resume retries only those that failed."
        )
    summary = f"Wrote {len(pending)} images to {click.format_filename(output)}"
    if len(pending) == 1:
        summary = f"Wrote {click.format_filename(next(iter(pending)))}"
    if kept_paths:
        summary += f"; {len(kept_paths)} already there"
    return summary
