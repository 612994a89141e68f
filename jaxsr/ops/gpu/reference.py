"""What the kernels compute, as plain XLA operations with the kernels' signatures.

They use matrix products, since cuDNN may choose an algorithm that is not exact on integers.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsr.ops import xla_conv
from jaxsr.ops.gpu.conv import Operands
from jaxsr.ops.gpu.tiles import CHANNELS


def convolve(operands: Operands, layer: Array, *, transpose: bool = False) -> Array:
    """Equals `hopper.conv.convolve`."""
    x = operands.x
    index = layer[0]
    kernel = operands.kernels[index].astype(jnp.float32)
    if transpose:
        kernel = xla_conv.transpose_kernel(kernel)
    y = _convolve_taps(x.astype(jnp.float32), kernel)
    if operands.biases is not None:
        y += operands.biases[index][None, None, None]
    if operands.residual is not None:
        y += operands.residual.astype(jnp.float32)
    if operands.slopes is not None:
        sign = y
        if operands.mask_tape is not None:
            sign = lax.dynamic_slice_in_dim(operands.mask_tape, index * len(x), len(x))
        y = jnp.where(sign > 0, y, y * operands.slopes[index][None, None, None])
    if operands.tape is not None:
        operands.tape[...] = lax.dynamic_update_slice_in_dim(
            operands.tape[...], x, index * len(x), 0
        )
    return y.astype(x.dtype)


def compute_kernel_gradients(inputs: Array, cotangents: Array, layer_count: int) -> Array:
    """Equals `hopper.kernel_gradient.compute_kernel_gradients`."""
    shape = (layer_count, -1, CHANNELS)
    cotangents = cotangents.astype(jnp.float32).reshape(shape)
    windows = [window.reshape(shape) for window in _get_windows(inputs.astype(jnp.float32))]
    taps = [jnp.einsum("lpi,lpo->lio", window, cotangents) for window in windows]
    return jnp.stack(taps, 1).reshape(layer_count, 3, 3, CHANNELS, CHANNELS)


def _convolve_taps(x: Array, kernel: Array) -> Array:
    taps = kernel.reshape(9, CHANNELS, CHANNELS)
    return jnp.einsum("tnhwi,tio->nhwo", jnp.stack(_get_windows(x)), taps)


def _get_windows(x: Array) -> list[Array]:
    """Returns the nine shifted copies of `x` that the taps of a padded 3x3 kernel read."""
    _, height, width, _ = x.shape
    padded = xla_conv.pad(x, ((1, 1), (1, 1)))
    return [padded[:, top : top + height, left : left + width] for top, left in np.ndindex(3, 3)]
