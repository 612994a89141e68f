from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType, PartitionSpec

from jaxsr.ops import conv2d, conv_transpose2d
from jaxsr.ops.cpu import winograd
from tests.support import reference
from tests.support.helpers import assert_close

# Each case is an image shape (N, H, W) and a kernel shape (h, w, I, O).
WINOGRAD_CASE = ((2, 9, 14), (3, 3, 32, 33))
NARROW_CASE = ((2, 7, 5), (3, 3, 3, 6))
CASES = [
    WINOGRAD_CASE,
    ((2, 61, 70), (5, 5, 34, 32)),
    NARROW_CASE,
    ((1, 6, 9), (9, 2, 5, 2)),
    ((1, 1, 1), (3, 3, 32, 32)),
    ((2, 3, 5), (1, 1, 4, 7)),
]


def convolve_with_lax(x, kernel, padding="SAME", stride=1, group_count=1):
    return lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        padding,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=group_count,
    )


def create_operands(case, dtype=np.float32, leading_shape=()):
    rng = np.random.default_rng(0)
    image_shape, kernel_shape = case
    x = rng.normal(0, 0.3, (*leading_shape, *image_shape, kernel_shape[2]))
    kernel = rng.normal(0, 0.3, (*leading_shape, *kernel_shape))
    return jnp.asarray(x.astype(dtype)), jnp.asarray(kernel.astype(dtype))


def differentiate(conv):
    return jax.grad(lambda x, kernel: jnp.sin(conv(x, kernel)).sum(), (0, 1))


def differentiate_twice(conv):
    def compute_squared_norm(x, kernel):
        return sum((gradient**2).sum() for gradient in differentiate(conv)(x, kernel))

    return jax.grad(compute_squared_norm, (0, 1))


def differentiate_forward(conv):
    return lambda x, kernel: jax.jvp(conv, (x, kernel), (jnp.cos(x), jnp.cos(kernel)))


def differentiate_forward_over_reverse(conv):
    return differentiate_forward(differentiate(conv))


def assert_matches_lax(transform, x, kernel, tolerance):
    actual = jax.jit(transform(conv2d))(x, kernel)
    expected = jax.jit(transform(convolve_with_lax))(x, kernel)
    assert_close(actual, expected, tolerance)


@pytest.mark.parametrize("case", CASES)
def test_value_and_gradient_match_references(case, rng):
    x, kernel = create_operands(case)
    bias = rng.normal(size=kernel.shape[-1]).astype(np.float32)
    assert_close(conv2d(x, kernel, bias), reference.conv(x, kernel, bias), 1e-5)
    assert_matches_lax(differentiate, x, kernel, 5e-5)


@pytest.mark.optimized
def test_large_winograd_tiles_are_accurate_in_float32():
    x, kernel = create_operands(((1, 151, 163), (3, 3, 32, 33)))
    assert x[..., 0].size > winograd.MIN_PIXELS_FOR_LARGE_TILES
    assert_close(conv2d(x, kernel), convolve_with_lax(x, kernel), 1e-5)
    assert_matches_lax(differentiate, x, kernel, 5e-5)


@given(
    st.sampled_from([(3, False), (3, True), (5, False)]),
    st.tuples(st.integers(1, 2), st.integers(1, 13), st.integers(1, 13)),
    st.tuples(*[st.integers(0, 2)] * 4),
)
def test_winograd_at_any_size_and_padding(monkeypatch, variant, image_shape, pad_widths):
    kernel_size, use_large_tiles = variant
    monkeypatch.setattr(winograd, "MIN_PIXELS_FOR_LARGE_TILES", 0 if use_large_tiles else 1000)
    _, height, width = image_shape
    top, left, bottom, right = pad_widths
    bottom = max(bottom, kernel_size - height - top)
    right = max(right, kernel_size - width - left)
    padding = ((top, bottom), (left, right))
    rng = np.random.default_rng(0)
    x = rng.normal(size=(*image_shape, 2))
    kernel = rng.normal(size=(kernel_size, kernel_size, 2, 3))
    expected = reference.conv(x, kernel, padding=padding)
    cotangent = rng.normal(size=expected.shape)

    @jax.jit
    def compute_value_and_gradient(x, kernel, cotangent):
        y = winograd.convolve(x, kernel, padding)
        return y, winograd.compute_kernel_gradient(x, cotangent, padding)

    with jax.enable_x64(True):
        y, kernel_gradient = compute_value_and_gradient(x, kernel, cotangent)
    assert_close(y, expected, 1e-12)
    # The adjoint identity: <conv(x, kernel), cotangent> = <kernel, kernel_gradient>.
    assert np.vdot(kernel, kernel_gradient) == pytest.approx(np.vdot(expected, cotangent), abs=1e-9)


@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize("channels", [(3, 6), (6, 3)])
def test_gradients_when_the_output_size_differs(padding, channels):
    x, kernel = create_operands(((2, 5, 7), (3, 3, *channels)))
    conv = partial(conv2d, padding=padding)
    reference_conv = partial(convolve_with_lax, padding=[(padding, padding)] * 2)
    actual = jax.jit(differentiate(conv))(x, kernel)
    expected = jax.jit(differentiate(reference_conv))(x, kernel)
    assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize(
    ("size", "stride", "padding", "depthwise"),
    [(4, 2, 1, False), (3, 2, 1, False), (2, 3, 0, False), (3, 1, 1, True), (5, 2, 1, True)],
)
def test_strided_and_depthwise_convolutions_match_lax(size, stride, padding, depthwise):
    x, kernel = create_operands(((2, 10, 13), (size, size, 5, 5)))
    group_count = 1
    if depthwise:
        kernel = kernel[:, :, :1]
        group_count = 5

    def evaluate(conv):
        return jax.jit(lambda *args: (conv(*args), differentiate_twice(conv)(*args)))(x, kernel)

    conv = partial(conv2d, stride=stride, padding=padding, depthwise=depthwise)
    reference_conv = partial(
        convolve_with_lax, padding=[(padding, padding)] * 2, stride=stride, group_count=group_count
    )
    assert_close(evaluate(conv), evaluate(reference_conv), 5e-5)


@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(4, 2, 1), (5, 3, 1), (8, 4, 2), (3, 2, 0)]
)
def test_transposed_convolution_matches_reference(size, stride, padding, rng):
    x = np.float32(rng.normal(size=(2, 3, 5, 4)))
    kernel = np.float32(rng.normal(size=(size, size, 6, 4)))
    bias = np.float32(rng.normal(size=6))
    actual = conv_transpose2d(x, kernel, bias, stride=stride, padding=padding)
    assert_close(actual, reference.conv_transpose(x, kernel, bias, stride, padding), 1e-5)


@pytest.mark.parametrize(
    "transform", [differentiate_forward, differentiate_twice, differentiate_forward_over_reverse]
)
def test_derivatives_of_any_order(transform, float64):
    x, kernel = create_operands(WINOGRAD_CASE, np.float64)
    assert_matches_lax(transform, x, kernel, 1e-10)


@pytest.mark.parametrize("axes", [(2, None), (None, 1), (0, 0)])
@pytest.mark.parametrize("case", [WINOGRAD_CASE, NARROW_CASE])
def test_vmap_of_grad(case, axes):
    operands = []
    for operand, axis in zip(create_operands(case, leading_shape=(3,)), axes, strict=True):
        if axis is None:
            operands.append(operand[0])
        else:
            operands.append(jnp.moveaxis(operand, 0, axis))
    assert_matches_lax(lambda conv: jax.vmap(differentiate(conv), axes), *operands, 5e-5)


def test_vmap_over_images_around_vmap_over_kernels():
    images, kernels = create_operands(NARROW_CASE, leading_shape=(3,))

    def map_over_both(conv):
        return jax.vmap(jax.vmap(conv, (None, 0)), (0, None))

    actual = map_over_both(conv2d)(images, kernels[:2])
    assert_close(actual, map_over_both(convolve_with_lax)(images, kernels[:2]), 1e-5)


@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("kernel_shape", [(3, 3, 32, 32), (3, 3, 3, 4)])
def test_gradient_of_a_sharded_batch(mode, kernel_shape):
    x, kernel = create_operands(((8, 9, 8), kernel_shape))
    expected = differentiate(convolve_with_lax)(x, kernel)
    axis_type = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    batch_spec = PartitionSpec("data")
    conv = conv2d
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (axis_type,))):
        if mode == "shard_map":
            in_specs = (batch_spec, PartitionSpec())
            conv = jax.shard_map(conv2d, in_specs=in_specs, out_specs=batch_spec)
        actual = jax.jit(differentiate(conv))(jax.device_put(x, batch_spec), kernel)
    assert_close(actual, expected, 5e-5)


@pytest.mark.parametrize(("platform", "convolution_count"), [("cpu", 0), ("cuda", 3), ("tpu", 3)])
def test_only_cpus_use_winograd(platform, convolution_count):
    traced = jax.jit(differentiate(conv2d)).trace(*create_operands(WINOGRAD_CASE))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert text.count("stablehlo.convolution") == convolution_count
    assert ("dot_general" in text) == (platform == "cpu")


def test_precision_follows_the_context():
    exact_conv = jax.default_matmul_precision("highest")(conv2d)
    traced = jax.jit(differentiate(exact_conv)).trace(*create_operands(WINOGRAD_CASE))
    assert traced.lower(lowering_platforms=("tpu",)).as_text().count("HIGHEST") == 6


def test_bfloat16_rounds_only_the_operands_and_the_result():
    x, kernel = create_operands(WINOGRAD_CASE)
    x = x.astype(jnp.bfloat16)
    kernel = kernel.astype(jnp.bfloat16)
    y = conv2d(x, kernel)
    assert y.dtype == jnp.bfloat16
    assert_close(y, reference.conv(np.float32(x), np.float32(kernel)), 2**-8)


def test_invalid_operands_raise():
    with pytest.raises(ValueError, match="N, H, W, I"):
        conv2d(jnp.ones((1, 4, 4, 3)), jnp.ones((3, 3, 2, 2)))
    with pytest.raises(TypeError, match="floats"):
        conv2d(jnp.ones((1, 4, 4, 3), jnp.uint8), jnp.ones((3, 3, 3, 2)))
