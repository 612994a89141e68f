"""Attention layers, which multiply features by a mask that is computed from those features."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from pydantic import PositiveFloat, PositiveInt

from jaxsr.layers import init
from jaxsr.layers.conv import Conv
from jaxsr.layers.recording import record
from jaxsr.layers.registry import register
from jaxsr.ops import average_pool, conv2d, to_float


class Attention(nnx.Module):
    """The base class of attention layers.

    A subclass implements `attend`. `intermediates` reports its result under the name `mask`.
    """

    def attend(self, x: Array) -> Array:
        """Computes the mask.

        Args:
            x: features, (N, H, W, C).

        Returns:
            The mask, in any shape that broadcasts to that of `x`.
        """
        raise NotImplementedError

    def __call__(self, x: Array) -> Array:
        mask = self.attend(x).astype(x.dtype)
        record(self, "mask", mask)
        return x * mask


class Bottleneck(nnx.Module):
    """A two-layer perceptron from (N, 1, 1, C) channel statistics to logits of the same shape.

    Args:
        channels: the number of input and output channels.
        reduction: the ratio of `channels` to the hidden channels.
        rngs: the random streams for the initial weights.
    """

    def __init__(self, channels: int, reduction: int = 16, *, rngs: nnx.Rngs) -> None:
        hidden_channels = max(channels // reduction, 1)
        self.squeeze = Conv(channels, hidden_channels, 1, rngs=rngs)
        self.excite = Conv(hidden_channels, channels, 1, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.excite(nnx.relu(self.squeeze(x)))


@register("attention", "se", "ca")
class ChannelAttention(Attention):
    """Squeeze and excitation (Hu et al., CVPR 2018), which RCAN calls channel attention.

    Args:
        channels: the number of input channels.
        reduction: the ratio of `channels` to the hidden channels of the gate.
        rngs: the random streams for the initial weights.
    """

    def __init__(self, channels: int, reduction: PositiveInt = 16, *, rngs: nnx.Rngs) -> None:
        self.gate = Bottleneck(channels, reduction, rngs=rngs)

    def attend(self, x: Array) -> Array:
        return nnx.sigmoid(self.gate(average_pool(x)))


@register("attention", "eca")
class ECA(Attention):
    """Efficient channel attention (Wang et al., CVPR 2020): a 1D convolution of the channel means.

    Args:
        channels: the number of input channels. The weights do not depend on it.
        kernel_size: the number of adjacent channels that the convolution reads.
        rngs: the random streams for the initial weights.
    """

    def __init__(self, channels: int, kernel_size: PositiveInt = 3, *, rngs: nnx.Rngs) -> None:
        kernel, _ = init.uniform(rngs.params(), (1, kernel_size, 1, 1))
        self.kernel = nnx.Param(kernel)

    def attend(self, x: Array) -> Array:
        means = average_pool(x).swapaxes(2, 3)  # (N, 1, C, 1): the channels lie along the width.
        logits = conv2d(means, self.kernel[...]).swapaxes(2, 3)
        return nnx.sigmoid(logits)


@register("attention", "sca")
class SCA(Attention):
    """NAFNet's simplified channel attention: a linear map of the channel means, with no sigmoid.

    Args:
        channels: the number of input channels.
        window: the size of the pooling window, in pixels. None pools over the whole image.
        rngs: the random streams for the initial weights.
    """

    def __init__(self, channels: int, window: PositiveInt | None = None, *, rngs: nnx.Rngs) -> None:
        self.window = window
        self.conv = Conv(channels, channels, 1, rngs=rngs)

    def attend(self, x: Array) -> Array:
        return self.conv(average_pool(x, self.window))


@register("attention", "simam")
class SimAM(Attention):
    """Parameter-free attention (Yang et al., ICML 2021).

    The mask grows with the squared distance of a value from the mean of its channel.

    Args:
        regularizer: the paper's λ, which is added to the variance.
    """

    def __init__(self, *, regularizer: PositiveFloat = 1e-4) -> None:
        self.regularizer = regularizer

    def attend(self, x: Array) -> Array:
        x = to_float(x)
        _, height, width, _ = x.shape
        squared_distance = jnp.square(x - average_pool(x))
        degrees_of_freedom = jax.core.max_dim(height * width - 1, 1)  # Sizes may be symbolic.
        variance = squared_distance.sum((1, 2), keepdims=True) / degrees_of_freedom
        return nnx.sigmoid(squared_distance / (4 * (variance + self.regularizer)) + 0.5)


@register("attention", "cbam")
class CBAM(Attention):
    """The convolutional block attention module (Woo et al., ECCV 2018).

    It applies channel attention and then spatial attention, each computed from means and maxima.

    Args:
        channels: the number of input channels.
        reduction: the ratio of `channels` to the hidden channels of the channel attention.
        kernel_size: the kernel size of the spatial attention.
        rngs: the random streams for the initial weights.
    """

    def __init__(
        self,
        channels: int,
        reduction: PositiveInt = 16,
        kernel_size: PositiveInt = 7,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        self.gate = Bottleneck(channels, reduction, rngs=rngs)
        self.spatial = Conv(2, 1, kernel_size, use_bias=False, rngs=rngs)

    def attend(self, x: Array) -> Array:
        mean_logits = self.gate(average_pool(x))
        max_logits = self.gate(_reduce_max(x, (1, 2)))
        channel_mask = nnx.sigmoid(mean_logits + max_logits)
        x = x * channel_mask
        pixel_statistics = jnp.concatenate([x.mean(-1, keepdims=True), _reduce_max(x, -1)], -1)
        spatial_mask = nnx.sigmoid(self.spatial(pixel_statistics))
        return channel_mask * spatial_mask


def _reduce_max(x: Array, axis: int | tuple[int, ...]) -> Array:
    """Returns the maximum of `x` along `axis`, keeping the reduced axes."""
    # The gradient of `max` is NaN if the compiler computes `x` twice, with different rounding.
    return lax.optimization_barrier(x).max(axis, keepdims=True)
