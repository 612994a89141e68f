"""A comparable description of a network's structure, for detecting edits after construction."""

import functools
import inspect
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxsr.models.types import Model

Structure = dict[tuple[Any, ...], Any]

# The attributes that select how a network runs, and that do not define its architecture.
_RUNTIME_ATTRIBUTES = ("rngs", "dtype", "remat", "fold", "use_running_average", "deterministic")


def describe_structure(model: Model) -> Structure:
    """Returns the type, the attributes and the array shapes of every layer in `model`, by path."""
    structure: Structure = {}
    for path, layer in nnx.iter_modules(model):  # type: ignore[arg-type]
        structure[path] = type(layer).__name__
        for name, value in vars(layer).items():
            is_runtime_state = name in _RUNTIME_ATTRIBUTES or isinstance(value, nnx.Intermediate)
            if not is_runtime_state and not name.startswith("_"):
                structure[(*path, name, "value")] = _describe_attribute(value)
    return structure


def _describe_attribute(value: Any) -> Any:
    """Returns a value that is equal for the same attribute of two instances of a network."""
    if value is None or isinstance(value, int | float | str | np.generic):
        return value
    if isinstance(value, nnx.Variable):
        return type(value).__name__, _describe_attribute(value.get_value())
    if isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        return value.shape
    if isinstance(value, list | tuple):
        return [_describe_attribute(item) for item in value]
    if isinstance(value, dict):
        return {key: _describe_attribute(item) for key, item in value.items()}
    if isinstance(value, functools.partial):
        return _describe_attribute([value.func, value.args, value.keywords])
    if inspect.isfunction(value):
        code = value.__code__
        captured_values = [cell.cell_contents for cell in value.__closure__ or ()]
        captured_numbers = [item for item in captured_values if isinstance(item, int | float)]
        return code.co_code, code.co_consts, code.co_names, captured_numbers
    return getattr(value, "__name__", type(value).__name__)
