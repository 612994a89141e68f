"""Evaluating a model, or its saved outputs, on image files."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from jaxsr import weights
from jaxsr._utils.errors import UserError, prefix_errors
from jaxsr.data.named_datasets import locate_dataset
from jaxsr.data.pair_content import ThumbnailPair, check_pair_content, make_thumbnail
from jaxsr.data.pairing import pair_by_name, parse_scale_tag, select_targets
from jaxsr.evaluation.loop import Sample, create_upscaler, score_samples
from jaxsr.evaluation.protocols import (
    BICUBIC_INPUTS,
    Protocol,
    ProtocolPreset,
    Report,
    get_protocol_preset,
)
from jaxsr.inference.files import estimate_decoded_bytes
from jaxsr.inference.functions import ModelLike, convert_to_model
from jaxsr.inference.parallel import map_in_threads
from jaxsr.media import find_images, read_image
from jaxsr.media.images import convert_pixels
from jaxsr.memory import check_host_memory, convert_allocation_errors
from jaxsr.models import LPIPS, Model, check_scale, clone_with_scale, get_image_channels
from jaxsr.ops.host_resize import downscale_image

PathLike = str | os.PathLike[str]

_CHECK_PAIRS_HINT = "If they are meant to differ, pass --no-check-pairs (check_pairs=False)."


def evaluate(
    hr: PathLike | Sequence[PathLike],
    model: ModelLike | PathLike | None = None,
    *,
    sr: PathLike | None = None,
    lr: PathLike | None = None,
    scale: int | None = None,
    protocol: str = "y",
    y: bool | None = None,
    crop: int | None = None,
    lpips: LPIPS | None = None,
    check_pairs: bool = True,
    **options: Any,
) -> Report:
    """Scores a model, or the outputs in `sr`, against the images in `hr`. Files pair by name.

    The model and LPIPS run in float32 at the highest matmul precision, whatever their own dtype.

    Args:
        hr: the directory of targets, the name of a standard dataset, or a list of image files.
        model: a network, a source for `jaxsr.load`, or a JAX function of an RGB batch.
        sr: instead of `model`, the directory of saved outputs.
        lr: the model's inputs. By default they are made from `hr` with MATLAB's bicubic resize.
        scale: by default the model's, or the one in the outputs' names.
        protocol: "y" or "rgb", which crop `scale` pixels at each edge, "div2k" or "restoration".
        y: overrides the protocol's channels: True scores the Y channel, and False scores RGB.
        crop: overrides the protocol's number of pixels to ignore at each edge.
        lpips: `jaxsr.weights.load_lpips()`, to add LPIPS. It scores RGB and crops nothing.
        check_pairs: whether to reject files in `lr` or `sr` that do not show their target.
        options: `tile` and `ensemble`, for `Upscaler`.

    Returns:
        Each image's score and the protocol, which also states any tiling that changed an output.
    """
    _check_arguments(model, sr, lr, options)
    preset = get_protocol_preset(protocol)
    network = None
    if model is not None:
        network = _load_model(model, scale)
        scale = network.scale

    paired_source = _locate_paired_images(sr, lr, scale)
    names_by_target = _find_targets(hr, scale, paired_source)
    targets = list(names_by_target)
    if paired_source is None:
        assert network is not None
        scale = network.scale
        samples = _read_and_downscale(targets, network)
    else:
        paired_paths = pair_by_name(targets, paired_source, scale, inputs=not sr)
        scale = scale or _infer_scale(preset, targets, paired_paths)
        if check_pairs and not sr:
            # A separate pass over the inputs, so that a mismatch shows before the slow upscaling.
            for _ in _read_pairs(targets, paired_paths, check_content=True, are_inputs=True):
                pass
        samples = _read_pairs(targets, paired_paths, check_content=check_pairs and bool(sr))

    if crop is None:
        crop = preset.get_crop(scale)
    if y is None:
        y = preset.y
    scoring_protocol = Protocol(scale, crop, y, _describe_inputs(sr, lr, options))
    upscaler = None
    if network is not None:
        upscaler = create_upscaler(network, **options)

    results = score_samples(samples, scoring_protocol, upscaler, lpips=lpips)
    progress = tqdm(results, "Evaluating", len(targets), leave=False, unit="image", delay=2)
    scores = {}
    inexact_tile_sizes = []
    for name, (sample, score) in zip(names_by_target.values(), progress, strict=True):
        scores[name] = score
        inexact_tile_sizes.append(sample.inexact_tile_size)
    return Report(scoring_protocol.with_tiling(inexact_tile_sizes), scores)


def _check_arguments(model: object, sr: object, lr: object, options: Mapping[str, Any]) -> None:
    for name, value in [("sr", sr), ("lr", lr)]:
        if not isinstance(value, str | os.PathLike | None):
            raise UserError(f"`{name}` must be a path, not a {type(value).__name__}.")
    if (model is None) == (not sr) or (sr and lr):
        raise UserError("Pass either `model`, with or without its inputs `lr`, or outputs as `sr`.")
    if "precision" in options:
        raise UserError("`evaluate` takes no `precision`: it always uses 'highest'.")


def _load_model(source: ModelLike | PathLike, scale: int | None) -> Model:
    """Returns the model for `source` at `scale`, or raises a `UserError` if it has another."""
    model: Model
    if isinstance(source, str | os.PathLike):
        model = weights.load(source, requested_scale=scale)
    else:
        model = convert_to_model(source)
    model = clone_with_scale(model, scale)
    check_scale(model, scale)
    return model


def _locate_paired_images(
    sr: PathLike | None, lr: PathLike | None, scale: int | None
) -> Path | None:
    """Returns the path of the outputs or inputs that pair with the targets, if there are any."""
    if sr:
        return Path(sr).expanduser()
    if lr:
        return locate_dataset(lr, input_scale=scale)
    if scale == 1:
        raise UserError("At scale 1, give the degraded inputs as --lr; `jaxsr degrade` makes some.")
    return None


def _find_targets(hr: object, scale: int | None, paired_source: Path | None) -> dict[Path, str]:
    """Returns each target file with its name in the report."""
    if not isinstance(hr, str | os.PathLike):
        return {path: path.as_posix() for path in _convert_to_files(hr)}
    root = locate_dataset(hr)
    names = {}
    for path in select_targets(find_images(root), scale, paired_source):
        if path == root:
            names[path] = path.name
        elif path.is_relative_to(root):
            names[path] = path.relative_to(root).as_posix()
        else:  # `root` is a text file of paths.
            names[path] = path.as_posix()
    return names


def _convert_to_files(hr: object) -> list[Path]:
    """Returns the paths in `hr`, or raises a `UserError` unless it lists existing files."""
    items = list(hr) if isinstance(hr, Iterable) else [hr]
    if not items:
        raise UserError("`hr` is an empty list.")
    paths = []
    for item in items:
        if not isinstance(item, str | os.PathLike):
            raise UserError(
                f"`hr` must be a path or a list of image files, but holds a {type(item).__name__}. "
                "To score arrays, pass the result of jaxsr.upscale to jaxsr.metrics.psnr and ssim."
            )
        path = Path(item).expanduser()
        if not path.is_file():
            raise UserError(
                f"`hr` lists {path}, which is not a file. Call `evaluate` once for each dataset."
            )
        paths.append(path)
    return paths


def _infer_scale(preset: ProtocolPreset, targets: Sequence[Path], outputs: Sequence[Path]) -> int:
    """Returns the scale that the names of all `outputs` state, or 1 if `preset` needs none."""
    if preset.extra_crop is None:
        return 1
    scale, *other_scales = set(map(parse_scale_tag, targets, outputs))
    if scale is None or other_scales:
        raise UserError("Give --scale: it sets the cropped border, and the names do not state it.")
    return scale


def _describe_inputs(sr: PathLike | None, lr: PathLike | None, options: Mapping[str, Any]) -> str:
    if sr:
        return "given outputs"
    description = "given inputs" if lr else BICUBIC_INPUTS
    if options.get("ensemble"):
        description += ", self-ensemble"
    return description


def _read_pairs(
    targets: Sequence[Path],
    paired_paths: Sequence[Path],
    *,
    check_content: bool,
    are_inputs: bool = False,
) -> Iterator[Sample]:
    """Yields a sample for each target and its partner, which is an input or a saved output.

    With `check_content`, it raises a `UserError` after the last sample if any pairs do not match.
    """

    def read_pair(paths: tuple[Path, Path]) -> tuple[Sample, ThumbnailPair | None]:
        hr_path, paired_path = paths
        with convert_allocation_errors(hr_path):
            hr = read_image(hr_path).rgb
            pixels = read_image(paired_path).pixels
            thumbnails = None
            if check_content:
                thumbnails = (make_thumbnail(paired_path, pixels), make_thumbnail(hr_path, hr))
        return Sample(str(paired_path), pixels, hr), thumbnails

    path_pairs = zip(targets, paired_paths, strict=True)
    results = map_in_threads(read_pair, path_pairs, lambda paths: estimate_decoded_bytes(paths[0]))
    thumbnail_pairs = []
    for sample, thumbnails in results:
        if thumbnails is not None:
            thumbnail_pairs.append(thumbnails)
        yield sample
    if check_content:
        check_pair_content(thumbnail_pairs, inputs=are_inputs, hint=_CHECK_PAIRS_HINT)


def _read_and_downscale(targets: Sequence[Path], model: Model) -> Iterator[Sample]:
    """Returns a sample for each target, whose input is its bicubic downscaling for `model`."""
    channel_count = get_image_channels(model)

    def read_target(path: Path) -> Sample:
        with convert_allocation_errors(path):
            image = read_image(path)
            hr = image.rgb
            pixels = hr
            if image.alpha.size and image.pixels.shape[-1] == channel_count:
                pixels = convert_pixels(image.pixels, channel_count, np.uint8)
            with prefix_errors(path):
                check_host_memory(pixels.nbytes // model.scale**2, "the input image")
                return Sample(str(path), downscale_image(pixels, model.scale), hr)

    return map_in_threads(read_target, targets, estimate_decoded_bytes)
