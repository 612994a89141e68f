"""Reads and assigns a network's weights as plain arrays, by dotted path."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

from jaxsr._utils.errors import UserError, escape_text
from jaxsr.models.registry import MODELS, build_abstract_model

ModuleT = TypeVar("ModuleT", bound=nnx.Module)


def format_key_path(path: jax.tree_util.KeyPath) -> str:
    """Returns the dotted path of a leaf in a state tree, as in `body.blocks.conv1.kernel`."""
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def get_variables(model: nnx.Module) -> dict[str, nnx.Variable[Any]]:
    """Returns the variables of `model` by dotted path, without random state and intermediates."""
    variables = {}
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState | nnx.Intermediate):
            variables[_join_path(path)] = node
    return variables


def get_weight_leaves(model: nnx.Module) -> dict[str, Any]:
    """Returns the leaves of the variables and constants of `model`, which may be abstract."""
    return _select_leaves(model, _is_weight)


def get_arrays(model: nnx.Module) -> dict[str, np.ndarray]:
    """Returns the values of the variables and the constant arrays of `model`, by dotted path."""
    return {path: np.asarray(leaf, order="C") for path, leaf in get_weight_leaves(model).items()}


def get_shapes(model: nnx.Module) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of `get_arrays(model)`, also for an abstract model."""
    return {path: np.shape(leaf) for path, leaf in get_weight_leaves(model).items()}


def get_constants(model: nnx.Module) -> dict[str, Any]:
    """Returns the arrays of `model` that are plain attributes and not variables, by dotted path."""
    return _select_leaves(model, _is_constant)


def find_changed_constants(
    old_config: Mapping[str, Any], new_config: Mapping[str, Any]
) -> set[str]:
    """Returns the constants that a network's constructor computes differently for two configs."""
    if old_config == new_config:
        return set()
    if not (MODELS.find(old_config["name"]) and MODELS.find(new_config["name"])):
        return set()
    old_constants = get_constants(build_abstract_model(old_config))
    new_constants = get_constants(build_abstract_model(new_config))
    return {
        name
        for name, constant in old_constants.items()
        if name not in new_constants or not np.array_equal(constant, new_constants[name])
    }


def load_state_dict(model: ModuleT, arrays: Mapping[str, np.ndarray]) -> ModuleT:
    """Assigns an array to every variable of `model`, in place.

    Args:
        model: the network, which may be abstract.
        arrays: the values by dotted path, as `get_arrays` returns them. A constant that has none
            keeps the value from the constructor.

    Returns:
        `model`.
    """
    expected_shapes = get_shapes(model)
    constants = get_constants(model)
    for name in constants.keys() - arrays.keys():
        del expected_shapes[name]
    actual_shapes = {name: array.shape for name, array in arrays.items()}
    mismatches = sorted({name for name, _ in expected_shapes.items() ^ actual_shapes.items()})
    if mismatches:
        raise UserError(
            f"The weights do not fit {type(model).__name__}. These tensors are missing, "
            f"unexpected or of another shape: {format_names(mismatches)}."
        )
    values: dict[str, Any] = {}
    for name, array in arrays.items():
        if name not in constants or isinstance(constants[name], jax.Array):
            values[name] = jax.device_put(array)
        elif isinstance(constants[name], np.ndarray):
            values[name] = np.array(array)
        else:  # A Python number in `nnx.data`.
            values[name] = array.item()
    _set_leaves(model, values)
    return model


def get_random_state(model: nnx.Module) -> dict[str, Any]:
    """Returns the keys and counters of the random streams of `model`, in a form for JSON."""
    random_state = {}
    for name, leaf in _select_leaves(model, _is_random_state).items():
        if _is_prng_key(leaf):
            data = jax.random.key_data(leaf).tolist()
            random_state[name] = {"impl": str(jax.random.key_impl(leaf)), "data": data}
        else:
            random_state[name] = {"data": np.asarray(leaf).tolist()}
    return random_state


def set_random_state(model: nnx.Module, random_state: Mapping[str, Any]) -> None:
    """Reverses `get_random_state`. Streams that `random_state` lacks are left as they are."""
    values = {}
    for name, leaf in _select_leaves(model, _is_random_state).items():
        if name not in random_state:
            continue
        value = jax.device_put(np.asarray(random_state[name]["data"], np.uint32))
        if _is_prng_key(leaf):
            value = jax.random.wrap_key_data(value, impl=random_state[name]["impl"])
        if value.shape == leaf.shape:  # The depth of a stack is a setting, which can be overridden.
            values[name] = value
    _set_leaves(model, values)


def _select_leaves(model: nnx.Module, predicate: Callable[[Any, Any], bool]) -> dict[str, Any]:
    """Returns the arrays for which `predicate(variable or constant, array)` is true, by name."""
    leaves = {}
    for path, node in nnx.to_flat_state(nnx.state(model)):
        for name, leaf in _list_named_leaves(path, node):
            if predicate(node, leaf):
                leaves[name] = leaf
    return leaves


def _set_leaves(model: nnx.Module, values: Mapping[str, Any]) -> None:
    graph, state = nnx.split(model)
    flat_state = []
    for path, node in nnx.to_flat_state(state):
        leaves = [values.get(name, leaf) for name, leaf in _list_named_leaves(path, node)]
        new_node = jax.tree.unflatten(jax.tree.structure(node), leaves)
        if isinstance(node, nnx.Variable):
            node.update_from_state(new_node)
            new_node = node
        flat_state.append((path, new_node))
    if all(isinstance(node, nnx.Variable) for _, node in flat_state):
        return
    # `nnx.update` cannot replace an array inside a tuple or a plain list.
    vars(model).update(vars(nnx.merge(graph, nnx.from_flat_state(flat_state))))


def _list_named_leaves(path: tuple[Any, ...], node: Any) -> list[tuple[str, Any]]:
    """Returns the (dotted path, leaf) pairs of `node`. A variable may hold a tree of arrays."""
    leaves = jax.tree.leaves_with_path(node)
    return [(_join_path(path) + _format_subpath(subpath), leaf) for subpath, leaf in leaves]


def _format_subpath(subpath: jax.tree_util.KeyPath) -> str:
    return "".join("." + jax.tree_util.keystr((key,), simple=True) for key in subpath[1:])


def _join_path(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _is_prng_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_random_state(node: Any, leaf: Any) -> bool:
    return isinstance(node, nnx.RngState) or _is_prng_key(leaf)


def _is_weight(node: Any, leaf: Any) -> bool:
    return not (_is_random_state(node, leaf) or isinstance(node, nnx.Intermediate))


def _is_constant(node: Any, leaf: Any) -> bool:
    return _is_weight(node, leaf) and not isinstance(node, nnx.Variable)


def format_names(names: Iterable[str], max_count: int = 12) -> str:
    """Joins up to `max_count` names for a message, escaped because they may come from a file."""
    escaped_names = [escape_text(name) for name in names]
    text = ", ".join(escaped_names[:max_count])
    if len(escaped_names) > max_count:
        text += f" and {len(escaped_names) - max_count} more"
    return text
