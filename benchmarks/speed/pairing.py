"""Times pairing files by name when every directory repeats the same names, as in REDS."""

import tempfile
import time
from pathlib import Path

import click

from jaxsr.data.pairing import find_targets, pair_by_name

SCALE = 4
MAX_SECONDS = 10
MAX_GROWTH = 2  # Of the time per pair, from the smallest set to the largest.


def create_empty_files(root: Path, directory_count: int, files_per_directory: int) -> list[Path]:
    paths = []
    for directory_index in range(directory_count):
        directory = root / f"{directory_index:05}"
        directory.mkdir(parents=True)
        paths += [directory / f"{index:08}.png" for index in range(files_per_directory)]
    for path in paths:
        path.touch()
    return paths


def time_pairing(directory_count: int, files_per_directory: int) -> float:
    """Returns the seconds to list both trees and pair them. Pairing by name opens no file."""
    with tempfile.TemporaryDirectory() as root:
        hr_directory = Path(root, "train_sharp")
        lr_directory = Path(root, "train_sharp_bicubic", f"X{SCALE}")
        create_empty_files(hr_directory, directory_count, files_per_directory)
        expected = create_empty_files(lr_directory, directory_count, files_per_directory)
        start = time.perf_counter()
        actual = pair_by_name(find_targets(hr_directory, SCALE), lr_directory, SCALE, inputs=True)
        seconds = time.perf_counter() - start
    if actual != expected:
        raise click.ClickException(f"The pairs of {directory_count} directories are wrong.")
    return seconds


@click.command()
@click.option(
    "--directories", "directory_counts", multiple=True, default=[30, 60, 120, 240], type=int
)
@click.option("--files", "files_per_directory", default=100, show_default=True)
def main(directory_counts: tuple[int, ...], files_per_directory: int) -> None:
    """Print a row for each number of directories. Exit with 1 if pairing is slow or superlinear."""
    print("| Directories | Pairs | Seconds | Microseconds a pair |\n|--:|--:|--:|--:|")
    seconds_per_pair = []
    for directory_count in sorted(directory_counts):
        pair_count = directory_count * files_per_directory
        seconds = time_pairing(directory_count, files_per_directory)
        seconds_per_pair.append(seconds / pair_count)
        microseconds = 1e6 * seconds / pair_count
        print(f"| {directory_count} | {pair_count:,} | {seconds:.2f} | {microseconds:.0f} |")
        if seconds > MAX_SECONDS:
            raise click.ClickException(f"{pair_count:,} pairs took over {MAX_SECONDS} s.")
    growth = seconds_per_pair[-1] / seconds_per_pair[0]
    if growth > MAX_GROWTH:
        raise click.ClickException(f"The time per pair grew {growth:.1f} times.")


if __name__ == "__main__":
    main()
