"""Converts between PyTorch state dicts and the arrays of a network, as a key map describes."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxsr._utils.errors import UserError
from jaxsr.layers.stack import find_stacks
from jaxsr.weights.variables import format_names, get_arrays, get_constants, get_weight_leaves

Shape = tuple[int, ...]
StateDict = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Transform:
    """An invertible rearrangement of a jaxsr array into a PyTorch tensor: transpose, then reshape.

    >>> CONV2D.get_torch_shape((3, 3, 8, 16))
    (16, 8, 3, 3)

    Attributes:
        axes: for each axis of the tensor, the axis of the array. None keeps the order.
        reshape: maps the transposed shape to the shape of the tensor. None keeps the shape.
    """

    axes: tuple[int, ...] | None = None
    reshape: Callable[[Shape], Shape] | None = None

    def get_torch_shape(self, shape: Shape) -> Shape:
        """Returns the shape of the tensor for an array of `shape`."""
        transposed_shape = self._transpose_shape(shape)
        if self.reshape is None:
            return transposed_shape
        return tuple(self.reshape(transposed_shape))

    def to_torch(self, array: np.ndarray) -> np.ndarray:
        """Returns the tensor for `array`."""
        transposed = array.transpose(self._get_axes(array.shape))
        return transposed.reshape(self.get_torch_shape(array.shape))

    def from_torch(self, tensor: np.ndarray, shape: Shape) -> np.ndarray:
        """Returns the array of `shape` for `tensor`."""
        transposed = tensor.reshape(self._transpose_shape(shape))
        return transposed.transpose(np.argsort(self._get_axes(shape)).tolist())

    def _get_axes(self, shape: Shape) -> tuple[int, ...]:
        if self.axes is None:
            return tuple(range(len(shape)))
        return self.axes

    def _transpose_shape(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self._get_axes(shape))


IDENTITY = Transform()
"""No transform: for norms, PReLU slopes, embeddings and position tables."""

CONV2D = Transform(axes=(3, 2, 0, 1))
"""A convolution kernel: (height, width, in, out) in jaxsr, (out, in, height, width) in PyTorch."""

LINEAR = Transform(axes=(1, 0))
"""A linear kernel: (in, out) in jaxsr, (out, in) in PyTorch."""

CONV1X1_AS_LINEAR = Transform(axes=(3, 2, 0, 1), reshape=lambda shape: shape[:2])
"""A 1x1 convolution kernel, (1, 1, in, out), that is a linear weight, (out, in), in PyTorch."""

PER_CHANNEL = Transform(reshape=lambda shape: (1, *shape, 1, 1))
"""A vector of shape (C,) that PyTorch stores as (1, C, 1, 1), to broadcast it over a batch."""

KeyMap = Mapping[str, tuple[str, Transform]]
"""From a jaxsr path pattern to a PyTorch key template and a transform; see `TorchFormat`."""

# The variables of a layer whose names differ in PyTorch.
_TORCH_VARIABLE_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "slope": "weight",
    "embedding": "weight",
    "mean": "running_mean",
    "var": "running_var",
}
_PLACEHOLDER = re.compile(r"\{(.*?)\}")


class TensorLocation(NamedTuple):
    """The position of one PyTorch tensor in a network.

    Attributes:
        key: the tensor's key in the state dict.
        path: the dotted path of the array that holds it.
        stack_paths: the dotted path of each `Stack` around that array, outermost first.
        block_indices: the block in each of those stacks, along the array's leading axes.
        shape: the shape of `array[block_indices]`.
        transform: converts between `array[block_indices]` and the tensor.
    """

    key: str
    path: str
    stack_paths: tuple[str, ...]
    block_indices: tuple[int, ...]
    shape: Shape
    transform: Transform


class Converter:
    """Converts the weights of one network in both directions.

    The mapping is strict: every tensor must be used and every variable must be assigned. Only
    constants, the arrays that are plain attributes, may be absent from `key_map`.

    Args:
        model: the network. It may be abstract, except for `convert_to_torch`.
        key_map: the PyTorch key and the transform for each layer or variable of `model`.
        key_variables: the values of the names in key templates that are not indices.
        description: names the network and its layout in error messages.
    """

    def __init__(
        self,
        model: nnx.Module,
        key_map: KeyMap,
        key_variables: Mapping[str, Any],
        description: str,
    ) -> None:
        self._model = model
        self._key_map = key_map
        self._key_variables = key_variables
        self._description = description
        self._leaves = get_weight_leaves(model)

    def iterate_locations(self) -> Iterator[TensorLocation]:
        """Yields the location of every tensor in the network's state dict."""
        all_stack_paths = [".".join(map(str, path)) for path in find_stacks(self._model)]
        for path, leaf in self._leaves.items():
            stack_paths = _select_enclosing_stacks(path, all_stack_paths)
            stack_shape = np.shape(leaf)[: len(stack_paths)]
            shape = np.shape(leaf)[len(stack_paths) :]
            for index in np.ndindex(stack_shape):
                block_path = _insert_block_indices(path, stack_paths, index)
                entry = resolve_key(self._key_map, block_path, self._key_variables)
                if entry is None:
                    self._check_is_constant(path)
                    break
                key, transform = entry
                _check_rank(path, shape, transform)
                yield TensorLocation(key, path, stack_paths, index, shape, transform)

    def convert_from_torch(self, tensors: StateDict) -> dict[str, np.ndarray]:
        """Returns the arrays of the network, by dotted path, for the state dict `tensors`.

        Raises:
            UserError: a tensor is missing, unexpected, of the wrong shape or not finite.
        """
        # A damaged file can describe a network with any number of blocks.
        max_count = 2 * len(tensors) + 100
        locations = list(itertools.islice(self.iterate_locations(), max_count))
        self._check_keys_and_shapes(tensors, locations)
        self._check_keys_are_unique(locations)
        arrays: dict[str, np.ndarray] = {}
        for location in locations:
            leaf = self._leaves[location.path]
            if location.path not in arrays:
                arrays[location.path] = np.empty(np.shape(leaf), _get_storage_dtype(leaf))
            array = arrays[location.path]
            tensor = tensors[location.key]
            if array.dtype == np.float32:
                tensor = _to_finite_float32(location.key, tensor)
            array[location.block_indices] = location.transform.from_torch(tensor, location.shape)
        return arrays

    def convert_to_torch(self) -> dict[str, np.ndarray]:
        """Returns the state dict for the network's arrays."""
        arrays = get_arrays(self._model)
        locations = list(self.iterate_locations())
        self._check_keys_are_unique(locations)
        tensors = {}
        for location in locations:
            array = np.asarray(arrays[location.path][location.block_indices])
            tensors[location.key] = location.transform.to_torch(array)
        return tensors

    def _check_is_constant(self, path: str) -> None:
        if path not in get_constants(self._model):
            raise UserError(f"{self._description} has no key for the variable '{path}'.")

    def _check_keys_are_unique(self, locations: list[TensorLocation]) -> None:
        paths_by_key: dict[str, str] = {}
        for location in locations:
            path = _insert_block_indices(
                location.path, location.stack_paths, location.block_indices
            )
            if location.key in paths_by_key:
                raise UserError(
                    f"{self._description} maps both '{paths_by_key[location.key]}' and '{path}' "
                    f"to '{location.key}'."
                )
            paths_by_key[location.key] = path

    def _check_keys_and_shapes(self, tensors: StateDict, locations: list[TensorLocation]) -> None:
        missing_keys = []
        shape_mismatches = []
        for location in locations:
            key = location.key
            expected_shape = location.transform.get_torch_shape(location.shape)
            if key not in tensors:
                missing_keys.append(key)
            elif tensors[key].shape != expected_shape:
                shape_mismatches.append(f"{key} {tensors[key].shape} instead of {expected_shape}")
        expected_keys = {location.key for location in locations}
        problems = {
            "Missing": missing_keys,
            "Unexpected": [key for key in tensors if key not in expected_keys],
            "Wrong shape": shape_mismatches,
        }
        lines = [f"{label}: {format_names(keys)}" for label, keys in problems.items() if keys]
        if lines:
            summary = f"It resembles {self._description}, but is a variant or is incomplete."
            raise UserError("\n  ".join([summary, *lines]))


def resolve_key(
    key_map: KeyMap, path: str, key_variables: Mapping[str, Any]
) -> tuple[str, Transform] | None:
    """Finds the PyTorch key of a variable, through an entry for the variable or for its layer.

    >>> key_map = {"body.blocks.{i}.conv": ("body.{2*i+1}", CONV2D)}
    >>> resolve_key(key_map, "body.blocks.3.conv.kernel", {})[0]
    'body.7.weight'

    Args:
        key_map: the entries to search, in order.
        path: the dotted path of the variable, with a block index after each `blocks` of a `Stack`.
        key_variables: the values of the names in key templates that are not indices.

    Returns:
        The key and its transform, or None if no entry matches.
    """
    variable_entry = _find_entry(key_map, path, key_variables)
    if variable_entry is not None:
        return variable_entry
    layer_path, _, variable_name = path.rpartition(".")
    layer_entry = _find_entry(key_map, layer_path, key_variables)
    if layer_entry is None:
        return None
    layer_key, weight_transform = layer_entry
    torch_name = _TORCH_VARIABLE_NAMES.get(variable_name, variable_name)
    if torch_name == "weight":
        return f"{layer_key}.weight", weight_transform
    return f"{layer_key}.{torch_name}", IDENTITY


def select_mapped_keys(key_map: KeyMap, keys: Iterable[str]) -> list[str]:
    """Returns those of `keys` that a template of `key_map` produces for some indices."""
    alternatives = []
    for template, _ in key_map.values():
        literal_parts = _PLACEHOLDER.split(template)[::2]
        alternatives.append(r"\d+".join(map(re.escape, literal_parts)))
    key_pattern = re.compile(rf"({'|'.join(alternatives)})(\.\w+)?")
    return [key for key in keys if key_pattern.fullmatch(key)]


def to_float32(tensor: np.ndarray) -> np.ndarray:
    """Casts floats of any width to float32, and returns other tensors unchanged."""
    if not jnp.issubdtype(tensor.dtype, jnp.floating):
        return tensor
    with np.errstate(all="ignore"):
        return tensor.astype(np.float32, copy=False)


def _find_entry(
    key_map: KeyMap, path: str, key_variables: Mapping[str, Any]
) -> tuple[str, Transform] | None:
    for pattern, (template, transform) in key_map.items():
        match = _compile_path_pattern(pattern).fullmatch(path)
        if match:
            return _format_key(template, {**key_variables, **match.groupdict()}), transform
    return None


@functools.cache
def _compile_path_pattern(pattern: str) -> re.Pattern[str]:
    """Returns a regular expression in which each `{name}` is a group that matches an index."""
    components = []
    for component in pattern.split("."):
        placeholder = _PLACEHOLDER.fullmatch(component)
        if placeholder:
            components.append(rf"(?P<{placeholder[1]}>\d+)")
        else:
            components.append(re.escape(component))
    return re.compile(r"\.".join(components))


def _format_key(template: str, values: Mapping[str, Any]) -> str:
    """Replaces each sum of products in braces, such as `{2*i+1}`, with its value."""

    def evaluate_factor(factor: str) -> int:
        try:
            return int(values.get(factor.strip(), factor))
        except (TypeError, ValueError):
            raise UserError(
                f"In the key template '{template}', '{factor}' is not an integer, an index of the "
                "path pattern or an integer setting of the network."
            ) from None

    def evaluate_sum(placeholder: re.Match[str]) -> str:
        total = 0
        for term in placeholder[1].split("+"):
            total += math.prod(map(evaluate_factor, term.split("*")))
        return str(total)

    return _PLACEHOLDER.sub(evaluate_sum, template)


def _select_enclosing_stacks(path: str, stack_paths: list[str]) -> tuple[str, ...]:
    enclosing_paths = [stack for stack in stack_paths if path.startswith(f"{stack}.blocks.")]
    return tuple(sorted(enclosing_paths, key=len))


def _insert_block_indices(path: str, stack_paths: tuple[str, ...], index: tuple[int, ...]) -> str:
    """Returns the path that one block's array would have in a list: `body.blocks.3.conv.bias`."""
    for stack_path, block_index in reversed(list(zip(stack_paths, index, strict=True))):
        prefix = f"{stack_path}.blocks."
        path = f"{prefix}{block_index}.{path.removeprefix(prefix)}"
    return path


def _check_rank(path: str, shape: Shape, transform: Transform) -> None:
    if transform.axes is not None and len(transform.axes) != len(shape):
        raise UserError(
            f"'{path}' has the shape {shape}, but its transform in the key map is for arrays with "
            f"{len(transform.axes)} axes."
        )


def _get_storage_dtype(leaf: Any) -> np.dtype:
    """Returns float32 for a floating-point leaf, and its own dtype for an index table or a mask."""
    dtype = np.dtype(getattr(leaf, "dtype", type(leaf)))
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float32)
    return dtype


def _to_finite_float32(key: str, tensor: np.ndarray) -> np.ndarray:
    tensor = to_float32(tensor)
    if tensor.dtype != np.float32 or not np.isfinite(tensor).all():
        raise UserError(
            f"'{key}' is not all finite floats: training diverged, or the file is damaged."
        )
    return tensor
