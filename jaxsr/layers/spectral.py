"""Spectral normalization (Miyato et al., ICLR 2018)."""

import chex
import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxsr.layers.init import uniform
from jaxsr.ops import conv2d


class SingularVector(nnx.Variable[Array]):
    """The estimate of a singular vector. Unlike a batch statistic, it is independent of inputs."""


class SpectralConv(nnx.Module):
    """A convolution without bias whose kernel is divided by its largest singular value.

    As in PyTorch, each call first updates the singular vectors by one power iteration, except after
    `eval()`.

    Args:
        in_channels: the number of input channels.
        out_channels: the number of output channels.
        kernel_size: the height and width of the kernel.
        stride: the step between output pixels, in input pixels.
        rngs: the random streams for the initial weights.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        *,
        stride: int = 1,
        rngs: nnx.Rngs,
    ) -> None:
        kernel, _ = uniform(rngs.params(), (kernel_size, kernel_size, in_channels, out_channels))
        u, v = _run_power_iteration(kernel, jax.random.normal(rngs.params(), (out_channels,)))
        self.kernel = nnx.Param(kernel)
        self.u = SingularVector(u)
        self.v = SingularVector(v)
        self.stride = stride
        self.deterministic = False  # `train()` and `eval()` set the attribute of this name.

    def __call__(self, x: Array) -> Array:
        kernel = self.kernel[...]
        if not self.deterministic:
            self.u[...], self.v[...] = _run_power_iteration(lax.stop_gradient(kernel), self.u[...])
        spectral_norm = jnp.einsum(
            "hwio,hwi,o->", kernel, self.v[...], self.u[...], precision="highest"
        )
        padding = (kernel.shape[0] - 1) // 2
        return conv2d(x, kernel / spectral_norm, stride=self.stride, padding=padding)


@jax.jit
def _run_power_iteration(kernel: Array, u: Array) -> tuple[Array, Array]:
    """Returns the next `u`, (O,), and `v`, (H, W, I), for an (H, W, I, O) kernel."""
    chex.assert_shape(kernel, (None, None, None, len(u)))
    v = _normalize(jnp.einsum("hwio,o->hwi", kernel, u, precision="highest"))
    u = _normalize(jnp.einsum("hwio,hwi->o", kernel, v, precision="highest"))
    return u, v


def _normalize(x: Array) -> Array:
    return x / jnp.maximum(jnp.linalg.vector_norm(x), 1e-12)
