"""What the formats of EDSR and RCAN share: everything around the body, in three implementations."""

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np

from jaxsr._utils.errors import UserError
from jaxsr.models.residual_net import DIV2K_MEAN
from jaxsr.weights.formats import reference_layers
from jaxsr.weights.formats.base import Settings, StateDictView, TorchFormat
from jaxsr.weights.formats.reference_layers import TorchTensors, build_conv, build_upsampler
from jaxsr.weights.torch.converter import CONV2D, StateDict

Normalization = tuple[float, Iterable[float]]
"""Values for `pixel_range` and `mean`."""

ZERO_MEAN = (0.0, 0.0, 0.0)

BASICSR_KEY_MAP = {
    "head": ("conv_first", CONV2D),
    "after_body": ("conv_after_body", CONV2D),
    "tail.stages.{i}.conv": ("upsample.{2*i}", CONV2D),
    "tail.output": ("conv_last", CONV2D),
}
ORIGINAL_KEY_MAP = {
    "head": ("head.0", CONV2D),
    "tail.stages.{i}.conv": ("tail.0.{2*i}", CONV2D),
    "tail.output": ("tail.1", CONV2D),
}

# The mean shifts: 1x1 convolutions at both ends of the original implementation.
_MEAN_SHIFT_SHAPES = {
    "sub_mean.weight": (3, 3, 1, 1),
    "sub_mean.bias": (3,),
    "add_mean.weight": (3, 3, 1, 1),
    "add_mean.bias": (3,),
}
_MEAN_SHIFT_REQUIREMENT = "Its sub_mean and add_mean must be finite and invertible"


class ResidualNetFormat(TorchFormat):
    """A format of a network with a head, a residual body and a pixel-shuffle tail."""

    hard_coded_settings: ClassVar = {"activation": "relu"}
    searches_settings = True

    def infer_config(self, state_dict: StateDictView) -> Settings:
        channels, image_channels, _ = state_dict.get_conv_shape("head")
        scale = 1
        for index in range(state_dict.count_layers("tail.stages.{}.conv")):
            stage = state_dict.get_conv_shape(f"tail.stages.{index}.conv")
            scale *= math.isqrt(stage.out_channels // channels)
        return {"scale": scale, "channels": channels, "image_channels": image_channels}

    def list_candidate_configs(self, state_dict: StateDictView, config: Settings) -> list[Settings]:
        candidates = []
        for residual_scale in self.list_residual_scales(config):
            for pixel_range, mean in self.list_normalizations(state_dict.tensors):
                candidate = {
                    "residual_scale": residual_scale,
                    "pixel_range": float(pixel_range),
                    # Six digits undo the float32 rounding of `mean * pixel_range`.
                    "mean": [float(f"{value:.6g}") for value in mean],
                }
                candidates.append(candidate)
        return candidates

    def list_residual_scales(self, config: Settings) -> list[float]:
        """Lists the published values of `residual_scale`, the most likely first."""
        return [1.0, 0.1]

    def list_normalizations(self, tensors: StateDict) -> list[Normalization]:
        """Lists the likely input normalizations, the most likely first."""
        raise NotImplementedError

    def build_reference_blocks(self, config: Settings, tensors: TorchTensors) -> list[Any]:
        """Builds the residual blocks or groups of the reference module."""
        raise NotImplementedError


class BasicSRResidualFormat(ResidualNetFormat):
    """BasicSR, whose files do not store the normalization."""

    layout = "basicsr"
    wrapper_key = "params"

    def list_normalizations(self, tensors: StateDict) -> list[Normalization]:
        return [(255, DIV2K_MEAN), (1, DIV2K_MEAN), (1, ZERO_MEAN), (255, ZERO_MEAN)]

    def build_reference_module(self, config: Settings, tensors: TorchTensors) -> Any:
        from torch import nn

        def run_layers(module: Any, x: Any) -> Any:
            x = module.conv_first(x)
            x = x + module.conv_after_body(module.body(x))
            return module.conv_last(module.upsample(x))

        layers = {
            "conv_first": build_conv(tensors, "conv_first"),
            "body": nn.Sequential(*self.build_reference_blocks(config, tensors)),
            "conv_after_body": build_conv(tensors, "conv_after_body"),
            "upsample": build_upsampler(tensors, "upsample"),
            "conv_last": build_conv(tensors, "conv_last"),
        }
        return _build_normalized_module(config, tensors, layers, run_layers)


class OriginalResidualFormat(ResidualNetFormat):
    """EDSR-PyTorch and its descendants, whose files usually store the mean shifts."""

    layout = "original"

    def list_normalizations(self, tensors: StateDict) -> list[Normalization]:
        offset = compute_mean_offset(tensors)
        if offset is None:
            return [(1, ZERO_MEAN), (255, ZERO_MEAN)]
        pixel_range = 1 if 0 < np.abs(offset).max() <= 1 else 255
        return [(pixel_range, offset / pixel_range)]

    def preprocess_state_dict(self, tensors: StateDict) -> StateDict:
        return _fold_mean_shifts(_rename_output_conv(tensors))

    def create_buffers(self, model: Any) -> dict[str, np.ndarray]:
        if model.image_channels != 3:
            return {}
        offset = np.multiply(model.mean, model.pixel_range)
        identity = np.eye(3).reshape(3, 3, 1, 1)
        return {
            "sub_mean.weight": identity,
            "sub_mean.bias": -offset,
            "add_mean.weight": identity,
            "add_mean.bias": offset,
        }

    def build_reference_module(self, config: Settings, tensors: TorchTensors) -> Any:
        from torch import nn

        def run_layers(module: Any, x: Any) -> Any:
            x = module.head(x)
            return module.tail(x + module.body(x))

        if "tail.weight" in tensors:
            tail = build_conv(tensors, "tail")
        elif "tail.0.weight" in tensors:
            tail = nn.Sequential(build_conv(tensors, "tail.0"))
        else:
            tail = nn.Sequential(build_upsampler(tensors, "tail.0"), build_conv(tensors, "tail.1"))
        blocks = self.build_reference_blocks(config, tensors)
        layers = {
            "head": nn.Sequential(build_conv(tensors, "head.0")),
            "body": nn.Sequential(*blocks, build_conv(tensors, f"body.{len(blocks)}")),
            "tail": tail,
        }
        return _build_normalized_module(config, tensors, layers, run_layers)


def build_reference_branch(config: Settings, tensors: TorchTensors, prefix: str) -> Any:
    """Builds the convolution, activation and convolution of a residual block under `prefix`."""
    from torch import nn

    return nn.Sequential(
        build_conv(tensors, f"{prefix}.0"),
        reference_layers.build_activation(config["activation"]),
        build_conv(tensors, f"{prefix}.2"),
    )


def compute_mean_offset(tensors: StateDict) -> np.ndarray | None:
    """Returns the (3,) offset that `sub_mean` subtracts, or None if there are no mean shifts."""
    for key, shape in _MEAN_SHIFT_SHAPES.items():
        if key not in tensors or tensors[key].shape != shape:
            return None
    input_matrix, input_bias, _, _ = _get_mean_shifts(tensors)
    try:
        return -np.linalg.solve(input_matrix, input_bias)
    except np.linalg.LinAlgError:
        raise UserError(f"{_MEAN_SHIFT_REQUIREMENT}, but 'sub_mean.weight' is singular.") from None


def _get_mean_shifts(tensors: StateDict) -> list[np.ndarray]:
    """Returns the float64 matrix and bias of `sub_mean`, and then those of `add_mean`."""
    shifts = []
    for key in _MEAN_SHIFT_SHAPES:
        with np.errstate(invalid="ignore"):
            shift = tensors[key].astype(float).squeeze()
        if not np.isfinite(shift).all():
            raise UserError(f"{_MEAN_SHIFT_REQUIREMENT}, but '{key}' is not finite.")
        shifts.append(shift)
    return shifts


def _fold_mean_shifts(tensors: StateDict) -> StateDict:
    """Removes the mean shifts, whose offset the network applies through its `mean`.

    Some training code does not freeze the shifts. Whatever they compute beyond that offset is
    folded, exactly, into the first and last convolutions.
    """
    offset = compute_mean_offset(tensors)
    if offset is None:
        return tensors
    input_matrix, _, output_matrix, output_bias = _get_mean_shifts(tensors)
    folded = {key: tensor for key, tensor in tensors.items() if key not in _MEAN_SHIFT_SHAPES}
    # The converter reports a convolution that is missing, of the wrong shape or not finite.
    with contextlib.suppress(KeyError, ValueError), np.errstate(all="ignore"):
        head_weight = folded["head.0.weight"].astype(float)
        tail_weight = folded["tail.1.weight"].astype(float)
        tail_bias = folded["tail.1.bias"].astype(float)
        folded["head.0.weight"] = np.einsum("ochw,ci->oihw", head_weight, input_matrix)
        folded["tail.1.weight"] = np.einsum("oc,cihw->oihw", output_matrix, tail_weight)
        folded["tail.1.bias"] = output_matrix @ tail_bias + (output_bias - offset)
    return folded


def _rename_output_conv(tensors: StateDict) -> StateDict:
    """Renames the output convolution to `tail.1`. Without an upsampler it is `tail.0` or `tail`."""
    renamed = dict(tensors)
    for key in tensors:
        layer_name, _, variable_name = key.rpartition(".")
        new_key = f"tail.1.{variable_name}"
        if layer_name in ("tail", "tail.0") and new_key not in renamed:
            renamed[new_key] = renamed.pop(key)
    return renamed


def _build_normalized_module(
    config: Settings,
    tensors: TorchTensors,
    layers: dict[str, Any],
    run_layers: Callable[[Any, Any], Any],
) -> Any:
    """Builds a module that normalizes its input, calls `run_layers` and denormalizes the result."""
    import torch

    pixel_range = config["pixel_range"]
    mean = torch.tensor(config["mean"]).reshape(1, 3, 1, 1)
    if config["image_channels"] != 3:
        mean = mean.mean()
    applies_mean_shifts = False
    if "sub_mean.bias" in tensors:
        layers = layers | {name: build_conv(tensors, name) for name in ("sub_mean", "add_mean")}
        # super-image's EDSR stores the shifts but does not apply them.
        applies_mean_shifts = bool(mean.any() or not tensors["sub_mean.bias"].any())

    class PyTorchReference(torch.nn.Module):
        def forward(self, x: Any) -> Any:
            if applies_mean_shifts:
                output = run_layers(self, self.sub_mean(x * pixel_range))
                return self.add_mean(output) / pixel_range
            output = run_layers(self, (x - mean.to(x)) * pixel_range)
            return output / pixel_range + mean.to(x)

    module = PyTorchReference()
    for name, layer in layers.items():
        module.add_module(name, layer)
    module.load_state_dict(tensors)
    return module
