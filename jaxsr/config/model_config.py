"""Determines the model of a config, which may inherit its settings from `finetune.source`."""

from collections.abc import Mapping
from typing import Any

from jaxsr import models
from jaxsr.config.schema import Config, ModelConfig

# The model of the default config. The source's model replaces it, since the user did not choose it.
_DEFAULT_MODEL_NAME = "MiniSR"


def merge_model_config(
    model_config: ModelConfig, source: models.Generator | None
) -> dict[str, Any]:
    """Combines the settings of a fine-tuning source with those that a config states.

    Args:
        model_config: the config's `model` group. Its explicit fields take precedence.
        source: the model in `finetune.source`, if there is one.

    Returns:
        The argument of `models.build`. It ignores `source` if the config names another class.
    """
    if source is None:
        return model_config.model_dump()
    source_config = models.get_model_config(source)
    overrides = model_config.model_dump(exclude_unset=True)
    model_class = models.MODELS[overrides.pop("name", source_config["name"])]
    if model_class is type(source):
        preset_config: Mapping[str, Any] = {}
        if "preset" in overrides:
            preset_config = source.get_preset_config(overrides.pop("preset"))
        return {**source_config, **preset_config, **overrides}
    if model_class.__name__ == _DEFAULT_MODEL_NAME and set(overrides) <= {"scale"}:
        return source_config | overrides
    return model_config.model_dump()


def load_model_config(config: Config) -> dict[str, Any]:
    """Returns `merge_model_config` for `config`. It loads the source only if no model is named."""
    source = None
    if "name" not in config.model.model_fields_set:
        source = config.finetune.load()
    return merge_model_config(config.model, source)
