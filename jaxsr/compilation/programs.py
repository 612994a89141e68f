"""Lowers jaxsr's programs, or any function, from shapes alone."""

import contextlib
import io
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxsr import backend
from jaxsr.compilation.abstract_networks import AbstractNetworkLoader
from jaxsr.config import Config
from jaxsr.devices import get_abstract_arrays
from jaxsr.inference.predictor import lower_forward
from jaxsr.models import Model
from jaxsr.training import TrainStep, inputs, setup


def build_abstract_step(config: Config, devices: Sequence[jax.Device]) -> tuple[Model, TrainStep]:
    """Builds the model and the step of `jaxsr train`, with shapes instead of weights.

    Args:
        config: from `jaxsr.config.load_config`.
        devices: real devices, or those of `get_target_devices`.

    Returns:
        The model, and a step that can be lowered but not executed.
    """
    loader = AbstractNetworkLoader()
    with contextlib.redirect_stdout(io.StringIO()):  # The setup logs the frozen parameters.
        model, config = setup.build_model(config, None, loader)
        return model, setup.build_train_step(config, model, devices=devices, loader=loader)


def lower_train_step(config: Config, devices: Sequence[jax.Device]) -> jax.stages.Lowered:
    """Lowers the step that `jaxsr train` runs on 8-bit RGB images.

    Args:
        config: from `jaxsr.config.load_config`. Its data is not read.
        devices: real devices, or those of `get_target_devices`.

    Returns:
        The program, for `compile_program`.
    """
    _, step = build_abstract_step(config, devices)
    return step.lower(inputs.build_abstract_batch(config, step.degradation))


def lower_upscale(
    config: Config, height: int, width: int, devices: Sequence[jax.Device]
) -> jax.stages.Lowered:
    """Lowers the program that `jaxsr upscale` runs on one 8-bit tile.

    Args:
        config: gives the model and the precision.
        height, width: the tile size in input pixels.
        devices: the program runs on the first of them.

    Returns:
        The program, for `compile_program`.
    """
    model, _ = setup.build_model(config, None, AbstractNetworkLoader())
    return lower_forward(model, height, width, devices)


def lower_function(
    function: Callable[..., Any], *arguments: Any, devices: Sequence[jax.Device]
) -> jax.stages.Lowered:
    """Lowers any function with the backend and the compiler options of `devices`.

    Args:
        function: a function that `jax.jit` accepts.
        arguments: trees of arrays or `jax.ShapeDtypeStruct`s. Every device gets a full copy.
        devices: real devices, or those of `get_target_devices`.

    Returns:
        The program, for `compile_program`.
    """
    replicated = jax.NamedSharding(jax.sharding.Mesh(devices, ("data",)), jax.P())
    argument_types = get_abstract_arrays(arguments, replicated)
    jitted = jax.jit(
        lambda *arguments: function(*arguments),  # `function` need not be hashable.
        out_shardings=replicated,
        compiler_options=backend.get_compiler_options(devices),
    )
    with backend.use_backend(backend.select_backend(devices)):
        return jitted.lower(*argument_types)
