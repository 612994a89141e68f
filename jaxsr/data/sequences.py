"""Images from a Python sequence, such as a list, an array or a Grain source."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxsr._utils.errors import UserError
from jaxsr.data.digests import compute_pixel_digest

_INPUT_FEATURES = ("lr", "lq")
_TARGET_FEATURES = ("hr", "gt", "image")


@dataclass(frozen=True)
class SequenceImage:
    """A `StoredImage` that is read from `sequence[index]` each time.

    Attributes:
        is_input: whether it is the item's input instead of its target.
    """

    source: str
    shape: tuple[int, ...]
    dtype: np.dtype
    digest: str
    sequence: Any
    index: int
    is_input: bool

    def read_pixels(self) -> np.ndarray:
        """Returns the (H, W, 1) or (H, W, 3) pixels."""
        return _extract_pixels(self.sequence[self.index], self.is_input).reshape(self.shape)


def open_sequence_images(sequence: Any, *, inputs: bool) -> list[SequenceImage]:
    """Reads each item of `sequence` once, to validate and hash it.

    Args:
        sequence: any object with `len` and integer indexing. An item is an image, an
            (input, target) tuple, or a mapping from feature names to images.
        inputs: whether to select each item's input instead of its target.

    Returns:
        One image for each item, in order.

    Raises:
        UserError: `sequence` is empty, or one error that names every invalid item.
    """
    role = "input" if inputs else "image"
    images = []
    errors = []
    for index in range(len(sequence)):
        name = f"{role} {index}"
        pixels = _extract_pixels(sequence[index], inputs)
        error = describe_invalid_pixels(pixels)
        if error:
            errors.append(f"Cannot use {name}: {error}.")
            continue
        pixels = np.atleast_3d(pixels)
        digest = compute_pixel_digest(pixels)
        image = SequenceImage(name, pixels.shape, pixels.dtype, digest, sequence, index, inputs)
        images.append(image)
    if errors:
        raise UserError("\n".join(errors))
    if not images:
        raise UserError("The source of images is empty.")
    return images


def select_feature(feature_names: list[str], *, inputs: bool) -> str:
    """Returns the one of `feature_names` that holds the target or, with `inputs`, the input."""
    accepted_names = list(_INPUT_FEATURES if inputs else _TARGET_FEATURES)
    if not inputs and len(feature_names) == 1:
        accepted_names += feature_names
    for name in accepted_names:
        if name in feature_names:
            return name
    raise UserError(
        f"The examples have the features {feature_names}, "
        f"and none is named {' or '.join(accepted_names)}."
    )


def describe_invalid_pixels(pixels: np.ndarray) -> str | None:
    """Returns why the shape, dtype or range of `pixels` is invalid, or None if all are valid."""
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,)) or not pixels.size:
        return f"its shape is {pixels.shape}, not (H, W), (H, W, 1) or (H, W, 3)"
    is_float = pixels.dtype.kind == "f"
    if is_float and not 0 <= pixels.min() <= pixels.max() <= 1:
        return f"its floats span {pixels.min():g} to {pixels.max():g}, not 0 to 1"
    if not is_float and pixels.dtype not in (np.uint8, np.uint16):
        return f"it is {pixels.dtype}, not uint8, uint16 or floats"
    return None


def _extract_pixels(item: Any, is_input: bool) -> np.ndarray:
    """Returns the input or the target in an image, an (input, target) tuple or a mapping."""
    if isinstance(item, Mapping):
        return np.asarray(item[select_feature(list(item), inputs=is_input)])
    if isinstance(item, tuple) and len(item) == 2:
        lr, hr = item
        return np.asarray(lr if is_input else hr)
    return np.asarray(item)
