"""Dong et al., "Image Super-Resolution Using Deep Convolutional Networks", TPAMI 2016."""

from typing import ClassVar

from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from pydantic import PositiveInt

from jaxsr.layers import Conv
from jaxsr.layers.base import sum_receptive_radii
from jaxsr.models.pre_upsampling import PreUpsamplingNet
from jaxsr.models.registry import register
from jaxsr.ops.cpu.bands import apply_in_bands


@register
class SRCNN(PreUpsamplingNet):
    """Three zero-padded convolutions: patch extraction, non-linear mapping and reconstruction.

    Args:
        scale: the upsampling factor.
        kernel_sizes: the kernel size of each convolution; the paper's f1, f2 and f3.
        channels: the output channels of the first two convolutions; the paper's n1 and n2.
        y_only: whether to refine only the luma of an RGB image. The chroma then stays bicubic.
        image_channels: 3 for RGB, 1 for grayscale.
        dtype: the dtype that the layers compute in. None means that of the input.
        rngs: the random streams for the initial weights.
    """

    presets: ClassVar = {
        "9-5-5": {},
        "9-1-5": {"kernel_sizes": (9, 1, 5)},
        "9-1-5-rgb": {"kernel_sizes": (9, 1, 5), "y_only": False},
    }

    def __init__(
        self,
        scale: PositiveInt = 4,
        *,
        kernel_sizes: tuple[PositiveInt, PositiveInt, PositiveInt] = (9, 5, 5),
        channels: tuple[PositiveInt, PositiveInt] = (64, 32),
        y_only: bool = True,
        image_channels: PositiveInt = 3,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(scale, y_only, image_channels, dtype)
        self.conv1 = Conv(self.refined_channels, channels[0], kernel_sizes[0], rngs=rngs)
        self.conv2 = Conv(channels[0], channels[1], kernel_sizes[1], rngs=rngs)
        self.conv3 = Conv(channels[1], self.refined_channels, kernel_sizes[2], rngs=rngs)

    def refine(self, x: Array) -> Array:
        radius = sum_receptive_radii(self.conv1, self.conv2, self.conv3)
        if radius is None:
            return self._apply_convs(self.cast(x)).astype(x.dtype)
        return apply_in_bands(self._apply_convs, self.cast(x), radius).astype(x.dtype)

    def _apply_convs(self, x: Array) -> Array:
        x = nnx.relu(self.conv1(x))
        x = nnx.relu(self.conv2(x))
        return self.conv3(x)

    @property
    def receptive_radius(self) -> int | None:
        return self.compute_input_radius(self.conv1, self.conv2, self.conv3)
