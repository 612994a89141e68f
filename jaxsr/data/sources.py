"""Opens the data sources that a user names, as images or as validated pairs."""

import contextlib
import glob
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from jaxsr._utils.errors import UserError
from jaxsr._utils.files import get_cache_directory, write_atomically
from jaxsr.data import tfds
from jaxsr.data.cache.eviction import DECODED_DIRECTORY
from jaxsr.data.cache.images import CachedImage, cache_images
from jaxsr.data.examples import Pair, StoredImage, compute_dataset_digest
from jaxsr.data.named_datasets import locate_dataset
from jaxsr.data.pair_content import ThumbnailPair, check_pair_content, make_thumbnail
from jaxsr.data.pairing import find_paired_files, select_targets
from jaxsr.data.sequences import open_sequence_images
from jaxsr.media.discovery import find_images
from jaxsr.media.formats import IMAGE_FORMATS
from jaxsr.media.image_lists import is_image_list


@dataclass(frozen=True)
class Reader:
    """Opens data sources. Image files are decoded once, into the cache.

    A source is one of:

    - the path of a directory, of an image, or of a text file that lists those;
    - a path with `*` wildcards;
    - the name of a standard dataset, such as `DIV2K`;
    - `tfds:NAME` or `tfds:NAME@SPLIT`;
    - a sequence of arrays, of (input, target) tuples, or of mappings from feature names to arrays.

    Attributes:
        scale: the ratio of a target's size to its input's.
        training: whether to read the training split of a named dataset, or its validation split.
        root: the directory of the standard datasets. By default `$JAXSR_DATA`, or else `datasets`.
        cache: the cache directory. By default `$JAXSR_CACHE`, or else the platform's.
        tfds_dir: TFDS's directory or bucket.
        check_pairs: whether `open_pairs` rejects an input whose content differs from its target's.
    """

    scale: int
    training: bool = True
    root: Path | None = None
    cache: Path | None = None
    tfds_dir: str | None = None
    check_pairs: bool = True

    def open_images(self, source: Any, *, inputs: bool = False) -> Sequence[StoredImage]:
        """Opens the targets or the inputs of one source.

        Args:
            source: see `Reader`.
            inputs: whether to open the inputs instead of the targets.

        Returns:
            The images, in a deterministic order.
        """
        if not _is_file_source(source):
            return self._open_non_file_source(source, inputs)
        paths = self._find_files(source, inputs)
        if not inputs:
            paths = select_targets(paths, self.scale)
        return cache_images(paths, self.cache)

    def open_targets(self, sources: Sequence[Any], *, all_files: bool = False) -> list[StoredImage]:
        """Opens the targets of several sources.

        Args:
            sources: see `Reader`.
            all_files: also count the variants of a target as targets, such as `a_LR.png` beside
                `a_HR.png`.

        Returns:
            The targets of each source, concatenated.
        """
        paths_by_index = {}
        for index, source in enumerate(sources):
            if _is_file_source(source):
                paths = self._find_files(source, inputs=False)
                paths_by_index[index] = paths if all_files else select_targets(paths, self.scale)
        # One call leases every file, so opening one source cannot evict the entries of the next.
        all_paths = list(itertools.chain.from_iterable(paths_by_index.values()))
        cached_images = iter(self._cache_files(all_paths))
        images: list[StoredImage] = []
        for index, source in enumerate(sources):
            if index in paths_by_index:
                images += itertools.islice(cached_images, len(paths_by_index[index]))
            else:
                images += self._open_non_file_source(source, inputs=False)
        return images

    def open_pairs(self, sources: Sequence[tuple[Any, Any]]) -> list[Pair]:
        """Pairs inputs with targets: files by name, and other images by index.

        Args:
            sources: (input source, target source) tuples.

        Returns:
            The pairs of each tuple, concatenated.

        Raises:
            UserError: one error that lists every missing input and every wrong size, or else the
                pairs whose content does not match.
        """
        path_pairs_by_index, errors = self._pair_file_sources(sources)
        all_paths: list[Path] = []
        for path_pairs in path_pairs_by_index.values():
            all_paths += itertools.chain.from_iterable(path_pairs)
        cached_images = self._cache_files(all_paths)
        cached_pairs = map(Pair, cached_images[::2], cached_images[1::2])

        pairs: list[Pair] = []
        for index, (lr_source, hr_source) in enumerate(sources):
            if index in path_pairs_by_index:
                pairs += itertools.islice(cached_pairs, len(path_pairs_by_index[index]))
                continue
            inputs = self.open_images(lr_source, inputs=True)
            targets = self.open_images(hr_source)
            if len(inputs) == len(targets):
                pairs += map(Pair, inputs, targets)
            else:
                errors.append(f"There are {len(inputs)} inputs for {len(targets)} targets.")

        errors += _list_size_errors(pairs, self.scale)
        if errors:
            raise UserError("\n".join([f"The x{self.scale} pairs do not all match:", *errors]))
        if self.check_pairs:
            self._check_content(pairs)
        return pairs

    def _open_non_file_source(self, source: Any, inputs: bool) -> Sequence[StoredImage]:
        if not isinstance(source, str | Path):
            return open_sequence_images(source, inputs=inputs)
        split = "train" if self.training else "validation"
        return tfds.open_tfds_images(
            str(source), split, inputs=inputs, data_dir=self.tfds_dir, cache=self.cache
        )

    def _locate_source(self, source: str | Path, inputs: bool) -> Path:
        input_scale = self.scale if inputs else None
        return locate_dataset(source, self.root, training=self.training, input_scale=input_scale)

    def _find_files(self, source: str | Path, inputs: bool) -> list[Path]:
        paths = []
        for expanded_path in _expand_wildcards(self._locate_source(source, inputs)):
            paths += find_images(expanded_path)
        return paths

    def _cache_files(self, paths: list[Path]) -> Sequence[StoredImage]:
        """Calls `cache_images`, unless `paths` is empty: sequences need no cache directory."""
        if not paths:
            return []
        return cache_images(paths, self.cache)

    def _pair_file_sources(
        self, sources: Sequence[tuple[Any, Any]]
    ) -> tuple[dict[int, list[tuple[Path, Path]]], list[str]]:
        """Pairs the files of each tuple in `sources` whose two sources are both files.

        Returns:
            The (input, target) paths by index in `sources`, and an error for each missing input.
        """
        path_pairs_by_index: dict[int, list[tuple[Path, Path]]] = {}
        errors = []
        for index, (lr_source, hr_source) in enumerate(sources):
            if not (_is_file_source(lr_source) and _is_file_source(hr_source)):
                continue
            lr_pattern = self._locate_source(lr_source, inputs=True)
            hr_pattern = self._locate_source(hr_source, inputs=False)
            path_pairs_by_index[index] = []
            for hr_path, lr_path in _find_input_files(lr_pattern, hr_pattern, self.scale).items():
                if lr_path is None:
                    errors.append(f"{hr_path} has no matching input.")
                else:
                    path_pairs_by_index[index].append((lr_path, hr_path))
        return path_pairs_by_index, errors

    def _check_content(self, pairs: list[Pair]) -> None:
        """Compares each pair's content, unless the cache records that `pairs` have passed."""
        if not all(isinstance(pair.hr, CachedImage) for pair in pairs):
            _compare_thumbnails(pairs)
            return
        decoded_directory = get_cache_directory(self.cache, DECODED_DIRECTORY)
        marker_path = decoded_directory / compute_dataset_digest(pairs) / "pairs.checked"
        if not marker_path.exists():
            _compare_thumbnails(pairs)
        with contextlib.suppress(OSError):  # Without the marker, the next start checks again.
            write_atomically(marker_path, b"")


def _is_file_source(source: Any) -> bool:
    return isinstance(source, str | Path) and not str(source).startswith(tfds.PREFIX)


def _is_image_file(path: Path) -> bool:
    return path.is_file() and not is_image_list(path)


def _find_input_files(lr_pattern: Path, hr_pattern: Path, scale: int) -> dict[Path, Path | None]:
    """Maps each target file to its input file, or to None if it has none.

    Each `*` in `lr_pattern` stands for the text that the same `*` matches in `hr_pattern`.
    """
    has_wildcards = "*" in str(lr_pattern)
    if has_wildcards and str(lr_pattern).count("*") != str(hr_pattern).count("*"):
        raise UserError(f"{lr_pattern} and {hr_pattern} need the same number of *.")
    hr_sources_by_lr_source = defaultdict(list)
    for hr_source, wildcard_values in _expand_wildcards(hr_pattern).items():
        lr_source = _substitute_wildcards(lr_pattern, wildcard_values)
        hr_sources_by_lr_source[lr_source].append(hr_source)

    inputs_by_target: dict[Path, Path | None] = {}
    for lr_source, hr_sources in hr_sources_by_lr_source.items():
        hr_files = []
        for hr_source in hr_sources:
            hr_files += find_images(hr_source)
        targets = select_targets(hr_files, scale, lr_source)
        if has_wildcards and not lr_source.exists():
            inputs_by_target.update(dict.fromkeys(targets))
        elif len(hr_sources) == 1 and _is_image_file(hr_sources[0]) and _is_image_file(lr_source):
            inputs_by_target[hr_sources[0]] = lr_source
        else:
            inputs = find_paired_files(targets, lr_source, scale, inputs=True)
            for target, input_path in zip(targets, inputs, strict=True):
                inputs_by_target[target] = None if input_path == target else input_path
    return inputs_by_target


def _expand_wildcards(pattern: Path) -> dict[Path, tuple[str, ...]]:
    """Maps each image or directory that matches `pattern` to the text that each `*` matches."""
    literals = str(pattern).split("*")
    if len(literals) == 1:
        return {pattern: ()}
    glob_pattern = "*".join(map(glob.escape, literals))
    regex = re.compile("([^/]*)".join(map(re.escape, literals)))
    wildcard_values_by_path = {}
    for name in sorted(glob.glob(glob_pattern)):  # noqa: PTH207 - the pattern may be absolute
        path = Path(name)
        match = regex.fullmatch(name)
        if match and (path.suffix.lower() in IMAGE_FORMATS or path.is_dir()):
            wildcard_values_by_path[path] = match.groups()
    if not wildcard_values_by_path:
        raise UserError(f"Nothing matches {pattern}.")
    return wildcard_values_by_path


def _substitute_wildcards(pattern: Path, values: Sequence[str]) -> Path:
    """Replaces each `*` in `pattern` with the next of `values`."""
    text, *literals = str(pattern).split("*")
    for value, literal in zip(values, literals, strict=False):
        text += value + literal
    return Path(text)


def _list_size_errors(pairs: list[Pair], scale: int) -> list[str]:
    """Describes each pair whose input size is not its target size over `scale`, rounded down."""
    errors = []
    for lr, hr in pairs:
        lr_height, lr_width = lr.shape[:2]
        hr_height, hr_width = hr.shape[:2]
        expected_height = hr_height // scale
        expected_width = hr_width // scale
        if lr_height != expected_height or lr_width != expected_width:
            errors.append(
                f"{lr.source} is {lr_width}x{lr_height}, but {hr.source} is "
                f"{hr_width}x{hr_height} and needs {expected_width}x{expected_height}."
            )
    return errors


def _compare_thumbnails(pairs: list[Pair]) -> None:
    hint = "If the inputs are meant to look unlike their targets, set data.check_pairs to false."
    check_pair_content(_iterate_thumbnails(pairs), hint=hint)


def _iterate_thumbnails(pairs: list[Pair]) -> Iterator[ThumbnailPair]:
    for lr, hr in tqdm(pairs, "Checking pairs", leave=False, unit="pair", delay=1):
        lr_thumbnail = make_thumbnail(lr.source, lr.read_pixels())
        hr_thumbnail = make_thumbnail(hr.source, hr.read_pixels())
        yield lr_thumbnail, hr_thumbnail
