"""`jaxsr cache`."""

from pathlib import Path

import click

from jaxsr.cli import common


@click.command("cache", cls=common.Command)
@click.argument("action", type=click.Choice(["show", "clear"]), default="show")
@click.option(
    "--directory",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A run's data.cache.  [default: $JAXSR_CACHE, or the platform's]",
)
def cache_command(action: str, directory: Path | None) -> None:
    """Show or clear the decoded images and the compiled programs.

    Clearing keeps the images of running jobs, downloaded models, and checkpoints that have not
    reached their workdir.
    """
    from jaxsr._utils.files import get_cache_root
    from jaxsr.data.cache.eviction import clear_unused_entries, iterate_cache_files

    root = get_cache_root(directory)

    def count_decoded_bytes() -> int:
        return sum(status.st_size for _, status in iterate_cache_files(root))

    decoded_bytes = count_decoded_bytes()
    programs = []
    if directory is None:  # `data.cache` holds no programs, and may hold the user's own files.
        programs = [path for path in (root / "compiled").rglob("*") if path.is_file()]
    compiled_bytes = sum(path.stat().st_size for path in programs)
    if action == "show":
        click.echo(f"{root} holds {_format_sizes(decoded_bytes, compiled_bytes)}.")
        return
    clear_unused_entries(root)
    for path in programs:  # The directories stay, because running jobs write to them.
        path.unlink(missing_ok=True)
    leased_bytes = count_decoded_bytes()
    deleted_bytes = max(decoded_bytes - leased_bytes, 0)
    click.echo(f"Deleted {_format_sizes(deleted_bytes, compiled_bytes)} from {root}.")
    if leased_bytes:
        click.echo(f"Kept {leased_bytes / 1e6:,.1f} MB of images that running jobs use.")


def _format_sizes(decoded_bytes: int, compiled_bytes: int) -> str:
    return (
        f"{decoded_bytes / 1e6:,.1f} MB of decoded images and "
        f"{compiled_bytes / 1e6:,.1f} MB of compiled programs"
    )
