"""The names that jaxsr knows, and the networks that they refer to. `jaxsr info` prints both."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxsr import degrade, layers, losses, models, weights
from jaxsr._utils.errors import UserError, suggest_name
from jaxsr.config.loading import list_built_in_configs, load_config
from jaxsr.config.model_config import load_model_config
from jaxsr.weights.downloads import find_published_name


def list_presets() -> dict[str, list[str]]:
    """Returns the preset names of every registered network, by network name in sorted order."""
    return {name: list(models.MODELS[name].presets) for name in sorted(models.MODELS)}


def list_names() -> dict[str, list[str]]:
    """Returns the names of trained models, configs, losses, degradations and layers, by type."""
    names = {
        "trained model": _list_trained_models(),
        "config": list(list_built_in_configs()),
        "loss": list(losses.LOSSES),
        "degradation": list(degrade.DEGRADATIONS),
    }
    for category, registry in layers.LAYERS.items():
        names[category] = list(registry)
    return names


def find_architecture(name: str, overrides: Mapping[str, Any]) -> models.Generator | None:
    """Builds the abstract network that a config or a network name specifies.

    Args:
        name: the name or path of a config, the name of a network, or anything `jaxsr.load` takes.
        overrides: constructor arguments, and optionally a `preset`.

    Returns:
        The network without weights, or None if `name` refers to a trained model instead.

    Raises:
        UserError: if `name` is neither a path nor a known name.
    """
    if name in list_built_in_configs() or name.lower().endswith((".yaml", ".yml")):
        model_config = load_model_config(load_config(name))
        return models.build_abstract_model({**model_config, **overrides})
    if Path(name).exists():
        return None
    if models.MODELS.find(name):
        return models.build_abstract_model({"name": name, **overrides})
    is_path_or_url = re.fullmatch(r"[\w-]+", name) is None
    if is_path_or_url or name in weights.BUNDLED_MODELS or find_published_name(name):
        return None
    known_names = [*models.MODELS, *list_built_in_configs(), *_list_trained_models()]
    hint = suggest_name(name, known_names)
    raise UserError(f"There is no network, config or file '{name}'. {hint}")


def _list_trained_models() -> list[str]:
    return [*weights.BUNDLED_MODELS, *weights.PUBLISHED_MODELS]
