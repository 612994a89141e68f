"""The inputs of a run: its training set and its validation set.

Invalid data raises a `UserError` here, before step 1.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from jaxsr import data, degrade, media
from jaxsr._utils.errors import UserError
from jaxsr._utils.logging import get_logger
from jaxsr.config.image_sources import PYTHON_SOURCE_PREFIX, ImageSources
from jaxsr.config.schema import Config
from jaxsr.data.digests import compute_pixel_digest
from jaxsr.data.examples import compute_dataset_digest, get_target, list_images
from jaxsr.data.patches import PatchBatches
from jaxsr.runs.fingerprints import IMAGES_KEY, Fingerprints, ImageSelection
from jaxsr.training.validation import Validation

logger = get_logger(__name__)

Split = Literal["train", "val"]


class TrainingSet:
    """Selects the examples of `config.data.train`. A resumed run keeps its initial selection.

    Attributes:
        examples: those that are large enough for a patch, including any validation images.
    """

    def __init__(self, config: Config, degradation: degrade.Degradation) -> None:
        self._config = config
        self._shape = _get_patch_shape(config, degradation)
        self._source_name = config.data.train or "the built-in photos"
        examples = _open_examples(config, "train", degradation.scale)
        self.examples = self._drop_small_examples(examples)
        self._small_count = len(examples) - len(self.examples)
        self._validation_digests = self._find_validation_digests()

    def create_selection(self) -> ImageSelection:
        """Returns the selection for a new run: every example that is not for validation."""
        selection = self.select_without_validation()
        if not self._list_examples(selection):
            raise UserError(
                f"Every training image in {self._source_name} is also a validation image. "
                "Give other images as data.val (--val), or omit it for the built-in photo."
            )
        return selection

    def select_without_validation(self) -> ImageSelection:
        """Selects the examples that contain no validation image. There may be none."""
        return self._select_without(self._validation_digests)

    def select_unfiltered(self) -> ImageSelection:
        """Selects every file that holds a patch, as run formats 1 and 2 did."""
        digest = compute_dataset_digest(self._unfiltered_examples)
        return ImageSelection(digest=digest, is_unfiltered=True)

    def repeat_selection(self, saved: ImageSelection) -> ImageSelection:
        """Applies the rule of `saved` to the present files. Equal digests mean equal examples."""
        if saved.is_unfiltered:
            return self.select_unfiltered()
        selection = self._select_without(self._validation_digests.union(saved.held_out))
        if selection.digest == saved.digest:
            return selection
        previous_selection = self._select_without(saved.held_out)
        if previous_selection.digest != saved.digest:
            return selection
        leaked_count = self._count_validation_examples(self._list_examples(previous_selection))
        raise UserError(
            f"The run in {self._config.workdir} has trained on {leaked_count} of the new "
            "validation images. Give other images as data.val (--val), or choose another workdir "
            "(--workdir DIR) to start a new run."
        )

    def build_batches(self, fingerprints: Fingerprints) -> PatchBatches:
        """Returns the batches for a run's `fingerprints`, and logs the image counts."""
        selection = ImageSelection(**fingerprints[IMAGES_KEY])
        logger.info(self._describe_selection(selection))
        return self.build_patch_batches(selection)

    def build_patch_batches(self, selection: ImageSelection) -> PatchBatches:
        """Returns the batches of the examples in `selection`."""
        examples = self._list_examples(selection)
        batch_size = self._config.data.batch_size
        return data.patch_batches(examples, self._shape, batch_size, self._config.seed)

    @functools.cached_property
    def _unfiltered_examples(self) -> list[data.Example]:
        if _is_paired(self._config, "train"):
            return self.examples
        examples = _open_examples(self._config, "train", self._shape.scale, all_files=True)
        return self._drop_small_examples(examples)

    def _select_without(self, held_out: Collection[str]) -> ImageSelection:
        digest = compute_dataset_digest(_exclude_digests(self.examples, held_out))
        return ImageSelection(digest=digest, held_out=tuple(sorted(held_out)))

    def _list_examples(self, selection: ImageSelection) -> list[data.Example]:
        if selection.is_unfiltered:
            return self._unfiltered_examples
        return _exclude_digests(self.examples, selection.held_out)

    def _drop_small_examples(self, examples: Sequence[data.Example]) -> list[data.Example]:
        large_examples = list(filter(self._shape.fits_in, examples))
        if not large_examples:
            max_size = max(min(get_target(example).shape[:2]) for example in examples)
            raise UserError(
                f"Every image in {self._source_name} is smaller than the {self._shape.size} px "
                f"patch. Set data.patch_size to at most {max_size - max_size % self._shape.scale}."
            )
        return large_examples

    def _find_validation_digests(self) -> set[str]:
        """Returns the digests of the training images that are, or derive from, validation data."""
        validation_digests = _read_validation_digests(self._config, self._shape.scale)
        # A validation directory may hold more than its targets, as `Set5/LR_bicubic` does.
        directories = _list_nested_validation_directories(self._config)
        digests = set()
        for image in list_images(self.examples):
            is_nested = isinstance(image.source, Path) and any(
                map(image.source.is_relative_to, directories)
            )
            if is_nested or image.digest in validation_digests:
                digests.add(image.digest)
        return digests

    def _count_validation_examples(self, examples: list[data.Example]) -> int:
        return len(examples) - len(_exclude_digests(examples, self._validation_digests))

    def _describe_selection(self, selection: ImageSelection) -> str:
        examples = self._list_examples(selection)
        source = "built in (--data DIR trains on your own)"
        if self._config.data.train:
            source = f"in {self._source_name}"
        if _is_paired(self._config, "train"):
            source += ", with their own inputs in place of a degradation"
        clauses = [f"Training images: {len(examples)} {source}"]
        held_out_count = len(self.examples) - len(examples)
        if held_out_count > 0:
            clauses.append(f"{held_out_count} more left out, as they are validation images")
        if self._small_count:
            size = self._shape.size
            clauses.append(f"{self._small_count} more left out, smaller than the {size} px patch")
        leaked_count = self._count_validation_examples(examples)
        if leaked_count:
            clauses.append(
                f"{leaked_count} are also validation images, which inflates the scores: this run "
                "began with them under an earlier jaxsr, and a new run would leave them out"
            )
        return "; ".join(clauses)


def build_batches(config: Config, degradation: degrade.Degradation) -> PatchBatches:
    """Returns a new run's batches: targets to degrade or, for paired data, (lr, hr) pairs."""
    training_set = TrainingSet(config, degradation)
    return training_set.build_batches({IMAGES_KEY: training_set.create_selection().model_dump()})


def build_abstract_batch(config: Config, degradation: degrade.Degradation) -> Any:
    """Returns the shape and dtype of a batch of 8-bit RGB images, without reading any."""

    def build_abstract_patches(size: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((config.data.batch_size, size, size, 3), np.uint8)

    shape = _get_patch_shape(config, degradation)
    if _is_paired(config, "train"):
        return build_abstract_patches(shape.size // shape.scale), build_abstract_patches(shape.size)
    return build_abstract_patches(shape.size + 2 * shape.margin)


def build_validation(config: Config, scale: int) -> Validation:
    """Opens `data.val` for a model of `scale`, scores the baseline, and logs the protocol."""
    degradation = degrade.build_degradation(config.degradation.model_dump(), scale)
    if degradation.scale != scale:  # A model trained on mixed scales is scored at its own scale.
        degradation = degrade.Bicubic(scale)
    examples = _open_examples(config, "val", scale)
    if degradation == degrade.Bicubic(1) and not isinstance(examples[0], data.Pair):
        raise UserError(
            "At scale 1, bicubic inputs equal their targets. "
            "Name a degradation such as Denoising, or give pairs as data.val and data.val_lr."
        )
    is_grayscale = getattr(config.model, "image_channels", 3) == 1
    validation = Validation(examples, degradation, grayscale=is_grayscale)
    source = "built in (--val DIR validates on your own)"
    if config.data.val:
        source = f"in {config.data.val}"
    logger.info(f"Validation images: {len(examples)} {source}; {validation.protocol}")
    return validation


def _open_examples(
    config: Config, split: Split, scale: int, *, all_files: bool = False
) -> Sequence[data.Example]:
    """Opens `data.{split}`. `all_files` is passed to `Reader.open_targets`, and pairs ignore it."""
    hr_sources: ImageSources | None = getattr(config.data, split)
    lr_sources: ImageSources | None = getattr(config.data, f"{split}_lr")
    if lr_sources and (not hr_sources or len(lr_sources.entries) != len(hr_sources.entries)):
        raise UserError(f"data.{split}_lr needs data.{split}, with one entry for each of its own.")
    hr_entries = hr_sources.entries if hr_sources else (data.BUILT_IN_PHOTOS / split,)
    for entry in hr_entries:
        if isinstance(entry, str) and entry.startswith(PYTHON_SOURCE_PREFIX):
            raise UserError(
                f"This run's data.{split} came from Python; pass it to jaxsr.train again."
            )
    reader = data.Reader(
        scale,
        training=split == "train",
        root=config.data.root,
        cache=config.data.cache,
        tfds_dir=config.data.tfds_dir,
        check_pairs=config.data.check_pairs,
    )
    if lr_sources:
        return reader.open_pairs(list(zip(lr_sources.entries, hr_entries, strict=True)))
    if _is_paired(config, split):  # Each item of the one source holds both images.
        return reader.open_pairs([(hr_entries[0], hr_entries[0])])
    return reader.open_targets(hr_entries, all_files=all_files)


def _is_paired(config: Config, split: Split) -> bool:
    """Returns whether `data.{split}` has its own inputs, in `data.{split}_lr` or in its items."""
    if getattr(config.data, f"{split}_lr"):
        return True
    hr_sources: ImageSources | None = getattr(config.data, split)
    if hr_sources is None or isinstance(hr_sources.entries[0], str):
        return False
    first_item = hr_sources.entries[0][0]
    if isinstance(first_item, Mapping):
        return "lr" in first_item or "lq" in first_item
    return isinstance(first_item, tuple)


def _get_patch_shape(config: Config, degradation: degrade.Degradation) -> data.PatchShape:
    """Returns the shape of the training patches, or raises if the settings contradict it."""
    size = config.data.patch_size
    scale = degradation.scale
    if size % scale:
        smaller_size = size // scale * scale
        raise UserError(
            f"data.patch_size is {size}, which the scale {scale} does not divide. "
            f"Try {smaller_size or 2 * scale} or {smaller_size + scale}."
        )
    if not _is_paired(config, "train"):
        return data.PatchShape(size, scale, degradation.margin * scale, config.data.rescale)
    if config.data.rescale:
        raise UserError("data.rescale would change the inputs of paired data. Leave it out.")
    return data.PatchShape(size, scale, margin=0)


def _exclude_digests(
    examples: Sequence[data.Example], digests: Collection[str]
) -> list[data.Example]:
    excluded_digests = set(digests)
    return [
        example
        for example in examples
        if excluded_digests.isdisjoint(image.digest for image in list_images([example]))
    ]


def _read_validation_digests(config: Config, scale: int) -> set[str]:
    if config.data.val is None:
        paths = media.find_images(data.BUILT_IN_PHOTOS / "val")
        return {compute_pixel_digest(media.read_pixels(path)) for path in paths}
    return {image.digest for image in list_images(_open_examples(config, "val", scale))}


def _list_nested_validation_directories(config: Config) -> list[Path]:
    """Returns the paths in `data.val` that contain no source of `data.train`."""
    if config.data.val is None or config.data.train is None:
        return []
    training_paths = _list_source_paths(config.data.train)
    validation_paths = _list_source_paths(config.data.val)
    return [
        directory
        for directory in validation_paths
        if not any(path.is_relative_to(directory) for path in training_paths)
    ]


def _list_source_paths(sources: ImageSources) -> list[Path]:
    return [Path(entry) for entry in sources.entries if isinstance(entry, str)]
