"""Checks that the two images of a pair show the same scene.

The test correlates the gradients of gray thumbnails. Downsampling averages out noise and blur,
correlation ignores gain and offset, and a search over shifts absorbs misalignment.
"""

import itertools
import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from jaxsr._utils.errors import UserError
from jaxsr.media.images import get_max_value, read_pixels, remove_alpha

_THUMBNAIL_SIZE = 32
_MIN_SAMPLED_SIZE = 1024
# By thumbnail size. A smaller one has fewer samples, so its chance correlations are higher.
_MIN_GRADIENT_CORRELATIONS = {32: 0.15, 16: 0.3, 8: 0.6}
_COARSEST_SIZE = 8
_MIN_INTENSITY_CORRELATION = 0.75
# Degradation can erase the content of a small or flat image. Uncorrelated pairs above the first
# (image size, contrast) are rejected; above the second, only if they are most of the dataset.
_CONCLUSIVE_SIZE_AND_CONTRAST = (24, 0.06)
_SUSPECT_SIZE_AND_CONTRAST = (12, 0.02)
_MIN_CONTRAST_STEPS = 2
# An image shows a neighboring target if it correlates this well with it, and if its error
# against its own target is this many times larger.
_MIN_NEIGHBOR_CORRELATION = 0.9
_MIN_NEIGHBOR_ERROR_RATIO = 10
_NEGLIGIBLE_ERROR = 2e-4
_MAX_NEIGHBOR_DISTANCE = 2
_MIN_SHIFTED_PAIRS_PER_DIRECTORY = 2
_MIN_CONSECUTIVE_SHIFTED_PAIRS = 3
_MIN_SAME_SCENE_CORRELATION = 0.7  # Stricter than for pairs: a chance match would drop a target.
_MAX_LISTED_MISMATCHES = 50
_ASPECT_RATIO_TOLERANCE = 0.1  # Downscaling crops to a multiple of the scale, or rounds the size.


class Thumbnail(NamedTuple):
    """The gray, downsampled content of an image.

    Attributes:
        source: the image's name in messages.
        pixels: (32, 32) floats in [0, 1].
        image_size: the shorter side of the image.
        quantization_step: the difference between consecutive values of the image's type.
    """

    source: object
    pixels: np.ndarray
    image_size: int
    quantization_step: float


ThumbnailPair = tuple[Thumbnail, Thumbnail]


def make_thumbnail(source: object, pixels: np.ndarray) -> Thumbnail:
    """Downsamples (H, W, C) uint8, uint16 or float `pixels`. An alpha channel is ignored."""
    pixels = remove_alpha(pixels)
    max_value = get_max_value(pixels.dtype)
    channel_count = pixels.shape[-1]
    image_size = min(pixels.shape[:2])
    stride = max(image_size // _MIN_SAMPLED_SIZE, 1)  # It bounds the memory of the float copies.
    pixels = pixels[::stride, ::stride]
    gray = pixels[..., 0].astype(np.float32)
    for channel in range(1, channel_count):
        gray += pixels[..., channel]
    resized = Image.fromarray(gray).resize((_THUMBNAIL_SIZE,) * 2, Image.Resampling.BILINEAR)
    normalized = np.asarray(resized) / np.float32(channel_count * max_value)
    quantization_step = 1 / 255 if pixels.dtype == np.uint8 else 1 / 65535
    return Thumbnail(source, normalized, image_size, quantization_step)


def check_pair_content(
    pairs: Iterable[ThumbnailPair], *, inputs: bool = True, hint: str = ""
) -> None:
    """Rejects pairs of unrelated images, and names that are shifted among similar frames.

    Pairs that are too small, too flat or too noisy to compare are accepted. Weak evidence counts
    only if it applies to most of the dataset or, for shifted names, to most of one directory of
    targets or to three consecutive pairs. So pass all pairs in one call.

    Args:
        pairs: (image, target) thumbnails, in the order of the targets' names.
        inputs: False if the images are a model's outputs. Those may be arbitrarily bad, so a low
            correlation alone does not reject them.
        hint: a last line for the error.

    Raises:
        UserError: one error that names the mismatched pairs.
    """
    mismatches = set()
    suspects = []
    pair_counts: Counter[Path] = Counter()
    shifted_pairs = defaultdict(list)
    consecutive_shifted_pairs: list[str] = []
    for (image, target), neighbors in _iterate_with_neighbors(pairs):
        directory = Path(str(target.source)).parent
        pair_counts[directory] += 1
        description = f"{image.source} does not show {target.source}"
        neighbor = _find_better_target(image, target, neighbors)
        if neighbor is None:
            consecutive_shifted_pairs.clear()
        else:
            description += f", but {neighbor.source}"
            shifted_pairs[directory].append(description)
            consecutive_shifted_pairs.append(description)
        if len(consecutive_shifted_pairs) >= _MIN_CONSECUTIVE_SHIFTED_PAIRS:
            mismatches.update(consecutive_shifted_pairs[-_MIN_CONSECUTIVE_SHIFTED_PAIRS:])
        must_correlate = inputs or neighbor is not None or _has_numeric_suffix(image, target)
        is_uncorrelated = must_correlate and not _are_correlated(image, target)
        is_suspect = is_uncorrelated and _has_content(image, target, *_SUSPECT_SIZE_AND_CONTRAST)
        if is_suspect or neighbor is not None:
            suspects.append(description)
        if is_suspect and (neighbor or _has_content(image, target, *_CONCLUSIVE_SIZE_AND_CONTRAST)):
            mismatches.add(description)

    for directory, descriptions in shifted_pairs.items():
        is_majority = 2 * len(descriptions) > pair_counts[directory]
        if is_majority and len(descriptions) >= _MIN_SHIFTED_PAIRS_PER_DIRECTORY:
            mismatches.update(descriptions)
    pair_count = pair_counts.total()
    if 2 * len(suspects) > pair_count:
        mismatches.update(suspects)
    if mismatches:
        ordered_mismatches = [suspect for suspect in suspects if suspect in mismatches]
        raise UserError(_format_mismatches(ordered_mismatches, pair_count, hint))


def select_same_scene(paths: list[Path], target_path: Path) -> list[Path]:
    """Returns the `paths` that have the aspect ratio of `target_path` and correlate with it.

    An unreadable file matches nothing. Its error is raised when it is opened as a target.
    """
    try:
        target_pixels = read_pixels(target_path)
    except UserError:
        return []
    target = make_thumbnail(target_path, target_pixels)
    target_gradients = _compute_unit_gradients(target, _COARSEST_SIZE)
    matching_paths = []
    for path in paths:
        try:
            pixels = read_pixels(path)
        except UserError:
            continue
        if not _have_same_aspect_ratio(pixels, target_pixels):
            continue
        gradients = _compute_unit_gradients(make_thumbnail(path, pixels), _COARSEST_SIZE)
        if gradients @ target_gradients >= _MIN_SAME_SCENE_CORRELATION:
            matching_paths.append(path)
    return matching_paths


def _have_same_aspect_ratio(image: np.ndarray, target: np.ndarray) -> bool:
    image_ratio = image.shape[1] / image.shape[0]
    target_ratio = target.shape[1] / target.shape[0]
    return math.isclose(image_ratio, target_ratio, rel_tol=_ASPECT_RATIO_TOLERANCE)


def _format_mismatches(mismatches: list[str], pair_count: int, hint: str) -> str:
    lines = [f"The content of {len(mismatches)} of {pair_count} pair(s) does not match:"]
    lines += [f"{mismatch}." for mismatch in mismatches[:_MAX_LISTED_MISMATCHES]]
    if len(mismatches) > _MAX_LISTED_MISMATCHES:
        lines.append(f"... and {len(mismatches) - _MAX_LISTED_MISMATCHES} more.")
    lines.append("Give each image the name or index of its own target, or remove those pairs.")
    return "\n".join([*lines, hint]).rstrip()


def _iterate_with_neighbors(
    pairs: Iterable[ThumbnailPair],
) -> Iterator[tuple[ThumbnailPair, list[Thumbnail]]]:
    """Yields each pair with the targets of the adjacent pairs, in constant memory."""
    padding: list[ThumbnailPair | None] = [None] * _MAX_NEIGHBOR_DISTANCE
    window = deque(padding, maxlen=2 * _MAX_NEIGHBOR_DISTANCE + 1)
    for newest_pair in itertools.chain(pairs, padding):
        window.append(newest_pair)
        center = window[-_MAX_NEIGHBOR_DISTANCE - 1]
        if center is not None:
            yield center, [pair[1] for pair in window if pair and pair is not center]


def _find_better_target(
    image: Thumbnail, target: Thumbnail, neighbors: list[Thumbnail]
) -> Thumbnail | None:
    """Returns a neighbor that `image` matches much better than it matches `target`."""
    resolved_sizes = [size for size in _MIN_GRADIENT_CORRELATIONS if 2 * size <= image.image_size]
    size = max(resolved_sizes, default=_COARSEST_SIZE)
    image_gradients = _compute_unit_gradients(image, size)

    def compute_error(other: Thumbnail) -> float:
        return 1 - float(image_gradients @ _compute_unit_gradients(other, size))

    max_error = compute_error(target) / _MIN_NEIGHBOR_ERROR_RATIO
    if max_error < _NEGLIGIBLE_ERROR or image.image_size < _COARSEST_SIZE:
        return None
    max_error = min(max_error, 1 - _MIN_NEIGHBOR_CORRELATION)
    for neighbor in neighbors:
        if compute_error(neighbor) < max_error:
            return neighbor
    return None


def _are_correlated(image: Thumbnail, target: Thumbnail) -> bool:
    """Returns whether the intensities correlate, or the gradients do at any size and shift."""
    image_values = _downsample(image.pixels, _COARSEST_SIZE).ravel()
    target_values = _downsample(target.pixels, _COARSEST_SIZE).ravel()
    image_values = _normalize(image_values - image_values.mean())
    target_values = _normalize(target_values - target_values.mean())
    if image_values @ target_values >= _MIN_INTENSITY_CORRELATION:
        return True
    for size, min_correlation in _MIN_GRADIENT_CORRELATIONS.items():
        image_pixels = _downsample(image.pixels, size)
        target_pixels = _downsample(target.pixels, size)
        image_contrast = _compute_gradients(image_pixels).std()
        target_contrast = _compute_gradients(target_pixels).std()
        if image_contrast > target_contrast:  # The excess may be noise, which lowers correlation.
            min_correlation *= math.sqrt(target_contrast / image_contrast)
        correlations = _iterate_shifted_correlations(image_pixels, target_pixels)
        if any(correlation >= min_correlation for correlation in correlations):
            return True
    return False


def _has_content(image: Thumbnail, target: Thumbnail, min_size: int, min_contrast: float) -> bool:
    """Returns whether both images have `min_size`, and `min_contrast` relative to their maximum."""
    for thumbnail in (image, target):
        contrast = _compute_gradients(_downsample(thumbnail.pixels, _COARSEST_SIZE)).std()
        if thumbnail.image_size < min_size or contrast < min_contrast * thumbnail.pixels.max():
            return False
        if contrast < _MIN_CONTRAST_STEPS * thumbnail.quantization_step:
            return False
    return True


def _iterate_shifted_correlations(image: np.ndarray, target: np.ndarray) -> Iterator[float]:
    """Yields the gradient correlation for each shift of up to one thumbnail pixel."""
    target_gradients = _normalize(_compute_gradients(target[1:-1, 1:-1]))
    size = len(image) - 2
    for top, left in itertools.product((1, 0, 2), repeat=2):
        window = image[top : top + size, left : left + size]
        yield float(_normalize(_compute_gradients(window)) @ target_gradients)


def _compute_unit_gradients(thumbnail: Thumbnail, size: int) -> np.ndarray:
    """Returns the gradients at `size` x `size` pixels, as a vector of unit length."""
    return _normalize(_compute_gradients(_downsample(thumbnail.pixels, size)))


def _compute_gradients(pixels: np.ndarray) -> np.ndarray:
    vertical = pixels[1:] - pixels[:-1]
    horizontal = pixels[:, 1:] - pixels[:, :-1]
    return np.concatenate([vertical.ravel(), horizontal.ravel()])


def _normalize(vector: np.ndarray) -> np.ndarray:
    """Scales to unit length. The epsilon keeps a flat image's rounding errors near zero."""
    return vector / (np.linalg.norm(vector) + 1e-6)


def _downsample(pixels: np.ndarray, size: int) -> np.ndarray:
    factor = len(pixels) // size
    return pixels.reshape(size, factor, size, factor).mean(axis=(1, 3))


def _has_numeric_suffix(image: Thumbnail, target: Thumbnail) -> bool:
    """Returns whether the names differ as `img_2.png` and `img.png` do in one dataset."""
    target_stem = re.escape(Path(str(target.source)).stem)
    image_stem = Path(str(image.source)).stem
    return bool(re.fullmatch(rf"{target_stem}[\W_]+\d+\W?", image_stem, re.IGNORECASE))
