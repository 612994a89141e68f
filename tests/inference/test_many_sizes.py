import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, special

import jaxsr
from jaxsr import backend, degrade
from jaxsr.inference import predictor
from jaxsr.inference.buckets import has_only_built_in_layers, list_size_buckets
from jaxsr.inference.padding import call_on_padded_batch
from tests.inference.support import SMALL_GPU, apply_to_whole_image
from tests.support import reference
from tests.support.helpers import build_random_model, crop_photo

SMALL_RCAN = {"scale": 2, "channels": 4, "groups": 1, "blocks": 2}


@pytest.fixture
def always_pad(monkeypatch, compilations):
    monkeypatch.setattr(predictor, "_MAX_UNPADDED_TILE_TYPES", 0)


def compute_rcan_reference(model, image):
    """Returns the output of a `SMALL_RCAN` for a float image, by SciPy in float64."""

    def convolve(conv, x, index=()):
        kernel = np.asarray(conv.kernel[...], np.float64)[index]
        margin = len(kernel) // 2
        padded = np.pad(x, ((margin, margin), (margin, margin), (0, 0)))
        planes = [signal.correlate(padded, taps, "valid") for taps in np.moveaxis(kernel, -1, 0)]
        return np.dstack(planes) + np.asarray(conv.bias[...])[index]

    group = model.body.blocks
    blocks = group.body.blocks
    gate = blocks.attention.gate
    head = convolve(model.head, (image - np.array(model.mean)) * model.pixel_range)
    x = head
    for index in [(0, 0), (0, 1)]:
        branch = convolve(blocks.conv2, convolve(blocks.conv1, x, index).clip(0), index)
        hidden = convolve(gate.squeeze, branch.mean((0, 1), keepdims=True), index).clip(0)
        x = x + branch * special.expit(convolve(gate.excite, hidden, index))
    x = head + convolve(model.after_body, head + convolve(group.conv, x, 0))
    height, width, _ = image.shape
    cells = convolve(model.tail.stages[0].conv, x).reshape(height, width, -1, 2, 2)
    x = cells.transpose(0, 3, 1, 4, 2).reshape(2 * height, 2 * width, -1)
    return (convolve(model.tail.output, x) / model.pixel_range + model.mean).clip(0, 1)


def test_rcan_is_exact_on_many_sizes_with_few_compilations(compilations, rng):
    model = build_random_model("RCAN", **SMALL_RCAN)
    sizes = [(1, 1), (2, 5), (3, 2), (64, 64), (63, 1), (1, 64), *rng.integers(1, 65, (30, 2))]
    compilations.clear()
    for size in sizes:
        image = rng.random((*size, 3), np.float32)
        expected = compute_rcan_reference(model, image)
        np.testing.assert_allclose(jaxsr.upscale(model, image), expected, atol=1e-5)
        assert len(compilations) <= 4


def test_different_sizes_share_a_batch(always_pad, batches, rng):
    model = build_random_model("RCAN", **SMALL_RCAN)
    images = [rng.random((5 + index, 40 - index, 3), np.float32) for index in range(7)]
    selected_backend = dataclasses.replace(SMALL_GPU, batch_pixels=4 * 64 * 64)
    with backend.use_backend(selected_backend):
        outputs = list(jaxsr.Upscaler(model).map(images))
    assert [len(batch) for batch in batches] == [4, 4]
    for image, sr in zip(images, outputs, strict=True):
        np.testing.assert_allclose(sr, compute_rcan_reference(model, image), atol=1e-5)


NAFNET = {"channels": 2, "encoders": (1,), "middle": 1, "decoders": (1,), "local_pooling": 8}
UNCOMMON_LAYERS = {
    "attention": "cbam",
    "norm": "group",
    "upsampler": "transposed",
    "skip": "bicubic",
}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("CAN", {"channels": 16, "groups": 1, "blocks": 1}),
        ("NAFNet", NAFNET),
        pytest.param("RCAN", SMALL_RCAN | UNCOMMON_LAYERS, marks=pytest.mark.slow),
        pytest.param("RCAN", SMALL_RCAN | {"attention": "simam"}, marks=pytest.mark.slow),
    ],
)
def test_a_size_bucket_equals_the_unpadded_network(always_pad, batches, name, settings):
    model = build_random_model(name, **settings | {"scale": 2})
    image = crop_photo(21, 7) / np.float32(255)
    actual = jaxsr.upscale(model, image)
    assert batches[0].shape == (1, 128, 128, 3)
    np.testing.assert_allclose(actual, apply_to_whole_image(model, image), atol=2e-5)


def test_the_ensemble_runs_in_a_size_bucket(always_pad, batches):
    image = crop_photo(3, 50) / np.float32(255)
    actual = jaxsr.upscale(jaxsr.models.Bicubic(2), image, ensemble=True)
    assert batches[0].shape == (1, 384, 384, 3)
    np.testing.assert_allclose(actual, reference.resize(image, (6, 100)).clip(0, 1), atol=1e-5)


def negate_if_even(x):
    return -x if x.shape[1] % 2 == 0 else x


def test_a_function_as_the_model_is_not_padded(always_pad):
    def invert_if_even(x):
        return 0.5 + negate_if_even(x - 0.5)

    image = crop_photo(4, 5) / np.float32(255)
    np.testing.assert_allclose(jaxsr.upscale(invert_if_even, image), 1 - image, atol=1e-6)


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (jax.nn.gelu, True),
        (functools.partial(jax.nn.leaky_relu, negative_slope=0.1), True),
        (lambda x: x, False),
        (functools.partial(negate_if_even), False),
        (functools.partial(jax.tree.map, negate_if_even), False),
        (jax.jit(negate_if_even), False),
        (jax.checkpoint(functools.partial(negate_if_even)), False),
        (nnx.List([negate_if_even]), False),
    ],
)
def test_wrapped_user_functions_are_detected(activation, expected):
    model = jaxsr.models.Bicubic(2)
    model.activation = activation
    assert has_only_built_in_layers(model) == expected


def test_a_user_function_that_branches_on_the_size_is_not_padded(always_pad):
    block = functools.partial(jaxsr.layers.ResidualBlock, activation=negate_if_even)
    model = build_random_model("ResidualNet", scale=1, channels=2, blocks=1, block=block)
    image = crop_photo(4, 5) / np.float32(255)
    expected = apply_to_whole_image(model, image)
    np.testing.assert_allclose(jaxsr.upscale(model, image), expected, atol=2e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.sort(x, 1),
        lambda x: x.reshape(1, -1, 3),
        lambda x: jnp.pad(x, ((0, 0), (0, x.shape[1]), (0, 0), (0, 0))),
    ],
)
def test_operations_that_would_read_the_padding_raise(function):
    def call_function(batch, valid_sizes):
        return call_on_padded_batch(lambda _, x: function(x), (), batch, valid_sizes)

    with pytest.raises(NotImplementedError):
        jax.eval_shape(call_function, np.zeros((1, 4, 4, 3), np.float32), np.int32([[2, 3]]))


@given(st.integers(1, 50_000), st.integers(1, 50_000))
def test_size_buckets_contain_the_size_and_get_tighter(height, width):
    sizes = np.array([*list_size_buckets(height, width), (height, width)])
    assert (np.diff(sizes, axis=0) <= 0).all()
    assert (sizes[-2] <= 1.125 * sizes[-1] + 16).all()


def test_bicubic_degradation_of_many_sizes_compiles_nothing(compilations):
    key = jax.random.key(0)
    compilations.clear()
    for width in (20, 23, 26):
        actual = degrade.degrade_image(degrade.Bicubic(2), key, crop_photo(14, width))
        expected = reference.resize(crop_photo(14, width)[:, : width // 2 * 2], (7, width // 2))
        np.testing.assert_allclose(actual, expected.clip(0, 255), atol=1.2)
    assert not compilations
