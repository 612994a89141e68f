"""Validates settings against their types with Pydantic, and formats the errors for users."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, get_type_hints

import pydantic

from jaxsr._utils.errors import UserError, suggest_name


class Schema(pydantic.BaseModel):
    """Frozen, typed settings, in which an unknown field is an error."""

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True
    )


SchemaT = TypeVar("SchemaT", bound=Schema)


def validate_settings(
    schema: type[SchemaT], values: Mapping[str, Any], prefix: str = ""
) -> SchemaT:
    """Builds an instance of `schema` from `values`.

    Args:
        schema: the class that declares the fields.
        values: the value of each field; groups of fields are nested mappings.
        prefix: prepended to each field's dotted path in error messages, such as "model.".

    Returns:
        The validated instance.

    Raises:
        UserError: with one line for each invalid field.
    """
    try:
        return schema.model_validate(values)
    except pydantic.ValidationError as error:
        lines = [_format_error(schema, details, prefix) for details in error.errors()]
        raise UserError("\n".join(lines)) from None


@functools.cache
def build_constructor_schema(cls: type, ignore: tuple[str, ...]) -> type[Schema]:
    """Returns a schema with one field for each constructor parameter of `cls` not in `ignore`.

    If a constructor takes `**kwargs`, the parameters of its base class are included.
    """
    fields: dict[str, Any] = {}
    for base in cls.__mro__[:-1]:
        constructor = vars(base).get("__init__")
        if constructor is None:
            continue
        type_hints = get_type_hints(constructor, include_extras=True)
        _self, *parameters = inspect.signature(constructor).parameters.values()
        for parameter in parameters:
            is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if not is_named or parameter.name in ignore:
                continue
            default = parameter.default
            if default is parameter.empty:
                default = ...  # Pydantic's marker for a required field.
            fields.setdefault(parameter.name, (type_hints.get(parameter.name, Any), default))
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return pydantic.create_model(cls.__name__, __base__=Schema, **fields)


def _format_error(schema: type[Schema], details: Mapping[str, Any], prefix: str) -> str:
    """Returns the message for one item of `pydantic.ValidationError.errors()`."""
    path = prefix + ".".join(str(key) for key in details["loc"])
    if details["type"] == "extra_forbidden":
        valid_paths = [prefix + name for name in _iter_field_paths(schema)]
        field_name = details["loc"][-1]
        # A field of this name in another group is a better suggestion than a similar name.
        same_name_paths = [name for name in valid_paths if name.split(".")[-1] == field_name]
        query = next(iter(same_name_paths), path)
        return f"Unknown setting '{path}'. {suggest_name(query, valid_paths)}"
    if details["type"] == "missing":
        return f"The setting '{path}' is required."
    if details["type"] == "model_type":
        return f"'{path}' is a group of settings, not the single value {details['input']!r}."
    return f"Invalid value {details['input']!r} for '{path}': {details['msg']}."


def _iter_field_paths(schema: type[Schema]) -> Iterator[str]:
    """Yields the dotted path of every field, including those of nested schemas."""
    for name, field in schema.model_fields.items():
        yield name
        if inspect.isclass(field.annotation) and issubclass(field.annotation, Schema):
            for nested_path in _iter_field_paths(field.annotation):
                yield f"{name}.{nested_path}"
