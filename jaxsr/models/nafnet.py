"""Chen et al., "Simple Baselines for Image Restoration", ECCV 2022."""

from functools import partial
from typing import ClassVar

from flax import nnx
from jax import Array
from jax.typing import DTypeLike
from pydantic import PositiveInt

from jaxsr._utils.errors import UserError
from jaxsr.layers import Conv, LayerSpec, NAFBlock, Stack
from jaxsr.models.generator import Generator
from jaxsr.models.registry import register
from jaxsr.ops import enlarge, pad_to_multiple, pixel_shuffle

_GOPRO = {"encoders": (1, 1, 1, 28), "middle": 1, "decoders": (1, 1, 1, 1), "local_pooling": 384}


@register
class NAFNet(Generator):
    """A U-Net of `NAFBlock`s that predicts a residual. The defaults are the SIDD model of width 32.

    Above scale 1, it ends in a pixel shuffle and adds the bilinear upsampling of the input. Without
    encoders, as in the preset "sr", that is the single-image NAFSSR (Chu et al., CVPRW 2022).

    Args:
        scale: the upsampling factor.
        channels: the number of channels at full resolution. Each level doubles it.
        encoders: the number of blocks at each level of the encoder, from full resolution down.
        middle: the number of blocks at the lowest resolution.
        decoders: the number of blocks at each level of the decoder, up to full resolution.
        local_pooling: the size of the attention's pooling window in input pixels (TLC; Chu et al.,
            ECCV 2022). None pools over the image. Published models use 1.5 times the patch size.
        attention: the attention layer of each block.
        activation: the activation of each block.
        norm: the normalization layer of each block.
        depthwise: whether the 3x3 convolution of each block filters each channel separately.
        spatial_expansion: the channel expansion factor in the first branch of each block.
        channel_expansion: the channel expansion factor in the second branch of each block.
        image_channels: 3 for RGB, 1 for grayscale.
        dtype: the dtype that the layers compute in. None means that of the input.
        remat: whether the backward pass recomputes the blocks, to save memory.
        rngs: the random streams for the initial weights.
    """

    presets: ClassVar = {
        "sidd-32": {},
        "sidd-64": {"channels": 64},
        "gopro-32": _GOPRO,
        "gopro-64": {**_GOPRO, "channels": 64},
        "sr": {"scale": 4, "channels": 48, "encoders": (), "middle": 16, "decoders": ()},
    }
    pads_input = True

    def __init__(
        self,
        scale: PositiveInt = 1,
        *,
        channels: PositiveInt = 32,
        encoders: tuple[PositiveInt, ...] = (2, 2, 4, 8),
        middle: PositiveInt = 12,
        decoders: tuple[PositiveInt, ...] = (2, 2, 2, 2),
        local_pooling: PositiveInt | None = None,
        attention: LayerSpec = "sca",
        activation: LayerSpec = "simple_gate",
        norm: LayerSpec = "layer",
        depthwise: bool = True,
        spatial_expansion: PositiveInt = 2,
        channel_expansion: PositiveInt = 2,
        image_channels: PositiveInt = 3,
        dtype: DTypeLike | None = None,
        remat: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        if len(encoders) != len(decoders):
            raise UserError(f"{len(encoders)} encoders need as many decoders, not {len(decoders)}.")
        if local_pooling and attention != "sca":
            raise UserError("`local_pooling` needs attention='sca'. Set it to None for others.")
        super().__init__(scale, image_channels, dtype)
        level_count = len(encoders)
        self.size_multiple = 2**level_count
        widths = [channels * 2**level for level in range(level_count + 1)]

        def build_stack(level: int, depth: int) -> Stack:
            level_attention = attention
            if local_pooling:
                level_attention = {"name": "sca", "window": max(local_pooling // 2**level, 1)}
            make_block = partial(
                NAFBlock,
                widths[level],
                attention=level_attention,
                activation=activation,
                norm=norm,
                depthwise=depthwise,
                spatial_expansion=spatial_expansion,
                channel_expansion=channel_expansion,
            )
            return Stack(make_block, depth, rngs=rngs)

        def build_downsampler(level: int) -> Conv:
            return Conv(widths[level], widths[level + 1], 2, stride=2, padding=0, rngs=rngs)

        def build_upsampler(level: int) -> Conv:  # A pixel shuffle follows it.
            return Conv(widths[level + 1], 4 * widths[level], 1, use_bias=False, rngs=rngs)

        encoder_levels = range(level_count)
        decoder_levels = encoder_levels[::-1]
        self.head = Conv(image_channels, channels, rngs=rngs)
        self.encoders = nnx.List(map(build_stack, encoder_levels, encoders))
        self.downs = nnx.List(map(build_downsampler, encoder_levels))
        self.middle = build_stack(level_count, middle)
        self.ups = nnx.List(map(build_upsampler, decoder_levels))
        self.decoders = nnx.List(map(build_stack, decoder_levels, decoders))
        self.tail = Conv(channels, image_channels * scale**2, rngs=rngs)
        self.set_attributes(remat=remat)

    def forward(self, lr: Array) -> Array:
        _, height, width, _ = lr.shape
        x = self.head(self.cast(pad_to_multiple(lr, self.size_multiple)))
        skips = []
        for encoder, down in zip(self.encoders, self.downs, strict=True):
            x = encoder(x)
            skips.append(x)
            x = down(x)
        x = self.middle(x)
        for up, decoder in zip(self.ups, self.decoders, strict=True):
            x = pixel_shuffle(up(x), 2)
            x = decoder(x + skips.pop())
        residual = self.tail(x)[:, :height, :width].astype(lr.dtype)
        return enlarge(lr, self.scale, "bilinear") + pixel_shuffle(residual, self.scale)
