"""Selects the target files of a dataset, and pairs them by name with inputs or outputs."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from jaxsr._utils.errors import UserError
from jaxsr._utils.logging import get_logger
from jaxsr.data.pair_content import select_same_scene
from jaxsr.media.discovery import find_images
from jaxsr.media.formats import COMPARISON_SUFFIX
from jaxsr.media.output_paths import find_derived_outputs

logger = get_logger(__name__)

# These patterns apply to lowercase stems. A base name is a target's stem without `_TARGET_TAG`.
_TARGET_TAG = re.compile(r"(?:_srf_(\d+))?[_-](hr|gt)$")
_INPUT_TAG = re.compile(r"[_-](lr|lq)([_-]|x?\d|$)")
_SCALE_TAG = re.compile(r"(?:x|srf_)([1-8])(?!\d)|(?<![^_ -])([1-8])x(?![^_ -])")
_SUFFIX_START = re.compile(r"[_ .-]|x\d")
_VARIANT_TAG = re.compile(
    r"(?<![a-z])(lr|lq|sr|input|output|bicubic|bilinear|nearest|noisy|blur|blurry|blurred|degraded)"
    r"(x\d+)?(?![a-z])|(?<![a-z\d])(x[1-8]|[1-8]x|srf_\d+)(?![a-z\d])"
)


def find_targets(source: Path, scale: int | None, paired_source: Path | None = None) -> list[Path]:
    """Returns the target images under `source`. See `select_targets`."""
    return select_targets(find_images(source), scale, paired_source)


def select_targets(
    paths: Sequence[Path], scale: int | None, paired_source: Path | None = None
) -> list[Path]:
    """Drops the variants of a target tagged `_HR` or `_GT`, and jaxsr's outputs for other `paths`.

    Beside `a_HR.png`, `a_LR4.png` and `a_x2.png` are variants by name. A file with an unknown
    suffix, such as `a_low.png` or `a_night.png`, is a variant if it shows the same scene.

    Args:
        paths: image files.
        scale: selects among targets named for several scales, such as `a_SRF_4_HR.png`.
        paired_source: where the inputs or outputs are. For a tagged target that has no tagged
            variant, the files in there that extend its name are its variants, whatever they show.

    Returns:
        The remaining `paths`, in order.
    """
    paths = _drop_derived_outputs(paths)
    tagged_paths = {path for path in paths if _TARGET_TAG.search(path.stem.lower())}
    base_names = {_get_base_name(path) for path in tagged_paths}
    dropped_paths = _find_targets_of_other_scales(tagged_paths, scale)
    names_with_variants = set()
    possible_variants = {}
    for path in paths:
        if path in tagged_paths:
            continue
        base_name = _match_base_name(path, base_names)
        if base_name is None:
            continue
        if _VARIANT_TAG.search(_get_name_suffix(path, base_name)):
            dropped_paths.add(path)
            names_with_variants.add(base_name)
        else:
            possible_variants[path] = base_name
    if possible_variants and paired_source is not None and paired_source.exists():
        paired_paths = {path.resolve() for path in find_images(paired_source)}
        for path, base_name in list(possible_variants.items()):
            if base_name not in names_with_variants and path.resolve() in paired_paths:
                dropped_paths.add(path)
                del possible_variants[path]
    dropped_paths.update(_find_variants_by_content(possible_variants, sorted(tagged_paths)))
    return [path for path in paths if path not in dropped_paths]


def pair_by_name(
    targets: list[Path], source: Path, scale: int | None, *, inputs: bool
) -> list[Path]:
    """Calls `find_paired_files`, and raises a `UserError` if any target has no paired file."""
    paths = find_paired_files(targets, source, scale, inputs=inputs)
    unpaired_names = []
    for target, path in zip(targets, paths, strict=True):
        if path is None:
            unpaired_names.append(target.name)
    if unpaired_names:
        raise UserError(f"{source} has no image whose name matches {', '.join(unpaired_names)}.")
    return [path for path in paths if path is not None]


def find_paired_files(
    targets: list[Path], source: Path, scale: int | None, *, inputs: bool
) -> list[Path | None]:
    """Finds the file that has each target's name plus any suffix, in linear time.

    `baby.png` pairs with `babyx4.png` or `baby_RCAN_x4.png`, and `img_001_SRF_4_HR.png` with
    `img_001_SRF_4_LR.png`. Among several, the scale in the name decides, then the subdirectory.

    Args:
        targets: the target files.
        source: where to search, as in `find_images`.
        scale: the expected scale, if it is known.
        inputs: whether to look for low-resolution inputs, as opposed to outputs.

    Returns:
        For each target, its paired file or None.

    Raises:
        UserError: a match is ambiguous, or the file's name states another scale.
    """
    candidates_by_name = _index_candidates(targets, source, scale, inputs)
    targets_by_path = defaultdict(list)
    for target in targets:
        candidates = candidates_by_name.get(_get_base_name(target))
        if candidates is None:
            continue
        path, *ties = candidates.find_nearest(target)
        if ties:
            raise UserError(
                f"Both {path} and {ties[0]} match {target.name}. "
                "Give the scale, or a directory with one image for each."
            )
        tagged_scale = parse_scale_tag(target, path)
        if scale and tagged_scale not in (scale, None):
            raise UserError(f"{path} is named as x{tagged_scale}, but the scale is {scale}.")
        targets_by_path[path].append(target)

    paths_by_target = {}
    for path, matching_targets in targets_by_path.items():
        # If subdirectories repeat a name, the file belongs to the target in the nearest one.
        target, *ties = _DirectoryIndex(matching_targets).find_nearest(path)
        if ties:
            raise UserError(f"{path} matches both {target} and {ties[0]}.")
        paths_by_target[target] = path
    return [paths_by_target.get(target) for target in targets]


def parse_scale_tag(target: Path, paired_path: Path) -> int | None:
    """Returns the scale that `paired_path` states, as `babyx4.png` and `X4/baby.png` do."""
    return _parse_scale(paired_path, _get_base_name(target))


class _DirectoryIndex:
    """A trie of paths, keyed by their directory names from the innermost outward."""

    def __init__(self, paths: list[Path], depth: int = 1) -> None:
        self._paths = paths
        self._depth = depth

    def find_nearest(self, query: Path) -> list[Path]:
        """Returns the path whose directory names agree best with those of `query`, or two ties."""
        if len(self._paths) == 1 or self._depth >= len(query.parts):
            return self._paths[:2]
        child = self._children.get(query.parts[-1 - self._depth], self._next_level)
        return child.find_nearest(query)

    @functools.cached_property
    def _children(self) -> dict[str, "_DirectoryIndex"]:
        groups = defaultdict(list)
        for path in self._paths:
            if self._depth < len(path.parts):
                groups[path.parts[-1 - self._depth]].append(path)
        return {name: _DirectoryIndex(paths, self._depth + 1) for name, paths in groups.items()}

    @functools.cached_property
    def _next_level(self) -> "_DirectoryIndex":
        """Skips a level at which no name agrees, as between `a/sharp` and `a/blur`."""
        return _DirectoryIndex(self._paths, self._depth + 1)


class _CandidateRank(NamedTuple):
    """The criteria that order the files with one base name, the most important first."""

    is_not_a_target: bool
    has_expected_scale: bool
    has_expected_role: bool


def _index_candidates(
    targets: list[Path], source: Path, scale: int | None, inputs: bool
) -> dict[str, _DirectoryIndex]:
    """For each base name of `targets`, indexes the files under `source` with the highest rank."""
    resolve_directory = functools.cache(os.path.realpath)

    def identify_file(path: Path) -> tuple[str, str]:
        return resolve_directory(path.parent), path.name

    base_names = set(map(_get_base_name, targets))
    target_files = set(map(identify_file, targets))
    ranked_paths: dict[str, dict[_CandidateRank, list[Path]]] = defaultdict(dict)
    for path in find_images(source):
        base_name = _match_base_name(path, base_names)
        if base_name is None or path.name.endswith(COMPARISON_SUFFIX):
            continue
        has_input_tag = bool(_INPUT_TAG.search(_get_name_suffix(path, base_name)))
        rank = _CandidateRank(
            is_not_a_target=identify_file(path) not in target_files,
            has_expected_scale=scale is None or _parse_scale(path, base_name) in (scale, None),
            has_expected_role=has_input_tag == inputs,
        )
        ranked_paths[base_name].setdefault(rank, []).append(path)

    candidates_by_name = {}
    for base_name, paths_by_rank in ranked_paths.items():
        highest_rank = max(paths_by_rank)
        candidates_by_name[base_name] = _DirectoryIndex(paths_by_rank[highest_rank])
    return candidates_by_name


def _drop_derived_outputs(paths: Sequence[Path]) -> Sequence[Path]:
    """Drops the files that `jaxsr degrade` or `jaxsr upscale` wrote from another of `paths`."""
    absolute_paths = {path: path.absolute() for path in paths}
    try:
        root = os.path.commonpath([path.parent for path in absolute_paths.values()])
    except ValueError:  # There are no paths, or they are on several drives.
        return paths
    outputs = find_derived_outputs(Path(root), list(absolute_paths.values()))
    original_paths = [path for path in paths if absolute_paths[path] not in outputs]
    dropped_count = len(paths) - len(original_paths)
    if not dropped_count or not original_paths:
        return paths
    logger.warning("Skipped %d image(s) that jaxsr wrote from others in %s.", dropped_count, root)
    return original_paths


def _find_variants_by_content(
    base_names_by_path: dict[Path, str], tagged_targets: list[Path]
) -> list[Path]:
    """Returns the paths that show the scene of the nearest target with their base name."""
    targets_by_name = defaultdict(list)
    for target in tagged_targets:
        targets_by_name[_get_base_name(target)].append(target)
    indexes_by_name = {name: _DirectoryIndex(paths) for name, paths in targets_by_name.items()}
    paths_by_target = defaultdict(list)
    for path, base_name in base_names_by_path.items():
        nearest_target = indexes_by_name[base_name].find_nearest(path)[0]
        paths_by_target[nearest_target].append(path)

    variants = []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for paths in pool.map(select_same_scene, paths_by_target.values(), paths_by_target):
            variants += paths
    if variants:
        logger.warning(
            "Skipped %d image(s) that show the same scene as an _HR or _GT file, such as %s.",
            len(variants),
            variants[0],
        )
    return variants


def _find_targets_of_other_scales(paths: set[Path], scale: int | None) -> set[Path]:
    """Returns the `paths` whose `SRF` tag is not `scale`, provided that some path has `scale`."""
    scales_by_path = {}
    for path in paths:
        tag = _TARGET_TAG.search(path.stem.lower())
        if tag and tag[1]:
            scales_by_path[path] = int(tag[1])
    if scale not in scales_by_path.values():
        return set()
    return {path for path, tagged_scale in scales_by_path.items() if tagged_scale != scale}


def _parse_scale(path: Path, base_name: str) -> int | None:
    """Returns the scale in the suffix of `path` or, without one, in its directory's name."""
    suffix_tag = _SCALE_TAG.search(_get_name_suffix(path, base_name))
    tag = suffix_tag or _SCALE_TAG.fullmatch(path.parent.name.lower())
    if tag is None:
        return None
    return int(tag[1] or tag[2])


def _get_base_name(target: Path) -> str:
    return _TARGET_TAG.sub("", target.stem.lower())


def _get_name_suffix(path: Path, base_name: str) -> str:
    """Returns the part of the lowercase stem of `path` that follows `base_name`."""
    return path.stem.lower()[len(base_name) :]


def _match_base_name(path: Path, base_names: set[str]) -> str | None:
    """Returns the longest base name that `path` extends: `img_1`, not `img`, for `img_1_x4`."""
    for prefix in _iterate_prefixes(path):
        if prefix in base_names:
            return prefix
    return None


def _iterate_prefixes(path: Path) -> Iterator[str]:
    """Yields the lowercase stem, then each prefix of it that a suffix follows, longest first."""
    stem = path.stem.lower()
    yield stem
    for suffix in reversed(list(_SUFFIX_START.finditer(stem))):
        yield stem[: suffix.start()]
