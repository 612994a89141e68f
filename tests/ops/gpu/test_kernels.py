"""The Pallas kernels in the interpreter. Inputs are small integers, so results must be equal."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsr import UserError, backend
from jaxsr.ops.gpu import conv, tiles, verified
from jaxsr.ops.gpu import reference as xla
from tests.support import reference

pytestmark = pytest.mark.cuda_extra

FORWARD = ("x", "kernels", "biases", "residual", "slopes", "tape")
BACKWARD = ("x", "kernels", "residual", "slopes", "mask_tape", "tape")


def draw_integers(rng, *shape):
    return rng.integers(-2, 3, shape).astype(np.float32)


def test_forward_equals_numpy(interpreter, rng):
    x, residual = draw_integers(rng, 2, 1, 15, 21, 64)
    kernels = draw_integers(rng, 2, 3, 3, 64, 64)
    biases, slopes = draw_integers(rng, 2, 2, 64) / 4
    x16, kernels16, residual16 = (jnp.asarray(a, jnp.bfloat16) for a in (x, kernels, residual))
    actual = conv.convolve(conv.Operands(x16, kernels16, biases, residual16, slopes), np.int32([1]))
    sums = reference.conv(x, kernels[1], biases[1]) + residual
    expected = np.where(sums > 0, sums, sums * slopes[1]).astype(np.float32)
    np.testing.assert_array_equal(actual, expected.astype(jnp.bfloat16))


@pytest.mark.parametrize(
    ("shape", "names", "transpose"),
    [((2, 15, 11), FORWARD, False), ((2, 13, 9), BACKWARD, True), ((1, 3, 2), FORWARD[:2], True)],
    ids=["forward", "backward", "smaller than a tile"],
)
def test_convolution_equals_xla(interpreter, shape, names, transpose):
    assert verified.compare_convolution(shape, names, transpose)


@pytest.mark.parametrize("shape", [(2, 17, 19), (1, 5, 3)])
def test_kernel_gradients_equal_xla(interpreter, shape):
    assert verified.compare_kernel_gradients(shape)


def test_verification_shapes_select_their_tiles_and_loop():
    assert set(verified._SHAPE_BY_TILE_HEIGHT) == {height for height, _ in conv._TILE_SHAPES}
    for tile_height, shape in verified._SHAPE_BY_TILE_HEIGHT.items():
        tiling = conv.choose_tiling(conv.Operands(np.broadcast_to(0, (*shape, 64)), None))
        assert tiling.tile_height == tile_height
        assert tiling.height % tile_height and tiling.width % tiling.tile_width
        assert tiling.tile_count > 2 * tiles.MULTIPROCESSOR_COUNT


@pytest.mark.parametrize("error", [0, 1])
def test_first_use_refuses_a_kernel_with_one_wrong_value(monkeypatch, error):
    calls = []

    def convolve(operands, layer, transpose):
        calls.append(operands.x.shape)
        return xla.convolve(operands, layer, transpose=transpose).at[-1, -1, -1, -1].add(error)

    monkeypatch.setattr(conv, "convolve", convolve)
    monkeypatch.setattr(backend, "find_local_hopper_device", lambda: jax.devices()[0])
    monkeypatch.setattr(verified, "_SHAPE_BY_TILE_HEIGHT", {12: (1, 3, 4)})
    verified._verify_once.cache_clear()
    operands = conv.Operands(
        jnp.ones((1, 5, 7, 64), jnp.bfloat16), jnp.ones((1, 3, 3, 64, 64), jnp.bfloat16)
    )
    run_twice = jax.jit(lambda operands: [verified.convolve(operands, 0) for _ in range(2)])
    if error:
        with pytest.raises(UserError, match=r"differs from XLA's.*JAXSR_FUSED_CONV=0"):
            run_twice(operands)
    else:
        run_twice(operands)
        assert calls == [(1, 3, 4, 64), (1, 3, 4, 64), (1, 5, 7, 64), (1, 5, 7, 64)]
    verified._verify_once.cache_clear()
