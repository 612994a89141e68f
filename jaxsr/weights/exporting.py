"""Exports a network as a PyTorch state dict."""

import os
from pathlib import Path

import numpy as np

from jaxsr._utils.errors import UserError
from jaxsr._utils.files import write_atomically
from jaxsr.models import Generator
from jaxsr.models.registry import build_abstract_model, get_model_config, resolve_model_config
from jaxsr.weights.formats.base import Settings, TorchFormat, format_settings
from jaxsr.weights.formats.registry import get_export_format
from jaxsr.weights.importing import list_config_candidates
from jaxsr.weights.model_file import create_metadata
from jaxsr.weights.torch.converter import StateDict, to_float32
from jaxsr.weights.torch.writer import serialize_state_dict
from jaxsr.weights.variables import load_state_dict


def to_state_dict(model: Generator, layout: str | None = None) -> dict[str, np.ndarray]:
    """Converts a network's weights to the state dict of a PyTorch implementation.

    >>> from flax import nnx
    >>> from jaxsr.models import EDSR
    >>> model = EDSR(2, channels=8, blocks=1, rngs=nnx.Rngs(0))
    >>> to_state_dict(model, "original")["body.0.body.2.weight"].shape
    (8, 8, 3, 3)

    Args:
        model: a network that has a PyTorch format.
        layout: the implementation. By default it is the network's first: BasicSR or the original.

    Returns:
        The tensors by key, with PyTorch's axis order and with floats as float32.

    Raises:
        UserError: the implementation would compute another function than `model`.
    """
    _, tensors, _ = _convert_and_check(model, layout)
    return tensors


def export_torch(
    model: Generator, path: str | os.PathLike[str], layout: str | None = None
) -> list[str]:
    """Writes `to_state_dict(model, layout)` as the implementation saves it, without PyTorch.

    The file also holds the settings, so `jaxsr.load` restores the same network.

    Args:
        model: a network that has a PyTorch format.
        path: the file to create or replace.
        layout: the implementation. By default it is the network's first.

    Returns:
        Lines for the user: the layout, and the settings that must be passed to the PyTorch code.
    """
    torch_format, tensors, nondefault_settings = _convert_and_check(model, layout)
    content = serialize_state_dict(tensors, create_metadata(model), torch_format.wrapper_key)
    write_atomically(Path(path).expanduser(), content)

    summary = f"{torch_format.network} in the {torch_format.layout} layout"
    if torch_format.wrapper_key:
        summary += f", under the key '{torch_format.wrapper_key}'"
    notes = [f"{summary}."]
    if nondefault_settings:
        values = format_settings(nondefault_settings)
        notes.append(f"Other programs cannot tell from the file that it has {values}.")
    return notes


def _convert_and_check(
    model: Generator, layout: str | None
) -> tuple[TorchFormat, dict[str, np.ndarray], Settings]:
    """Returns the format, the state dict and the settings that differ from the format's guess."""
    config = get_model_config(model)
    torch_format = get_export_format(config["name"], layout)
    tensors = {key: to_float32(x) for key, x in torch_format.convert_to_torch(model).items()}

    # The PyTorch network has the settings that its shapes determine, those that it takes as
    # arguments, and defaults for all others.
    candidate = list_config_candidates([torch_format], tensors)[0]
    arguments = {name: config[name] for name in candidate.assumed}
    torch_config = resolve_model_config(**candidate.settings | arguments)
    unsupported_names = [name for name in config if config[name] != torch_config[name]]
    if unsupported_names and not _is_equivalent(model, torch_config, torch_format, tensors):
        values = ", ".join(f"{name}={config[name]}" for name in unsupported_names)
        raise UserError(
            f"The {torch_format.layout} {torch_format.network} has no {values}, and would compute "
            "a different output. Export to ONNX instead."
        )
    nondefault_settings = {
        name: value for name, value in arguments.items() if value != candidate.assumed[name]
    }
    return torch_format, tensors, nondefault_settings


def _is_equivalent(
    model: Generator, config: Settings, torch_format: TorchFormat, tensors: StateDict
) -> bool:
    """Returns whether the network of `config`, with the weights `tensors`, equals `model`.

    Different settings can give the same function: `upsampler="icnr"` only changes initialization.
    """
    reference_model = build_abstract_model(config)
    load_state_dict(reference_model, torch_format.convert_from_torch(tensors, reference_model))
    reference_model.dtype = model.dtype
    lr = np.random.default_rng(0).random((1, 9, 11, model.image_channels), np.float32)
    actual = np.asarray(model(lr))
    expected = np.asarray(reference_model(lr))
    return actual.shape == expected.shape and np.allclose(actual, expected, rtol=0, atol=1e-6)
