"""The state of one image between its input and its output."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from jaxsr.inference.alpha import merge_alpha, split_alpha
from jaxsr.memory import check_host_memory
from jaxsr.ops.host_resize import resize_image


@dataclasses.dataclass(eq=False)
class ImageTask:
    """The inputs, outputs and progress of upscaling one image.

    The constructor and `get_result` use only the host, so any thread may call them.

    Attributes:
        image: the (H, W) or (H, W, C) input.
        scale: the scale that the network runs at.
        output_size: the (height, width) that the network's output is resized to.
        inputs: the network's inputs: the color, and the alpha unless that is constant.
        has_separate_alpha: whether `inputs` are split so. If not, they are just the image.
        outputs: the network's output for each of `inputs`.
        inexact_tile_size: the `tile` option that reproduces the tiles, if they changed the output.
        pending_tile_count: how many tiles are not yet written to `outputs`.
        error: why the task failed.
    """

    image: np.ndarray = dataclasses.field(default_factory=lambda: np.empty((0, 0)))
    scale: int = 1
    output_size: tuple[int, int] = (0, 0)
    inputs: Sequence[np.ndarray] = ()
    has_separate_alpha: bool = True
    outputs: list[np.ndarray] = dataclasses.field(default_factory=list)
    inexact_tile_size: int | None = None
    pending_tile_count: int = 0
    error: Exception | None = None

    @classmethod
    def from_image(
        cls, image: np.ndarray, scale: int, output_size: tuple[int, int], model_channel_count: int
    ) -> "ImageTask":
        """Returns the task of `image`. Alpha is split off only for a grayscale or RGB model."""
        pixels = np.atleast_3d(image)
        if model_channel_count in (1, 3):
            return cls(image, scale, output_size, split_alpha(pixels))
        return cls(image, scale, output_size, [pixels], has_separate_alpha=False)

    @property
    def pixel_count(self) -> int:
        return self.image.shape[0] * self.image.shape[1]

    @property
    def output_bytes(self) -> int:
        """The size of the network's output or of the result, whichever is larger."""
        if not self.pixel_count:
            return 0
        height, width = self.output_size
        output_pixel_count = max(self.pixel_count * self.scale**2, height * width)
        return output_pixel_count * self.image.nbytes // self.pixel_count

    def get_result(self) -> np.ndarray:
        """Returns the upscaled image of a finished task, or raises its `error`."""
        if self.error is not None:
            raise self.error
        sr = self.outputs[0]
        if self.has_separate_alpha:
            sr = merge_alpha(np.atleast_3d(self.image), self.outputs, self.scale)
        if sr.shape[:2] != self.output_size:
            check_host_memory(math.prod(self.output_size) * sr[0, 0].nbytes, "the resized image")
        sr = resize_image(sr, self.output_size)
        return sr.reshape(*self.output_size, *self.image.shape[2:])
