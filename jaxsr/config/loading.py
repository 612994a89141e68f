"""Loading configs: YAML files, built-in names, `extends` and overrides."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from jaxsr._utils.errors import UserError, suggest_name
from jaxsr._utils.schema import validate_settings
from jaxsr.config.defaults import DEFAULT_RUNS_DIRECTORY
from jaxsr.config.schema import Config, expand_loss_term

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]

# The groups whose `name` selects a registered class, and whose other fields are its arguments.
_NAMED_GROUPS = ("model", "degradation", "discriminator")


def load_config(source: ConfigSource, overrides: Mapping[str, Any] | None = None) -> Config:
    """Loads a config, applies `overrides` and validates the result.

    Args:
        source: the path of a YAML file, the name of a built-in config, a mapping or a `Config`.
        overrides: values by dotted field name, such as `{"data.train": "photos"}`.

    Returns:
        The config. If it specifies no `workdir`, that is `runs/<config>-<training directory>`.

    Raises:
        UserError: if `source` does not exist, or a field is unknown or has an invalid value.

    >>> load_config("edsr_large_x2", {"optimizer.learning_rate": "2e-4"}).optimizer.learning_rate
    0.0002
    """
    run_name = "custom"
    if isinstance(source, Config):
        settings = source.model_dump(exclude_unset=True)
    elif isinstance(source, Mapping):
        settings = _resolve_extends(source, Path(), visited_paths=())
    else:
        settings = _read_config_file(source, Path(), visited_paths=())
        run_name = Path(source).stem
    settings = _merge_settings(settings, overrides or {})
    config = validate_settings(Config, settings)
    if config.workdir is not None:
        return config

    if config.data.train is not None:
        run_name += f"-{config.data.train.name}"
    workdir = Path(DEFAULT_RUNS_DIRECTORY, run_name).resolve()
    return config.model_copy(update={"workdir": workdir})


def list_built_in_configs() -> dict[str, Path]:
    """Lists the configs that are installed with jaxsr.

    Returns:
        The path of each config's YAML file by its name, in alphabetical order.
    """
    package_directory = Path(__file__).parents[1]
    directory = package_directory / "configs"
    if not directory.is_dir():  # A wheel has it inside the package, and a checkout beside it.
        directory = package_directory.parent / "configs"
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def parse_yaml(text: str | bytes, source: object) -> Any:
    """Parses YAML 1.2, in which `1e-4` is a number and a duplicate key is an error.

    Args:
        text: the YAML document.
        source: the origin of `text`, such as its path, for the error message.

    Returns:
        The document as dictionaries, lists and scalars.
    """
    try:
        return YAML(typ="safe", pure=True).load(text)
    except (YAMLError, ValueError) as error:
        raise UserError(f"{source} is not valid YAML: {error}") from None


def dump_yaml(settings: Mapping[str, Any]) -> bytes:
    """Serializes `settings` as UTF-8 YAML."""
    buffer = io.BytesIO()
    YAML().dump(settings, buffer)
    return buffer.getvalue()


def dump_config(config: Config) -> bytes:
    """Serializes every field of `config` as YAML that `load_config` can read."""
    return dump_yaml(config.model_dump(mode="json"))


def _read_config_file(
    source: str | os.PathLike[str], base_directory: Path, visited_paths: tuple[Path, ...]
) -> dict[str, Any]:
    """Reads a config file, merged with the files that it extends.

    Args:
        source: a path relative to `base_directory`, or the name of a built-in config.
        base_directory: the working directory, or that of the file which extends `source`.
        visited_paths: the files that extend `source`, for detecting a cycle.
    """
    path = _find_config_file(source, base_directory)
    if path in visited_paths:
        raise UserError(f"{path} extends itself.")
    settings = parse_yaml(path.read_bytes(), path)
    if not isinstance(settings, dict):
        raise UserError(f"{path} has no settings. A config has lines such as 'steps: 1000'.")
    return _resolve_extends(settings, path.parent, (*visited_paths, path))


def _find_config_file(source: str | os.PathLike[str], base_directory: Path) -> Path:
    path = (base_directory / Path(source).expanduser()).resolve()
    if path.is_file():
        return path
    built_in_paths = list_built_in_configs()
    name = str(source).removesuffix(".yaml")
    if name not in built_in_paths:
        hint = suggest_name(name, built_in_paths)
        raise UserError(f"There is no config file or name '{source}'. {hint}")
    return built_in_paths[name]


def _resolve_extends(
    settings: Mapping[str, Any], base_directory: Path, visited_paths: tuple[Path, ...]
) -> dict[str, Any]:
    """Merges `settings` into those of the config that its `extends` field names, if any."""
    overrides = dict(settings)
    parent_source = overrides.pop("extends", None)
    inherited = {}
    if parent_source is not None:
        inherited = _read_config_file(str(parent_source), base_directory, visited_paths)
    return _merge_settings(inherited, overrides)


def _merge_settings(
    base: Mapping[str, Any], overrides: Mapping[str, Any], group_path: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Applies `overrides` to a copy of `base`, in order. Groups are merged field by field.

    Args:
        base: nested settings.
        overrides: nested settings, whose names may be dotted.
        group_path: the names of the groups that contain `base`, such as `("loss", "vgg")`.
    """
    merged = dict(base)
    for dotted_name, value in overrides.items():
        name, _, nested_name = str(dotted_name).partition(".")
        inherited = merged.get(name)
        if not isinstance(inherited, Mapping):
            inherited = {}

        if nested_name:
            value = {nested_name: value}
        else:
            if _replaces_group(name, value, group_path):
                inherited = {}
            value = _expand_shorthand(name, value, group_path)

        if isinstance(value, Mapping):
            if name in _NAMED_GROUPS:
                inherited = _select_inherited_arguments(inherited, value)
            value = _merge_settings(inherited, value, (*group_path, name))
        merged[name] = value
    return merged


def _replaces_group(name: str, value: Any, group_path: tuple[str, ...]) -> bool:
    """Returns whether setting `name` to `value` discards the inherited fields of that group."""
    if name == "loss":  # `loss` replaces all terms, whereas `loss.l2` adds one.
        return True
    if group_path == ("loss",):  # `loss.vgg: 2` keeps the arguments of the term.
        return False
    if group_path[:1] == ("loss",):  # An argument, such as `loss.vgg.layers`, is not merged.
        return True
    return name in _NAMED_GROUPS and value is None


def _expand_shorthand(name: str, value: Any, group_path: tuple[str, ...]) -> Any:
    """Expands a scalar that stands for a group, as in `loss: l2` or `model: RCAN`."""
    if name == "loss":
        if isinstance(value, str):
            return {value: 1.0}
        return value
    if group_path == ("loss",):
        return expand_loss_term(value)
    if name in _NAMED_GROUPS and group_path[:1] != ("loss",):
        if value is None:
            return {}
        if isinstance(value, str):
            return {"name": value}
    return value


def _select_inherited_arguments(
    inherited: Mapping[str, Any], overrides: Mapping[str, Any]
) -> Mapping[str, Any]:
    """Returns `inherited`, or only its `scale` if `overrides` changes the group's `name`."""
    if "name" not in overrides or overrides["name"] == inherited.get("name"):
        return inherited
    if "scale" in inherited:
        return {"scale": inherited["scale"]}
    return {}
