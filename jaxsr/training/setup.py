"""Builds the model, the losses, the discriminator and the train step that a config describes.

Invalid settings raise a `UserError` here, before step 1.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
import pydantic
from flax import nnx

from jaxsr import degrade, losses, models, weights
from jaxsr._utils.errors import UserError, prefix_errors
from jaxsr._utils.schema import Schema, build_constructor_schema, validate_settings
from jaxsr.config.model_config import merge_model_config
from jaxsr.config.schema import Config, FinetuneConfig, LossTerm, ModelConfig, WeightsSource
from jaxsr.training import finetune
from jaxsr.training.objective import GAN_TERM, split_loss_arguments
from jaxsr.training.optimizer import build_optimizer
from jaxsr.training.step import TrainStep

_AUGMENTATION_FIELDS = {"flip", "rotate", "shuffle_channels"}
# Folded into the seed, so that the discriminator's key differs from the generator's and a step's.
_DISCRIMINATOR_KEY_INDEX = 2**32 - 1


class _VGGSources(Schema):
    network: WeightsSource = None


class _LPIPSSources(Schema):
    vgg: WeightsSource = None
    heads: WeightsSource = None


# These losses take a `network`. In a config, the arguments of its loading function replace it.
_SOURCE_SCHEMAS: dict[Any, type[Schema]] = {losses.vgg: _VGGSources, losses.lpips: _LPIPSSources}


class NetworkLoader:
    """Initializes, reads and downloads weights. `jaxsr compile` overrides it to use only shapes."""

    def build_network(self, constructor: Callable[..., Any], key: jax.Array | int) -> Any:
        """Calls `constructor(rngs=...)` with random streams from `key`, a seed or a PRNG key."""
        return constructor(rngs=nnx.Rngs(key))

    def build_generator(self, model_config: Mapping[str, Any], seed: int) -> Any:
        """Returns `models.build(model_config)`, initialized from `seed`."""
        return self.build_network(functools.partial(models.build, model_config), seed)

    def load_generator(self, settings: FinetuneConfig) -> models.Generator | None:
        """Returns the network in `settings.source`, or None if there is no source."""
        return settings.load()

    def transfer_weights(self, source: models.Generator, model: models.Generator) -> None:
        finetune.transfer_weights(source, model)

    def load_discriminator(self, source: str) -> nnx.Module:
        return weights.load_discriminator(source)

    def load_vgg(self, network: str = "vgg19") -> models.VGG:
        return weights.load_vgg(network)

    def load_lpips(self, vgg: str = "vgg16", heads: str | None = None) -> models.LPIPS:
        return weights.load_lpips(vgg, heads)


_DEFAULT_LOADER = NetworkLoader()


def build_model(
    config: Config, user_model: models.Model | None, loader: NetworkLoader = _DEFAULT_LOADER
) -> tuple[models.Generator, Config]:
    """Builds the generator to train, with the weights of `finetune.source` if there is one.

    Args:
        config: gives `model`, `finetune`, `seed`, `precision` and `remat`.
        user_model: a module to copy instead of building the config's model.
        loader: supplies the weights.

    Returns:
        The generator, and a copy of `config` whose `model` has all of the generator's settings.
    """
    source = loader.load_generator(config.finetune)
    if user_model is None:
        model_config = merge_model_config(config.model, source)
        model = loader.build_generator(model_config, config.seed)
    elif isinstance(user_model, nnx.Module) and hasattr(user_model, "scale"):
        model = nnx.clone(user_model)
    else:
        raise UserError("The model must be a Flax NNX module with an integer attribute `scale`.")
    if not nnx.state(model, nnx.Param):
        raise UserError(f"{type(model).__name__} has no parameters to train.")
    if source is not None:
        loader.transfer_weights(source, model)
    _apply_precision(config, model)
    if config.remat:
        model.set_attributes(remat=True, raise_if_not_found=False)
    resolved_model_config = ModelConfig(**models.get_model_config(model))
    return model, config.model_copy(update={"model": resolved_model_config})


def build_train_step(
    config: Config,
    model: models.Generator,
    optimizer: optax.GradientTransformation | None = None,
    *,
    devices: Sequence[jax.Device] | None = None,
    loader: NetworkLoader = _DEFAULT_LOADER,
) -> TrainStep:
    """Builds the train step that `config` describes.

    Args:
        config: from `build_model`.
        model: the generator, from `build_model`.
        optimizer: replaces the config's optimizer for the generator.
        devices: by default all.
        loader: supplies the weights of the losses' networks and of the discriminator.

    Returns:
        A step whose devices and micro-batches divide the config's batch size.
    """
    image_channels = models.get_image_channels(model)
    loss_terms = build_loss_terms(config, image_channels, loader)
    optimizer = optimizer or build_optimizer(config)
    optimizer = finetune.freeze_parameters(optimizer, model, config.finetune.freeze)
    degradation = degrade.build_degradation(config.degradation.model_dump(), model.scale)
    discriminator = None
    if GAN_TERM in loss_terms:
        discriminator = _build_discriminator(config, image_channels, loader)
    augmentation_settings = config.data.model_dump(include=_AUGMENTATION_FIELDS)
    train_step = TrainStep(
        model,
        optimizer,
        degradation=degradation,
        loss=loss_terms,
        discriminator=discriminator,
        discriminator_optimizer=build_optimizer(config, config.discriminator.learning_rate),
        augment=functools.partial(degrade.augment, **augmentation_settings),
        mask=finetune.build_freeze_mask(model, config.finetune.freeze),
        ema=config.ema,
        micro_batches=config.micro_batches,
        seed=config.seed,
        devices=devices,
    )
    train_step.check_batch_size(config.data.batch_size)
    return train_step


def build_loss_terms(
    config: Config, image_channels: int, loader: NetworkLoader = _DEFAULT_LOADER
) -> dict[str, dict[str, Any]]:
    """Builds the `loss` argument of `TrainStep`. All terms are validated before any download.

    Args:
        config: gives `loss`, `precision` and the shape of a batch.
        image_channels: the generator's channel count.
        loader: supplies the networks of the perceptual losses.

    Returns:
        The settings of each term whose weight is positive, by name.
    """
    terms = {}
    for name, term in config.loss.items():
        if not term.weight:
            continue
        loss = losses.LOSSES[name]
        schema = _build_loss_schema(loss)
        validated_term = validate_settings(schema, term.model_dump(), prefix=f"loss.{name}.")
        terms[GAN_TERM if loss is losses.gan else name] = dict(validated_term)
    if not terms:
        raise UserError("No loss has a weight above zero. Set one, as in 'loss: {l1: 1}'.")

    for name, settings in terms.items():
        loss = losses.LOSSES[name]
        with prefix_errors(f"loss.{name}"):
            if loss in _SOURCE_SCHEMAS:
                sources = {key: settings.pop(key) for key in _SOURCE_SCHEMAS[loss].model_fields}
                settings["network"] = _load_loss_network(loss, sources, loader)
                _apply_precision(config, settings["network"])
            if name != GAN_TERM:
                _check_loss_term(loss, settings, _get_abstract_targets(config, image_channels))
    return terms


def _build_loss_schema(loss: Callable[..., Any]) -> type[Schema]:
    """Returns the schema of a term: `weight`, `sharpen`, weight sources and `loss`'s arguments."""
    supplied_names = list(inspect.signature(loss).parameters)[:2]  # `sr` and `hr`.
    if loss in _SOURCE_SCHEMAS or loss is losses.gan:
        supplied_names.append("network")
    constructor_class = type(loss.__name__, (), {"__init__": loss})
    base_schemas: list[type[Schema]] = [LossTerm]
    if loss in _SOURCE_SCHEMAS:
        base_schemas.append(_SOURCE_SCHEMAS[loss])
    base_schemas.append(build_constructor_schema(constructor_class, tuple(supplied_names)))
    return pydantic.create_model(loss.__name__, __base__=tuple(base_schemas))


def _load_loss_network(
    loss: Callable[..., Any], sources: dict[str, Any], loader: NetworkLoader
) -> nnx.Module:
    """Loads the network of the VGG or the LPIPS loss. An unset source takes its default."""
    sources = {name: source for name, source in sources.items() if source}
    if loss is losses.vgg:
        return loader.load_vgg(**sources)
    return loader.load_lpips(**sources)


def _check_loss_term(
    loss: Callable[..., Any], settings: dict[str, Any], targets: jax.ShapeDtypeStruct
) -> None:
    """Traces a term, so that an unknown layer name or too small a patch raises before step 1."""
    arguments = {key: value for key, value in settings.items() if key not in LossTerm.model_fields}
    constants, networks = split_loss_arguments(arguments)

    def compute_loss(hr: jax.Array, networks: dict[str, nnx.Module]) -> Any:
        return loss(hr, hr, **constants, **networks)

    result = jax.eval_shape(compute_loss, targets, networks)
    if result.shape:
        raise UserError(f"A loss must return a scalar, not an array of shape {result.shape}.")


def _build_discriminator(config: Config, image_channels: int, loader: NetworkLoader) -> nnx.Module:
    """Loads `discriminator.source`, or else initializes a discriminator that fits the patches."""
    source = config.discriminator.source
    arguments = config.discriminator.model_extra or {}
    if source is None:
        discriminator = _initialize_discriminator(config, image_channels, loader)
    elif arguments:
        names = ", ".join(f"discriminator.{name}" for name in arguments)
        raise UserError(f"The file in discriminator.source decides the network; leave out {names}.")
    else:
        discriminator = loader.load_discriminator(source)
    _apply_precision(config, discriminator)
    targets = _get_abstract_targets(config, image_channels)
    with prefix_errors("The patches and the discriminator do not fit"):
        jax.eval_shape(lambda network, hr: nnx.clone(network)(hr), discriminator, targets)
    return discriminator


def _initialize_discriminator(
    config: Config, image_channels: int, loader: NetworkLoader
) -> nnx.Module:
    discriminator_class = models.DISCRIMINATORS[config.discriminator.name]
    schema = build_constructor_schema(discriminator_class, ("rngs", "dtype"))
    shape_arguments = {"image_channels": image_channels, "input_size": config.data.patch_size}
    arguments = {key: value for key, value in shape_arguments.items() if key in schema.model_fields}
    arguments |= config.discriminator.model_extra or {}
    validated_arguments = dict(validate_settings(schema, arguments, prefix="discriminator."))
    key = jax.random.fold_in(jax.random.key(config.seed), _DISCRIMINATOR_KEY_INDEX)
    return loader.build_network(functools.partial(discriminator_class, **validated_arguments), key)


def _apply_precision(config: Config, network: nnx.Module) -> None:
    if config.precision == "bfloat16":
        models.set_compute_dtype(network, jnp.bfloat16)


def _get_abstract_targets(config: Config, image_channels: int) -> jax.ShapeDtypeStruct:
    size = config.data.patch_size
    return jax.ShapeDtypeStruct((config.data.batch_size, size, size, image_channels), jnp.float32)
