"""Builds the optimizer and the learning-rate schedule that a config describes."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxsr.config.schema import Config, OptimizerConfig

# Muon treats a convolution kernel as a matrix from (height, width, input channels) to the outputs.
_KERNEL_DIMENSIONS = optax.contrib.MuonDimensionNumbers((-4, -3, -2), -1)


def build_schedule(config: Config, peak_learning_rate: float | None = None) -> optax.Schedule:
    """Builds the product of the config's cosine cycles, halvings and linear warm-up.

    Args:
        config: gives `schedule`, `steps` and `optimizer.learning_rate`.
        peak_learning_rate: replaces `optimizer.learning_rate`.

    Returns:
        A function from the number of completed updates to the learning rate.
    """
    settings = config.schedule
    peak_rate = peak_learning_rate or config.optimizer.learning_rate
    final_rate = settings.final_learning_rate
    halving_counts = collections.Counter(settings.halve_at)
    halving_schedule = optax.piecewise_constant_schedule(
        1.0, {step: 0.5**count for step, count in halving_counts.items()}
    )

    # Optax's `alpha` and `linear_schedule` round differently from the final rate and the warm-up
    # below. Using them would change the bits of a resumed run.
    def compute_learning_rate(update_count: ArrayLike) -> Array:
        step = jnp.asarray(update_count, jnp.float32)
        rate = jnp.asarray(peak_rate)
        if settings.cosine_cycles:
            period = config.steps / settings.cosine_cycles
            cosine_factor = optax.cosine_decay_schedule(1.0, period)(step % period)
            rate = final_rate + (peak_rate - final_rate) * cosine_factor
        warmup_factor = jnp.minimum((step + 1) / (settings.warmup_steps + 1), 1)
        return rate * halving_schedule(step) * warmup_factor

    return compute_learning_rate


def build_optimizer(
    config: Config, peak_learning_rate: float | None = None
) -> optax.GradientTransformation:
    """Builds the chain of gradient clipping, Adam, Muon or SGD, weight decay and the schedule.

    Args:
        config: gives `optimizer` and the arguments of `build_schedule`.
        peak_learning_rate: replaces `optimizer.learning_rate`.

    Returns:
        A chain that always has four links, whose indices are keys in checkpoints.
    """
    settings = config.optimizer
    clipping = optax.identity()
    if settings.clip_norm:
        clipping = optax.clip_by_global_norm(settings.clip_norm)
    return optax.chain(
        clipping,
        _build_preconditioner(settings),
        optax.add_decayed_weights(settings.weight_decay),
        optax.scale_by_learning_rate(build_schedule(config, peak_learning_rate)),
    )


def _build_preconditioner(settings: OptimizerConfig) -> optax.GradientTransformation:
    """Returns the transformation from gradients to update directions, without a learning rate."""
    if settings.name == "sgd":
        return optax.identity()
    if settings.name == "adam":
        return optax.scale_by_adam(*settings.betas)
    return optax.contrib.muon(
        learning_rate=-1.0,  # The schedule and the sign come later in the chain.
        adam_b1=settings.betas[0],
        adam_b2=settings.betas[1],
        consistent_rms=0.2,  # Updates as large as Adam's, so that one learning rate serves both.
        muon_weight_dimension_numbers=_get_muon_dimensions,
    )


def _get_muon_dimensions(params: optax.Params) -> Any:
    """Selects Muon for the convolution kernels, and Adam (None) for the other parameters."""
    return jax.tree.map(lambda param: _KERNEL_DIMENSIONS if param.ndim >= 4 else None, params)
