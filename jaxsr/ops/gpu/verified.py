"""The kernels, each of which is compared with XLA on this machine's GPU before its first use.

The inputs of a comparison are small integers, and an output has few bits, so all products and sums
are exact in any order. The results must be equal, and no tolerance can hide a wrong pixel.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsr import backend
from jaxsr._utils.errors import UserError
from jaxsr.ops.gpu import conv, kernel_gradient, reference
from jaxsr.ops.gpu.conv import Operands
from jaxsr.ops.gpu.tiles import CHANNELS, DTYPE

Shape = tuple[int, int, int]

_LAYER_COUNT = 2
# For each tile height, a batch (N, H, W) that selects it. Each has partial tiles at both edges, and
# gives every warpgroup more than one tile.
_SHAPE_BY_TILE_HEIGHT = {12: (5, 83, 115), 16: (5, 111, 115)}


def convolve(operands: Operands, layer: int, *, transpose: bool = False) -> Array:
    """`hopper.conv.convolve`. Raises `UserError` if it differs from XLA on this machine."""
    names = tuple(name for name, array in operands._asdict().items() if array is not None)
    shape = _SHAPE_BY_TILE_HEIGHT[conv.choose_tiling(operands).tile_height]
    _verify_once(compare_convolution, shape, names, transpose)
    return conv.convolve(operands, np.array([layer], np.int32), transpose=transpose)


def compute_kernel_gradients(inputs: Array, cotangents: Array, layer_count: int) -> Array:
    """`hopper.kernel_gradient.compute_kernel_gradients`, verified in the same way."""
    _verify_once(compare_kernel_gradients, _SHAPE_BY_TILE_HEIGHT[16])
    return kernel_gradient.compute_kernel_gradients(inputs, cotangents, layer_count)


def compare_convolution(shape: Shape, operand_names: tuple[str, ...], transpose: bool) -> bool:
    """Whether the kernel with these operands gives XLA's output and tape, on a batch of `shape`."""
    rng = np.random.default_rng(0)
    tape_shape = (_LAYER_COUNT * shape[0], *shape[1:], CHANNELS)
    examples = Operands(
        x=_draw_integers(rng, (*shape, CHANNELS)),
        kernels=_draw_integers(rng, (_LAYER_COUNT, 3, 3, CHANNELS, CHANNELS)),
        biases=_draw_integers(rng, (_LAYER_COUNT, CHANNELS)).astype(np.float32),
        residual=_draw_integers(rng, (*shape, CHANNELS)),
        slopes=_draw_integers(rng, (_LAYER_COUNT, CHANNELS)).astype(np.float32) / 4,
        mask_tape=_draw_integers(rng, tape_shape),
        tape=_draw_integers(rng, tape_shape),
    )
    operands = Operands(**{name: getattr(examples, name) for name in operand_names})

    def run_layers(implementation: Callable[..., Array], operands: Operands) -> list[Array]:
        """Each launch reads the output of the one before, as in a stack."""
        if operands.tape is not None:
            operands = operands._replace(tape=jax.new_ref(operands.tape))
        for layer in range(_LAYER_COUNT):
            y = implementation(operands, np.array([layer], np.int32), transpose=transpose)
            operands = operands._replace(x=y)
        if operands.tape is None:
            return [y]
        return [y, jax.freeze(operands.tape)]

    options = backend.get_compiler_options(list(jax.device_put(0).devices()))
    run = jax.jit(run_layers, static_argnums=0, compiler_options=options)
    actual = run(conv.convolve, operands)
    expected = run(reference.convolve, operands)
    return all(map(np.array_equal, actual, expected))


def compare_kernel_gradients(shape: Shape) -> bool:
    """Whether the kernel gives XLA's gradients for two layers, each on a batch of `shape`."""
    rng = np.random.default_rng(0)
    inputs, cotangents = _draw_integers(rng, (2, _LAYER_COUNT * shape[0], *shape[1:], CHANNELS))
    actual = kernel_gradient.compute_kernel_gradients(inputs, cotangents, _LAYER_COUNT)
    expected = reference.compute_kernel_gradients(inputs, cotangents, _LAYER_COUNT)
    return np.array_equal(actual, expected)


@functools.cache
def _verify_once(compare: Callable[..., bool], *arguments: Any) -> None:
    device = backend.find_local_hopper_device()
    if device is None:  # The program is compiled for a GPU that this machine lacks.
        return

    def compare_on_device() -> bool:
        with jax.default_device(device):
            return compare(*arguments)

    with ThreadPoolExecutor(1) as pool:  # Another thread is outside the caller's trace.
        is_equal = pool.submit(compare_on_device).result()
    if not is_equal:
        raise UserError(
            f"The fused convolution differs from XLA's on this {device.device_kind} with JAX "
            f"{jax.__version__}. Set {backend.FUSED_CONV_VARIABLE}=0 to use XLA's."
        )


def _draw_integers(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return rng.integers(-2, 3, shape, np.int8).astype(DTYPE)
