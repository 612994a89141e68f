"""Compares a network with a PyTorch module, and finds the first layer at which they diverge."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxsr._utils.errors import UserError
from jaxsr.layers import Conv, intermediates
from jaxsr.layers.recording import record
from jaxsr.models import Generator
from jaxsr.models.generator import get_image_channels
from jaxsr.models.pre_upsampling import PreUpsamplingNet
from jaxsr.models.registry import get_model_config
from jaxsr.ops import enlarge, replace_y, rgb_to_y
from jaxsr.weights.formats.base import Settings, TorchFormat, format_settings
from jaxsr.weights.formats.registry import detect_formats
from jaxsr.weights.importing import list_config_candidates
from jaxsr.weights.torch.converter import StateDict, to_float32

DEFAULT_TOLERANCE = 1e-4

TorchModule = Any
"""A `torch.nn.Module`. PyTorch is optional, so its types are not imported."""

LayerKeys = frozenset[str]
"""The PyTorch keys of a layer's or a block's weights, which identify it in both networks."""


@dataclass(frozen=True)
class Verification:
    """The result of running two implementations on one input.

    Attributes:
        reference_name: what jaxsr was compared with.
        difference: the largest absolute difference between the outputs, on the scale [0, 1].
        ok: whether it is within the tolerance.
        diverges_at: if not, the first PyTorch block whose output differs, or else "the output".
        unverified_settings: the settings that the comparison cannot confirm, because the reference
            was built with the same values or does not depend on them.
    """

    reference_name: str
    difference: float
    ok: bool
    diverges_at: str | None = None
    unverified_settings: Settings = field(default_factory=dict, hash=False)

    def __str__(self) -> str:
        sentences = [f"Largest difference from {self.reference_name}: {self.difference:.1e}."]
        sentences.append("They match." if self.ok else "They do NOT match.")
        if self.diverges_at:
            sentences.append(f"They first diverge at {self.diverges_at}.")
        if self.unverified_settings:
            values = format_settings(self.unverified_settings)
            sentences.append(f"Unverified, because the tensors do not reveal them: {values}.")
        return " ".join(sentences)


def verify(
    model: Generator,
    module: TorchModule,
    lr: np.ndarray | None = None,
    *,
    tolerance: float = DEFAULT_TOLERANCE,
) -> Verification:
    """Compares a network with a PyTorch module that holds the same weights.

    Args:
        model: the jaxsr network.
        module: takes (N, C, H, W) in [0, 1] or, for SRCNN and VDSR, the interpolated channels that
            they refine. It runs in `eval()` mode, on its own device.
        lr: the input, (N, H, W, C) floats. By default it is seeded noise of 21x30 pixels.
        tolerance: the largest difference that counts as a match. For outputs above 1 it is
            relative.

    Returns:
        The largest difference and, if it is too large, the first block that differs.
    """
    if lr is None:
        lr = np.random.default_rng(0).uniform(0.25, 0.75, (1, 21, 30, get_image_channels(model)))
    lr = np.asarray(lr, np.float32)
    with jax.default_matmul_precision("highest"):
        actual = np.asarray(model(lr))
        expected = _run_reference(model, module, lr)
        result = compare_outputs(actual, expected, _describe_module(module), tolerance)
        if not result.ok:
            block_name = _find_first_divergence(model, module, lr, tolerance)
            result = replace(result, diverges_at=block_name or "the output")
    return replace(result, unverified_settings=getattr(module, "unverified_settings", {}))


def upstream_module(model: Generator, tensors: StateDict) -> TorchModule:
    """Builds the PyTorch module that `jaxsr convert --verify` uses. It needs the `verify` extra.

    The module loads `tensors` under their own keys, and takes no weight from `model`. It comes from
    `build_reference_module` of the tensors' format.

    Args:
        model: supplies the settings that the tensors do not reveal.
        tensors: the state dict that the model was loaded from, as `read_tensors` returns it.

    Returns:
        The module. Its attribute `unverified_settings` holds the settings of `model` that a
        comparison with it cannot confirm; `verify` reports them.
    """
    config = get_model_config(model)
    torch_format = detect_formats(tensors, network=config["name"])[0]
    module = _build_reference_module(torch_format, config, tensors)
    candidate = list_config_candidates([torch_format], tensors)[0]
    unknown_names = candidate.get_unknown_settings({})
    module.unverified_settings = {name: config[name] for name in unknown_names if name in config}
    return module


def compare_outputs(
    actual: np.ndarray,
    expected: np.ndarray,
    reference_name: str,
    tolerance: float = DEFAULT_TOLERANCE,
) -> Verification:
    """Compares jaxsr's output, `actual`, with that of the reference. Other shapes never match."""
    if actual.shape != expected.shape:
        return Verification(reference_name, np.inf, ok=False)
    difference = float(np.abs(actual - expected).max())
    max_difference = tolerance * max(np.abs(actual).max(), 1)
    return Verification(reference_name, difference, ok=bool(difference <= max_difference))


def _build_reference_module(
    torch_format: TorchFormat, config: Settings, tensors: StateDict
) -> TorchModule:
    try:
        import torch

        torch_tensors = {key: torch.tensor(to_float32(tensor)) for key, tensor in tensors.items()}
        return torch_format.build_reference_module(config, torch_tensors)
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "spandrel"):
            raise
        raise UserError("--verify needs PyTorch: pip install 'jax-superres[verify]'") from None
    except (KeyError, RuntimeError) as error:
        raise UserError(
            f"The installed PyTorch code cannot run this network ({str(error)[:200]!r}). "
            "Compare with your own module: jaxsr.weights.verify(model, module)."
        ) from None


def _describe_module(module: TorchModule) -> str:
    class_name = type(module).__name__
    package = type(module).__module__.partition(".")[0]
    if package == "__main__":
        return f"your {class_name}"
    return f"{package}'s {class_name}"


def _run_reference(model: Generator, module: TorchModule, lr: np.ndarray) -> np.ndarray:
    """Runs `module` with the interpolation and color conversion that `model` has built in."""
    if not isinstance(model, PreUpsamplingNet):
        return _apply_torch_nhwc(module, lr)
    interpolated = enlarge(jnp.asarray(lr), model.scale, "bicubic")
    if not model.y_only:
        return _apply_torch_nhwc(module, interpolated)
    refined_y = _apply_torch_nhwc(module, rgb_to_y(interpolated))
    return np.asarray(replace_y(interpolated, jnp.asarray(refined_y)))


def _apply_torch_nhwc(module: TorchModule, images: np.ndarray | Array) -> np.ndarray:
    """Runs an NCHW module on (N, H, W, C) `images`, and returns its output in that layout."""
    import torch

    was_training = module.training
    batch = torch.tensor(np.asarray(images)).permute(0, 3, 1, 2).to(next(module.parameters()))
    try:
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            output = module.eval()(batch)
    finally:
        module.train(was_training)
    return _to_numpy(output).transpose(0, 2, 3, 1)


def _to_numpy(tensor: Any) -> np.ndarray:
    return tensor.float().cpu().numpy()


def _find_first_divergence(
    model: Generator, module: TorchModule, lr: np.ndarray, tolerance: float
) -> str | None:
    """Returns the name of the first submodule to finish with a different output than jaxsr's.

    A layer finishes before the block that contains it, so the innermost cause is found.
    """
    import torch

    network = get_model_config(model)["name"]
    try:
        torch_format = detect_formats(module.state_dict(), network=network)[0]
        if torch_format.network != network:
            return None
        jaxsr_outputs = _record_outputs(model, torch_format, lr)
    except UserError:
        return None

    # A block and the `Sequential` inside it have the same keys, and either one may match.
    has_match: dict[LayerKeys, bool] = {}
    module_names: dict[LayerKeys, str] = {}

    def compare_output(name: str, keys: LayerKeys, layer: Any, inputs: Any, output: Any) -> None:
        if not isinstance(output, torch.Tensor):
            return
        is_match = _features_match(jaxsr_outputs[keys], _to_numpy(output), tolerance)
        has_match[keys] = has_match.get(keys, False) or is_match
        module_names[keys] = name

    hooks = []
    for name, layer in module.named_modules():
        keys = frozenset(key for key, _ in layer.named_parameters(name))
        if keys in jaxsr_outputs:
            hooks.append(layer.register_forward_hook(partial(compare_output, name, keys)))
    try:
        _run_reference(model, module, lr)
    finally:
        for hook in hooks:
            hook.remove()
    for keys, is_match in has_match.items():
        if not is_match:
            return module_names[keys]
    return None


def _features_match(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    """Compares channels-last features with PyTorch's, which are NCHW or channels-last tokens."""
    layouts = []
    if expected.ndim == 4:
        layouts.append(expected.transpose(0, 2, 3, 1))
    if expected.size == actual.size and expected.shape[-1:] == actual.shape[-1:]:
        layouts.append(expected.reshape(actual.shape))
    return any(compare_outputs(actual, features, "", tolerance).ok for features in layouts)


class _OutputRecorder(nnx.Module):
    """Makes a layer's output available to `intermediates`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        output = super().__call__(*args, **kwargs)
        record(self, "output", output)
        return output


class _RecordingConv(_OutputRecorder, Conv):
    pass


class _RecordingLinear(_OutputRecorder, nnx.Linear):
    pass


_RECORDING_CLASSES: dict[type, type] = {Conv: _RecordingConv, nnx.Linear: _RecordingLinear}


def _record_outputs(
    model: Generator, torch_format: TorchFormat, lr: np.ndarray
) -> dict[LayerKeys, np.ndarray]:
    """Returns the output of each convolution, linear layer and stacked block of `model`."""
    locations = list(torch_format.create_converter(model).iterate_locations())
    model = nnx.clone(model)
    model.set_attributes(fold=False, raise_if_not_found=False)
    for _, layer in nnx.iter_modules(model):
        if type(layer) in _RECORDING_CLASSES:
            layer.__class__ = _RECORDING_CLASSES[type(layer)]
    recorded = {path: np.asarray(x) for path, x in intermediates(model, jnp.asarray(lr)).items()}

    # A tensor belongs to its layer, and to one block of each stack around that layer.
    keys_by_output = defaultdict(set)
    for location in locations:
        layer_path = location.path.rpartition(".")[0]
        keys_by_output[f"{layer_path}.output", location.block_indices].add(location.key)
        for depth, stack_path in enumerate(location.stack_paths, start=1):
            keys_by_output[f"{stack_path}.features", location.block_indices[:depth]].add(
                location.key
            )
    outputs = {}
    for (path, index), keys in keys_by_output.items():
        if path in recorded:
            outputs[frozenset(keys)] = recorded[path][index]
    return outputs
