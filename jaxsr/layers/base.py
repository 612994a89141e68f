"""The base classes of layers, and their receptive radius.

The receptive radius is the number of input pixels that an output pixel reads in each direction. It
is None if it is unknown or unbounded. An image can be split into tiles only if it is known.
"""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from flax import nnx
from jax import Array

_RADIUS_ATTRIBUTE = "receptive_radius"


class BaseLayer(nnx.Module):
    """A module whose `receptive_radius` is None in a subclass that changes its computation.

    Any of its sublayers can be replaced by a module or by a function.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if _is_radius_outdated(cls):
            setattr(cls, _RADIUS_ATTRIBUTE, None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            value = annotate_layer(value)
        super().__setattr__(name, value)


def annotate_layer(value: Any) -> Any:
    """Marks a layer as data or a function as static, so that either can replace the other."""
    if isinstance(value, nnx.Module | nnx.Variable):
        return nnx.data(value)
    if callable(value) and not nnx.is_data(value):
        return nnx.static(value)
    return value


def broadcast_per_channel(param: nnx.Param[Array], x: Array) -> Array:
    """Returns the (C,) parameter `param` with the dtype and the rank of the features `x`."""
    leading_axes = (1,) * (x.ndim - 1)
    return param[...].astype(x.dtype).reshape(*leading_axes, -1)


def get_receptive_radius(layer: object) -> int | None:
    """Returns how many input pixels an output pixel reads in each direction.

    Args:
        layer: any layer or network.

    Returns:
        The radius. It is None if `layer` pools over the image or declares no radius, or if its
        class inherits the radius but overrides a method of the class that it inherits it from.
    """
    is_set_on_instance = _RADIUS_ATTRIBUTE in getattr(layer, "__dict__", ())
    if not is_set_on_instance and _is_radius_outdated(type(layer)):
        return None
    return getattr(layer, _RADIUS_ATTRIBUTE, None)


def sum_receptive_radii(*layers: object) -> int | None:
    """Returns the receptive radius of `layers` in series, or None if that of any is None."""
    total = 0
    for layer in layers:
        radius = get_receptive_radius(layer)
        if radius is None:
            return None
        total += radius
    return total


def _is_radius_outdated(cls: type) -> bool:
    """Returns whether a class that precedes the radius's class in the MRO overrides a method."""
    for index, subclass in enumerate(cls.__mro__):
        if _RADIUS_ATTRIBUTE in vars(subclass):
            return False
        parents = [parent for parent in cls.__mro__[index + 1 :] if parent not in BaseLayer.__mro__]
        for name, member in vars(subclass).items():
            is_computation = name == "__call__" or not name.startswith("__")
            is_override = any(name in vars(parent) for parent in parents)
            is_method = inspect.isroutine(member) or isinstance(member, property)
            if is_computation and is_override and is_method:
                return True
    return False


def _iter_layers(values: Iterable[Any]) -> Iterator[object]:
    """Yields the modules and functions among `values`, including those inside containers."""
    for value in values:
        if isinstance(value, nnx.Dict | dict):
            yield from _iter_layers(value.values())
        elif isinstance(value, nnx.List | list | tuple):
            yield from _iter_layers(value)
        elif isinstance(value, nnx.Variable | nnx.Dropout):
            continue  # These are callable, but read no neighboring pixel.
        elif callable(value) or isinstance(value, nnx.Module):
            yield value


class Local(BaseLayer):
    """A module whose receptive radius is at most the sum of the radii of its sublayers.

    Subclass it for a block that combines its sublayers only by pixelwise operations.
    """

    @property
    def receptive_radius(self) -> int | None:
        """The sum of the sublayers' radii, or None if that of any is None."""
        return sum_receptive_radii(*_iter_layers(vars(self).values()))


class Identity(Local):
    """Returns its input. It replaces an optional layer that is disabled."""

    def __call__(self, x: Array) -> Array:
        return x
