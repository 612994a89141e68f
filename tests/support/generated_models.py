"""Randomly composed networks that cover the types of state that a user's module may hold."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxsr
from jaxsr.layers import Stack

CHANNELS = 4


def sample_array(rngs, *shape):
    return jax.random.uniform(rngs.params(), (CHANNELS**2,))[: np.prod(shape)].reshape(shape)


class ChannelMix(nnx.Module):
    def __init__(self, rngs):
        self.kernel = nnx.Param(sample_array(rngs, CHANNELS, CHANNELS) - 0.5)

    def __call__(self, x):
        return x + jnp.tanh(x @ self.kernel[...])


class Dropout(nnx.Dropout):
    def __init__(self, rngs):
        super().__init__(0.3, rngs=rngs)


class Noise(nnx.Module):
    """Samples from its random stream in `eval()` too."""

    def __init__(self, rngs):
        self.rngs = nnx.Rngs(noise=rngs.params())

    def __call__(self, x):
        return x + 0.1 * jax.random.uniform(self.rngs.noise(), (1, 1, 1, CHANNELS))


class JaxConstants(nnx.Module):
    def __init__(self, rngs):
        self.index = jnp.arange(CHANNELS)[::-1]
        self.projection = sample_array(rngs, CHANNELS, CHANNELS)

    def __call__(self, x):
        return jnp.take(x, self.index, axis=-1) @ self.projection


class NumpyConstants(nnx.Module):
    def __init__(self, rngs):
        self.gain = np.linspace(0.5, 1, CHANNELS).reshape(1, 1, 1, -1)
        self.mask = (np.arange(CHANNELS) > 0).reshape(1, 1, 1, -1)

    def __call__(self, x):
        return jnp.where(self.mask, x * self.gain, x)


class Statistics(nnx.BatchNorm):
    def __init__(self, rngs):
        super().__init__(CHANNELS, momentum=0.5, rngs=rngs)


class PythonValues(nnx.Module):
    def __init__(self, rngs):
        self.rates = jnp.linspace(0.8, 0.9, 2).tolist()  # This cannot be traced.
        self.options = {"offset": 0.1}

    def __call__(self, x):
        return x * self.rates[1] + self.options["offset"]


class NestedContainers(nnx.Module):
    def __init__(self, rngs):
        shared = ChannelMix(rngs)
        self.blocks = nnx.List([nnx.List([shared, ChannelMix(rngs)]), nnx.List([shared])])
        self.table = nnx.data({"items": [ChannelMix(rngs), sample_array(rngs, 1, 1, 1, CHANNELS)]})

    def __call__(self, x):
        for group in self.blocks:
            for layer in group:
                x = layer(x)
        layer, offset = self.table["items"]
        return layer(x) + offset


class Stacked(Stack):
    def __init__(self, rngs):
        def make_block(rngs):
            layer_types = (ChannelMix, Dropout, JaxConstants, NumpyConstants, Statistics)
            return nnx.Sequential(*(layer_type(rngs) for layer_type in layer_types))

        super().__init__(make_block, 2, rngs=rngs)


LAYER_TYPES = [
    *(Dropout, Noise, JaxConstants, NumpyConstants),
    *(Statistics, PythonValues, NestedContainers, Stacked),
]
SEEDS = range(3)


def choose_layer_types(seed):
    """Any three consecutive seeds from a multiple of three include every type."""
    order = np.random.default_rng(seed // 3).permutation(len(LAYER_TYPES))
    return [LAYER_TYPES[index] for index in order[seed % 3 :: 3]]


@jaxsr.models.register
class Generated(jaxsr.models.Generator):
    def __init__(self, seed: int = 0, *, rngs: nnx.Rngs):
        super().__init__(scale=1)
        self.head = nnx.Param(sample_array(rngs, 3, CHANNELS))
        self.body = nnx.Sequential(*(layer_type(rngs) for layer_type in choose_layer_types(seed)))
        self.tail = nnx.Param(sample_array(rngs, CHANNELS, 3) - 0.5)

    def forward(self, lr):
        return 0.5 + 0.4 * jnp.tanh(0.3 * self.body(lr @ self.head[...]) @ self.tail[...])


class Windowed(nnx.Module):
    """Subtracts each 4x4 window's mean, so it needs a size multiple. It returns `(sr, aux)`."""

    scale = 2
    size_multiple = 4

    def __init__(self):
        self.gain = nnx.Param(jnp.asarray([0.5, 0.3, 0.2], jnp.float32).reshape(1, 1, 1, 3))

    def __call__(self, lr):
        batch_size, height, width, _ = lr.shape
        windows = lr.reshape(batch_size, height // 4, 4, width // 4, 4, 3)
        centered = (windows - windows.mean((2, 4), keepdims=True)).reshape(lr.shape)
        sr = 0.5 + self.gain[...] * centered
        return sr.repeat(2, 1).repeat(2, 2), {"mean": lr.mean()}


def compute_windowed_reference(lr):
    """Returns the output of a new `Windowed` for a batch of any size, by NumPy."""
    _, height, width, _ = lr.shape
    padded = np.pad(lr, [(0, 0), (0, -height % 4), (0, -width % 4), (0, 0)], "reflect")
    for top, left in np.ndindex(padded.shape[1] // 4, padded.shape[2] // 4):
        window = padded[:, 4 * top : 4 * top + 4, 4 * left : 4 * left + 4]
        window -= window.mean((1, 2), keepdims=True)
    sr = 0.5 + np.array([0.5, 0.3, 0.2]) * padded[:, :height, :width]
    return sr.repeat(2, 1).repeat(2, 2)
