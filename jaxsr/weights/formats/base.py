"""The interface of a PyTorch format."""

import fnmatch
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from flax import nnx

from jaxsr._utils.errors import UserError
from jaxsr.models import Generator
from jaxsr.models.registry import get_model_config
from jaxsr.weights.torch.converter import Converter, KeyMap, Shape, StateDict, resolve_key

Settings = dict[str, Any]
"""Constructor arguments of a network, by name."""


class TorchFormat:
    """Describes how one PyTorch implementation stores one network.

    A subclass sets `network`, `layout`, `key_map` and `required_keys`, and implements
    `infer_config`. After `register_format`, `jaxsr.load`, `export_torch` and `verify` support it.

    Each entry of `key_map` has the form `path_pattern: (key_template, transform)`:

        "head": ("conv_first", CONV2D),
        "body.blocks.{i}.mlp": ("layers.{2*i+1}.fc", LINEAR),
        "body.blocks.{i}.position_table": ("layers.{2*i+1}.bias_table", IDENTITY),

    The pattern is the dotted path of a layer or of a single variable. `{i}` matches an index, in
    an `nnx.List` or after the `blocks` of a `Stack`. Braces in the template hold sums of products
    of integers, those indices and the network's settings. For a layer, `kernel`, `scale`, `slope`
    and `embedding` become `weight`, to which the transform applies; `mean` and `var` become
    `running_mean` and `running_var`; other variables, such as `bias`, keep their names.

    Attributes:
        network: the registered name of the jaxsr network.
        layout: the name of the implementation, for `--layout` and `--to-layout`.
        key_map: the PyTorch key and the transform for every layer or variable.
        required_keys: PyTorch keys that identify the format when a file has all of them.
        ignored_keys: glob patterns for tensors that are dropped on import, such as index buffers.
        wrapper_key: the key under which the implementation saves a state dict, if any.
        hard_coded_settings: settings that the implementation has no argument for, but that its
            forks change without changing a key.
        searches_settings: whether `residual_scale`, `activation`, `pixel_range` and `mean` are
            searched for by running the network. Otherwise the first candidate config is assumed.
    """

    network: ClassVar[str]
    layout: ClassVar[str]
    key_map: ClassVar[KeyMap]
    required_keys: ClassVar[tuple[str, ...]]
    ignored_keys: ClassVar[tuple[str, ...]] = ()
    wrapper_key: ClassVar[str | None] = None
    hard_coded_settings: ClassVar[Mapping[str, Any]] = {}
    searches_settings: ClassVar[bool] = False

    def matches_keys(self, tensors: StateDict) -> bool:
        """Returns whether the state dict `tensors` may be in this format."""
        return all(key in tensors for key in self.required_keys)

    def infer_config(self, state_dict: "StateDictView") -> Settings:
        """Returns the constructor arguments that the keys and shapes of `state_dict` determine."""
        raise NotImplementedError(f"{type(self).__name__} must implement `infer_config`.")

    def list_candidate_configs(
        self, state_dict: "StateDictView", config: Settings
    ) -> list[Settings]:
        """Lists likely values for the arguments that shapes do not determine.

        Args:
            state_dict: the tensors as they were saved.
            config: the result of `infer_config`.

        Returns:
            At least one dict of arguments, the most likely first. All have the same keys.
        """
        return [{}]

    def preprocess_state_dict(self, tensors: StateDict) -> StateDict:
        """Returns `tensors` as `key_map` expects them: with aliases renamed or branches fused."""
        return tensors

    def create_buffers(self, model: Any) -> dict[str, np.ndarray]:
        """Returns the tensors that an export of `model` needs in addition to those of `key_map`."""
        return {}

    def get_key_variables(self, model: Any) -> Settings:
        """Returns the values that key templates can name, by default the settings of `model`."""
        if isinstance(model, Generator):
            return get_model_config(model)
        return {}

    def build_reference_module(self, config: Settings, tensors: dict[str, Any]) -> Any:
        """Builds the PyTorch module that `--verify` compares with; by default, spandrel's.

        It must not use `key_map`, or an error in that map would be on both sides of the comparison.

        Args:
            config: all settings of the jaxsr network.
            tensors: the state dict as it was saved, as `torch.Tensor`s.

        Returns:
            A `torch.nn.Module` that has loaded `tensors` and takes (N, C, H, W) images in [0, 1].
        """
        import spandrel

        try:
            return spandrel.ModelLoader().load_from_state_dict(tensors).model
        except spandrel.UnsupportedModelError as error:
            raise RuntimeError("spandrel does not support its architecture") from error

    def create_converter(self, model: nnx.Module) -> Converter:
        """Returns the converter between `model` and this format."""
        description = f"{self.network} in the {self.layout} layout"
        return Converter(model, self.key_map, self.get_key_variables(model), description)

    def convert_from_torch(self, tensors: StateDict, model: nnx.Module) -> dict[str, np.ndarray]:
        """Returns the arrays of `model`, by dotted path, for the state dict `tensors`."""
        tensors = self.preprocess_state_dict(tensors)
        weights = {key: tensor for key, tensor in tensors.items() if not self._is_ignored(key)}
        return self.create_converter(model).convert_from_torch(weights)

    def convert_to_torch(self, model: nnx.Module) -> dict[str, np.ndarray]:
        """Returns the state dict of `model`, with C-contiguous tensors."""
        tensors = self.create_converter(model).convert_to_torch() | self.create_buffers(model)
        return {key: np.asarray(tensor, order="C") for key, tensor in tensors.items()}

    def _is_ignored(self, key: str) -> bool:
        return any(fnmatch.fnmatchcase(key, pattern) for pattern in self.ignored_keys)


class ConvShape(NamedTuple):
    """The dimensions of a convolution kernel."""

    out_channels: int
    in_channels: int
    kernel_size: int


@dataclass(frozen=True)
class StateDictView:
    """A state dict, addressed by jaxsr paths so that one `infer_config` serves several layouts.

    A path has an index after each `blocks`, as in `body.blocks.0.conv1`. Keyword arguments supply
    the settings that its key template names.

    Attributes:
        torch_format: the format whose key map translates the paths.
        tensors: the state dict as it was saved, by PyTorch key.
        file_name: the name of the file, which may state a scale.
    """

    torch_format: TorchFormat
    tensors: StateDict
    file_name: str = ""

    def has_variable(self, path: str, **key_variables: int) -> bool:
        """Returns whether there is a tensor for the variable at `path`, such as `head.bias`."""
        return self._get_key(path, key_variables) in self.tensors

    def get_shape(self, path: str, rank: int, **key_variables: int) -> Shape:
        """Returns the PyTorch shape of the tensor for the variable at `path`.

        Raises:
            UserError: the tensor is missing, is empty or does not have `rank` axes.
        """
        key = self._get_key(path, key_variables)
        prefix = f"It resembles {self.torch_format.network}, but the tensor '{key}'"
        if key not in self.tensors:
            raise UserError(f"{prefix} is missing.")
        shape = self.tensors[key].shape
        if len(shape) != rank or 0 in shape:
            raise UserError(f"{prefix} has the shape {shape}.")
        return shape

    def get_conv_shape(self, path: str, **key_variables: int) -> ConvShape:
        """Returns the dimensions of the convolution layer at `path`."""
        shape = self.get_shape(f"{path}.kernel", 4, **key_variables)
        return ConvShape(*shape[:3])

    def count_layers(self, pattern: str, **key_variables: int) -> int:
        """Counts the consecutive layers for the `{}` in `pattern`, as in `body.blocks.{}.conv1`."""
        count = 0
        while self._has_layer(pattern.format(count), key_variables):
            count += 1
        return count

    def _has_layer(self, path: str, key_variables: dict[str, int]) -> bool:
        has_weight = self.has_variable(f"{path}.kernel", **key_variables)
        return has_weight or self.has_variable(f"{path}.bias", **key_variables)

    def _get_key(self, path: str, key_variables: dict[str, int]) -> str:
        entry = resolve_key(self.torch_format.key_map, path, key_variables)
        if entry is None:
            format_name = type(self.torch_format).__name__
            raise UserError(f"No pattern in `{format_name}.key_map` matches the path '{path}'.")
        return entry[0]


def format_settings(settings: Mapping[str, Any]) -> str:
    """Returns space-separated NAME=VALUE pairs, each in the syntax of `--set`."""
    assignments = []
    for name, value in settings.items():
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        assignments.append(f"{name}={text}")
    return " ".join(assignments)


def parse_scale(file_name: str) -> int | None:
    """Returns the scale in a name such as "srcnn_x2.pth" or "3x_Faces.pth", if there is one."""
    match = re.search(r"(?<!\d)x([1-8])(?!\d)|(?<![\dx])([1-8])x(?!\d)", file_name.lower())
    if match is None:
        return None
    return int(match[1] or match[2])
