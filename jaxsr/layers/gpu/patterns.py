"""Recognising the blocks that have implementations of their own."""

from typing import Any, NamedTuple

import jax
from flax import nnx
from jax import lax

from jaxsr.layers.activated_conv import ActivatedConv
from jaxsr.layers.activations import LeakyReLU, PReLU, ReLU
from jaxsr.layers.attention import Bottleneck, ChannelAttention
from jaxsr.layers.base import Identity
from jaxsr.layers.conv import Conv
from jaxsr.layers.dense import RRDB, DenseBlock
from jaxsr.layers.residual import ResidualBlock
from jaxsr.layers.stack import Stack


class DenseStack(NamedTuple):
    """Dense blocks in groups, which may have a skip around them as an RRDB has.

    Attributes:
        blocks: all dense blocks, along one leading axis.
        group_size: the number of blocks in a group.
        group_scale: the factor on a group's output before its input is added; None for no skip.
    """

    blocks: Any
    group_size: int = 1
    group_scale: float | None = None


def runs_as(module: Any, cls: type) -> bool:
    """Whether `module` is a `cls`, or of a subclass that keeps its `__call__`."""
    return isinstance(module, cls) and type(module).__call__ is cls.__call__


def is_conv(conv: Any, kernel_size: int = 3) -> bool:
    """Whether `conv` is a dense convolution of `kernel_size` that keeps the image's size."""
    return (
        type(conv) is Conv
        and conv.kernel.shape[-4:-2] == (kernel_size, kernel_size)
        and conv.stride == 1
        and conv.padding in (None, kernel_size // 2)
        and not conv.depthwise
    )


def is_rectifier(activation: Any) -> bool:
    """Whether `activation` multiplies negative values by a slope, and keeps the others."""
    if type(activation) is LeakyReLU:
        return is_constant(activation.slope)
    return type(activation) in (ReLU, PReLU)


def is_constant(value: Any) -> bool:
    """Whether `value` is a Python number, which is the same for all blocks and has no dtype."""
    return type(value) in (int, float)


def is_activated_conv(layer: Any) -> bool:
    """Whether `layer` is a 3x3 convolution and a rectifier, with no norm."""
    return (
        runs_as(layer, ActivatedConv)
        and is_conv(layer.conv)
        and type(layer.norm) is Identity
        and is_rectifier(layer.activation)
    )


def is_residual_block(block: Any) -> bool:
    """Whether `block` is two 3x3 convolutions around a rectifier, with any attention."""
    return (
        runs_as(block, ResidualBlock)
        and all(is_conv(conv) and conv.bias is not None for conv in (block.conv1, block.conv2))
        and all(type(norm) is Identity for norm in (block.norm1, block.norm2))
        and is_rectifier(block.activation)
        and isinstance(block.attention, nnx.Module)
        and is_constant(block.residual_scale)
    )


def is_squeeze_excitation(attention: Any) -> bool:
    """Whether `attention` is RCAN's, whose mask depends only on the channel means."""
    return (
        type(attention) is ChannelAttention
        and type(attention.gate) is Bottleneck
        and all(
            is_conv(conv, 1) and conv.bias is not None
            for conv in (attention.gate.squeeze, attention.gate.excite)
        )
    )


def is_dense_block(block: Any) -> bool:
    """Whether `block` is ESRGAN's dense block, with no norm and no attention."""
    return (
        runs_as(block, DenseBlock)
        and len(block.layers) == 4
        and all(is_activated_conv(layer) and layer.conv.bias is not None for layer in block.layers)
        and len({layer.conv.kernel.shape[-1] for layer in block.layers}) == 1
        and is_constant(block.residual_scale)
        and is_conv(block.output)
        and block.output.bias is not None
        and type(block.attention) is Identity
    )


def match_dense_stack(blocks: Any) -> DenseStack | None:
    """Returns the dense blocks of a stack of `DenseBlock`s or of `RRDB`s, or else None."""
    if is_dense_block(blocks):
        return DenseStack(blocks)
    if not (runs_as(blocks, RRDB) and type(blocks.body) is Stack):
        return None
    if not is_constant(blocks.residual_scale):
        return None
    if blocks.body.remat or not is_dense_block(blocks.body.blocks):
        return None
    merged = jax.tree.map(lambda weights: lax.collapse(weights, 0, 2), blocks.body.blocks)
    return DenseStack(merged, len(blocks.body), blocks.residual_scale)
