"""The padded sizes that images of many sizes share, and which models can be padded."""

import functools
from typing import cast

import jax
from flax import nnx

from jaxsr.inference.functions import FunctionModel
from jaxsr.models import Model

_MIN_COARSE_STEP = 64
_MIN_FINE_STEP = 16
_TRUSTED_PACKAGES = ("jaxsr", "jax", "flax")


def list_size_buckets(height: int, width: int) -> list[tuple[int, int]]:
    """Returns sizes that contain (height, width), from the most widely shared to the tightest.

    >>> list_size_buckets(70, 300)
    [(384, 384), (128, 384), (80, 320)]
    """
    coarse_height = _round_up(height, steps_per_doubling=2, min_step=_MIN_COARSE_STEP)
    coarse_width = _round_up(width, steps_per_doubling=2, min_step=_MIN_COARSE_STEP)
    fine_height = _round_up(height, steps_per_doubling=8, min_step=_MIN_FINE_STEP)
    fine_width = _round_up(width, steps_per_doubling=8, min_step=_MIN_FINE_STEP)
    square_size = max(coarse_height, coarse_width)
    return [(square_size, square_size), (coarse_height, coarse_width), (fine_height, fine_width)]


def has_only_built_in_layers(model: Model) -> bool:
    """Whether `model` runs no code of the user's.

    Such code may branch on the image size, which a trace with symbolic sizes does not reveal.
    """
    if isinstance(model, FunctionModel):
        return False
    for _, module in nnx.iter_modules(cast(nnx.Module, model)):
        is_container = type(module) in (nnx.List, nnx.Dict)
        if not is_container and _get_package(type(module)) != "jaxsr":
            return False
        if not _has_only_built_in_functions(list(vars(module).values())):
            return False
    return True


def _has_only_built_in_functions(tree: object) -> bool:
    """Whether every callable in `tree`, and all that it wraps, is from a trusted package."""
    for function in filter(callable, jax.tree.leaves(tree, is_leaf=callable)):
        if isinstance(function, functools.partial):
            wrapped = [function.func, function.args, function.keywords]
        elif _get_package(function) in _TRUSTED_PACKAGES:
            wrapped = [getattr(function, "__wrapped__", None)]  # As in `jax.vmap(function)`.
        else:
            return False
        if not _has_only_built_in_functions(wrapped):
            return False
    return True


def _round_up(length: int, steps_per_doubling: int, min_step: int) -> int:
    """Rounds `length` up to one of `steps_per_doubling` values between two powers of two."""
    step = max(2 ** (length.bit_length() - 1) // steps_per_doubling, min_step)
    return length + -length % step


def _get_package(function: object) -> str:
    return str(getattr(function, "__module__", None)).partition(".")[0]
