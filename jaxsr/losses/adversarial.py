"""GAN losses, computed from a discriminator's logits for real and for generated images."""

from typing import Literal, get_args

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.nn import relu, softplus

from jaxsr._utils.errors import UserError, suggest_name
from jaxsr.losses.registry import register
from jaxsr.ops import to_float

GANLossType = Literal["ordinary", "relativistic", "hinge", "least_squares"]
"""The objectives of, in order, Goodfellow et al. (2014), Jolicoeur-Martineau (2019), Lim and Ye
(2017), and Mao et al. (2017)."""


@register
def gan(sr: Array, hr: Array, network: nnx.Module, kind: GANLossType = "ordinary") -> Array:
    """Runs a discriminator on both batches, and computes the generator's adversarial loss.

    Args:
        sr: the generated images, (N, H, W, C).
        hr: the real images, (N, H, W, C).
        network: the discriminator. Its statistics are not updated.
        kind: the objective.

    Returns:
        The scalar `gan_generator` of the logits.
    """
    network = nnx.clone(network)
    return gan_generator(network(hr), network(sr), kind)


def gan_generator(
    real: Array, fake: Array, kind: GANLossType = "ordinary", axis_name: str | None = None
) -> Array:
    """Computes the loss that the generator minimizes.

    >>> float(gan_generator(jnp.ones(4), jnp.full(4, -1.0), "least_squares"))
    4.0

    Args:
        real: the logits of real images, in any shape. Only "relativistic" reads them, as constants.
        fake: the logits of generated images, in any shape.
        kind: the objective.
        axis_name: under `shard_map` or `pmap`, the axis that the relativistic means span.

    Returns:
        A scalar in at least float32.
    """
    real = lax.stop_gradient(to_float(real))
    fake = to_float(fake)
    match kind:
        case "ordinary":
            return softplus(-fake).mean()
        case "relativistic":
            real_mean, fake_mean = _average_logits(real, fake, axis_name)
            return _compute_cross_entropy(fake - real_mean, real - fake_mean) / 2
        case "hinge":
            return -fake.mean()
        case "least_squares":
            return jnp.square(fake - 1).mean()
    raise _create_unknown_kind_error(kind)


def gan_discriminator(
    real: Array, fake: Array, kind: GANLossType = "ordinary", axis_name: str | None = None
) -> Array:
    """Computes the loss that the discriminator minimizes.

    Args:
        real: the logits of real images, in any shape.
        fake: the logits of generated images, in any shape.
        kind: the objective. As in ESRGAN, no gradient flows through the relativistic means.
        axis_name: under `shard_map` or `pmap`, the axis that the relativistic means span.

    Returns:
        A scalar in at least float32.
    """
    real = to_float(real)
    fake = to_float(fake)
    match kind:
        case "ordinary":
            return _compute_cross_entropy(real, fake)
        case "relativistic":
            real_mean, fake_mean = lax.stop_gradient(_average_logits(real, fake, axis_name))
            return _compute_cross_entropy(real - fake_mean, fake - real_mean) / 2
        case "hinge":
            return relu(1 - real).mean() + relu(1 + fake).mean()
        case "least_squares":
            return jnp.square(real - 1).mean() + jnp.square(fake).mean()
    raise _create_unknown_kind_error(kind)


def _average_logits(real: Array, fake: Array, axis_name: str | None) -> tuple[Array, Array]:
    """Returns the means of `real` and of `fake`, across the devices of `axis_name` if it is set."""
    if axis_name is None:
        return real.mean(), fake.mean()
    means = lax.pmean(jnp.stack([real.mean(), fake.mean()]), axis_name)  # One collective for both.
    return means[0], means[1]


def _compute_cross_entropy(positive_logits: Array, negative_logits: Array) -> Array:
    """Returns the sum of the mean binary cross-entropies for the labels 1 and 0."""
    return softplus(-positive_logits).mean() + softplus(negative_logits).mean()


def _create_unknown_kind_error(kind: str) -> UserError:
    return UserError(f"Unknown GAN loss '{kind}'. {suggest_name(kind, get_args(GANLossType))}")
