"""The last layers of a network, from low-resolution features to the high-resolution image."""

import math
from typing import Any

from flax import nnx
from jax import Array

from jaxsr._utils.errors import UserError
from jaxsr.layers.activated_conv import ActivatedConv
from jaxsr.layers.base import BaseLayer, Identity, sum_receptive_radii
from jaxsr.layers.conv import Conv
from jaxsr.layers.registry import LayerSpec, build_layer
from jaxsr.layers.types import Layer
from jaxsr.layers.upsamplers import PixelShuffle
from jaxsr.ops.fold import TailStage, apply_folded_tail

_STAGE_FACTORS_BY_SCALE = {1: (), 2: (2,), 3: (3,), 4: (2, 2), 8: (2, 2, 2)}


class Tail(BaseLayer):
    """Upsamples in stages of x2 or x3, and then applies the output convolution.

    The default is EDSR's tail. It is linear, so it runs as one equivalent convolution
    (`jaxsr.ops.fold`) unless the attribute `fold` is False.

    Args:
        channels: the number of input channels.
        out_channels: the number of channels of the image.
        scale: the upsampling factor: 1, 2, 3, 4 or 8.
        upsampler: the layer of each stage.
        activation: the layer after each stage. If there is one, an `ActivatedConv` precedes the
            output convolution, as in ESRGAN.
        rngs: the random streams for the initial weights.
    """

    def __init__(
        self,
        channels: int,
        out_channels: int,
        scale: int,
        *,
        upsampler: LayerSpec = "pixel_shuffle",
        activation: LayerSpec = None,
        rngs: nnx.Rngs,
    ) -> None:
        if scale not in _STAGE_FACTORS_BY_SCALE:
            raise UserError(
                f"The scale must be one of {list(_STAGE_FACTORS_BY_SCALE)}, not {scale}."
            )
        self.factors = _STAGE_FACTORS_BY_SCALE[scale]
        self.stages: nnx.List[Any] = nnx.List(
            build_layer("upsampler", upsampler, channels, factor, rngs=rngs)
            for factor in self.factors
        )
        self.activations = nnx.List(
            build_layer("activation", activation, channels, rngs=rngs) for _ in self.factors
        )
        self.refine: Layer
        if activation:
            self.refine = ActivatedConv(channels, channels, activation=activation, rngs=rngs)
        else:
            self.refine = Identity()
        self.output = Conv(channels, out_channels, rngs=rngs)
        self.fold = True

    def __call__(self, x: Array) -> Array:
        if self.fold and self._is_foldable():
            return self._run_folded(x)
        for stage, activation in zip(self.stages, self.activations, strict=True):
            x = activation(stage(x)).astype(x.dtype)
        return self.output(self.refine(x))

    @property
    def receptive_radius(self) -> int | None:
        # From the output to the input, converting the radius to the pixels of each resolution.
        radius = sum_receptive_radii(self.refine, self.output)
        stages = list(zip(self.stages, self.activations, self.factors, strict=True))
        for stage, activation, factor in reversed(stages):
            stage_radius = sum_receptive_radii(stage, activation)
            if radius is None or stage_radius is None:
                return None
            radius = math.ceil(radius / factor) + stage_radius
        return radius

    def _is_foldable(self) -> bool:
        """Returns whether `_run_folded` computes the current layers, which a user may replace."""
        if not all(type(layer) is Identity for layer in (*self.activations, self.refine)):
            return False
        for stage in self.stages:
            if type(stage) is not PixelShuffle or not _is_foldable_conv(stage.conv):
                return False
        return _is_foldable_conv(self.output)

    def _run_folded(self, x: Array) -> Array:
        stages = [_describe_stage(stage.conv, stage.factor) for stage in self.stages]
        stages.append(_describe_stage(self.output, factor=1))
        return apply_folded_tail(x, stages)


def _describe_stage(conv: Conv, factor: int) -> TailStage:
    return TailStage(conv.kernel[...], conv.bias[...], factor)


def _is_foldable_conv(conv: Layer) -> bool:
    """Returns whether `conv` is a dense 3x3 `Conv` with a bias that preserves the size."""
    if type(conv) is not Conv or conv.bias is None or conv.kernel.shape[:2] != (3, 3):
        return False
    return conv.stride == 1 and conv.padding in (None, 1) and not conv.depthwise
