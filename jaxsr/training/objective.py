"""The weighted sum of losses that the generator minimizes."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxsr import degrade, losses
from jaxsr.training.data_parallel import DataParallel

GAN_TERM = "gan"
"""The name of the loss term that a discriminator supplies."""

LossTerms = Mapping[str, float | Mapping[str, Any]]
"""By name, each loss's weight, or a mapping of its `weight`, `sharpen` and its own arguments."""

LossNetworks = Mapping[str, Mapping[str, nnx.Module]]
"""The frozen networks of the losses, by term name and then by argument name."""

# Validation logs its scores under these names.
_VALIDATION_METRIC_NAMES = ("psnr", "ssim")
# The losses that can be evaluated on shards of a batch and averaged. A user's loss may be a sum, or
# compare samples.
_SAMPLE_MEAN_LOSSES = (
    losses.l1,
    losses.l2,
    losses.charbonnier,
    losses.psnr,
    losses.ssim,
    losses.fft,
    losses.total_variation,
    losses.color,
    losses.vgg,
    losses.lpips,
)


class Objective:
    """A weighted sum of registered losses.

    Attributes:
        weights: each term's weight.
        arguments: each term's arguments, other than networks.
        networks: each term's frozen networks, which `compute_gradient` takes as an argument.
        functions: the function of each term except the GAN's.
        is_sample_mean: whether all of those functions are known to be means over the samples.
    """

    def __init__(self, terms: LossTerms) -> None:
        self.weights: dict[str, float] = {}
        self.arguments: dict[str, dict[str, Any]] = {}
        self.networks: dict[str, dict[str, nnx.Module]] = {}
        self._sharpened_terms = set()
        for name, term in terms.items():
            settings = dict(term) if isinstance(term, Mapping) else {"weight": term}
            self.weights[name] = settings.pop("weight", 1.0)
            if settings.pop("sharpen", False):
                self._sharpened_terms.add(name)
            self.arguments[name], networks = split_loss_arguments(settings)
            if networks:
                self.networks[name] = networks
        self.functions = {name: losses.LOSSES[name] for name in terms if name != GAN_TERM}
        self.is_sample_mean = all(loss in _SAMPLE_MEAN_LOSSES for loss in self.functions.values())

    def compute_targets(self, hr: Array) -> dict[str, Array]:
        """Returns each term's target: the (N, H, W, C) batch `hr`, sharpened if the term asks."""
        targets = dict.fromkeys(self.weights, hr)
        if self._sharpened_terms:
            targets |= dict.fromkeys(self._sharpened_terms, degrade.unsharp_mask(hr))
        return targets

    def compute_term(self, name: str, sr: Array, hr: Array, /, **networks: nnx.Module) -> Array:
        """Returns the unweighted value of the term `name`, given its frozen networks."""
        return self.functions[name](sr, hr, **self.arguments[name], **networks)

    def compute_gradient(
        self,
        sr: Array,
        targets: Mapping[str, Array],
        networks: LossNetworks,
        parallel: DataParallel,
    ) -> tuple[Array, dict[str, Array]]:
        """Differentiates the weighted sum of all terms except the GAN's.

        Args:
            sr: the generator's (N, H, W, C) output.
            targets: from `compute_targets`.
            networks: `self.networks`, with traced weights.
            parallel: the mesh over which `sr` and `targets` are sharded.

        Returns:
            The gradient in `sr`; and the sum as `loss`, with each unweighted term. These metrics
            may have one value for each device, which `DataParallel.all_reduce` averages.
        """

        def compute_total(sr: Array) -> tuple[Array, dict[str, Array]]:
            total = jnp.zeros((), sr.dtype)
            metrics = {"loss": total}
            for name, function in self.functions.items():
                term = functools.partial(self.compute_term, name)
                term_networks = networks.get(name, {})
                if function in _SAMPLE_MEAN_LOSSES:
                    value = parallel.compute_local_means(
                        term, sr, targets[name], networks=term_networks
                    )
                else:  # It gets the whole batch, and XLA partitions it.
                    value = term(sr, targets[name], **term_networks)
                metrics[_get_metric_name(name)] = value
                metrics["loss"] += self.weights[name] * value
                total += self.weights[name] * value.mean()
            return total, metrics

        return jax.grad(compute_total, has_aux=True)(sr)

    def sum_non_gan_terms(self, metrics: Mapping[str, float]) -> float:
        """Returns the sum that `compute_gradient` differentiates, from a step's `metrics`."""
        return sum(self.weights[name] * metrics[_get_metric_name(name)] for name in self.functions)


def split_loss_arguments(
    arguments: Mapping[str, Any],
) -> tuple[dict[str, Any], dict[str, nnx.Module]]:
    """Splits a loss's keyword arguments into the constant ones and the networks."""
    constants = {}
    networks = {}
    for name, value in arguments.items():
        if isinstance(value, nnx.Module):
            networks[name] = value
        else:
            constants[name] = value
    return constants, networks


def _get_metric_name(term_name: str) -> str:
    if term_name in _VALIDATION_METRIC_NAMES:
        return f"{term_name}_loss"
    return term_name
