"""Each attention layer against a NumPy implementation of its equations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxsr import UserError, layers
from jaxsr.layers.registry import build_layer
from tests.support import reference
from tests.support.helpers import assert_close, build_randomized
from tests.support.reference import apply_conv_layer, sigmoid


@pytest.fixture
def x(rng):
    return rng.normal(0.3, 1, (2, 5, 7, 64)).astype(np.float32)


def average_pixels(x):
    return x.mean((1, 2), keepdims=True)


def apply_bottleneck(gate, statistics):
    hidden = apply_conv_layer(gate.squeeze, statistics).clip(0)
    return apply_conv_layer(gate.excite, hidden)


def apply_se(layer, x):
    return x * sigmoid(apply_bottleneck(layer.gate, average_pixels(x)))


def apply_eca(layer, x):
    taps = np.asarray(layer.kernel[...]).ravel()
    return x * sigmoid(np.apply_along_axis(np.correlate, -1, average_pixels(x), taps, "same"))


def apply_sca(layer, x):
    return x * apply_conv_layer(layer.conv, average_pixels(x))


def apply_simam(layer, x):
    variance = x.var((1, 2), ddof=1, keepdims=True) + 1e-4
    energy = 4 * variance / ((x - average_pixels(x)) ** 2 + 2 * variance)
    return x * sigmoid(1 / energy)


def apply_cbam(layer, x):
    mean_logits = apply_bottleneck(layer.gate, average_pixels(x))
    max_logits = apply_bottleneck(layer.gate, x.max((1, 2), keepdims=True))
    x = x * sigmoid(mean_logits + max_logits)
    return x * sigmoid(apply_conv_layer(layer.spatial, np.stack([x.mean(-1), x.max(-1)], -1)))


REFERENCE_FUNCTIONS = {
    "se": apply_se,
    "eca": apply_eca,
    "sca": apply_sca,
    "simam": apply_simam,
    "cbam": apply_cbam,
}


@pytest.mark.parametrize("name", REFERENCE_FUNCTIONS)
def test_attention_matches_reference(name, x):
    layer = build_randomized(lambda rngs: build_layer("attention", name, 64, rngs=rngs))
    actual, single_pixel_output = jax.jit(lambda layer: (layer(x), layer(x[:, :1, :1])))(layer)
    assert_close(actual, REFERENCE_FUNCTIONS[name](layer, x), 1e-5)
    assert np.isfinite(single_pixel_output).all()


def compute_cosine_matrix(x):
    """Returns the cosine similarity of each pair of channels, (N, C, C)."""
    vectors = x.reshape(len(x), -1, x.shape[-1]).swapaxes(1, 2)
    norms = np.linalg.norm(vectors, axis=2, keepdims=True)
    return vectors @ vectors.swapaxes(1, 2) / (norms * norms.swapaxes(1, 2))


def apply_pooling(pooling, x):
    if pooling == "average":
        return average_pixels(x)
    similarities = compute_cosine_matrix(x)
    if pooling == "cosine":
        similarities = (similarities + 1) / 2
    return similarities.mean(2)[:, None, None]


def apply_back_projection(gate, statistics):
    def encode(conv, x):
        y = reference.conv(x, conv.kernel[...], np.asarray(conv.bias[...]), ((2, 2), (2, 2)))
        return y[:, ::4, ::4].clip(0)

    def decode(conv, x):
        kernel = np.asarray(conv.kernel[...])
        return sigmoid(reference.conv_transpose(x, kernel, np.asarray(conv.bias[...]), 4, 2))

    first_code = encode(gate.down1, statistics.reshape(-1, 8, 8, 1))
    mask = decode(gate.up1, first_code)
    second_code = encode(gate.down2, mask)
    assert first_code.any() and second_code.any()
    return (mask + decode(gate.up2, second_code - first_code)).reshape(statistics.shape)


@pytest.mark.parametrize(
    ("pooling", "gate", "residual"),
    [
        ("cosine", "back_projection", True),
        ("cosine", "back_projection", False),
        ("cosine", "plain", True),
        ("cosine_unnormalized", "plain", True),
        ("average", "back_projection", False),
    ],
)
def test_cab_ablations_match_reference(pooling, gate, residual, x):
    attention = {"name": "can", "pooling": pooling, "gate": gate, "residual": residual}
    block = build_randomized(lambda rngs: layers.CAB(64, attention=attention, rngs=rngs))
    gate_layer = block.attention.gate
    features = apply_conv_layer(block.conv2, apply_conv_layer(block.conv1, x).clip(0))
    statistics = apply_pooling(pooling, features)
    if gate == "plain":
        mask = sigmoid(apply_bottleneck(gate_layer, statistics))
    else:
        for conv in (gate_layer.down1, gate_layer.down2):
            conv.bias[...] = jnp.full(1, 0.7)  # Keeps the ReLUs active.
        mask = apply_back_projection(gate_layer, statistics)
    actual = jax.jit(lambda block: block(x))(block)
    assert_close(actual, x + (mask + residual) * features, 1e-5)


def test_csb_forms_no_matrix_and_handles_zero_channels(x):
    assert "64,64" not in str(jax.make_jaxpr(layers.CSB())(x))
    x[..., 3] = 0
    x[1] = 0
    gradient = jax.grad(lambda x: jnp.square(layers.CSB()(x)).sum())(x)
    assert np.isfinite(gradient).all()
    assert layers.CSB()(x)[0, 0, 0, 3] == 0.5


@pytest.mark.parametrize("channels", [32, 36, 100])
def test_bg_rejects_invalid_channel_counts(channels):
    with pytest.raises(UserError, match="16, 64, 144"):
        layers.BG(channels, rngs=nnx.Rngs(0))
