"""LPIPS (Zhang et al., CVPR 2018), version 0.1 on VGG16."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxsr.layers import Conv
from jaxsr.models.vgg import VGG

_VGG_LAYERS = ("relu1_2", "relu2_2", "relu3_3", "relu4_3", "relu5_3")


class LPIPS(nnx.Module):
    """A learned perceptual distance. `jaxsr.weights.load_lpips` returns one with trained weights.

    Args:
        channels: the number of channels in the first stage of the VGG16.
        rngs: the random streams for the initial weights.
    """

    def __init__(self, channels: int = 64, *, rngs: nnx.Rngs) -> None:
        self.vgg = VGG(16, channels, rngs=rngs)
        self.heads = nnx.List(
            Conv(width, 1, 1, use_bias=False, rngs=rngs) for width in self.vgg.widths
        )

    def __call__(self, sr: Array, hr: Array) -> Array:
        """Computes the distance between corresponding images.

        Args:
            sr: grayscale or RGB images in [0, 1], (N, H, W, C).
            hr: the images to compare with, in the same shape.

        Returns:
            The distances, (N,).
        """
        sr_features = self.vgg(sr, _VGG_LAYERS)
        hr_features = self.vgg(hr, _VGG_LAYERS)
        distances = []
        for name, head in zip(_VGG_LAYERS, self.heads, strict=True):
            error = _normalize_channels(sr_features[name]) - _normalize_channels(hr_features[name])
            mse_per_channel = jnp.square(error).mean((1, 2), keepdims=True)
            distances.append(head(mse_per_channel))
        return jnp.stack(distances).sum((0, 2, 3, 4))


def _normalize_channels(features: Array) -> Array:
    """Scales the channel vector of each pixel to unit length."""
    # The lower bound keeps the gradient of the root finite where every channel is zero.
    squared_norm = jnp.maximum(jnp.square(features).sum(-1, keepdims=True), 1e-20)
    return features / (jnp.sqrt(squared_norm) + 1e-10)
