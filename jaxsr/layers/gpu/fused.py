"""The built-in blocks as programs for the fused convolution, `jaxsr.ops.gpu`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxsr._utils.types import PyTree
from jaxsr.layers.activations import LeakyReLU, PReLU, ReLU
from jaxsr.layers.base import Identity
from jaxsr.layers.gpu import patterns
from jaxsr.layers.gpu.attention import FoldedAttention, prepare_attention
from jaxsr.ops.gpu.conv import Operands
from jaxsr.ops.gpu.stack import Call, Convolution, Program, Step, Weights, repeat_steps, run_stack
from jaxsr.ops.gpu.tiles import CHANNELS, DTYPE
from jaxsr.ops.gpu.verified import convolve

_GROWTH = CHANNELS // 2

# Values 2 and 5 hold a dense block's features in pairs; see `_describe_dense_blocks`.
_DENSE_STEPS = (
    Convolution(0, source=0, activated=True),
    Convolution(1, source=1, activated=True),
    Convolution(2, source=2),
    Convolution(3, source=0, residual=3, activated=True),
    Convolution(4, source=4, activated=True),
    Convolution(5, source=5, residual=0),
    Convolution(6, source=2, residual=6),
    Convolution(7, source=0, residual=7),
)


def find_implementation(blocks: Any, x: Array) -> Callable[[Array], Array] | None:
    """Returns a function that applies `blocks` to features such as `x`, if there is one."""
    if x.dtype != DTYPE or x.ndim != 4 or x.shape[-1] != CHANNELS:
        return None
    if patterns.is_activated_conv(blocks) and _has_kernel_width(blocks.conv):
        return partial(run_stack, *_describe_activated_convs(blocks))
    if patterns.is_residual_block(blocks) and _has_kernel_width(blocks.conv1, blocks.conv2):
        return partial(run_stack, *_describe_residual_blocks(blocks, x))
    dense_stack = patterns.match_dense_stack(blocks)
    if dense_stack is not None and _is_published_dense_block(dense_stack.blocks):
        return partial(run_stack, *_describe_dense_blocks(dense_stack))
    return None


def _describe_activated_convs(blocks: Any) -> tuple[Program, Weights]:
    inference = (Convolution(0, source=0, activated=True),)
    training: tuple[Step, ...] = inference
    params = None
    if not _has_constant_slope(blocks.activation):
        training = (Convolution(0, source=0), Call(_apply_module, (1,)))
        params = blocks.activation
    kernels = blocks.conv.kernel[...][:, None]
    slopes = _get_slopes(blocks.activation, len(kernels))[:, None]
    biases = jnp.zeros_like(slopes) if blocks.conv.bias is None else blocks.conv.bias[...][:, None]
    return Program(training, inference), Weights(kernels, biases, slopes, params)


def _describe_residual_blocks(blocks: Any, x: Array) -> tuple[Program, Weights]:
    batch_size, height, width, _ = x.shape
    attention, attend = prepare_attention(blocks.attention, batch_size)
    scale = blocks.residual_scale
    has_attention = type(blocks.attention) is not Identity
    params: dict[str, Any] = {}

    def add_attended(params: PyTree, x: Array, branch: Array) -> Array:
        return x + scale * attend(params["attention"], branch).astype(x.dtype)

    def finish_block(hidden: int) -> tuple[Step, ...]:
        if has_attention:
            return Convolution(1, source=hidden), Call(add_attended, (0, hidden + 1))
        return (Convolution(1, source=hidden, residual=0),)

    activated = Convolution(0, source=0, activated=True)
    inference = (activated, *finish_block(1))
    training = inference
    if has_attention:
        params["attention"] = attention
    if not _has_constant_slope(blocks.activation):
        params["activation"] = blocks.activation
        activate = Call(lambda params, x: params["activation"](x), (1,))
        training = (Convolution(0, source=0), activate, *finish_block(2))
    if batch_size == 1 and patterns.is_squeeze_excitation(blocks.attention):
        params["folded"] = FoldedAttention.from_blocks(blocks, height, width)
        inference = (activated, Call(_apply_folded_attention, (0, 1)))

    conv2_scale = 1.0 if has_attention else scale
    kernels = jnp.stack([blocks.conv1.kernel[...], conv2_scale * blocks.conv2.kernel[...]], 1)
    biases = jnp.stack([blocks.conv1.bias[...], conv2_scale * blocks.conv2.bias[...]], 1)
    slopes = _get_slopes(blocks.activation, len(kernels))[:, None].repeat(2, 1)
    return Program(training, inference), Weights(kernels, biases, slopes, params or None)


def _describe_dense_blocks(stack: patterns.DenseStack) -> tuple[Program, Weights]:
    """Packs five convolutions of growing width into eight of 64 channels, with no concatenation.

    The four 32-channel features are computed in pairs. One layer gives a pair's first feature and a
    partial sum of its second; the next completes the second, and passes the first on unchanged.
    """
    blocks = stack.blocks
    convs = [layer.conv for layer in blocks.layers]
    kernels = [conv.kernel[...] for conv in convs]
    output_kernel = blocks.residual_scale * blocks.output.kernel[...]
    depth = len(output_kernel)

    def get_inputs(kernel: Array, index: int) -> Array:
        """The part of `kernel` that reads x (0), the first pair (1) or the second pair (2)."""
        return kernel[..., index * CHANNELS : (index + 1) * CHANNELS, :]

    def start_pair(first: int, index: int) -> Array:
        return jnp.concatenate([get_inputs(k, index) for k in kernels[first : first + 2]], -1)

    def finish_pair(first: int) -> Array:
        identity = jnp.zeros((1, 3, 3, CHANNELS, CHANNELS)).at[0, 1, 1].set(jnp.eye(CHANNELS))
        from_first = kernels[first + 1][..., -_GROWTH:, :]
        return identity + jnp.pad(from_first, [(0, 0)] * 3 + [(0, _GROWTH), (_GROWTH, 0)])

    zeros = jnp.zeros((depth, _GROWTH))
    ones = jnp.ones((depth, _GROWTH))
    bias = [conv.bias[...] for conv in convs]
    slope = [_get_slopes(layer.activation, depth)[:, :_GROWTH] for layer in blocks.layers]
    output_bias = jnp.split(blocks.residual_scale * blocks.output.bias[...], 2, -1)
    layers = [
        (start_pair(0, 0), bias[:2], [slope[0], ones]),
        (finish_pair(0), [zeros, zeros], [ones, slope[1]]),
        (start_pair(2, 1), [zeros, zeros], [ones, ones]),
        (start_pair(2, 0), bias[2:], [slope[2], ones]),
        (finish_pair(2), [zeros, zeros], [ones, slope[3]]),
        (get_inputs(output_kernel, 2), output_bias, [ones, ones]),
        (get_inputs(output_kernel, 1), [zeros, zeros], [ones, ones]),
        (get_inputs(output_kernel, 0), [zeros, zeros], [ones, ones]),
    ]
    weights = Weights(
        kernels=jnp.stack([kernel for kernel, _, _ in layers], 1),
        biases=jnp.stack([jnp.concatenate(halves, -1) for _, halves, _ in layers], 1),
        slopes=jnp.stack([jnp.concatenate(halves, -1) for _, _, halves in layers], 1),
    )
    group_layer_count = stack.group_size * len(layers)
    weights = jax.tree.map(lambda x: x.reshape(-1, group_layer_count, *x.shape[2:]), weights)
    steps = repeat_steps(_DENSE_STEPS, stack.group_size)
    if stack.group_scale is not None:
        steps += (Call(lambda _, x, y: x + stack.group_scale * y, (0, len(steps))),)
    return Program(steps, steps), weights


def _apply_module(module: Any, x: Array) -> Array:
    return module(x)


def _apply_folded_attention(params: PyTree, x: Array, hidden: Array) -> Array:
    kernel, bias = params["folded"].compute_masked_weights(hidden)
    return convolve(Operands(hidden, kernel[None].astype(DTYPE), bias[None], residual=x), 0)


def _has_kernel_width(*convs: Any) -> bool:
    return all(conv.kernel.shape[-2:] == (CHANNELS, CHANNELS) for conv in convs)


def _is_published_dense_block(blocks: Any) -> bool:
    return all(
        layer.conv.kernel.shape[-1] == _GROWTH and _has_constant_slope(layer.activation)
        for layer in blocks.layers
    )


def _has_constant_slope(activation: Any) -> bool:
    """Whether the slope is fixed, and the sign of the output is that of the input."""
    return type(activation) is ReLU or (type(activation) is LeakyReLU and activation.slope >= 0)


def _get_slopes(activation: Any, depth: int) -> Array:
    """Returns a rectifier's factor on negative values: (depth, C)."""
    if type(activation) is PReLU:
        return jnp.broadcast_to(activation.slope[...], (depth, CHANNELS))
    slope = 0.0 if type(activation) is ReLU else activation.slope
    return jnp.full((depth, CHANNELS), slope, jnp.float32)
