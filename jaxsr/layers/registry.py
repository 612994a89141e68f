"""The registry of interchangeable layers, and building a layer from its name or its class."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, Literal, get_args

from flax import nnx
from pydantic import PlainSerializer

from jaxsr._utils.errors import UserError
from jaxsr._utils.registry import Entry, Registry
from jaxsr._utils.schema import build_constructor_schema, validate_settings
from jaxsr.layers.base import Identity
from jaxsr.layers.types import Layer

LayerCategory = Literal["activation", "attention", "block", "norm", "upsampler"]

LAYERS = {category: Registry(category) for category in get_args(LayerCategory)}
"""The registered layers, by category and then by name."""

_OPTIONAL_CATEGORIES = ("activation", "attention", "norm")


def _serialize_spec(spec: Any) -> Any:
    """Returns `spec` as a model file stores it, with each class or function replaced by a name."""
    if isinstance(spec, partial):
        spec = _convert_partial_to_dict(spec)
    if isinstance(spec, Mapping):
        return {key: _serialize_spec(value) for key, value in spec.items()}
    if callable(spec):
        return _get_registered_name(spec)
    return spec


LayerSpec = Annotated[Any, PlainSerializer(_serialize_spec)]
"""Specifies a layer: a registered name, `{"name": name, **arguments}`, a class, a
`functools.partial` of a class, a function of the features, or None for no layer."""


def register(category: LayerCategory, *names: str) -> Callable[[Entry], Entry]:
    """Returns a decorator that lets networks, configs and model files refer to a layer by name.

    A class is built as `cls(channels, rngs=rngs)`, or for an upsampler as `cls(channels, factor,
    rngs=rngs)`, without the arguments that its constructor does not take. A function is applied to
    the features directly.

    Args:
        category: "activation", "attention", "block", "norm" or "upsampler".
        *names: the names to register. The default is the name of the class or function.

    Returns:
        A decorator that returns its argument unchanged.
    """

    def add_entry(entry: Entry) -> Entry:
        for name in names or [entry.__name__]:
            LAYERS[category].register(entry, name)
        return entry

    return add_entry


def build_layer(category: LayerCategory, spec: LayerSpec, *sizes: int, rngs: nnx.Rngs) -> Layer:
    """Builds a layer with its own weights.

    Args:
        category: the registry in which to look up a name.
        spec: the layer to build; see `LayerSpec`.
        *sizes: the number of channels, followed by the factor for an upsampler.
        rngs: the random streams for the initial weights.

    Returns:
        A new module, or the function that `spec` specifies.
    """
    factory, kwargs = _split_spec(spec)
    if category in _OPTIONAL_CATEGORIES and factory in (None, False, "none"):
        return Identity()
    if isinstance(factory, str):
        factory = LAYERS[category][factory]
    if isinstance(factory, nnx.Module) or not callable(factory):
        raise UserError(
            f"Pass the {category} as a name, as {{name: ..., argument: ...}} or as a class, so "
            f"that each use builds its own layer, not as this {type(factory).__name__}."
        )
    if inspect.isclass(factory) or "rngs" in inspect.signature(factory).parameters:
        return _call_factory(category, factory, sizes, kwargs, rngs)
    if kwargs:
        return partial(factory, **kwargs)
    return factory


def _split_spec(spec: LayerSpec) -> tuple[Any, dict[str, Any]]:
    """Returns the name, class or function in `spec`, and its keyword arguments."""
    if isinstance(spec, partial):
        spec = _convert_partial_to_dict(spec)
    if not isinstance(spec, Mapping) or "name" not in spec:
        return spec, {}
    kwargs = dict(spec)
    return kwargs.pop("name"), kwargs


def _call_factory(
    category: LayerCategory,
    factory: Any,
    sizes: tuple[int, ...],
    kwargs: dict[str, Any],
    rngs: nnx.Rngs,
) -> Layer:
    """Calls a class or a function that builds a layer, with as many of `sizes` as it requires."""
    is_class = inspect.isclass(factory)
    parameters = inspect.signature(factory.__init__ if is_class else factory).parameters
    required_names = [name for name in parameters if _is_required_positional(parameters[name])]
    size_names = required_names[: len(sizes)]
    if is_class and kwargs:
        schema = build_constructor_schema(factory, (*size_names, "rngs"))
        validated = validate_settings(schema, kwargs, f"{category}.")
        kwargs = {name: getattr(validated, name) for name in kwargs}
    if "rngs" in parameters:
        kwargs = {**kwargs, "rngs": rngs}
    return factory(*sizes[: len(size_names)], **kwargs)


def _is_required_positional(parameter: inspect.Parameter) -> bool:
    if parameter.name in ("self", "rngs") or parameter.default is not parameter.empty:
        return False
    return parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)


def _convert_partial_to_dict(spec: partial[Any]) -> dict[str, Any]:
    return {"name": spec.func, **spec.keywords}


def _get_registered_name(factory: Callable[..., Any]) -> str:
    """Returns the first name of `factory`, or a name that no lookup matches if it has none."""
    for registry in LAYERS.values():
        for name, entry in registry.items():
            if entry is factory:
                return name
    return f"unregistered {getattr(factory, '__name__', type(factory).__name__)}"
