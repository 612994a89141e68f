"""The registry of networks, and the conversion between a network and its config.

A model config is a JSON-compatible mapping of a network's `name` and its constructor arguments.
"""

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
from flax import nnx

from jaxsr._utils.errors import UserError
from jaxsr._utils.registry import Registry
from jaxsr._utils.schema import build_constructor_schema, validate_settings
from jaxsr.layers.registry import LAYERS
from jaxsr.models.generator import Generator
from jaxsr.models.structure import Structure, describe_structure
from jaxsr.models.types import Model

MODELS = Registry("model")
"""The registered networks, by name."""

# The constructor arguments that do not define the architecture, and that a config does not store.
_RUNTIME_ARGUMENTS = ("rngs", "dtype", "remat")

GeneratorClass = TypeVar("GeneratorClass", bound=type[Generator])
ModelT = TypeVar("ModelT", bound=Model)


def register(cls: GeneratorClass) -> GeneratorClass:
    """Registers a network, so that configs and model files can name it. Use it as a decorator.

    The constructor's arguments are then validated against their annotations, and recorded for
    `jaxsr.save`.

    Args:
        cls: a subclass of `Generator` whose constructor takes `rngs` and JSON-compatible arguments.

    Returns:
        `cls`, with its constructor wrapped.
    """
    if not issubclass(cls, Generator):
        raise TypeError(f"{cls.__name__} must subclass jaxsr.models.Generator to be registered.")
    constructor = cls.__init__
    signature = inspect.signature(constructor)

    @functools.wraps(constructor)
    def validate_and_construct(self: Generator, *args: Any, **kwargs: Any) -> None:
        _, *positional_items = signature.bind_partial(self, *args).arguments.items()
        arguments = dict(positional_items) | kwargs
        runtime_arguments = {}
        for name in _RUNTIME_ARGUMENTS:
            if name in arguments:
                runtime_arguments[name] = arguments.pop(name)
        validated = validate_settings(build_constructor_schema(cls, _RUNTIME_ARGUMENTS), arguments)
        constructor(self, **dict(validated), **runtime_arguments)
        if type(self) is cls:  # The constructor of a subclass has other arguments.
            self._arguments_json = validated.model_dump_json()

    cls.__init__ = validate_and_construct  # type: ignore[method-assign]
    return MODELS.register(cls)


def resolve_model_config(name: str, preset: str | None = None, **arguments: Any) -> dict[str, Any]:
    """Validates a model config, and fills in the arguments that it omits.

    Args:
        name: the name of a registered network.
        preset: the name of a preset, which overrides the constructor's defaults.
        **arguments: constructor arguments, which override the preset.

    Returns:
        The config, with the class's `name` and every constructor argument.
    """
    cls = MODELS[name]
    if preset is not None:
        arguments = {**cls.get_preset_config(preset), **arguments}
    validated = validate_settings(
        build_constructor_schema(cls, _RUNTIME_ARGUMENTS), arguments, prefix="model."
    )
    return {"name": cls.__name__, **validated.model_dump(mode="json")}


def build(config: Mapping[str, Any], *, rngs: nnx.Rngs) -> Generator:
    """Builds a registered network.

    Args:
        config: its `name`, optionally a `preset`, and constructor arguments.
        rngs: the random streams for the initial weights.

    Returns:
        A new network.
    """
    arguments = resolve_model_config(**config)
    cls = MODELS[arguments.pop("name")]
    return cls(**arguments, rngs=rngs)


def build_abstract_model(config: Mapping[str, Any]) -> Generator:
    """Builds a registered network without initializing its weights.

    If the network or one of its layers is defined outside jaxsr, the weights are initialized: its
    constructor may read the values of arrays, or create constants that a model file does not store.

    Args:
        config: as for `build`.

    Returns:
        A network with a `jax.ShapeDtypeStruct` in place of each array.
    """
    if has_user_code(config):
        return build(config, rngs=nnx.Rngs(0))
    return nnx.eval_shape(lambda: build(config, rngs=nnx.Rngs(0)))


def get_model_config(model: Model) -> dict[str, Any]:
    """Returns the config from which `build` creates the same architecture.

    Args:
        model: any network.

    Returns:
        Its `name` and constructor arguments. If `model` is not registered, or its layers were
        replaced after construction, the config has only `scale` and a `name` that `build` rejects.
    """
    name = type(model).__name__
    if not hasattr(model, "_arguments_json"):
        if MODELS.find(name):
            name = f"unregistered {name}"
        return {"name": name, "scale": model.scale}
    config = {"name": name, **json.loads(model._arguments_json)}
    if getattr(model, "any_scale", False) and "scale" in config:
        config["scale"] = model.scale
    initial_structure = _describe_initial_structure(type(model).__init__, json.dumps(config))
    if initial_structure is not None and initial_structure != describe_structure(model):
        return {"name": f"edited {name}", "scale": model.scale}
    return config


def clone_with_scale(model: ModelT, scale: int | None) -> ModelT:
    """Changes the scale of a network whose weights work at every scale, such as SRCNN.

    Args:
        model: any network, which is not modified.
        scale: the new upsampling factor.

    Returns:
        A copy with `scale`, or `model` itself if `scale` is None or its scale is fixed.
    """
    if scale is None or not getattr(model, "any_scale", False):
        return model
    clone: Any = nnx.clone(model)
    clone.scale = scale
    return clone


def check_scale(model: Model, requested_scale: int | None) -> None:
    """Checks that a network has the scale that the caller requested.

    Args:
        model: any network.
        requested_scale: the upsampling factor, or None to accept any.

    Raises:
        UserError: if `model.scale` differs from `requested_scale`.
    """
    if requested_scale not in (None, model.scale):
        raise UserError(f"This model enlarges x{model.scale}, not x{requested_scale}.")


def has_user_code(model: Model | Mapping[str, Any]) -> bool:
    """Checks whether a network depends on code that is defined outside jaxsr, Flax and JAX.

    Args:
        model: a network, or a model config.

    Returns:
        For a network, whether it contains such a module or function. For a config, whether it names
        a network or a layer that such code registered.
    """
    if isinstance(model, Mapping):
        definitions = _list_registered_definitions(model)
    else:
        definitions = _list_layer_definitions(model)
    return not all(map(_is_library_code, definitions))


def _list_registered_definitions(config: Mapping[str, Any]) -> list[Any]:
    """Returns the registered classes and functions that the strings in `config` name."""
    names = [value for value in jax.tree.leaves(dict(config)) if isinstance(value, str)]
    entries = []
    for registry in (MODELS, *LAYERS.values()):
        entries += [registry.find(name) for name in names]
    return [entry for entry in entries if entry is not None]


def _list_layer_definitions(model: Any) -> list[Any]:
    """Returns the class of each module in `model`, and each function that a module holds."""
    definitions: list[Any] = []
    for _, layer in nnx.iter_modules(model):
        definitions.append(type(layer))
        for value in vars(layer).values():
            if isinstance(value, functools.partial):
                value = value.func
            if inspect.isroutine(value):
                definitions.append(value)
    return definitions


def _is_library_code(definition: Any) -> bool:
    module_name = getattr(definition, "__module__", None) or ""
    return module_name.split(".")[0] in ("jaxsr", "flax", "jax")


@functools.lru_cache
def _describe_initial_structure(
    constructor: Callable[..., None], config_json: str
) -> Structure | None:
    """Returns the structure of a new network, or None if a layer in its config is unregistered.

    `constructor` is only a cache key, because a notebook may redefine a class under the same name.
    """
    try:
        return describe_structure(build_abstract_model(json.loads(config_json)))
    except UserError:  # Loading the model file reports the unregistered layer.
        return None
