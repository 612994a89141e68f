"""Stacks rearranged for XLA's own convolutions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsr._utils.types import PyTree
from jaxsr.layers.base import Identity
from jaxsr.layers.gpu import patterns
from jaxsr.layers.gpu.attention import FoldedAttention, prepare_attention
from jaxsr.layers.gpu.patterns import DenseStack
from jaxsr.ops import conv2d
from jaxsr.ops.unrolling import unrolled_scan, unstack_tree


def find_implementation(blocks: Any, x: Array) -> Callable[[Array], Array] | None:
    """Returns a function that applies `blocks` to features such as `x`, if there is one."""
    dense_stack = patterns.match_dense_stack(blocks)
    if dense_stack is not None:
        return partial(_run_dense_blocks, dense_stack)
    if not patterns.is_residual_block(blocks):
        return None
    if patterns.is_squeeze_excitation(blocks.attention) and len(x) == 1:
        return partial(_run_folded_attention_blocks, blocks)
    return partial(_run_residual_blocks, blocks)


def _run_residual_blocks(blocks: Any, x: Array) -> Array:
    attention, attend = prepare_attention(blocks.attention, len(x))

    def run_block(x: Array, weights: PyTree) -> tuple[Array, None]:
        kernels, biases, activation, attention = weights
        hidden = activation(conv2d(x, kernels[0]) + biases[0])
        branch = attend(attention, conv2d(hidden, kernels[1]) + biases[1])
        y = x + blocks.residual_scale * branch.astype(x.dtype)
        if type(attention) is not Identity:
            y = lax.optimization_barrier(y)  # Else XLA repeats the sums of earlier blocks.
        return y, None

    convs = (blocks.conv1, blocks.conv2)
    kernels = [conv.kernel[...] for conv in convs]
    biases = [_broadcast_to_rows(conv.bias[...], x) for conv in convs]
    weights = (kernels, biases, blocks.activation, attention)
    return unrolled_scan(run_block, x, weights, len(kernels[0]))[0]


def _run_folded_attention_blocks(blocks: Any, x: Array) -> Array:
    def run_block(x: Array, weights: PyTree) -> tuple[Array, None]:
        conv1, activation, attention = weights
        hidden = activation(conv1(x))
        return x + conv2d(hidden, *attention.compute_masked_weights(hidden)), None

    attention = FoldedAttention.from_blocks(blocks, *x.shape[1:3])
    weights = (blocks.conv1, blocks.activation, attention)
    return unrolled_scan(run_block, x, weights, len(attention.kernel))[0]


def _run_dense_blocks(stack: DenseStack, x: Array) -> Array:
    """Convolves the input, and then each pair of features, once for all the layers that read it.

    So the growing list of features is never concatenated. Pairs, rather than single features,
    halve the partial sums that are stored.
    """
    blocks = stack.blocks
    convs = [layer.conv for layer in blocks.layers]
    kernels = [conv.kernel[...] for conv in convs]
    kernels.append(blocks.residual_scale * blocks.output.kernel[...])
    biases = [conv.bias[...] for conv in convs]
    biases.append(blocks.residual_scale * blocks.output.bias[...])
    channels = x.shape[-1]
    growth = kernels[0].shape[-1]

    def join_kernels(readers: list[Array], start: int, count: int) -> Array:
        return jnp.concatenate([kernel[..., start : start + count, :] for kernel in readers], -1)

    joined_kernels = [join_kernels(kernels, 0, channels)]
    for first in (0, 2):
        start = channels + first * growth
        joined_kernels.append(join_kernels([kernels[first + 1]], start, growth))
        joined_kernels.append(join_kernels(kernels[first + 2 :], start, 2 * growth))

    @jax.jit
    def run_block(x: Array, kernels: list[Array], biases: list[Array], activations: Any) -> Array:
        sums = [*biases[:-1], biases[-1] + x]

        def add_terms(features: Array, kernel: Array, readers: range) -> None:
            boundaries = [growth * index for index in range(1, len(readers))]
            terms = jnp.split(conv2d(features, kernel), boundaries, -1)
            for reader, term in zip(readers, terms, strict=True):
                sums[reader] += term

        add_terms(x, kernels[0], range(len(sums)))
        for first in (0, 2):
            first_feature = activations[first](sums[first])
            # If cuDNN added the other terms, they would need a launch of their own.
            last_term = lax.optimization_barrier(conv2d(first_feature, kernels[first + 1]))
            second_feature = activations[first + 1](sums[first + 1] + last_term)
            pair = jnp.concatenate([first_feature, second_feature], -1)
            add_terms(pair, kernels[first + 2], range(first + 2, len(sums)))
        return sums[-1]

    row_biases = [_broadcast_to_rows(bias, x) for bias in biases]
    activations = [layer.activation for layer in blocks.layers]
    weights = unstack_tree((joined_kernels, row_biases, activations), len(kernels[0]))
    for start in range(0, len(weights), stack.group_size):
        y = x
        for block_weights in weights[start : start + stack.group_size]:
            y = run_block(y, *block_weights)
        x = y if stack.group_scale is None else x + stack.group_scale * y
    return x


def _broadcast_to_rows(biases: Array, x: Array) -> Array:
    """From (depth, C) to (depth, N, H, 1, C), so that one launch finishes all their gradients."""
    depth, channels = biases.shape
    shape = (depth, *x.shape[:2], 1, channels)
    return jnp.broadcast_to(biases.astype(x.dtype)[:, None, None, None], shape)
