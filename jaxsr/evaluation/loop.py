"""The evaluation loop, which `evaluate` and the validation during training both run.

It is a pipeline of lazy stages: upscale, align, LPIPS, and PSNR with SSIM. The device computes
while other cores score earlier images, and only a bounded number of images is in memory.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxsr._utils.errors import UserError, prefix_errors
from jaxsr.evaluation.perceptual import LPIPSScorer
from jaxsr.evaluation.protocols import Protocol, Score
from jaxsr.inference import Upscaler
from jaxsr.inference.files import TILE_HINT
from jaxsr.inference.parallel import map_in_threads
from jaxsr.inference.tasks import ImageTask
from jaxsr.media import DecodedImage
from jaxsr.memory import convert_allocation_errors
from jaxsr.metrics.host import estimate_scoring_bytes
from jaxsr.models import LPIPS, Model
from jaxsr.ops import crop_to_multiple

_COMMON_SIZE_MULTIPLE = 12  # Datasets such as Set5's GTmod12 are cropped to it, for x2, x3 and x4.

_ErrorContext = Callable[..., contextlib.AbstractContextManager[None]]


class Sample(NamedTuple):
    """One image to evaluate.

    Attributes:
        name: identifies the image in error messages.
        image: the model's (h, w, C) input, or its output once that is known.
        hr: the (H, W, 3) uint8 target, or (H, W, 1) to score in grayscale.
        inexact_tile_size: the tile size, if tiling changed the output.
        lpips: the perceptual distance, once it is known.
    """

    name: str
    image: np.ndarray
    hr: np.ndarray
    inexact_tile_size: int | None = None
    lpips: float | None = None


def score_samples(
    samples: Iterable[Sample],
    protocol: Protocol,
    upscaler: Upscaler | None,
    *,
    lpips: LPIPS | None = None,
    convert_memory_errors: bool = True,
) -> Iterator[tuple[Sample, Score]]:
    """Upscales and scores each sample.

    Args:
        samples: read on the calling thread, a bounded number ahead of the results.
        protocol: the channels and the border to score.
        upscaler: from `create_upscaler`, or None if the samples already hold the outputs.
        lpips: the network that adds LPIPS to each score.
        convert_memory_errors: whether to raise a failed allocation as a `UserError` that names
            the sample. Otherwise the original exception propagates.

    Returns:
        An iterator over each sample, whose `image` is now the output, and its score, in order.
    """

    @contextlib.contextmanager
    def name_errors(sample: Sample, memory_hint: str = "") -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if convert_memory_errors:
                stack.enter_context(convert_allocation_errors(sample.name, memory_hint))
            stack.enter_context(prefix_errors(sample.name))
            yield

    def score_sample(sample: Sample) -> tuple[Sample, Score]:
        with name_errors(sample):
            score = protocol.score(sample.image, sample.hr)
        return sample, score._replace(lpips=sample.lpips)

    if upscaler is not None:
        samples = _upscale_samples(upscaler, samples, name_errors)
    samples = (_align_with_target(sample, protocol.scale) for sample in samples)
    if lpips is not None:
        samples = _add_lpips(LPIPSScorer(lpips), samples, name_errors)
    return map_in_threads(score_sample, samples, lambda sample: estimate_scoring_bytes(sample.hr))


def create_upscaler(model: Model, **options: Any) -> Upscaler:
    """Returns an `Upscaler` in IEEE float32, so that scores agree across platforms and dtypes."""
    return Upscaler(model, precision="highest", **options)


def _upscale_samples(
    upscaler: Upscaler, samples: Iterable[Sample], name_errors: _ErrorContext
) -> Iterator[Sample]:
    def create_task(sample: Sample) -> tuple[Sample, ImageTask]:
        with name_errors(sample):
            return sample, upscaler.create_task(sample.image)

    for sample, task in upscaler.run_tasks(map(create_task, samples)):
        with name_errors(sample, TILE_HINT):
            sr = task.get_result()
        yield sample._replace(image=sr, inexact_tile_size=task.inexact_tile_size)


def _align_with_target(sample: Sample, scale: int) -> Sample:
    """Converts the output to the target's channels, and crops the target to the output's size."""
    sr = sample.image
    if sample.hr.shape[-1] == 3:
        sr = DecodedImage(sr).rgb
    for multiple in (scale, 1, _COMMON_SIZE_MULTIPLE):
        hr = crop_to_multiple(sample.hr, multiple)
        if hr.shape == sr.shape:
            return sample._replace(image=sr, hr=hr)
    raise UserError(
        f"{sample.name}: the result is {sr.shape[1]}x{sr.shape[0]} pixels at x{scale}, "
        f"but its target is {sample.hr.shape[1]}x{sample.hr.shape[0]}."
    )


def _add_lpips(
    scorer: LPIPSScorer, samples: Iterable[Sample], name_errors: _ErrorContext
) -> Iterator[Sample]:
    for sample in samples:
        with name_errors(sample):
            distance = scorer(sample.image, sample.hr)
        yield sample._replace(lpips=distance)
