"""Samples batches of random training patches."""

import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import grain
import numpy as np
from PIL import Image

from jaxsr.data.examples import Example, Pair, StoredImage, get_target, list_images
from jaxsr.media.images import convert_pixels
from jaxsr.ops import crop_to_multiple

Patch = np.ndarray | tuple[np.ndarray, np.ndarray]
"""A target patch, or the (input, target) patches of a pair."""


@dataclass(frozen=True)
class PatchShape:
    """The geometry of square training patches, in target pixels.

    Attributes:
        size: the height and width of a patch, without the margin.
        scale: the model's scale. A patch's top left corner lies at multiples of it.
        margin: the number of extra pixels on each side, as context for the degradation.
        rescale: if not empty, each patch comes from the image downscaled by one of these factors,
            and its corner can lie at any pixel.
    """

    size: int
    scale: int
    margin: int
    rescale: tuple[float, ...] = ()

    def fits_in(self, example: Example) -> bool:
        """Returns whether the target of `example` has at least `size` rows and columns."""
        return min(get_target(example).shape[:2]) >= self.size

    def crop_patch(self, image: np.ndarray, top: int, left: int) -> np.ndarray:
        """Crops one patch. Outside the image, its margin is mirrored as in `jaxsr.ops.resize`.

        Args:
            image: (H, W, C) pixels.
            top: the first row of the patch, without the margin.
            left: the first column of the patch, without the margin.

        Returns:
            (size + 2 * margin, size + 2 * margin, C) pixels.
        """
        image = crop_to_multiple(image, self.scale)
        rows, row_padding = self._clip_interval(top, image.shape[0])
        columns, column_padding = self._clip_interval(left, image.shape[1])
        patch = image[rows, columns]
        if row_padding == column_padding == (0, 0):
            return patch
        return np.pad(patch, [row_padding, column_padding, (0, 0)], "symmetric")

    def sample_patch(self, example: Example, rng: np.random.Generator) -> Patch:
        """Crops a patch at a uniformly random position.

        Args:
            example: an image or a pair in which the patch fits.
            rng: the random number generator.

        Returns:
            The target patch or, for a pair, the aligned (input, target) patches.
        """
        target = get_target(example)
        if self.rescale:
            return self._sample_rescaled_patch(target, rng)
        lr_top, lr_left = self._sample_lr_corner(target, rng)
        hr_patch = self.crop_patch(target.read_pixels(), lr_top * self.scale, lr_left * self.scale)
        if not isinstance(example, Pair):
            return hr_patch
        lr_size = self.size // self.scale
        lr_patch = example.lr.read_pixels()[lr_top : lr_top + lr_size, lr_left : lr_left + lr_size]
        return lr_patch, hr_patch

    def _clip_interval(self, start: int, length: int) -> tuple[slice, tuple[int, int]]:
        """Returns a patch's slice of an axis of `length` pixels, and the padding at each end."""
        first = start - self.margin
        stop = start + self.size + self.margin
        padding = (max(-first, 0), max(stop - length, 0))
        return slice(max(first, 0), stop), padding

    def _sample_lr_corner(self, target: StoredImage, rng: np.random.Generator) -> list[int]:
        """Samples the top and the left of a patch, in units of `scale` target pixels."""
        position_counts = (np.array(target.shape[:2]) - self.size) // self.scale + 1
        return rng.integers(position_counts).tolist()

    def _sample_rescaled_patch(self, target: StoredImage, rng: np.random.Generator) -> np.ndarray:
        """Crops a larger patch and downscales it. Returns floats in [0, 1]."""
        factor = rng.choice(self.rescale)
        source_size = min(round(self.size / factor), *target.shape[:2])
        source_margin = round(self.margin * source_size / self.size)
        source_shape = PatchShape(source_size, scale=1, margin=source_margin)
        top, left = source_shape._sample_lr_corner(target, rng)
        patch = source_shape.crop_patch(target.read_pixels(), top, left)
        patch = convert_pixels(patch, 1, np.uint16) / np.float32(65535)

        output_size = self.size + 2 * self.margin
        planes = []
        for plane in np.moveaxis(patch, -1, 0):  # Pillow resizes floats one channel at a time.
            image = Image.fromarray(plane)
            resized = image.resize((output_size, output_size), Image.Resampling.BICUBIC)
            planes.append(np.asarray(resized))
        return np.stack(planes, axis=-1).clip(0, 1)


class PatchBatches(grain.MapDataset[Any]):
    """An infinite dataset whose element `index` is the batch of that training step.

    Attributes:
        batch_size: the number of patches in a batch.
        example_count: the number of examples from which the patches are cropped.
    """

    def __init__(
        self, patches: grain.MapDataset[Patch], batch_size: int, examples: Sequence[Example]
    ) -> None:
        super().__init__(patches)
        self.batch_size = batch_size
        self.example_count = len(examples)
        self._patches = patches
        images = list_images(examples)
        self._channel_count = max(image.shape[-1] for image in images)
        self._dtype: type = np.uint16
        if all(image.dtype == np.uint8 for image in images):
            self._dtype = np.uint8

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.slice(index)
        return self.read_rows(index, range(self.batch_size))

    def read_rows(self, index: int, rows: Sequence[int]) -> Any:
        """Reads only some patches of a batch, such as those of one host.

        Args:
            index: the index of the batch.
            rows: indices along its first axis.

        Returns:
            A (len(rows), H, W, C) array or, for pairs, a tuple of two.
        """
        patches: list[Any] = [self._patches[index * self.batch_size + row] for row in rows]
        if isinstance(patches[0], tuple):
            lr_patches, hr_patches = zip(*patches, strict=True)
            return self._stack_patches(lr_patches), self._stack_patches(hr_patches)
        return self._stack_patches(patches)

    def _stack_patches(self, patches: Sequence[np.ndarray]) -> np.ndarray:
        converted = [convert_pixels(patch, self._channel_count, self._dtype) for patch in patches]
        return np.stack(converted)


def patch_batches(
    examples: Sequence[Example], shape: PatchShape, batch_size: int, seed: int
) -> PatchBatches:
    """Creates an infinite dataset of batches. Each batch depends only on `seed` and its index.

    In each epoch, every example contributes one patch, in a new random order.

    Args:
        examples: images or pairs, from `Reader` or `cache_images`.
        shape: the geometry of the patches.
        batch_size: the number of patches in a batch.
        seed: the seed of the order and of the patch positions.

    Returns:
        A Grain dataset of (batch_size, H, W, C) arrays or, for pairs, of (inputs, targets) tuples.
        They are uint8 if every image is, and otherwise uint16. C is 1 if every image is grayscale,
        and otherwise 3.
    """

    # Grain's shuffle is slow on small datasets: with 20 images it takes longer than the cropping.
    @functools.lru_cache(2)
    def compute_permutation(epoch: int) -> np.ndarray:
        return np.random.default_rng([seed, epoch]).permutation(len(examples))

    def get_example(index: int, _element: int) -> Example:
        epoch, index_in_epoch = divmod(index, len(examples))
        return examples[compute_permutation(epoch)[index_in_epoch]]

    indices = grain.MapDataset.range(len(examples)).seed(seed).repeat()
    patches = indices.map_with_index(get_example).random_map(shape.sample_patch)
    return PatchBatches(patches, batch_size, examples)
