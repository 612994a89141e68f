"""The base class of SRCNN and VDSR."""

import math

from jax import Array
from jax.typing import DTypeLike

from jaxsr.layers.base import sum_receptive_radii
from jaxsr.layers.types import Layer
from jaxsr.models.generator import Generator
from jaxsr.ops import enlarge, replace_y, rgb_to_y

_BICUBIC_RADIUS = 2


class PreUpsamplingNet(Generator):
    """Upsamples bicubically, then applies `refine` at the output resolution.

    The same weights therefore work at every scale.

    Args:
        scale: the upsampling factor.
        y_only: whether to refine only the luma of an RGB image. The chroma then stays bicubic.
        image_channels: 3 for RGB, 1 for grayscale.
        dtype: the dtype that the layers compute in. None means that of the input.

    Attributes:
        refined_channels: the number of channels that `refine` takes and returns.
    """

    any_scale = True

    def __init__(
        self, scale: int, y_only: bool, image_channels: int, dtype: DTypeLike | None
    ) -> None:
        super().__init__(scale, image_channels, dtype)
        self.y_only = y_only and image_channels == 3
        self.refined_channels = 1 if self.y_only else image_channels

    def forward(self, lr: Array) -> Array:
        upsampled = enlarge(lr, self.scale, "bicubic")
        if not self.y_only:
            return self.refine(upsampled)
        refined_luma = self.refine(rgb_to_y(upsampled))
        return replace_y(upsampled, refined_luma)

    def refine(self, x: Array) -> Array:
        """Maps the upsampled batch, (N, H, W, refined_channels), to an output of the same shape."""
        raise NotImplementedError

    def compute_input_radius(self, *layers: Layer) -> int | None:
        """Returns the network's receptive radius, if `refine` applies `layers` in series."""
        radius = sum_receptive_radii(*layers)
        if radius is None:
            return None
        return math.ceil(radius / self.scale) + _BICUBIC_RADIUS
