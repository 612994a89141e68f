"""The registered formats, and the detection of a state dict's format."""

from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from jaxsr._utils.errors import UserError, suggest_name
from jaxsr.models import MODELS
from jaxsr.weights.formats.base import TorchFormat
from jaxsr.weights.formats.unsupported import identify_unsupported_network
from jaxsr.weights.torch.converter import StateDict, Transform, select_mapped_keys
from jaxsr.weights.variables import format_names

FormatClass = TypeVar("FormatClass", bound=type[TorchFormat])

FORMATS: dict[tuple[str, str], TorchFormat] = {}
"""The formats by (network, layout). A network is exported in its first format by default."""

_DISCRIMINATOR_HINT = (
    "It is used in GAN training and cannot upscale images. "
    "Use the generator's file: net_g, not net_d or netD. "
    "From Python, jaxsr.weights.load_discriminator reads this one."
)


def register_format(format_class: FormatClass) -> FormatClass:
    """Registers a PyTorch format, so that loading, export and verification support it.

    Use it as a class decorator. Registering a format again from the same module replaces it.

    Args:
        format_class: a subclass of `TorchFormat`, whose `network` is already registered with
            `jaxsr.models.register`.

    Returns:
        `format_class`.
    """
    _check_format_class(format_class)
    registry_key = (format_class.network, format_class.layout.lower())
    existing_format = FORMATS.get(registry_key)
    if existing_format and existing_format.__module__ != format_class.__module__:
        raise UserError(
            f"{format_class.network} already has a format with layout='{format_class.layout}'. "
            "Choose another name."
        )
    FORMATS[registry_key] = format_class()
    return format_class


def get_export_format(network: str, layout: str | None = None) -> TorchFormat:
    """Returns the format of `network` that is named `layout`, by default its first."""
    formats = [candidate for candidate in FORMATS.values() if candidate.network == network]
    if not formats:
        raise UserError(
            f"{network} has no PyTorch format. Export it to ONNX, or add a format with "
            "jaxsr.weights.register_format."
        )
    return _filter_by_layout(formats, layout)[0]


def detect_formats(
    tensors: StateDict, layout: str | None = None, network: str | None = None
) -> list[TorchFormat]:
    """Finds the formats that a state dict may be in.

    Among the formats whose required keys are present, the one that maps the most keys is selected.

    Args:
        tensors: the state dict.
        layout: the name of the implementation that saved it, if known.
        network: the network to prefer, if the formats of several match.

    Returns:
        At least one format. All are of one network and have the same key map.

    Raises:
        UserError: no format matches. The message says what the state dict is, if that is known.
    """
    matches = _list_matching_formats(tensors)
    if not matches:
        _check_is_supported(tensors, mapped_keys=[])
        _check_for_nested_network(tensors)
        raise UserError(
            f"This is no network that jaxsr knows; its tensors are {format_names(tensors, 4)}. "
            f"{_describe_supported_networks()}"
        )

    def compute_rank(candidate: TorchFormat) -> tuple[bool, bool, int]:
        mapped_keys = select_mapped_keys(candidate.key_map, tensors)
        return candidate.network == network, _has_layout(candidate, layout), len(mapped_keys)

    best_match = max(matches, key=compute_rank)
    _check_is_supported(tensors, select_mapped_keys(best_match.key_map, tensors))
    equivalent_formats = [
        candidate
        for candidate in matches
        if candidate.network == best_match.network and candidate.key_map == best_match.key_map
    ]
    return _filter_by_layout(equivalent_formats, layout)


def _check_format_class(format_class: type[TorchFormat]) -> None:
    if not (isinstance(format_class, type) and issubclass(format_class, TorchFormat)):
        raise UserError(f"register_format takes a subclass of TorchFormat, not {format_class!r}.")
    class_name = format_class.__name__
    for attribute in ("network", "layout", "key_map", "required_keys"):
        if not getattr(format_class, attribute, None):
            raise UserError(f"{class_name} must set the class attribute `{attribute}`.")
    for attribute in ("required_keys", "ignored_keys"):
        if isinstance(getattr(format_class, attribute), str):
            raise UserError(f"`{class_name}.{attribute}` must be a tuple of strings, not a string.")
    registered_name = MODELS[format_class.network].__name__
    if format_class.network != registered_name:
        raise UserError(f"`{class_name}.network` must be spelled '{registered_name}'.")
    for pattern, entry in format_class.key_map.items():
        if not (isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[1], Transform)):
            raise UserError(
                f"`{class_name}.key_map['{pattern}']` must be a (key template, transform) tuple, "
                f"such as ('conv_first', jaxsr.weights.CONV2D), not {entry!r}."
            )


def _list_matching_formats(tensors: StateDict) -> list[TorchFormat]:
    return [candidate for candidate in FORMATS.values() if candidate.matches_keys(tensors)]


def _has_layout(torch_format: TorchFormat, layout: str | None) -> bool:
    return layout is None or torch_format.layout.lower() == layout.lower()


def _filter_by_layout(formats: list[TorchFormat], layout: str | None) -> list[TorchFormat]:
    selected_formats = [candidate for candidate in formats if _has_layout(candidate, layout)]
    if not selected_formats:
        hint = suggest_name(str(layout), [candidate.layout for candidate in formats])
        raise UserError(f"The layout '{layout}' does not fit this {formats[0].network}. {hint}")
    return selected_formats


def _check_is_supported(keys: Iterable[str], mapped_keys: Iterable[str]) -> None:
    """Raises a `UserError` that names the network, if it is a known one that has no format."""
    description = identify_unsupported_network(keys, mapped_keys)
    if description is None:
        return
    if description.endswith("discriminator"):
        raise UserError(f"This is {description}. {_DISCRIMINATOR_HINT}")
    raise UserError(f"This is {description}. {_describe_supported_networks()}")


def _check_for_nested_network(tensors: StateDict) -> None:
    """Raises a `UserError` that names the `--entry` to pass, if a submodule is a known network.

    It is not selected automatically, because the enclosing module may also process the image.
    """
    submodules: dict[str, dict[str, np.ndarray]] = {}
    for key, tensor in tensors.items():
        prefix, _, inner_key = key.partition(".")
        submodules.setdefault(prefix, {})[inner_key] = tensor
    prefixes = [prefix for prefix in submodules if _list_matching_formats(submodules[prefix])]
    if prefixes:
        options = format_names(f"--entry {prefix}" for prefix in prefixes)
        raise UserError(
            f"Its top-level modules are {format_names(submodules)}. "
            f"To load a network among them and ignore the rest, pass one of: {options}."
        )


def _describe_supported_networks() -> str:
    networks = ", ".join(sorted({network for network, _ in FORMATS}))
    return f"jaxsr loads {networks}; jaxsr.weights.register_format adds others."
