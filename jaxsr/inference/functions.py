"""Accepting a plain function where inference takes a model."""

from collections.abc import Callable
from typing import cast

import jax
import numpy as np
from flax import nnx
from jax import Array

from jaxsr._utils.errors import UserError
from jaxsr.models import Model

ModelLike = Model | Callable[[Array], Array]
"""A model, or a JAX function from a (N, H, W, 3) batch to the upscaled batch."""

_PROBE_SIZE = 192  # It is a multiple of the usual window and patch sizes.


class FunctionModel(nnx.Module):
    """A JAX function from (N, H, W, 3) floats to the upscaled batch, as a module."""

    def __init__(self, function: Callable[[Array], Array]) -> None:
        # Programs are cached by this attribute, and they contain the arrays that `function` closes
        # over. Those may have changed since an earlier call, so each model has its own wrapper.
        self.function = lambda lr: function(lr)
        self.scale = _infer_scale(self.function)

    def __call__(self, lr: Array) -> Array:
        return self.function(lr)


def convert_to_model(model: ModelLike) -> Model:
    """Returns `model`, or a `FunctionModel` of it. Raises a `UserError` if it is neither."""
    if isinstance(model, nnx.Module):
        if not hasattr(model, "scale"):
            raise UserError(f"{type(model).__name__} has no `scale`. Set it, as in `scale = 4`.")
        return cast(Model, model)
    if isinstance(model, type):
        raise UserError(f"`model` is the class {model.__name__}. Pass an instance of it.")
    if not callable(model):
        raise UserError(
            f"`model` must be one NNX module or function, not a {type(model).__name__}. "
            "jaxsr.load returns the module for a name or a file."
        )
    return FunctionModel(model)


def _infer_scale(function: Callable[[Array], Array]) -> int:
    """Traces `function`, and returns the ratio of its output's height to its input's."""
    lr = jax.ShapeDtypeStruct((1, _PROBE_SIZE, _PROBE_SIZE, 3), np.float32)
    try:
        sr = jax.eval_shape(function, lr)
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"A function as `model` must take a (N, H, W, 3) batch under jax.jit, but: {cause} "
            "To score other code, save its outputs and pass their directory as `sr`."
        ) from error
    shape: tuple[int, ...] = getattr(sr, "shape", ())
    if len(shape) != 4 or shape[1] % _PROBE_SIZE:
        raise UserError(
            "A function as `model` must return one batch, enlarged by an integer factor. "
            f"For {lr.shape} it returned {jax.tree.map(np.shape, sr)}."
        )
    return shape[1] // _PROBE_SIZE
