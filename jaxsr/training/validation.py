"""Evaluating the model on held-out images during training, beside a baseline."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsr import degrade
from jaxsr._utils.errors import UserError, prefix_errors
from jaxsr.data.examples import Example, Pair, StoredImage, compute_dataset_digest, get_target
from jaxsr.distributed.collectives import gather_from_processes
from jaxsr.evaluation.loop import Sample, create_upscaler, score_samples
from jaxsr.evaluation.protocols import BICUBIC_INPUTS, Protocol, Report, Score
from jaxsr.inference.buckets import has_only_built_in_layers
from jaxsr.inference.comparison import draw_panels
from jaxsr.layers.base import get_receptive_radius
from jaxsr.media.images import convert_pixels
from jaxsr.models import Bicubic, Model
from jaxsr.ops import crop_to_multiple, rgb_to_gray
from jaxsr.ops.host_resize import downscale_image

_MAX_PANEL_SIZE = 512


class ValidationResult(NamedTuple):
    """The outcome of one validation.

    Attributes:
        report: the scores of all images, from all processes.
        first_output: the (H, W, C) output for the first image; None except on the primary process.
    """

    report: Report
    first_output: np.ndarray | None


class Validation:
    """Scores whole 8-bit images as `jaxsr eval` does; at scale 1, on uncropped RGB.

    Each process scores its own shard of the images, and receives all scores. So all processes must
    call the constructor and `run` together.

    Args:
        examples: the targets, or pairs of an input and its target.
        degradation: makes the input of an example that is not a pair, with a fixed key for each.
        grayscale: whether to convert the images first, for a network with one channel.

    Attributes:
        digest: a hash of the images' pixels.
        protocol: how the images are scored.
        baseline: the result of bicubic upscaling, which at scale 1 is the input itself.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        degradation: degrade.Degradation,
        *,
        grayscale: bool = False,
    ) -> None:
        if len(set(gather_from_processes(len(examples)))) > 1:
            raise UserError("The hosts have different numbers of validation images.")
        self.digest: str = gather_from_processes(compute_dataset_digest(examples))[0]
        self._examples = examples
        self._degradation = degradation
        self._grayscale = grayscale
        self._local_indices = range(jax.process_index(), len(examples), jax.process_count())
        self._degraded_inputs: dict[int, np.ndarray] = {}

        if isinstance(examples[0], Pair):
            inputs = "given inputs"
        elif isinstance(degradation, degrade.Bicubic):
            inputs = BICUBIC_INPUTS
            self._grayscale = False  # Published scores are those of RGB images.
        else:
            inputs = f"{type(degradation).__name__} inputs with fixed draws"
        if self._grayscale:
            inputs += ", in grayscale"

        scale = degradation.scale
        if scale > 1:
            self.protocol = Protocol(scale, crop=scale, y=True, inputs=inputs)
            self._baseline_name = "bicubic"
        else:
            self.protocol = Protocol(scale, crop=0, y=False, inputs=inputs)
            self._baseline_name = "input"
        self.baseline = self.run(Bicubic(scale))

    def run(self, model: Model) -> ValidationResult:
        """Scores `model` in float32 at the highest matmul precision, whatever its own dtype."""
        if get_receptive_radius(model) is None and not has_only_built_in_layers(model):
            # Each size has its own program. In alternating order, a dataset with more sizes than
            # the program cache holds recompiles only the excess.
            self._local_indices = self._local_indices[::-1]
        samples = map(self._read_sample, self._local_indices)
        results = score_samples(
            samples, self.protocol, create_upscaler(model), convert_memory_errors=False
        )
        local_records = []
        first_output = None
        for index, (sample, score) in zip(self._local_indices, results, strict=True):
            local_records.append((index, sample.name, score, sample.inexact_tile_size))
            if index == 0:
                first_output = sample.image

        scores = {}
        inexact_tile_sizes = []
        for records in gather_from_processes(sorted(local_records)):
            for _, name, metric_values, inexact_tile_size in records:
                scores[name] = Score(*metric_values)
                inexact_tile_sizes.append(inexact_tile_size)
        report = Report(self.protocol.with_tiling(inexact_tile_sizes), scores)
        return ValidationResult(report, first_output)

    def check_memory(self, model: Model) -> None:
        """Upscales the largest local image, so that a lack of memory shows before training."""
        if not self._local_indices:
            return
        index = max(self._local_indices, key=self._count_pixels)
        sample = self._read_sample(index)
        upscaler = create_upscaler(model)
        with prefix_errors(sample.name):
            upscaler(sample.image)

    def get_metrics(self, result: ValidationResult) -> dict[str, float]:
        """Returns the mean scores of `result` and of the baseline, by their names in the log."""
        return {
            "psnr": result.report.psnr,
            "ssim": result.report.ssim,
            "bicubic_psnr": self.baseline.report.psnr,
            "bicubic_ssim": self.baseline.report.ssim,
        }

    def format_summary(self, result: ValidationResult) -> str:
        """Returns one line that compares the mean scores of `result` with the baseline's."""
        report = result.report
        baseline = self.baseline.report
        summary = (
            f"{report.psnr:.2f} dB / {report.ssim:.4f} SSIM, "
            f"{report.psnr - baseline.psnr:+.2f} dB over {self._baseline_name} "
            f"({baseline.psnr:.2f} dB / {baseline.ssim:.4f})"
        )
        if report.protocol.tiling:
            summary += f", {report.protocol.tiling}"
        return summary

    def draw_comparison(self, result: ValidationResult) -> np.ndarray | None:
        """Draws the center of the first image: the baseline, the model's output and the target.

        Returns:
            An (H, W, 3) uint8 image on the primary process, and None on the others.
        """
        if result.first_output is None or self.baseline.first_output is None:
            return None
        name = self._get_name(0)
        baseline_psnr = self.baseline.report.images[name].psnr
        model_psnr = result.report.images[name].psnr
        hr = self._convert_image(get_target(self._examples[0]))
        images_by_caption = {
            f"{self._baseline_name}  {baseline_psnr:.2f} dB": self.baseline.first_output,
            f"model  {model_psnr:.2f} dB": result.first_output,
            "target": crop_to_multiple(hr, self.protocol.scale),
        }
        return draw_panels(images_by_caption, _MAX_PANEL_SIZE)

    def _get_name(self, index: int) -> str:
        return str(get_target(self._examples[index]).source)

    def _count_pixels(self, index: int) -> int:
        return math.prod(get_target(self._examples[index]).shape[:2])

    def _read_sample(self, index: int) -> Sample:
        example = self._examples[index]
        name = self._get_name(index)
        with prefix_errors(name):
            hr = self._convert_image(get_target(example))
            if isinstance(example, Pair):
                lr = self._convert_image(example.lr)
            else:
                lr = self._degrade_target(index, hr)
        return Sample(name, lr, hr)

    def _degrade_target(self, index: int, hr: np.ndarray) -> np.ndarray:
        """Returns the input for example `index`, which is the same in every validation."""
        if type(self._degradation) is degrade.Bicubic:  # On the host, with no compilation.
            return downscale_image(hr, self._degradation.scale)
        if index not in self._degraded_inputs:
            key = jax.random.key(index)
            self._degraded_inputs[index] = degrade.degrade_image(self._degradation, key, hr)
        return self._degraded_inputs[index]

    def _convert_image(self, image: StoredImage) -> np.ndarray:
        """Returns the pixels of `image` as uint8: (H, W, 3), or (H, W, 1) in grayscale."""
        rgb = convert_pixels(image.read_pixels(), 3, np.uint8)
        if not self._grayscale:
            return rgb
        rgb_values: Any = rgb.astype(np.float64)  # With NumPy, so no size needs a compilation.
        return np.floor(rgb_to_gray(rgb_values) + 0.5).astype(np.uint8)
