"""Initializes a model from trained weights, and freezes some of its parameters."""

import fnmatch
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxsr import models
from jaxsr._utils.errors import UserError, suggest_name
from jaxsr._utils.logging import get_logger
from jaxsr._utils.types import PyTree
from jaxsr.layers.stack import find_stacks
from jaxsr.weights.variables import (
    find_changed_constants,
    format_key_path,
    format_names,
    get_arrays,
    get_constants,
    get_shapes,
    get_variables,
    load_state_dict,
)

logger = get_logger(__name__)

_MIN_TRANSFERRED_PERCENT = 1


class _BlockSlice(NamedTuple):
    """One block's weights in the array at `path`. `rows` is empty for an unstacked array."""

    path: str
    rows: tuple[int, ...]


def transfer_weights(source: models.Generator, model: models.Generator) -> None:
    """Copies the weights whose paths and shapes match, and logs the others.

    The blocks of a stack are matched one by one, so stacks may differ in depth or be unstacked.

    Args:
        source: the trained model.
        model: modified in place. It is left unchanged if less than 1% of its weights match.
    """
    source_config = models.get_model_config(source)
    model_config = models.get_model_config(model)
    constants = get_constants(model)
    stale_constants = set()
    if constants:
        stale_constants = find_changed_constants(source_config, model_config)

    source_arrays = get_arrays(source)
    unused_slices = _list_block_slices(source)
    arrays = {path: array.copy() for path, array in get_arrays(model).items()}
    copied_sizes = dict.fromkeys(arrays, 0)
    for name, (path, index) in _list_block_slices(model).items():
        if name not in unused_slices:
            continue
        source_path, source_index = unused_slices.pop(name)
        value = source_arrays[source_path][source_index]
        if source_path not in stale_constants and value.shape == arrays[path][index].shape:
            arrays[path][index] = value
            copied_sizes[path] += value.size

    weight_paths = [path for path in arrays if path not in constants]
    total_size = sum(arrays[path].size for path in weight_paths)
    copied_size = sum(copied_sizes[path] for path in weight_paths)
    changes = _describe_changes(source_config, model_config)
    if 100 * copied_size < _MIN_TRANSFERRED_PERCENT * total_size:
        raise UserError(
            "Almost none of the weights of finetune.source fit: the config changes "
            f"{', '.join(changes) or 'the network'}. Leave 'model' out to train the source's own."
        )
    load_state_dict(model, arrays)

    logger.info(
        f"Fine-tuning: {copied_size:,} of {total_size:,} weights come from the "
        f"{source_config['name']} given"
    )
    new_paths = [path for path in weight_paths if copied_sizes[path] == 0]
    extended_paths = [path for path in weight_paths if 0 < copied_sizes[path] < arrays[path].size]
    details = {
        "Changed": changes,
        "Newly initialized": _list_layer_paths(new_paths),
        "Newly initialized in the added blocks": _list_layer_paths(extended_paths),
        "Not used": _list_layer_paths(unused_slices),
    }
    for heading, names in details.items():
        if names:
            logger.info(f"  {heading}: {format_names(names)}")


def freeze_parameters(
    optimizer: optax.GradientTransformation, model: nnx.Module, patterns: Sequence[str]
) -> optax.GradientTransformation:
    """Wraps an optimizer so that it does not update some parameters, even by weight decay.

    Args:
        optimizer: updates the other parameters.
        model: gives the paths and shapes of the parameters.
        patterns: paths of layers or parameters, in which `*` matches anything. A path may select
            blocks of a stack by index, as in `body.blocks.0` or `body.blocks.[0-3]`.

    Returns:
        The wrapped optimizer, or `optimizer` itself if there are no patterns.
    """
    if not patterns:
        return optimizer
    for pattern in patterns:
        _check_pattern_matches(model, pattern)
    masks = _compute_frozen_masks(model, patterns)
    if all(mask.all() for mask in masks.values()):
        raise UserError("finetune.freeze leaves nothing to train.")

    shapes = get_shapes(model)
    frozen_size = sum(np.broadcast_to(mask, shapes[path]).sum() for path, mask in masks.items())
    frozen_layers = _list_layer_paths(path for path, mask in masks.items() if mask.any())
    logger.info(f"Frozen: {frozen_size:,} parameters, in {format_names(frozen_layers)}")
    # The first link excludes the frozen gradients from clipping, and the last cancels their decay.
    # `optax.selective_transform` would drop their optimizer state, which checkpoints hold.
    freezing = _build_freezing(masks)
    return optax.chain(freezing, optimizer, freezing)


def build_freeze_mask(model: nnx.Module, patterns: Sequence[str]) -> Callable[[Any], Any]:
    """Returns a function that zeroes the gradients that `freeze_parameters` would ignore."""
    if not patterns:
        return lambda gradients: gradients
    freezing = _build_freezing(_compute_frozen_masks(model, patterns))

    def mask_gradients(gradients: PyTree) -> Any:
        masked_gradients, _ = freezing.update(gradients, freezing.init(gradients))
        return masked_gradients

    return mask_gradients


def _build_freezing(masks: Mapping[str, np.ndarray]) -> optax.GradientTransformation:
    """Returns a stateless transformation that zeroes the updates where `masks` are true."""

    def is_array_frozen(path: jax.tree_util.KeyPath, _: jax.Array) -> bool:
        mask = masks.get(format_key_path(path))
        return mask is not None and bool(mask.all())

    # `optax.freeze` selects whole arrays, but the blocks of a stack are rows of one array.
    def zero_frozen_blocks(path: jax.tree_util.KeyPath, update: jax.Array) -> jax.Array:
        mask = masks.get(format_key_path(path))
        if mask is None or mask.all() or not mask.any():
            return update
        return jnp.where(mask, jnp.zeros_like(update), update)

    return optax.chain(
        optax.freeze(lambda updates: jax.tree.map_with_path(is_array_frozen, updates)),
        optax.stateless(lambda updates, _: jax.tree.map_with_path(zero_frozen_blocks, updates)),
    )


def _check_pattern_matches(model: nnx.Module, pattern: str) -> None:
    masks = _compute_frozen_masks(model, [pattern])
    if any(mask.any() for mask in masks.values()):
        return
    top_level_names = [path.split(".")[0] for path in masks]
    hint = suggest_name(pattern, _list_layer_paths(masks) + top_level_names)
    raise UserError(f"finetune.freeze: no parameter is at '{pattern}'. {hint}")


def _compute_frozen_masks(model: nnx.Module, patterns: Sequence[str]) -> dict[str, np.ndarray]:
    """Returns for each parameter a boolean array that broadcasts to it, true where it is frozen."""
    variables = get_variables(model)
    shapes = get_shapes(model)
    masks: dict[str, np.ndarray] = {}
    for name, (path, index) in _list_block_slices(model).items():
        if not isinstance(variables.get(path), nnx.Param):
            continue
        if path not in masks:
            stack_shape = shapes[path][: len(index)]
            block_rank = len(shapes[path]) - len(index)
            masks[path] = np.zeros(stack_shape + (1,) * block_rank, bool)
        masks[path][index] = _matches_any(path, patterns) or _matches_any(name, patterns)
    return masks


def _list_block_slices(model: nnx.Module) -> dict[str, _BlockSlice]:
    """Returns each block's slice of each array, by the path that it has after `unstack`.

    Row 2 of the stacked array `body.blocks.conv.kernel` is named `body.blocks.2.conv.kernel`.
    """
    stack_prefixes = []
    for stack_path in find_stacks(model):
        stack_prefixes.append(".".join(map(str, [*stack_path, "blocks"])) + ".")
    slices = {}
    for path, shape in get_shapes(model).items():
        offsets = sorted(len(prefix) for prefix in stack_prefixes if path.startswith(prefix))
        for index in np.ndindex(shape[: len(offsets)]):
            name = path
            # Inserting the innermost row first keeps the other offsets valid.
            for offset, row in zip(reversed(offsets), reversed(index), strict=True):
                name = f"{name[:offset]}{row}.{name[offset:]}"
            slices[name] = _BlockSlice(path, index)
    return slices


def _matches_any(path: str, patterns: Sequence[str]) -> bool:
    """Returns whether a pattern matches `path` or one of its parent layers."""
    return any(fnmatch.fnmatchcase(f"{path}.", f"{pattern.strip()}.*") for pattern in patterns)


def _list_layer_paths(array_paths: Iterable[str]) -> list[str]:
    """Returns the distinct paths, in order, without a final `.kernel` or `.bias`."""
    layer_paths = [path.removesuffix(".kernel").removesuffix(".bias") for path in array_paths]
    return list(dict.fromkeys(layer_paths))


def _describe_changes(old_config: Mapping[str, Any], new_config: Mapping[str, Any]) -> list[str]:
    """Describes each setting that both configs have with different values, as in 'scale 2 to 4'."""
    changes = []
    for name, old_value in old_config.items():
        if name in new_config and new_config[name] != old_value:
            changes.append(f"{name} {old_value} to {new_config[name]}")
    return changes
