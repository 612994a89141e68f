"""Padding the input of a network to its `size_multiple`, and checking the size of its output."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array

from jaxsr._utils.errors import UserError
from jaxsr.models.types import Model
from jaxsr.ops import pad_to_multiple

ApplyFunction = Callable[[Any, Array], Any]
"""Maps a network and an (N, H, W, C) batch to an image batch, or to a tuple that starts with it."""

_SHAPE_ERRORS = (AssertionError, TypeError, ValueError)
_CANDIDATE_MULTIPLES = (2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 48, 64)
# A probe's height and width are these times a candidate. Both are coprime with every candidate.
_PROBE_HEIGHT_FACTOR = 11
_PROBE_WIDTH_FACTOR = 13


def get_required_multiple(model: Model) -> int:
    """Returns the multiple to which the caller must pad the height and width of an input."""
    multiple = getattr(model, "size_multiple", 1)
    if not isinstance(multiple, int | np.integer) or multiple < 1:
        raise UserError(
            f"{type(model).__name__}.size_multiple must be a positive integer, not {multiple!r}."
        )
    if getattr(model, "pads_input", False):
        return 1
    return int(multiple)


def call_padded(function: ApplyFunction, model: Model, lr: Array) -> Any:
    """Calls `function(model, lr)` with `lr` padded to `model.size_multiple` by reflection.

    Args:
        function: the function that runs `model`.
        model: the network.
        lr: a batch (N, H, W, C).

    Returns:
        The result of `function`, with its image batch cropped to (N, H * scale, W * scale, C).
    """
    multiple = get_required_multiple(model)
    padded = lr
    if multiple > 1:
        padded = pad_to_multiple(lr, multiple, "reflect")
    try:
        output = function(model, padded)
    except UserError:
        raise
    except _SHAPE_ERRORS:
        _check_size_multiple(function, model, padded)
        raise
    if padded.shape == lr.shape:
        return output
    sr = get_output_image(model, output)
    check_output_shape(function, model, padded, sr)
    _, output_height, output_width, _ = _get_output_shape(model, lr.shape)
    return _replace_output_image(output, sr[:, :output_height, :output_width])


def get_output_image(model: Model, output: Any) -> Array:
    """Returns the image batch in the `output` of `model`: the output itself, or its first item."""
    sr = output
    if isinstance(output, tuple | list) and output:
        sr = output[0]
    if not isinstance(sr, jax.Array | np.ndarray):
        raise UserError(
            f"{type(model).__name__} returned a {type(sr).__name__}. A network must return the "
            "image batch `sr`, or a tuple `(sr, ...)` that starts with it."
        )
    return sr  # type: ignore[return-value]


def check_output_shape(function: ApplyFunction, model: Model, lr: Array, sr: Array) -> None:
    """Raises a `UserError` unless `sr`, from `function(model, lr)`, is `model.scale` times `lr`."""
    expected_shape = _get_output_shape(model, lr.shape)
    if sr.shape == expected_shape or _is_symbolic(lr):
        return
    _check_size_multiple(function, model, lr)
    raise UserError(
        f"{type(model).__name__} has scale={model.scale}, so it must turn {lr.shape} into "
        f"{expected_shape}, but it returned {sr.shape}."
    )


def _replace_output_image(output: Any, sr: Array) -> Any:
    """Returns a copy of a network's `output` that has `sr` as its image batch."""
    if hasattr(output, "_replace"):  # A named tuple.
        return output._replace(**{output._fields[0]: sr})
    if isinstance(output, tuple | list):
        return type(output)([sr, *output[1:]])
    return sr


def _get_output_shape(model: Model, input_shape: tuple[int, ...]) -> tuple[int, ...]:
    batch_size, height, width, channel_count = input_shape
    return batch_size, height * model.scale, width * model.scale, channel_count


def _is_symbolic(lr: Array) -> bool:
    return any(map(jax.export.is_symbolic_dim, lr.shape))


def _check_size_multiple(function: ApplyFunction, model: Model, lr: Array) -> None:
    """After a failure on `lr`, raises a `UserError` if `model` only needs a size multiple."""
    if _is_symbolic(lr):
        return
    batch_size, height, width, channel_count = lr.shape

    def trace_copy(probe: Array) -> Array:
        return get_output_image(model, function(nnx.clone(model), probe))

    for multiple in _CANDIDATE_MULTIPLES:
        if height % multiple == 0 and width % multiple == 0:
            continue
        probe_size = (_PROBE_HEIGHT_FACTOR * multiple, _PROBE_WIDTH_FACTOR * multiple)
        probe_shape = (batch_size, *probe_size, channel_count)
        try:
            sr = jax.eval_shape(trace_copy, jax.ShapeDtypeStruct(probe_shape, lr.dtype))
        except _SHAPE_ERRORS:
            continue
        if sr.shape == _get_output_shape(model, probe_shape):
            raise UserError(
                f"{type(model).__name__} fails on an input of height {height} and width {width}, "
                f"but runs on multiples of {multiple}. Declare `size_multiple = {multiple}` in "
                "its class, and jaxsr pads the input and crops the output."
            )
