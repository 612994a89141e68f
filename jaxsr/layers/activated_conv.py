"""A convolution followed by an activation."""

from flax import nnx
from jax import Array

from jaxsr.layers.activations import get_expansion
from jaxsr.layers.base import Local
from jaxsr.layers.conv import Conv
from jaxsr.layers.init import Initializer, uniform
from jaxsr.layers.registry import LayerSpec, build_layer


class ActivatedConv(Local):
    """Computes activation(norm(conv(x))) on (N, H, W, C) features.

    Args:
        in_channels: the number of input channels.
        out_channels: the number of channels after the activation.
        kernel_size: the height and width of the kernel.
        activation: the last layer.
        norm: the layer between the convolution and the activation.
        use_bias: whether the convolution adds a learned bias.
        init: the initializer of the convolution; see `layers.init`.
        rngs: the random streams for the initial weights.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        *,
        activation: LayerSpec = "relu",
        norm: LayerSpec = None,
        use_bias: bool = True,
        init: Initializer = uniform,
        rngs: nnx.Rngs,
    ) -> None:
        self.activation = build_layer("activation", activation, out_channels, rngs=rngs)
        hidden_channels = out_channels * get_expansion(self.activation)
        self.conv = Conv(
            in_channels, hidden_channels, kernel_size, use_bias=use_bias, init=init, rngs=rngs
        )
        self.norm = build_layer("norm", norm, hidden_channels, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.activation(self.norm(self.conv(x))).astype(x.dtype)
