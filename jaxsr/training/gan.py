"""The GAN losses and the discriminator's update within a train step."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from jaxsr import losses
from jaxsr._utils.types import PyTree
from jaxsr.layers.spectral import SingularVector
from jaxsr.training.data_parallel import DataParallel
from jaxsr.training.network import TrainableNetwork
from jaxsr.training.objective import GAN_TERM


class DiscriminatorState(NamedTuple):
    """The discriminator's training state. `buffers` are singular vectors or batch statistics."""

    params: PyTree
    buffers: PyTree
    optimizer: optax.OptState


class GANGradients(NamedTuple):
    """The result of the discriminator's forward and backward passes.

    Attributes:
        sr: the gradient of the generator's loss in the generator's output.
        params: the gradient of the discriminator's loss in the discriminator's parameters.
        buffers: the discriminator's updated buffers.
        metrics: both losses, and the mean logits of the real and the generated images.
    """

    sr: Array
    params: PyTree
    buffers: PyTree
    metrics: dict[str, Array]


class DiscriminatorTrainer:
    """A discriminator, its optimizer, and the type of GAN loss that both networks minimize.

    Attributes:
        compares_samples: whether the loss is relativistic or the network has batch statistics.
    """

    def __init__(
        self,
        discriminator: nnx.Module,
        optimizer: optax.GradientTransformation,
        parallel: DataParallel,
        kind: losses.GANLossType = "ordinary",
    ) -> None:
        self.network = TrainableNetwork(discriminator, parallel)
        self._optimizer = optimizer
        self._parallel = parallel
        self._loss_type = kind
        batch_statistics = nnx.state(discriminator, nnx.Not((nnx.Param, SingularVector)))
        self.compares_samples = kind == "relativistic" or bool(batch_statistics)

    def create_state(self, params: PyTree, buffers: PyTree) -> DiscriminatorState:
        """Returns the state before step 1."""
        return DiscriminatorState(params, buffers, self._optimizer.init(params))

    def compute_gradients(self, state: DiscriminatorState, sr: Array, hr: Array) -> GANGradients:
        """Runs the discriminator once on `hr` and once on `sr`, for the losses of both networks.

        The published recipes run it again after the generator's update, but on the same images
        and with the same weights.

        Args:
            state: the discriminator's weights.
            sr: the generator's (N, H, W, C) output.
            hr: the targets, of the same shape.

        Returns:
            The gradients of both losses, with the new buffers and the metrics.
        """
        logits, pullback, buffers = self.network.compute_vjp(state.params, state.buffers, [hr], sr)
        generator_cotangents, generator_loss = self._differentiate_loss(
            losses.gan_generator, logits
        )
        discriminator_cotangents, discriminator_loss = self._differentiate_loss(
            losses.gan_discriminator, logits
        )
        metrics = {
            GAN_TERM: generator_loss,
            "discriminator": discriminator_loss,
            "real_logit": self._parallel.compute_local_means(jnp.mean, logits[0], networks={}),
            "fake_logit": self._parallel.compute_local_means(jnp.mean, logits[1], networks={}),
        }
        # The compiler removes the unused half of each backward pass.
        _, sr_gradient = pullback(generator_cotangents)
        params_gradient, _ = pullback(discriminator_cotangents)
        return GANGradients(sr_gradient, params_gradient, buffers, metrics)

    def update_state(
        self, state: DiscriminatorState, gradients: PyTree, buffers: PyTree
    ) -> DiscriminatorState:
        """Returns `state` after one optimizer update with `gradients`, and with new `buffers`."""
        updates, optimizer_state = self._optimizer.update(gradients, state.optimizer, state.params)
        params = optax.apply_updates(state.params, updates)
        return DiscriminatorState(params, buffers, optimizer_state)

    def _differentiate_loss(
        self, loss: Callable[..., Array], logits: list[Array]
    ) -> tuple[list[Array], Array]:
        """Returns the gradient of `loss` in the real and fake `logits`, and its value."""
        loss = functools.partial(loss, kind=self._loss_type, axis_name=self._parallel.axis_name)

        def compute_loss(logits: list[Array]) -> tuple[Array, Array]:
            value = self._parallel.compute_local_means(loss, *logits, networks={})
            return value.mean(), value

        return jax.grad(compute_loss, has_aux=True)(logits)
