"""The channel attention residual network of Shi, Du and Mei, 2020."""

from typing import Any, ClassVar

from flax import nnx
from pydantic import PositiveInt

from jaxsr._utils.errors import UserError
from jaxsr.layers import CAB, LayerSpec
from jaxsr.layers.can import Gate, Pooling
from jaxsr.models.rcan import RCAN
from jaxsr.models.registry import register


@register
class CAN(RCAN):
    """A smaller `RCAN` whose attention pools by cosine similarity and gates by back-projection.

    Args:
        scale: the upsampling factor: 1, 2, 3, 4 or 8.
        groups: the number of residual groups.
        blocks: the number of blocks in each group.
        attention: the attention layer of each block. The paper's baseline uses None.
        pooling: "cosine", or for the paper's ablations "cosine_unnormalized" or "average".
        gate: "back_projection", or for the paper's ablations "plain".
        attention_residual: whether to add 1 to the attention mask.
        rngs: the random streams for the initial weights.
        **kwargs: the other arguments of `RCAN`. The back-projection gate needs `channels` to be
            the square of a multiple of 4.
    """

    presets: ClassVar = {"can": {}, "can-s": {"groups": 3, "blocks": 6}}
    block_type = CAB

    def __init__(
        self,
        scale: PositiveInt = 4,
        *,
        groups: PositiveInt = 6,
        blocks: PositiveInt = 12,
        attention: LayerSpec = "can",
        pooling: Pooling = "cosine",
        gate: Gate = "back_projection",
        attention_residual: bool = True,
        rngs: nnx.Rngs,
        **kwargs: Any,
    ) -> None:
        if attention == "can":
            attention = {
                "name": "can",
                "pooling": pooling,
                "gate": gate,
                "residual": attention_residual,
            }
        elif pooling != "cosine" or gate != "back_projection" or not attention_residual:
            raise UserError(
                "`pooling`, `gate` and `attention_residual` apply only to attention='can'."
            )
        super().__init__(
            scale, groups=groups, blocks=blocks, attention=attention, rngs=rngs, **kwargs
        )
