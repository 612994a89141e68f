"""Proposes a training config for a parameter or compute budget.

The design prefers depth to width, upsamples last by pixel shuffle with ICNR, adds the bicubic
enlargement to the output, uses ECA attention except on phones, and has the Charbonnier loss.
"""

import math
from typing import Any

from jaxsr import models
from jaxsr._utils.errors import UserError

_CHANNEL_COUNTS = (4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_MAX_BLOCK_COUNT = 64
# A wider network needs one block for every two channels, up to the depth of EDSR.
_MAX_REQUIRED_BLOCK_COUNT = 32
# Up to this budget, the target is assumed to be an NPU, where pooling is slow.
_MAX_MOBILE_GFLOPS = 1.0
_LR_PATCH_SIZE = 48


def propose_config(
    scale: int,
    size: tuple[int, int],
    *,
    max_parameters: float | None = None,
    max_gflops: float | None = None,
) -> dict[str, Any]:
    """Returns a config for the widest sufficiently deep `SRBaseline` within both budgets.

    Args:
        scale: the upscaling factor.
        size: the (height, width) of the input that `max_gflops` refers to.
        max_parameters: the largest parameter count, or None for no limit.
        max_gflops: the largest cost of a forward pass, or None for no limit.

    Returns:
        A mapping that `load_config` accepts.
    """
    budgets = (max_parameters or math.inf, (max_gflops or math.inf) * 1e9)
    attention: str | None = "eca"
    if max_gflops and max_gflops <= _MAX_MOBILE_GFLOPS:
        attention = None
    base_config = {"name": "SRBaseline", "scale": scale, "attention": attention, "skip": "bicubic"}

    def compute_costs(channels: int, blocks: int) -> tuple[int, int]:
        model = models.build_abstract_model(base_config | {"channels": channels, "blocks": blocks})
        return models.count_parameters(model), models.count_flops(model, *size)

    model_config = None
    for channels in _CHANNEL_COUNTS:
        one_block_costs = compute_costs(channels, 1)
        blocks = _find_max_block_count(budgets, one_block_costs, compute_costs(channels, 2))
        if model_config is None and blocks < 1:
            parameter_count, flop_count = one_block_costs
            raise UserError(
                f"Nothing fits: the smallest design has {parameter_count:,} parameters and takes "
                f"{flop_count / 1e9:.3g} GFLOPs for {size[1]}x{size[0]} pixels."
            )
        if model_config is not None and blocks < min(channels // 2, _MAX_REQUIRED_BLOCK_COUNT):
            break
        model_config = base_config | {"channels": channels, "blocks": blocks}
    return {
        "extends": "srbaseline_x4",
        "model": model_config,
        "data": {"patch_size": _LR_PATCH_SIZE * scale},
    }


def _find_max_block_count(
    budgets: tuple[float, float], one_block_costs: tuple[int, int], two_block_costs: tuple[int, int]
) -> int:
    """Extrapolates the (parameters, FLOPs) costs, which are linear in the number of blocks."""
    block_count: float = _MAX_BLOCK_COUNT
    for budget, first, second in zip(budgets, one_block_costs, two_block_costs, strict=True):
        cost_per_block = second - first
        block_count = min(block_count, 1 + (budget - first) / cost_per_block)
    return math.floor(block_count)
