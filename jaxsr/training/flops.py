"""Counts the floating-point operations of a train step from shapes."""

from typing import Any

from flax import nnx
from jax import Array

from jaxsr import models
from jaxsr.training.objective import LossNetworks, Objective
from jaxsr.training.step import TrainStep


class _LossModule(nnx.Module):
    """Wraps the loss terms as a network, so that `count_flops` can count them."""

    scale = 1

    def __init__(self, objective: Objective, image_channels: int) -> None:
        def compute_terms(images: Array, networks: LossNetworks) -> list[Array]:
            return [
                objective.compute_term(name, images, images, **networks.get(name, {}))
                for name in objective.functions
            ]

        self.compute_terms = compute_terms
        self.networks = nnx.data(objective.networks)
        self.image_channels = image_channels

    def __call__(self, images: Array) -> Any:
        return self.compute_terms(images, self.networks)


def count_flops_per_patch(step: TrainStep, model: models.Model, patch_size: int) -> int:
    """Counts twice the multiply-adds of the networks as published, as utilization figures do.

    A gradient in a layer's input or in its weights counts as one more forward pass. The count
    ignores the work that jaxsr saves (folding, Winograd) or adds (degradation, `remat`).

    Args:
        step: gives the scale, the losses and the discriminator.
        model: the generator that `step` trains.
        patch_size: the height and width of a target, in pixels.

    Returns:
        The FLOPs of one step, divided by the batch size.
    """
    scale = step.degradation.scale
    image_channels = models.get_image_channels(model)
    lr_size = patch_size // scale
    total = 3 * models.count_flops(models.clone_with_scale(model, scale), lr_size, lr_size)
    if step.objective.networks:
        # The count has a forward pass each on `sr` and `hr`. The gradient in `sr` adds a third.
        loss_module = _LossModule(step.objective, image_channels)
        total += models.count_flops(loss_module, patch_size, patch_size) * 3 // 2
    if step.discriminator_trainer is not None:
        network = step.discriminator_trainer.network
        discriminator = nnx.merge(network.graph, network.params, network.buffers, copy=True)
        discriminator.image_channels = image_channels
        # Three passes each on `hr` and `sr`, and one for the generator's gradient.
        total += 7 * models.count_flops(discriminator, patch_size, patch_size)
    return total
