"""Fingerprints of the networks, losses and degradations that a user has registered.

A config holds only their names. Their outputs for fixed inputs show whether their code has changed
since a run began, and are unaffected by comments, formatting and renamed variables.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxsr._utils.registry import Registry
from jaxsr.config.schema import Config
from jaxsr.degrade.degradation import DEGRADATIONS, build_degradation
from jaxsr.degrade.stage import STAGES
from jaxsr.losses.registry import LOSSES
from jaxsr.models import Model
from jaxsr.models.generator import apply_model, get_image_channels, set_compute_dtype
from jaxsr.models.registry import has_user_code

LossTermFunction = Callable[[str, Array, Array], Array]
"""Maps the name of a term in `config.loss`, `sr` and `hr` to that term's unweighted value."""

Summaries = dict[str, list[float]]
"""A few output values by component: "network", "degradation" and "loss NAME"."""

_MAX_BATCH_SIZE = 2
_OUTPUT_SAMPLE_COUNT = 128
_RELATIVE_TOLERANCE = 1e-4
# Below 1, so that a deep network does not amplify the rounding differences between machines.
_WEIGHT_GAIN = 0.5


def summarize_user_code(
    config: Config, network: Model, compute_loss_term: LossTermFunction
) -> Summaries:
    """Evaluates each component of a run that is, or contains, a user's registered code.

    Args:
        config: the run's config, with all settings of its network.
        network: the network that `config.model` describes.
        compute_loss_term: evaluates a term of `config.loss` with its arguments.

    Returns:
        The summary of each such component. It is empty if `config` names only built-in ones.
    """
    outputs = {}
    with jax.default_matmul_precision("highest"):
        if has_user_code(config.model.model_dump()):
            outputs["network"] = _evaluate_network(config, network)
        if _names_user_code(config.degradation.model_dump(), [DEGRADATIONS, STAGES]):
            outputs["degradation"] = _evaluate_degradation(config, network)
        for name, term in config.loss.items():
            if term.weight > 0 and _names_user_code(name, [LOSSES]):
                outputs[f"loss {name}"] = _evaluate_loss(config, network, name, compute_loss_term)
    return {name: np.nan_to_num(output).ravel().tolist() for name, output in outputs.items()}


def list_changed_components(old: Summaries, new: Summaries) -> list[str]:
    """Lists the components whose outputs differ by more than the rounding of different machines.

    Args:
        old: the saved summaries. A component that is missing is accepted, since runs of earlier
            versions store none.
        new: the current summaries.

    Returns:
        A phrase for each changed component, such as "the code of the network".
    """
    changes = []
    for name, summary in new.items():
        if name not in old:
            continue
        tolerance = _RELATIVE_TOLERANCE * np.abs(old[name]).max()
        if not np.allclose(summary, old[name], rtol=0, atol=tolerance):
            changes.append(f"the code of the {name}")
    return changes


def _names_user_code(settings: Any, registries: Sequence[Registry]) -> bool:
    """Returns whether any string in the nested `settings` names a user's entry in `registries`."""
    names = [value for value in jax.tree.leaves(settings) if isinstance(value, str)]
    for registry, name in itertools.product(registries, names):
        entry = registry.find(name)
        if entry is not None and not entry.__module__.startswith("jaxsr."):
            return True
    return False


def _evaluate_network(config: Config, network: Model) -> np.ndarray:
    """Returns a sample of the output of a float32 copy of `network` with fixed random weights.

    The initial weights would not do: they depend on `finetune.source`, and a layer that is
    initialized to zero hides the layers before it.
    """
    rng = np.random.RandomState(0)  # Unlike `default_rng`, it is stable across NumPy versions.

    def sample_weights(array: Array) -> Array:
        fan_in = math.prod(array.shape[-4:-1])
        stddev = _WEIGHT_GAIN / math.sqrt(fan_in)
        return jnp.asarray(rng.normal(0, stddev, array.shape), array.dtype)

    module: Any = nnx.clone(network)
    nnx.update(module, jax.tree.map(sample_weights, nnx.state(module, nnx.Param)))
    set_compute_dtype(module, jnp.float32)
    module.eval()
    lr = _sample_images(config, network, config.data.patch_size // network.scale, seed=0)
    sr = np.asarray(nnx.jit(apply_model)(module, lr), np.float64)
    return rng.choice(sr.ravel(), _OUTPUT_SAMPLE_COUNT)


def _evaluate_degradation(config: Config, network: Model) -> np.ndarray:
    """Returns statistics of the outputs. Single pixels are rounded, so they vary by machine."""
    degradation = build_degradation(config.degradation.model_dump(), network.scale)
    size_with_margins = config.data.patch_size + 2 * degradation.margin * degradation.scale
    hr = _sample_images(config, network, size_with_margins, seed=0)
    statistics = []
    for output in degradation(jax.random.key(0), hr):
        images = np.asarray(output, np.float64)
        position_weights = np.random.RandomState(1).normal(size=images.shape)
        statistics += [images.mean(), images.std(), (images * position_weights).mean()]
    return np.array(statistics)


def _evaluate_loss(
    config: Config, network: Model, name: str, compute_loss_term: LossTermFunction
) -> np.ndarray:
    sr = _sample_images(config, network, config.data.patch_size, seed=0)
    hr = _sample_images(config, network, config.data.patch_size, seed=1)
    return np.asarray(compute_loss_term(name, sr, hr), np.float64)


def _sample_images(config: Config, network: Model, size: int, seed: int) -> Array:
    """Returns uniform noise in [0, 1) of shape (N, size, size, C), with the network's channels."""
    batch_size = min(config.data.batch_size, _MAX_BATCH_SIZE)
    shape = (batch_size, size, size, get_image_channels(network))
    return jnp.asarray(np.random.RandomState(seed).uniform(size=shape), jnp.float32)
