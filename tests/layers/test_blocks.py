"""The blocks against their equations. Their activations, norms and attention have other tests."""

import jax
import numpy as np
import pytest
from scipy import ndimage

from jaxsr import layers
from tests.support.helpers import assert_close, build_randomized
from tests.support.reference import apply_conv_layer


@pytest.fixture
def x(rng):
    return rng.normal(size=(2, 5, 7, 8)).astype(np.float32)


@jax.jit
def call_compiled(layer, x):
    return layer(x)


def run_layer(layer, x):
    return np.asarray(call_compiled(layer, np.float32(x)))


def apply_depthwise_conv(conv, x):
    kernel = np.asarray(conv.kernel[...], np.float64)
    outputs = [
        ndimage.correlate(x[..., channel], kernel[None, :, :, 0, channel], mode="constant")
        for channel in range(x.shape[-1])
    ]
    return np.stack(outputs, -1) + np.asarray(conv.bias[...])


def test_residual_block_with_all_optional_layers(x):
    arguments = {
        "activation": "simple_gate",
        "norm": "layer",
        "attention": "eca",
        "residual_scale": 0.3,
    }
    block = build_randomized(lambda rngs: layers.ResidualBlock(8, **arguments, rngs=rngs))
    y = run_layer(block.norm1, apply_conv_layer(block.conv1, x))
    y = apply_conv_layer(block.conv2, y[..., :8] * y[..., 8:])
    y = run_layer(block.attention, run_layer(block.norm2, y))
    assert_close(run_layer(block, x), x + 0.3 * y, 1e-5)


def test_residual_group_of_rcabs(x):
    group = build_randomized(lambda rngs: layers.ResidualGroup(8, 2, rngs=rngs))
    y = x
    for block in group.body:
        assert isinstance(block.attention, layers.ChannelAttention)
        hidden = apply_conv_layer(block.conv1, y).clip(0)
        y = y + run_layer(block.attention, apply_conv_layer(block.conv2, hidden))
    assert_close(run_layer(group, x), x + apply_conv_layer(group.conv, y), 1e-5)


def test_rrdb(x):
    rrdb = build_randomized(lambda rngs: layers.RRDB(8, 3, rngs=rngs))
    y = x
    for dense_block in rrdb.body:
        features = [y]
        for layer in dense_block.layers:
            preactivation = apply_conv_layer(layer.conv, np.concatenate(features, -1))
            features.append(np.maximum(preactivation, 0.2 * preactivation))
        y = y + 0.2 * apply_conv_layer(dense_block.output, np.concatenate(features, -1))
    assert_close(run_layer(rrdb, x), x + 0.2 * y, 1e-5)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"attention": "se", "activation": "gelu", "spatial_expansion": 1},
        {"attention": None, "norm": None, "depthwise": False, "channel_expansion": 4},
    ],
)
def test_naf_block(arguments, x):
    block = build_randomized(lambda rngs: layers.NAFBlock(8, **arguments, rngs=rngs))
    y = apply_conv_layer(block.expand1, run_layer(block.norm1, x))
    assert y.shape[-1] == 8 * arguments.get("spatial_expansion", 2)
    if arguments.get("depthwise", True):
        y = apply_depthwise_conv(block.spatial, y)
    else:
        y = apply_conv_layer(block.spatial, y)
    y = run_layer(block.attention, run_layer(block.activation1, y))
    first_output = x + np.asarray(block.beta[...]) * apply_conv_layer(block.project1, y)

    y = apply_conv_layer(block.expand2, run_layer(block.norm2, first_output))
    assert y.shape[-1] == 8 * arguments.get("channel_expansion", 2)
    y = run_layer(block.activation2, y)
    expected = first_output + np.asarray(block.gamma[...]) * apply_conv_layer(block.project2, y)
    assert_close(run_layer(block, x), expected, 1e-5)
