"""The base class of stages, and the stages that combine other stages."""

import abc
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import jax
from jax import Array, lax
from pydantic import NonNegativeFloat, PlainValidator

from jaxsr._utils.errors import UserError
from jaxsr._utils.registry import Registry
from jaxsr.degrade.distributions import sample_index
from jaxsr.degrade.padded_image import PaddedImage, crop_or_pad
from jaxsr.degrade.per_sample import map_per_sample, use_operand_backend
from jaxsr.degrade.settings import Probability, ValidatedDataclass, validate_arguments

STAGES = Registry("stage")

register_stage = STAGES.register
"""A class decorator that lets a config's `Pipeline` name a `Stage` of your own."""


@dataclass(frozen=True)
class Stage(ValidatedDataclass, abc.ABC):
    """One step of a degradation. Its random settings are sampled independently for each image.

    A subclass is a frozen dataclass that implements `apply`.
    """

    @abc.abstractmethod
    def apply(self, key: Array, image: PaddedImage) -> PaddedImage:
        """Degrades one image. On an accelerator, it is traced under `vmap`.

        Args:
            key: the PRNG key of this image.
            image: the output of the previous stage.

        Returns:
            The degraded image, usually from `image.map_pixels`.
        """

    def __call__(self, key: Array, batch: Array) -> Array:
        """Applies this stage alone to a batch.

        Args:
            key: the PRNG key.
            batch: (N, H, W, 1) or (N, H, W, 3) uint8, uint16 or floats in [0, 1].

        Returns:
            The degraded floats, with the shape of `batch` unless this stage resizes.
        """
        with use_operand_backend(key, batch):
            return _apply_to_batch(self, key, batch)


def build_stage(spec: Any) -> Stage:
    """Converts a specification to a `Stage`.

    Args:
        spec: a `Stage`, a registered name, a mapping of `name` and constructor arguments, a
            function of a key and a batch, or a list of those to apply in order.

    Returns:
        The stage.
    """
    if isinstance(spec, Stage):
        return spec
    if isinstance(spec, list | tuple):
        return Chain(tuple(map(build_stage, spec)))
    if callable(spec):
        return _FunctionStage(spec)
    if isinstance(spec, str):
        spec = {"name": spec}
    if not isinstance(spec, Mapping) or not isinstance(spec.get("name"), str):
        raise UserError(f"A stage is written as {{name: JPEG, quality: 50}}, not {spec!r}.")
    arguments = dict(spec)
    cls = STAGES[arguments.pop("name")]
    return cls(**validate_arguments(cls, arguments))


StageLike = Annotated[Any, PlainValidator(build_stage)]


@dataclass(frozen=True)
class Chain(Stage):
    """Applies `stages` in order. A list that is given as a stage is converted to this."""

    stages: tuple[StageLike, ...]

    def apply(self, key: Array, image: PaddedImage) -> PaddedImage:
        for index, stage in enumerate(self.stages):
            image = _apply_to_image(stage, jax.random.fold_in(key, index), image)
        return image


@register_stage
@dataclass(frozen=True)
class OneOf(Stage):
    """Applies one randomly selected stage to each sample.

    Attributes:
        options: the stages to select from.
        weights: the relative probability of each option. By default they are equal.
    """

    options: tuple[StageLike, ...]
    weights: tuple[NonNegativeFloat, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        weights = self._get_weights()
        if len(weights) != len(self.options) or not sum(weights):
            raise UserError(
                f"OneOf needs `options`, and one weight for each, not all zero. It has "
                f"{len(self.options)} option(s) and `weights`={self.weights}."
            )

    def apply(self, key: Array, image: PaddedImage) -> PaddedImage:
        selection_key, option_key = jax.random.split(key)
        weights = self._get_weights()
        options = list(itertools.compress(self.options, weights))
        nonzero_weights = tuple(weight for weight in weights if weight)

        # The branches of `lax.switch` must return one shape, so all use the largest buffer.
        outputs = [_apply_to_image.eval_shape(option, option_key, image) for option in options]
        max_height = max(output.buffer_shape[0] for output in outputs)
        max_width = max(output.buffer_shape[1] for output in outputs)
        buffer_shape = (max_height, max_width)
        is_size_static = all(output.has_static_size(buffer_shape) for output in outputs)

        def apply_option(option: Stage) -> PaddedImage:
            output = _apply_to_image(option, option_key, image)
            if is_size_static:
                return output
            pixels = crop_or_pad(output.pixels, buffer_shape)
            return PaddedImage(pixels, output.size, output.lr_size)

        branches = [partial(apply_option, option) for option in options]
        return lax.switch(sample_index(selection_key, nonzero_weights), branches)

    def _get_weights(self) -> tuple[float, ...]:
        if self.weights is None:
            return (1.0,) * len(self.options)
        return self.weights


@register_stage
@dataclass(frozen=True)
class Sometimes(Stage):
    """Applies a stage to a random subset of the samples.

    Attributes:
        probability: the probability that a sample is degraded.
        stage: the stage to apply.
    """

    probability: Probability
    stage: StageLike

    def apply(self, key: Array, image: PaddedImage) -> PaddedImage:
        identity = Chain(())
        weights = (self.probability, 1 - self.probability)
        return OneOf((self.stage, identity), weights).apply(key, image)


@dataclass(frozen=True)
class _FunctionStage(Stage):
    """Wraps a function of a key and a batch. After a random resize, the batch is mirror-padded."""

    function: Callable[[Array, Array], Array]

    def apply(self, key: Array, image: PaddedImage) -> PaddedImage:
        pixels = image.extend_edges(image.buffer_shape, "mirror")
        batch = pixels.transpose(1, 2, 0)[None]
        output = self.function(key, batch)
        if image.dynamic_size is not None and output.shape != batch.shape:
            raise UserError(
                "After a random resize, a function must keep the shape of its batch, "
                f"but it maps {batch.shape} to {output.shape}."
            )
        return replace(image, pixels=output[0].transpose(2, 0, 1))


@partial(jax.jit, static_argnums=0)  # So that each stage is traced once, however deeply nested.
def _apply_to_image(stage: Stage, key: Array, image: PaddedImage) -> PaddedImage:
    return stage.apply(key, image)


@partial(jax.jit, static_argnums=0)
def _apply_to_batch(stage: Stage, key: Array, batch: Array) -> Array:
    def apply_to_sample(sample_key: Array, pixels: Array) -> Array:
        _, height, width = pixels.shape
        output = stage.apply(sample_key, PaddedImage(pixels, None, (height, width)))
        if output.dynamic_size is not None:
            raise UserError(
                "Samples of random sizes cannot form a batch. Resize them in a Pipeline."
            )
        return output.pixels

    return map_per_sample(apply_to_sample, key, batch)
