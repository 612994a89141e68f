import itertools
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxsr import backend, compilation
from jaxsr.layers import ResidualBlock, Stack
from jaxsr.ops.gpu.conv import Operands, choose_tiling, convolve
from jaxsr.ops.gpu.kernel_gradient import compute_kernel_gradients

pytestmark = [pytest.mark.cuda_extra, pytest.mark.optimized]


def run_every_variant(x, kernels, vectors, mask_tape):
    """Launches each combination of operands that training uses, and the fullest of inference."""
    tape = jax.new_ref(jnp.zeros_like(mask_tape))
    layer = np.int32([0])
    for residual, slopes in itertools.product((None, x), (None, vectors)):
        x = convolve(Operands(x, kernels, vectors, residual, slopes, tape=tape), layer)
        mask = None if slopes is None else mask_tape
        x = convolve(
            Operands(x, kernels, None, residual, slopes, mask, tape), layer, transpose=True
        )
    x = convolve(Operands(x, kernels, vectors, x, vectors), layer)
    return x, compute_kernel_gradients(mask_tape, jax.freeze(tape), layer_count=2)


@pytest.mark.parametrize(("shape", "tile_height"), [((16, 48, 48), 12), ((12, 64, 64), 16)])
def test_kernels_compile_for_the_h100_without_spills(shape, tile_height, monkeypatch, capfd):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    x = jax.ShapeDtypeStruct((*shape, 64), jnp.bfloat16)
    kernels = jax.ShapeDtypeStruct((2, 3, 3, 64, 64), jnp.bfloat16)
    vectors = jax.ShapeDtypeStruct((2, 64), jnp.float32)
    tape = jax.ShapeDtypeStruct((2 * shape[0], *shape[1:], 64), jnp.bfloat16)
    assert choose_tiling(Operands(x, kernels)).tile_height == tile_height
    devices = compilation.get_target_devices("h100")
    with jax.numpy_dtype_promotion("standard"):
        compilation.lower_function(
            run_every_variant, x, kernels, vectors, tape, devices=devices
        ).compile()
    spilled_bytes = re.findall(r"(\d+) bytes spill stores", "".join(capfd.readouterr()))
    assert len(spilled_bytes) >= 10
    assert set(spilled_bytes) == {"0"}


def test_a_training_stack_is_one_launch_a_layer_and_one_for_all_kernel_gradients():
    depth = 3
    stack = nnx.eval_shape(lambda: Stack(partial(ResidualBlock, 64), depth, rngs=nnx.Rngs(0)))
    x = jax.ShapeDtypeStruct((16, 48, 48, 64), jnp.bfloat16)

    def compute_gradients(stack, x):
        y, pullback = jax.vjp(lambda stack, x: nnx.clone(stack)(x), stack, x)
        return pullback(y)

    devices = compilation.get_target_devices("h100")
    with backend.use_backend(backend.HOPPER), jax.numpy_dtype_promotion("standard"):
        lowered = compilation.lower_function(compute_gradients, stack, x, devices=devices)
    counts = compilation.compile_program(lowered).counts
    assert counts.pallas_launch_count == 4 * depth + 1
    assert "copy" not in counts.kernels
    # Per block: four inputs, outputs and tape writes; two residuals; a mask; four tape reads.
    expected_bytes = depth * 19 * x.size * 2
    assert expected_bytes < counts.kernels["mosaic_gpu_v2"].byte_count < 1.2 * expected_bytes
