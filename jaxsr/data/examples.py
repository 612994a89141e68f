"""Training examples: images, or pairs of images, whose pixels are read on demand."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np

from jaxsr.data.digests import combine_digests


class StoredImage(Protocol):
    """An image whose metadata is in memory, and whose pixels are read on demand."""

    @property
    def source(self) -> object:
        """The path or the name that identifies the image in messages."""

    @property
    def shape(self) -> tuple[int, ...]:
        """(H, W, 1) or (H, W, 3)."""

    @property
    def dtype(self) -> np.dtype:
        """uint8, uint16, or a float type for values in [0, 1]."""

    @property
    def digest(self) -> str:
        """A hash of the pixels, which is the same for every lossless copy of the image."""

    def read_pixels(self) -> np.ndarray:
        """Returns the pixels, with this `shape` and `dtype`."""


class Pair(NamedTuple):
    """A network input and its target.

    Attributes:
        lr: the input.
        hr: the target.
    """

    lr: StoredImage
    hr: StoredImage


Example = StoredImage | Pair
"""A target whose input is created by a degradation, or a `Pair`."""


def get_target(example: Example) -> StoredImage:
    """Returns the `hr` image of a pair, or else `example` itself."""
    if isinstance(example, Pair):
        return example.hr
    return example


def list_images(examples: Iterable[Example]) -> list[StoredImage]:
    """Returns the images of `examples` in order, with each pair's input before its target."""
    images: list[StoredImage] = []
    for example in examples:
        if isinstance(example, Pair):
            images += example
        else:
            images.append(example)
    return images


def compute_dataset_digest(examples: Iterable[Example]) -> str:
    """Hashes the content and the order of images or pairs, without reading their pixels again."""
    return combine_digests(image.digest for image in list_images(examples))
