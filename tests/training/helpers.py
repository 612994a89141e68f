"""An optimizer and a discriminator that several training tests use."""

import jax
import optax
from flax import nnx

from jaxsr.layers import Conv, SpectralConv
from jaxsr.models import Discriminator, register_discriminator

LEARNING_RATE = 0.05


def build_recording_sgd():
    """Returns SGD without momentum, whose state is the last gradient."""

    def compute_updates(gradients, *_):
        updates = jax.tree.map(lambda gradient: -LEARNING_RATE * gradient, gradients)
        return updates, gradients

    return optax.GradientTransformation(init=lambda params: params, update=compute_updates)


@register_discriminator
class ShallowDiscriminator(Discriminator):
    """Compiles in a fraction of the U-Net's time."""

    def __init__(self, channels: int = 2, *, rngs):
        super().__init__()
        self.head = SpectralConv(3, channels, 4, stride=2, rngs=rngs)
        self.tail = Conv(channels, 1, 1, rngs=rngs)

    def forward(self, images):
        return self.tail(nnx.leaky_relu(self.head(images)))
