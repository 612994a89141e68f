"""Applies `torch.compile`, by regions where a whole network would take minutes to compile."""

import torch
import torch._inductor.config
from torch import nn

from benchmarks.torch_reference.networks.common import BlockStack
from benchmarks.torch_reference.networks.residual import ResidualNetBase

_MAX_CONVS_TO_COMPILE_WHOLE = 80


def compile_network(
    network: nn.Module, *, as_whole: bool, is_training: bool, on_gpu: bool
) -> nn.Module:
    """Compiles a shallow network as a whole, and a deep one's head, tail and blocks separately.

    Args:
        network: the network, which may be modified in place.
        as_whole: compile it as one graph regardless of its depth.
        is_training: otherwise the weights of a whole network are frozen to constants. Blocks that
            share compiled code cannot be frozen.
        on_gpu: compile the outermost blocks (residual groups or RRDBs), since the overhead per call
            matters most on a GPU. Otherwise the innermost blocks are compiled.

    Returns:
        The compiled network.
    """
    torch._dynamo.config.recompile_limit = 64
    conv_count = sum(isinstance(layer, nn.Conv2d) for layer in network.modules())
    if as_whole or conv_count <= _MAX_CONVS_TO_COMPILE_WHOLE:
        torch._inductor.config.freezing = not is_training
        return torch.compile(network, dynamic=False)
    _compile_blocks(network, outermost=on_gpu)
    if isinstance(network, ResidualNetBase):
        for name in ("apply_head", "apply_tail"):
            setattr(network, name, torch.compile(getattr(network, name), dynamic=False))
    return network


def _compile_blocks(module: nn.Module, outermost: bool) -> None:
    for name, child in list(module.named_children()):
        has_inner_blocks = any(isinstance(layer, BlockStack) for layer in child.modules())
        if isinstance(module, BlockStack) and (outermost or not has_inner_blocks):
            setattr(module, name, torch.compile(child, dynamic=False))
        else:
            _compile_blocks(child, outermost)
