"""The bicubic baseline."""

from flax import nnx
from jax import Array
from pydantic import PositiveInt

from jaxsr.models.generator import Generator
from jaxsr.models.registry import register
from jaxsr.ops import enlarge


@register
class Bicubic(Generator):
    """MATLAB's bicubic upsampling, as a network without weights.

    Args:
        scale: the upsampling factor.
        rngs: unused.
    """

    any_scale = True
    receptive_radius = 2

    def __init__(self, scale: PositiveInt = 4, *, rngs: nnx.Rngs | None = None) -> None:
        super().__init__(scale)

    def forward(self, lr: Array) -> Array:
        return enlarge(lr, self.scale, "bicubic")
