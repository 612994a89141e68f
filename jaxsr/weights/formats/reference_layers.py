"""`torch.nn` building blocks for the reference modules of `--verify`.

Layers take their sizes from a state dict's own keys and shapes, never from a key map. PyTorch is
optional, so each function imports it.
"""

import math
from collections import OrderedDict
from typing import Any

from jaxsr._utils.errors import UserError

TorchTensors = dict[str, Any]
"""A state dict of `torch.Tensor`s."""


def build_conv(tensors: TorchTensors, name: str) -> Any:
    """Builds the size-preserving convolution whose weight is `tensors[f"{name}.weight"]`."""
    from torch import nn

    out_channels, in_channels, kernel_size, _ = tensors[f"{name}.weight"].shape
    has_bias = f"{name}.bias" in tensors
    return nn.Conv2d(in_channels, out_channels, kernel_size, padding="same", bias=has_bias)


def build_sequential(**layers: Any) -> Any:
    """Builds an `nn.Sequential` with named layers."""
    from torch import nn

    return nn.Sequential(OrderedDict(layers))


def build_upsampler(tensors: TorchTensors, prefix: str) -> Any:
    """Builds the alternating convolutions and pixel shuffles under `prefix`."""
    from torch import nn

    upsampler = nn.Sequential()
    while f"{prefix}.{len(upsampler)}.weight" in tensors:
        conv = build_conv(tensors, f"{prefix}.{len(upsampler)}")
        factor = math.isqrt(conv.out_channels // conv.in_channels)
        upsampler.extend([conv, nn.PixelShuffle(factor)])
    return upsampler


def build_activation(activation: str | dict[str, Any]) -> Any:
    """Builds the layer for the value of a network's `activation` setting."""
    from torch import nn

    options = activation if isinstance(activation, dict) else {"name": activation}
    layers = {
        "relu": nn.ReLU(),
        "leaky_relu": nn.LeakyReLU(options.get("slope", 0.2)),
        "gelu": nn.GELU(),
        "silu": nn.SiLU(),
    }
    if options["name"] not in layers:
        raise UserError(
            f"There is no PyTorch reference for activation={options['name']}. "
            "Compare with your own module: jaxsr.weights.verify(model, module)."
        )
    return layers[options["name"]]


def add_skip_connection(module: Any, residual_scale: float = 1.0) -> Any:
    """Makes `module` return `x + residual_scale * module(x)`, without changing its keys."""
    module.register_forward_hook(lambda _, inputs, output: inputs[0] + residual_scale * output)
    return module


def multiply_by_input(module: Any) -> Any:
    """Makes `module` return `x * module(x)`, without changing its keys."""
    module.register_forward_hook(lambda _, inputs, output: inputs[0] * output)
    return module


def list_children(tensors: TorchTensors, prefix: str, layer_name: str) -> list[str]:
    """Lists the modules `prefix.0`, `prefix.1`, ... up to the first that lacks `layer_name`."""
    names: list[str] = []
    while f"{prefix}.{len(names)}.{layer_name}.weight" in tensors:
        names.append(f"{prefix}.{len(names)}")
    return names
