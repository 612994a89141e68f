"""Layers that several networks use."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn


class BlockStack(nn.Sequential):
    """Blocks that differ only in their weights, and can therefore share compiled code."""


def build_block_stack(build_block: Callable[[], nn.Module], block_count: int) -> BlockStack:
    """Returns a stack of `block_count` results of `build_block`."""
    return BlockStack(*(build_block() for _ in range(block_count)))


def build_conv(
    in_channels: int, out_channels: int, kernel_size: int = 3, **options: Any
) -> nn.Conv2d:
    """Returns a convolution whose padding preserves the size."""
    return nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, **options)


def build_sequential(**layers: nn.Module) -> nn.Sequential:
    """Returns a `Sequential` whose layers are named by their keywords."""
    return nn.Sequential(OrderedDict(layers))
