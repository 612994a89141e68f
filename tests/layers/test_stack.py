"""`Stack` against its blocks applied in series, and the default initializer."""

import jax
import numpy as np
from flax import nnx

from jaxsr.layers import Conv, ResidualBlock, Stack
from tests.support.helpers import assert_close


def test_stack_equals_its_blocks_in_series(rng):
    stack = Stack(lambda rngs: ResidualBlock(4, rngs=rngs), 3, rngs=nnx.Rngs(0))
    x = rng.normal(size=(2, 5, 7, 4)).astype(np.float32)
    expected = x
    for index in range(3):
        block = jax.tree.map(lambda stacked, i=index: stacked[i], stack.blocks)
        expected = block(expected)
    assert_close(stack(x), expected, 1e-6)
    assert len({kernel.tobytes() for kernel in np.asarray(stack.blocks.conv1.kernel[...])}) == 3


def test_each_block_updates_its_own_statistics(rng):
    stack = Stack(lambda rngs: nnx.BatchNorm(2, momentum=0, rngs=rngs), 2, rngs=nnx.Rngs(0))
    x = rng.normal(3, 1, (4, 5, 7, 2)).astype(np.float32)
    stack(x)
    np.testing.assert_allclose(stack.blocks.mean[...], [x.mean((0, 1, 2)), [0, 0]], atol=1e-5)


def test_conv_initialization_matches_pytorch():
    conv = Conv(16, 256, rngs=nnx.Rngs(0))
    bound = 1 / 12  # 1/√fan_in, with fan_in = 3 · 3 · 16.
    for values in (np.asarray(conv.kernel[...]), np.asarray(conv.bias[...])):
        assert 0.95 * bound < np.abs(values).max() <= bound
        assert abs(values.std() * 3**0.5 / bound - 1) < 0.1
