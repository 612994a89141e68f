"""Losses on the features of a pretrained network."""

from typing import Annotated, Literal

import jax.numpy as jnp
from jax import Array
from pydantic import Field, NonNegativeFloat

from jaxsr.losses.pixel import l1, l2, to_float_pair
from jaxsr.losses.registry import register
from jaxsr.models import LPIPS, VGG

_DISTANCE_FUNCTIONS = {"l1": l1, "l2": l2}


@register
def vgg(
    sr: Array,
    hr: Array,
    network: VGG,
    layers: Annotated[dict[str, NonNegativeFloat], Field(min_length=1)] | None = None,
    distance: Literal["l1", "l2"] = "l1",
) -> Array:
    """Computes the distance between VGG features (Johnson et al., ECCV 2016).

    Args:
        sr: the output images, (N, H, W, C), grayscale or RGB in [0, 1].
        hr: the target images, in the same shape.
        network: the result of `jaxsr.weights.load_vgg()`.
        layers: the weight of each layer, such as `{"conv3_4": 1, "relu5_4": 0.5}`. The default is
            the last convolution before its activation, as in ESRGAN (Wang et al., ECCVW 2018).
        distance: the loss between the features of a layer.

    Returns:
        The weighted sum over the layers, a scalar.
    """
    if not layers:
        last_conv_name = f"conv5_{len(network.stages[-1])}"
        layers = {last_conv_name: 1.0}
    sr, hr = to_float_pair(sr, hr)
    sr_features = network(sr, layers)
    hr_features = network(hr, layers)
    compute_distance = _DISTANCE_FUNCTIONS[distance]
    terms = []
    for name, weight in layers.items():
        terms.append(weight * compute_distance(sr_features[name], hr_features[name]))
    return jnp.stack(terms).sum()


@register
def lpips(sr: Array, hr: Array, network: LPIPS) -> Array:
    """Computes the learned perceptual image patch similarity (Zhang et al., CVPR 2018).

    Args:
        sr: the output images, (N, H, W, C), grayscale or RGB in [0, 1].
        hr: the target images, in the same shape.
        network: the result of `jaxsr.weights.load_lpips()`.

    Returns:
        The mean distance over the batch, a scalar.
    """
    sr, hr = to_float_pair(sr, hr)
    return network(sr, hr).mean()
