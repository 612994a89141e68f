"""Upscaling images of any size and type."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from jaxsr._utils.errors import UserError
from jaxsr.inference import scheduling, sizes
from jaxsr.inference.functions import ModelLike, convert_to_model
from jaxsr.inference.parallel import map_in_threads
from jaxsr.inference.planning import TilePlanner
from jaxsr.inference.predictor import TilePredictor, select_device
from jaxsr.inference.program import Precision
from jaxsr.inference.scheduling import Key
from jaxsr.inference.sizes import Size
from jaxsr.inference.tasks import ImageTask
from jaxsr.models import get_image_channels


class Upscaler:
    """Upscales any number of images with the weights that `model` has when this is created.

    Large images are tiled, which is exact for a `receptive_radius` up to 80. A network that pools
    over the image, or states no radius, runs on the whole image if the memory allows.

    Args:
        model: a `Generator`, any NNX module that keeps its contract and has a `scale`, or a JAX
            function of an RGB batch.
        scale: the output scale, if not the model's; its output is then resized bicubically.
        size: the output's (height, width), instead. If one is None, the aspect ratio is kept.
        tile: the maximum tile size in input pixels, without overlap. Smaller needs less memory.
        ensemble: average over the eight flips and rotations: about 0.1 dB at eight times the cost.
        precision: "highest" is IEEE float32 on every platform; "float32" uses the platform's
            default products; "bfloat16" is mixed precision. By default, uint8 images use the
            model's own dtype or else "float32", and all other images use "highest".
        repeats: the expected number of images of each size, as in a video. With many, tiles are
            compiled to fit from the first image on.
        progress: show a progress bar over the tiles of a slow image.

    >>> from jaxsr.models import Bicubic
    >>> upscaler = Upscaler(Bicubic(scale=2))
    >>> upscaler(np.zeros((5, 7, 3), np.uint8)).shape
    (10, 14, 3)
    >>> [frame.shape for frame in upscaler.map(np.zeros((2, 5, 7, 3), np.uint8))]
    [(10, 14, 3), (10, 14, 3)]
    """

    def __init__(
        self,
        model: ModelLike,
        *,
        scale: float | None = None,
        size: Size | None = None,
        tile: int | None = None,
        ensemble: bool = False,
        precision: Precision | None = None,
        repeats: int = 1,
        progress: bool = False,
    ) -> None:
        sizes.check_scale_and_size(scale, size)
        if tile is not None and tile < 1:
            raise UserError(f"`tile` must be positive, not {tile}.")
        if repeats < 1:
            raise UserError(f"`repeats` must be positive, not {repeats}.")
        model = convert_to_model(model)
        self._scale = scale
        self._size = size
        self._tile = tile
        self._repeats = repeats
        self._progress = progress
        self._predictor = TilePredictor(
            model, select_device(model), ensemble=ensemble, precision=precision
        )
        self._planners: dict[int, TilePlanner] = {}

    def __call__(self, image: ArrayLike) -> np.ndarray:
        """Upscales one image.

        Args:
            image: (H, W) or (H, W, C), where C is 1 for grayscale and 3 for RGB, and one more
                with alpha; uint8, uint16 or floats in [0, 1].

        Returns:
            The upscaled image, with the dtype and channels of the input.
        """
        task = self.create_task(image)
        [(_, task)] = self.run_tasks([(None, task)])
        return task.get_result()

    def map(self, images: Iterable[ArrayLike]) -> Iterator[np.ndarray]:
        """Upscales a stream of images, such as video frames, in batches and with bounded memory.

        Args:
            images: as for a call; their sizes and types may differ. It is read a few batches
                ahead of the results, and may reuse its buffer.

        Returns:
            An iterator over the results, in order. It raises an image's error, or an error of
            `images` itself, after the results of all earlier images.
        """
        tasks = (task for _, task in self.run_tasks(self._create_tasks(images)))
        if self._scale is None and self._size is None:
            return map(ImageTask.get_result, tasks)
        return map_in_threads(ImageTask.get_result, tasks, lambda task: 2 * task.output_bytes)

    def create_task(self, image: ArrayLike) -> ImageTask:
        """Validates `image` and returns its task for `run_tasks`. It is thread-safe."""
        array = sizes.convert_to_array(image)
        height, width = array.shape[:2]
        scale = self._predictor.scale
        output_size = sizes.get_output_size((height, width), self._scale or scale, self._size)
        if getattr(self._predictor.model, "any_scale", False):
            if self._scale is not None:
                scale = math.ceil(self._scale)
            elif self._size is not None:
                scale = math.ceil(max(output_size[0] / height, output_size[1] / width))
        sizes.check_pixel_limit(height * scale, width * scale)
        return ImageTask.from_image(
            array, scale, output_size, get_image_channels(self._predictor.model)
        )

    def run_tasks(self, tasks: Iterable[tuple[Key, ImageTask]]) -> Iterator[tuple[Key, ImageTask]]:
        """Runs the device stage of `map`, for pipelines that continue after an image fails.

        Args:
            tasks: pairs of any value and a task from `create_task`.

        Returns:
            An iterator over the same pairs, in order. Each task's `get_result` returns its image.
        """
        return scheduling.run_tasks(tasks, self._get_planner, self._progress)

    def _create_tasks(self, images: Iterable[ArrayLike]) -> Iterator[tuple[None, ImageTask]]:
        """Yields the task of a copy of each image. An error ends the stream as a failed task."""
        try:
            for image in images:
                yield None, self.create_task(sizes.convert_to_array(image).copy())
        except Exception as error:
            yield None, ImageTask(error=error)

    def _get_planner(self, scale: int) -> TilePlanner:
        if scale not in self._planners:
            predictor = self._predictor.with_scale(scale)
            self._planners[scale] = TilePlanner(predictor, self._tile, self._repeats)
        return self._planners[scale]


def upscale(
    model: ModelLike,
    image: ArrayLike,
    *,
    scale: float | None = None,
    size: Size | None = None,
    tile: int | None = None,
    ensemble: bool = False,
    precision: Precision | None = None,
    repeats: int = 1,
    progress: bool = False,
) -> np.ndarray:
    """Upscales one image. For many images, an `Upscaler` is faster.

    Args:
        model, scale, size, tile, ensemble, precision, repeats, progress: see `Upscaler`.
        image: (H, W) or (H, W, C), where C is 1 for grayscale and 3 for RGB, and one more with
            alpha; uint8, uint16 or floats in [0, 1].

    Returns:
        The upscaled image, with the dtype and channels of the input.

    >>> from jaxsr.models import Bicubic
    >>> upscale(Bicubic(scale=2), np.zeros((5, 7, 3), np.uint8)).shape
    (10, 14, 3)
    >>> upscale(Bicubic(), np.zeros((20, 30), np.uint16), size=(None, 45)).shape
    (30, 45)
    """
    upscaler = Upscaler(
        model,
        scale=scale,
        size=size,
        tile=tile,
        ensemble=ensemble,
        precision=precision,
        repeats=repeats,
        progress=progress,
    )
    return upscaler(image)
