"""The registered activations, norms and upsamplers against their equations, and `LayerSpec`s."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import ndimage, special

from jaxsr import UserError, layers
from jaxsr.layers.registry import build_layer
from tests.support import reference
from tests.support.helpers import assert_close, build_randomized
from tests.support.reference import apply_conv_layer


@pytest.fixture
def x(rng):
    return rng.normal(0.5, 2, (2, 5, 7, 16)).astype(np.float32)


def build_random_layer(category, spec, *sizes):
    return build_randomized(lambda rngs: build_layer(category, spec, *sizes, rngs=rngs))


@pytest.mark.parametrize(
    ("spec", "apply_reference"),
    [
        ("relu", lambda _, x: x.clip(0)),
        ("LeakyReLU", lambda _, x: np.maximum(x, 0.2 * x)),
        ({"name": "leaky_relu", "slope": "1e-2"}, lambda _, x: np.maximum(x, 0.01 * x)),
        ("prelu", lambda layer, x: np.where(x > 0, x, np.asarray(layer.slope[...]) * x)),
        ("gelu", lambda _, x: x * special.ndtr(x)),
        ("silu", lambda _, x: x * special.expit(x)),
        ("simple_gate", lambda _, x: x[..., :8] * x[..., 8:]),
        ("none", lambda _, x: x),
    ],
)
def test_activation_matches_reference(spec, apply_reference, x):
    layer = build_random_layer("activation", spec, 16)
    assert_close(layer(x), apply_reference(layer, x), 1e-6)


@pytest.mark.parametrize(
    ("name", "axes", "epsilon"),
    [
        ("layer", (3, 4), 1e-6),
        ("group", (1, 2, 4), 1e-5),
        ("instance", (1, 2), 1e-5),
        ("batch", (0, 1, 2), 1e-5),
    ],
)
def test_norm_matches_reference(name, axes, epsilon, x):
    layer = build_random_layer("norm", name, 16)
    groups = x.reshape(2, 5, 7, 8, 2)
    stddev = np.sqrt(groups.var(axes, keepdims=True) + epsilon)
    normalized = ((groups - groups.mean(axes, keepdims=True)) / stddev).reshape(x.shape)
    expected = normalized * np.asarray(layer.scale[...]) + np.asarray(layer.bias[...])
    assert_close(layer(x), expected, 1e-5)
    assert layer(jnp.asarray(x, jnp.bfloat16)).dtype == jnp.bfloat16


def apply_reference_upsampler(name, layer, factor, x):
    if name == "pixel_shuffle":
        return reference.pixel_shuffle(apply_conv_layer(layer.conv, x), factor)
    if name == "transposed":
        kernel = np.asarray(layer.kernel[...])
        return reference.conv_transpose(x, kernel, np.asarray(layer.bias[...]), factor, 1)
    if name == "bicubic":
        output_size = (x.shape[1] * factor, x.shape[2] * factor)
        upsampled = [reference.resize(sample, output_size) for sample in x]
    else:
        order = {"nearest": 0, "bilinear": 1}[name]
        zoom = (1, factor, factor, 1)
        upsampled = ndimage.zoom(x, zoom, order=order, mode="nearest", grid_mode=True)
    return apply_conv_layer(layer.conv, upsampled)


@pytest.mark.parametrize("factor", [2, 3])
@pytest.mark.parametrize("name", ["pixel_shuffle", "transposed", "nearest", "bilinear", "bicubic"])
def test_upsampler_matches_reference(name, factor, x):
    layer = build_random_layer("upsampler", name, 16, factor)
    expected = apply_reference_upsampler(name, layer, factor, x)
    assert expected.shape == (2, 5 * factor, 7 * factor, 16)
    assert_close(jax.jit(lambda layer: layer(x))(layer), expected, 1e-5)


@pytest.mark.parametrize("factor", [2, 3])
@pytest.mark.parametrize("name", ["icnr", "pixel_shuffle"])
def test_only_icnr_starts_with_equal_subpixels(name, factor, x):
    layer = build_layer("upsampler", name, 16, factor, rngs=nnx.Rngs(0))
    subpixels = np.asarray(layer(x)).reshape(2, 5, factor, 7, factor, 16)
    assert subpixels.std() > 0.5
    assert (np.ptp(subpixels, axis=(2, 4)).max() < 1e-5) == (name == "icnr")


def test_classes_partials_and_functions_are_valid_specs(x):
    assert build_random_layer("norm", nnx.RMSNorm, 16).scale.shape == (16,)
    attention = build_random_layer("attention", partial(layers.ChannelAttention, reduction=2), 16)
    assert attention.gate.squeeze.bias.shape == (8,)
    block = build_randomized(lambda rngs: layers.ResidualBlock(16, activation=jnp.tanh, rngs=rngs))
    expected = x + apply_conv_layer(block.conv2, np.tanh(apply_conv_layer(block.conv1, x)))
    assert_close(block(x), expected, 1e-5)
    assert block.receptive_radius is None  # A function declares no radius.


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("ecaa", "Did you mean 'eca'"),
        ({"name": "se", "reducton": 2}, "Did you mean 'attention.reduction'"),
        ({"name": "se", "reduction": 0}, "greater than 0"),
        ({"reduction": 2}, "as a name"),
        (layers.SimAM(), "builds its own"),
    ],
)
def test_invalid_specs_raise(spec, message):
    with pytest.raises(UserError, match=message):
        build_random_layer("attention", spec, 16)
