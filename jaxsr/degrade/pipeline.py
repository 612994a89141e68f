"""Composes stages into a degradation."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import NonNegativeInt, PositiveInt

from jaxsr._utils.errors import UserError
from jaxsr.degrade.degradation import compute_lr_size, register
from jaxsr.degrade.padded_image import PaddedImage
from jaxsr.degrade.per_sample import map_per_sample, use_operand_backend
from jaxsr.degrade.settings import ValidatedDataclass
from jaxsr.degrade.stage import Chain, StageLike
from jaxsr.ops import from_float, to_float


@register
@dataclass(frozen=True)
class Pipeline(ValidatedDataclass):
    """A degradation that applies stages in order. It compiles once, even with random resizes.

    >>> from jaxsr.degrade import JPEG, Blur, Resize
    >>> pipeline = Pipeline(2, [Blur(sigma=(0.5, 2)), Resize(of="input"), JPEG(quality=50)])
    >>> lr, hr = pipeline(jax.random.key(0), jnp.zeros((2, 32, 48, 3)))
    >>> lr.shape
    (2, 16, 24, 3)

    Attributes:
        scale: the ratio of the target's size to the input's.
        stages: each a `Stage`, a function of a key and a batch, or a mapping such as
            `{"name": "JPEG", "quality": 50}`. They must end at the size of the network's input.
        target: stages that run first and whose output is also the target, such as sharpening.
        margin: see `Degradation.margin`.
        round: whether to clip the inputs and round them to 8-bit values.
    """

    scale: PositiveInt
    stages: tuple[StageLike, ...]
    target: tuple[StageLike, ...] = ()
    margin: NonNegativeInt = 8
    round: bool = True

    def __call__(self, key: Array, hr: Array) -> tuple[Array, Array]:
        """Returns `(lr, hr)` as `Degradation` specifies."""
        with use_operand_backend(key, hr):
            return _degrade_batch(self, key, hr)


@partial(jax.jit, static_argnums=0)
def _degrade_batch(pipeline: Pipeline, key: Array, hr: Array) -> tuple[Array, Array]:
    def degrade_sample(sample_key: Array, pixels: Array) -> tuple[Array, Array | None]:
        target_key, input_key = jax.random.split(sample_key)
        source = PaddedImage(pixels, None, compute_lr_size(hr, pipeline.scale))
        target = Chain(pipeline.target).apply(target_key, source)
        if not target.has_static_size(source.buffer_shape):
            raise UserError("The stages in `target` must keep the size of the image.")
        degraded = Chain(pipeline.stages).apply(input_key, target)
        if not degraded.has_static_size(degraded.lr_size):
            raise UserError(
                f"The stages do not end at 1/{pipeline.scale} of the target's size. "
                "Make the last resize Shrink, or {name: Resize, of: input}."
            )
        if not pipeline.target:
            return degraded.pixels, None
        return degraded.pixels, target.pixels

    lr, modified_hr = map_per_sample(degrade_sample, key, hr)
    if pipeline.round:
        lr = to_float(from_float(lr, jnp.uint8))
    if modified_hr is None:
        return lr, to_float(hr)
    return lr, modified_hr
