"""Finds a network's state dict in a saved object, under training frameworks' keys and prefixes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from jaxsr._utils.errors import UserError, suggest_name
from jaxsr.weights.torch.unpickler import RecordedCall

Tensor = TypeVar("Tensor")

# Objects in a pickle can refer to each other, so a small pickle can describe an infinite tree.
_MAX_OBJECT_COUNT = 500_000
_MAX_DEPTH = 40
_MAX_KEY_LENGTH = 500
_MAX_PREFIX_COUNT = 8

_TENSOR_CONSTRUCTORS = (
    "torch._utils._rebuild_tensor",
    "torch._utils._rebuild_tensor_v2",
    "torch._utils._rebuild_tensor_v3",
)
_PARAMETER_CONSTRUCTORS = (
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch.nn.parameter.Parameter",
)

# In order of preference: EMA weights score better than those of the last step.
_EMA_KEYS = ("params_ema", "params-ema", "state_dict_ema", "model_ema", "ema_state_dict", "ema")
_WRAPPER_KEYS = (
    *_EMA_KEYS,
    *("model_state_dict", "state_dict", "params", "model", "net", "generator"),
)
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "netG.", "net_g.", "net.", "model.")
# For a flat state dict that holds several networks, as MMagic and Lightning save it.
_GENERATOR_PREFIXES = ("generator_ema.", "ema_model.", "params_ema.", "generator.", "params.")
# Counters that `torch.optim.swa_utils` and the thop profiler register on modules.
_COUNTER_BUFFERS = ("n_averaged", "total_ops", "total_params")
_OPTIMIZER_TENSORS = ("exp_avg", "momentum_buffer", "square_avg")
# Attributes of a training module that inference does not use, as in `perceptual_loss.`.
_TRAINING_MODULE_KEY = re.compile(
    r"(\w+_)?(loss(es)?|criterion|cri|metrics?|psnr|ssim|lpips|perceptual|vgg\d*"
    r"|discriminator|disc|net_?d)(_\w+)?\.",
    re.IGNORECASE,
)


@dataclass
class TensorTree:
    """The tensors in a saved dictionary, list or module.

    Attributes:
        tensors: its own tensors, by key.
        children: its entries that contain further tensors, by key.
        metadata: its `_metadata` attribute, if it has one.
    """

    tensors: dict[str, RecordedCall] = field(default_factory=dict)
    children: dict[str, "TensorTree"] = field(default_factory=dict)
    metadata: Any = None


def build_tensor_tree(saved_object: Any) -> TensorTree:
    """Collects the tensors in `saved_object`. A module is flattened as by its `state_dict()`."""
    visited_count = 0

    def visit_container(container: Any, depth: int) -> TensorTree:
        nonlocal visited_count
        attributes = _get_attributes(container)
        is_module = "_modules" in attributes
        tree = TensorTree(metadata=attributes.get("_metadata"))
        items = _iterate_module_items(attributes) if is_module else _iterate_items(container)
        for full_key, value in items:
            key = full_key[:_MAX_KEY_LENGTH]
            visited_count += 1
            if visited_count > _MAX_OBJECT_COUNT or depth > _MAX_DEPTH:
                raise UserError("It nests far more objects than a checkpoint would.")
            if _is_recorded_call(value, _PARAMETER_CONSTRUCTORS):
                value = value.arguments[0]
            if _is_recorded_call(value, _TENSOR_CONSTRUCTORS):
                tree.tensors[key] = value
                continue
            child = visit_container(value, depth + 1)
            if is_module:
                visited_count += len(child.tensors)
                for child_key, tensor in child.tensors.items():
                    tree.tensors[f"{key}.{child_key}"[:_MAX_KEY_LENGTH]] = tensor
            elif child.tensors or child.children:
                tree.children[key] = child
        return tree

    return visit_container(saved_object, 0)


def select_state_dict(tree: TensorTree, entry: str | None) -> tuple[TensorTree, list[str]]:
    """Descends to the node of `tree` that holds the network.

    Args:
        tree: the tensors of a file.
        entry: a key that the user selected, at any level.

    Returns:
        The node, and the keys that lead to it.
    """
    keys: list[str] = []
    while tree.children:
        if entry is not None and entry in tree.children and entry not in keys:
            key = entry
        else:
            key = _select_child_key(tree)
        keys.append(key)
        tree = tree.children[key]
    return tree, keys


def strip_prefixes(
    tensors: dict[str, Tensor], entry: str | None
) -> tuple[dict[str, Tensor], list[str]]:
    """Selects the network's tensors from a flat state dict, and removes their key prefixes.

    Args:
        tensors: the state dict.
        entry: a prefix that the user selected, without its final dot.

    Returns:
        The network's tensors by their own keys, and the removed prefixes.
    """
    tensors = {key: tensor for key, tensor in tensors.items() if not _is_counter_buffer(key)}
    selecting_prefixes = list(_GENERATOR_PREFIXES)
    if entry:
        selecting_prefixes.insert(0, f"{entry}.")
    removed_prefixes: list[str] = []
    while tensors and len(removed_prefixes) < _MAX_PREFIX_COUNT:
        prefix = _find_prefix_of_any_key(tensors, selecting_prefixes)
        if prefix is None:
            tensors = _drop_training_modules(tensors)
            prefix = _find_wrapper_prefix(tensors)
        # In the first ESRGAN, `model.` is part of the network's own keys.
        if prefix is None or "model.0.weight" in tensors:
            break
        selected_keys = [key for key in tensors if key.startswith(prefix)]
        tensors = {key.removeprefix(prefix): tensors[key] for key in selected_keys}
        removed_prefixes.append(prefix.rstrip("."))
    return tensors, removed_prefixes


def check_entry(entry: str | None, selected_keys: list[str], available_keys: list[str]) -> None:
    """Raises a `UserError` if the user selected an `entry` that is not among `selected_keys`."""
    if entry is None or entry in selected_keys:
        return
    hint = suggest_name(entry, available_keys) if available_keys else "It holds one set of tensors."
    raise UserError(f"It has no entry '{entry}'. {hint}")


def describe_ema_selection(selected_keys: list[str]) -> list[str]:
    """Returns one note if `selected_keys` lead to EMA weights, and none otherwise."""
    for key in selected_keys:
        if key in _EMA_KEYS or "ema" in key.split("_"):
            return [f"Loaded the EMA weights, {key!a}."]
    return []


def _get_attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, RecordedCall) and type(value.state) is dict:
        return value.state
    return {}


def _is_recorded_call(value: Any, function_names: tuple[str, ...]) -> bool:
    return isinstance(value, RecordedCall) and value.name in function_names


def _iterate_module_items(attributes: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name in ("_parameters", "_buffers", "_modules"):
        yield from _iterate_items(attributes.get(name))


def _iterate_items(container: Any) -> Iterator[tuple[str, Any]]:
    if _is_recorded_call(container, ("collections.OrderedDict",)) and container.arguments:
        # Python 2 passes the items to the constructor.
        for key, value in container.arguments[0]:
            yield (key if type(key) is str else "#"), value
    elif isinstance(container, RecordedCall):
        yield from container.items.items()
    elif isinstance(container, dict):
        yield from container.items()
    elif isinstance(container, list | tuple):
        for index, value in enumerate(container):
            yield str(index), value


def _select_child_key(tree: TensorTree) -> str:
    """Returns a known wrapper key, or else the key of the only child that is no optimizer state."""
    for key in _WRAPPER_KEYS:
        if key in tree.children:
            return key
    if _is_optimizer_state(tree):
        raise UserError(
            "This is an optimizer's state, for resuming training, and holds no network. "
            "BasicSR saves the network beside it, as models/net_g_*.pth."
        )
    keys = [key for key, child in tree.children.items() if not _is_optimizer_state(child)]
    if len(keys) != 1:
        names = ", ".join(map(ascii, keys[:10]))
        raise UserError(f"It holds several sets of tensors: {names}. Choose one with --entry.")
    return keys[0]


def _is_optimizer_state(tree: TensorTree) -> bool:
    if any(key in tree.tensors for key in _OPTIMIZER_TENSORS):
        return True
    return bool(tree.children) and all(map(_is_optimizer_state, tree.children.values()))


def _is_counter_buffer(key: str) -> bool:
    return key.rpartition(".")[2] in _COUNTER_BUFFERS


def _find_prefix_of_any_key(tensors: dict[str, Tensor], prefixes: list[str]) -> str | None:
    for prefix in prefixes:
        if any(key.startswith(prefix) for key in tensors):
            return prefix
    return None


def _find_wrapper_prefix(tensors: dict[str, Tensor]) -> str | None:
    for prefix in _WRAPPER_PREFIXES:
        if all(key.startswith(prefix) for key in tensors):
            return prefix
    return None


def _drop_training_modules(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drops losses, metrics and discriminators, unless `tensors` holds nothing else."""
    remaining = {
        key: tensor for key, tensor in tensors.items() if not _TRAINING_MODULE_KEY.match(key)
    }
    return remaining or tensors
