"""Decodes TensorFlow Datasets into the cache, because TFRecord files have no random access."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from jaxsr._utils.errors import UserError, prefix_errors
from jaxsr._utils.files import get_cache_directory, hash_text
from jaxsr.data.cache.entries import get_file_version, write_entry
from jaxsr.data.cache.eviction import TFDS_DIRECTORY
from jaxsr.data.cache.images import CachedImage, lease_entries, open_entry
from jaxsr.data.cache.leases import Lease
from jaxsr.data.sequences import describe_invalid_pixels, select_feature
from jaxsr.media.images import remove_alpha

PREFIX = "tfds:"


def open_tfds_images(
    source: str, default_split: str, *, inputs: bool, data_dir: str | None, cache: Path | None
) -> list[CachedImage]:
    """Opens the images of one split, and decodes them unless they are in the cache.

    Args:
        source: `tfds:NAME` or `tfds:NAME@SPLIT`.
        default_split: the split to read if `source` names none.
        inputs: whether to read each example's input instead of its target.
        data_dir: TFDS's directory or bucket. A dataset that is not there is downloaded and
            prepared.
        cache: jaxsr's cache directory, or None for the default.

    Returns:
        One image for each example, in the order in which they are stored.
    """
    dataset_name, _, split = source.removeprefix(PREFIX).partition("@")
    try:
        with prefix_errors(source):
            builder = _prepare_builder(dataset_name, data_dir)
            return _cache_split(builder, split or default_split, inputs, cache)
    except ImportError as error:
        raise UserError(
            f"{source} needs the module '{error.name or error}'. The tfds extra reads ArrayRecord "
            "datasets; reading TFRecord files and preparing a dataset also need TensorFlow."
        ) from None


def _prepare_builder(dataset_name: str, data_dir: str | None) -> Any:
    """Returns the dataset's `DatasetBuilder`, after downloading and preparing it if necessary."""
    import tensorflow_datasets as tfds

    try:
        builder = tfds.builder(dataset_name, data_dir=data_dir)
    except (tfds.core.DatasetNotFoundError, ValueError) as error:
        # Drop the list of all datasets that the message has between the cause and the hint.
        lines = [line for line in str(error).splitlines() if not line.lstrip().startswith("- ")]
        raise UserError(" ".join(line for line in lines if line)) from None
    if not builder.is_prepared():
        builder.download_and_prepare()
    return builder


def _cache_split(builder: Any, split: str, inputs: bool, cache: Path | None) -> list[CachedImage]:
    """Opens one feature of `split`, and decodes the whole split if any entry is missing."""
    info = builder.info
    try:
        example_count = info.splits[split].num_examples
    except (KeyError, ValueError):
        raise UserError(
            f"there is no split '{split}'. Add @ and one of {list(info.splits)}."
        ) from None
    feature = select_feature(_list_image_features(builder), inputs=inputs)
    modification_time = _get_info_path(builder).stat().mtime
    cache_key = f"{builder.data_dir} {modification_time} {info.as_json} {split} {feature}"
    tfds_directory = get_cache_directory(cache, TFDS_DIRECTORY)
    entry_directory = tfds_directory / hash_text(cache_key)
    entries = {
        f"{info.name} {split} {feature} {index}": entry_directory / f"{index}.npy"
        for index in range(example_count)
    }
    lease = lease_entries(tfds_directory.parent, list(entries.values()))
    images = _open_existing_entries(entries, lease)
    if len(images) == example_count:
        return images
    _write_entries(builder, split, feature, entries)
    return _open_existing_entries(entries, lease)


def _list_image_features(builder: Any) -> list[str]:
    import tensorflow_datasets as tfds

    features = builder.info.features.items()
    return [name for name, feature in features if isinstance(feature, tfds.features.Image)]


def _get_info_path(builder: Any) -> Any:
    """Returns the `epath.Path` of a file that is rewritten whenever the dataset is prepared."""
    return builder.data_path / "dataset_info.json"


def _open_existing_entries(entries: Mapping[str, Path], lease: Lease) -> list[CachedImage]:
    images = (open_entry(name, entry, lease) for name, entry in entries.items())
    return [image for image in images if image is not None]


def _write_entries(builder: Any, split: str, feature: str, entries: Mapping[str, Path]) -> None:
    """Decodes `feature` of each example. `entries` maps the images' names to their cache files."""
    origin = None
    origin_version = None
    info_path = Path(_get_info_path(builder))
    if info_path.is_file():  # The entries of a dataset in a bucket never become orphans.
        origin = info_path.resolve()
        origin_version = get_file_version(origin)
    examples = _iterate_examples(builder, split)
    examples = tqdm(examples, "Decoding", len(entries), leave=False, delay=1)
    for (name, entry), example in zip(entries.items(), examples, strict=True):
        pixels = remove_alpha(np.atleast_3d(example[feature]))
        error = describe_invalid_pixels(pixels)
        if error:
            raise UserError(f"cannot use {name}: {error}.")
        write_entry(entry, pixels, origin, origin_version)


def _iterate_examples(builder: Any, split: str) -> Iterable[Mapping[str, Any]]:
    """Returns the examples of `split` as NumPy arrays, in the order in which they are stored."""
    import tensorflow_datasets as tfds

    if builder.info.file_format == tfds.core.FileFormat.ARRAY_RECORD:
        source = builder.as_data_source(split)
        return (source[index] for index in range(len(source)))
    read_config = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    return tfds.as_numpy(builder.as_dataset(split, read_config=read_config))
