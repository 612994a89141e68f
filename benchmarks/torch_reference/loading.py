"""Loads the weights that jaxsr's worker wrote into the reference networks."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

from safetensors.torch import load_file
from torch import Tensor, nn

from benchmarks.torch_reference import networks


def load_network(directory: Path) -> nn.Module:
    """Builds the generator of `config.json`, with the weights of `model.safetensors`."""
    config = SimpleNamespace(**json.loads((directory / "config.json").read_text()))
    network = getattr(networks, config.name)(config)
    load_weights(network, directory / "model.safetensors")
    return network


def load_weights(network: nn.Module, path: Path) -> None:
    """Loads a safetensors file with jaxsr's parameter names and layouts into `network`."""
    state_dict = {}
    for stacked_name, stacked_tensor in load_file(path).items():
        for name, tensor in _unstack_blocks(stacked_name, stacked_tensor):
            if name.endswith("kernel"):
                tensor = tensor.permute(3, 2, 0, 1)  # From HWIO to OIHW.
            state_dict[re.sub(r"(kernel|scale|slope)$", "weight", name)] = tensor
    network.load_state_dict(state_dict)


def _unstack_blocks(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Splits `body.blocks.conv` along its leading axis into `body.0.conv`, `body.1.conv`, etc."""
    if ".blocks." not in name:
        yield name, tensor
        return
    for index, block_tensor in enumerate(tensor):
        yield from _unstack_blocks(name.replace(".blocks.", f".{index}.", 1), block_tensor)
