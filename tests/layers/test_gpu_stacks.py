"""The GPU's implementations of stacks, against their blocks applied one after another."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxsr import backend
from jaxsr.layers import RCAB, RRDB, ActivatedConv, Conv, DenseBlock, ResidualBlock, Stack
from jaxsr.layers.gpu import fused, xla
from jaxsr.ops.gpu import conv, kernel_gradient, reference, stack
from tests.support.helpers import assert_close, build_randomized

NEGATIVE_SLOPE = {"name": "leaky_relu", "slope": -0.3}
WIDE_GATE = {"name": "se", "reduction": 1}  # A narrow one may have no active unit.


def make_stack(block, channels, depth=2):
    return build_randomized(lambda rngs: Stack(partial(block, channels), depth, rngs=rngs))


def compute_vjp(selected_backend, blocks, x, cotangent):
    """Returns the output of inference, that of training, and the gradients."""

    def apply(blocks, x):
        return nnx.clone(blocks)(x)

    def run(blocks, x):
        y, pullback = jax.vjp(apply, blocks, x)
        return apply(blocks, x), y, pullback(cotangent)

    with backend.use_backend(selected_backend):
        return jax.jit(run)(blocks, x)


def assert_equals_scan(selected_backend, blocks, shape, rng):
    x, cotangent = rng.normal(size=(2, *shape)).astype(np.float32)
    actual = compute_vjp(selected_backend, blocks, x, cotangent)
    assert_close(actual, compute_vjp(backend.PLAIN, blocks, x, cotangent), 2e-5)


def make_activated_conv(channels, **options):
    return ActivatedConv(channels, channels, **options)


@pytest.mark.parametrize(
    ("block", "batch_size"),
    [
        (partial(ResidualBlock, residual_scale=0.3, activation="prelu", attention="eca"), 2),
        (partial(RCAB, attention=WIDE_GATE, residual_scale=0.7), 1),
        (partial(RCAB, attention=WIDE_GATE), 3),
        (partial(DenseBlock, growth=3, activation="prelu"), 2),
        (partial(RRDB, growth=2), 1),
    ],
    ids=["residual", "folded attention", "attention", "dense", "RRDB"],
)
def test_xla_implementations_equal_the_blocks(block, batch_size, rng):
    blocks = make_stack(block, 5)
    shape = (batch_size, 5, 7, 5)
    assert xla.find_implementation(blocks.blocks, np.zeros(shape)) is not None
    assert_equals_scan(backend.GPU, blocks, shape, rng)


@pytest.mark.parametrize("size", [(1, 1), (1, 4), (2, 1)])
def test_folded_attention_takes_images_of_one_row_or_column(size, rng):
    blocks = make_stack(partial(RCAB, attention=WIDE_GATE), 5, depth=1)
    x = rng.normal(size=(1, *size, 5)).astype(np.float32)
    assert_close(jax.jit(xla.find_implementation(blocks.blocks, x))(x), blocks[0](x), 1e-5)


@pytest.fixture
def reference_kernels(monkeypatch):
    """Runs the fused programs in float32 on the kernels' reference implementations."""
    monkeypatch.setattr(conv, "convolve", jax.jit(reference.convolve, static_argnames="transpose"))
    monkeypatch.setattr(
        kernel_gradient, "compute_kernel_gradients", reference.compute_kernel_gradients
    )
    monkeypatch.setattr(backend, "find_local_hopper_device", lambda: None)
    monkeypatch.setattr(fused, "DTYPE", jnp.float32)
    monkeypatch.setattr(stack, "DTYPE", jnp.float32)


@pytest.mark.parametrize(
    ("block", "batch_size", "depth"),
    [
        (partial(make_activated_conv, use_bias=False, activation="leaky_relu"), 2, 3),
        (partial(make_activated_conv, activation="prelu"), 1, 2),
        (partial(ResidualBlock, residual_scale=0.3), 2, 2),
        (partial(RCAB, activation=NEGATIVE_SLOPE, attention=WIDE_GATE, residual_scale=0.7), 2, 2),
        (partial(RCAB, attention=WIDE_GATE), 1, 2),
        (RRDB, 1, 1),
    ],
    ids=["plain", "PReLU", "residual", "attention", "folded attention", "RRDB"],
)
def test_fused_programs_equal_the_blocks(reference_kernels, block, batch_size, depth, rng):
    blocks = make_stack(block, 64, depth)
    shape = (batch_size, 3, 5, 64)
    assert fused.find_implementation(blocks.blocks, np.zeros(shape, np.float32)) is not None
    assert_equals_scan(backend.HOPPER, blocks, shape, rng)


class CentredBlock(ResidualBlock):
    def __call__(self, x):
        return super().__call__(x) - x.mean()


class WideBlock(ResidualBlock):
    def __init__(self, channels, *, rngs):
        super().__init__(channels, rngs=rngs)
        self.conv2 = Conv(channels, channels, 5, rngs=rngs)


def make_block_with_learned_scale(channels, *, rngs):
    block = ResidualBlock(channels, rngs=rngs)
    block.residual_scale = nnx.data(nnx.Param(jnp.ones(())))
    return block


def make_block_with_function_attention(channels, *, rngs):
    block = ResidualBlock(channels, rngs=rngs)
    block.attention = nnx.static(jnp.tanh)
    return block


def make_pruned_dense_block(channels, *, rngs):
    block = DenseBlock(channels, 3, rngs=rngs)
    block.layers[3] = ActivatedConv(channels + 9, 1, rngs=rngs)
    block.output = Conv(channels + 10, channels, rngs=rngs)
    return block


@pytest.mark.parametrize(
    "block",
    [
        CentredBlock,
        WideBlock,
        partial(ResidualBlock, norm="layer"),
        make_block_with_learned_scale,
        make_block_with_function_attention,
        make_pruned_dense_block,
    ],
)
def test_other_blocks_run_as_written(block, rng):
    blocks = make_stack(block, 2)
    x = rng.normal(size=(2, 5, 7, 2)).astype(np.float32)
    with backend.use_backend(backend.GPU):
        actual = jax.jit(lambda blocks, x: nnx.clone(blocks)(x))(blocks, x)
    assert_close(actual, blocks[1](blocks[0](x)), 1e-5)


def test_unrolled_blocks_keep_their_own_statistics(rng):
    blocks = Stack(lambda rngs: nnx.BatchNorm(2, momentum=0, rngs=rngs), 2, rngs=nnx.Rngs(0))
    x = rng.normal(3, 1, (4, 5, 7, 2)).astype(np.float32)
    with backend.use_backend(backend.GPU):
        blocks(x)
    np.testing.assert_allclose(blocks.blocks.mean[...], [x.mean((0, 1, 2)), [0, 0]], atol=1e-5)
