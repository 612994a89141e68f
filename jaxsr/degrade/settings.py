"""The types of the settings of stages and recipes, and their validation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from jaxsr._utils.errors import prefix_errors
from jaxsr._utils.schema import build_constructor_schema, validate_settings

Range = float | tuple[float, float]
"""A constant, or the (low, high) bounds of a value that is sampled for each image."""

Probability = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class ValidatedDataclass:
    """A dataclass that validates and converts its fields according to their annotations."""

    def __post_init__(self) -> None:
        vars(self).update(validate_arguments(type(self), vars(self)))


def validate_arguments(cls: type, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `arguments` converted to the types of the constructor parameters of `cls`."""
    with prefix_errors(cls.__name__):
        return dict(validate_settings(build_constructor_schema(cls, ()), arguments))


def limit_range(minimum: float, maximum: float = math.inf) -> PlainValidator:
    """Returns the annotation that restricts a `Range` to [`minimum`, `maximum`]."""
    requirement = f"{minimum:g} <= low <= high"
    if maximum < math.inf:
        requirement += f" <= {maximum:g}"

    def validate_range(value: Any) -> Range:
        bounds = value if isinstance(value, list | tuple) else (value, value)
        if len(bounds) != 2 or not all(map(_is_finite_number, bounds)):
            raise ValueError("give a number, or a range as [low, high]")
        low, high = map(float, bounds)
        if not minimum <= low <= high <= maximum:
            raise ValueError(f"it must satisfy {requirement}")
        if low == high:
            return low
        return low, high

    return PlainValidator(validate_range)


PositiveRange = Annotated[Range, limit_range(0.01)]
NonNegativeRange = Annotated[Range, limit_range(0)]


def get_bounds(value_range: Range) -> tuple[float, float]:
    """Returns the (low, high) bounds of `value_range`, which are equal for a constant."""
    if isinstance(value_range, tuple):
        return value_range
    return value_range, value_range


def _is_finite_number(value: Any) -> bool:
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        return False
    return math.isfinite(value)
