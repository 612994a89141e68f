"""NAFNet at scale 1."""

from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.torch_reference.networks.common import (
    build_block_stack,
    build_conv,
    build_sequential,
)


class LayerNorm2d(nn.LayerNorm):
    """Normalizes channels with PyTorch's fused kernel, which is faster than the authors' code."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def _apply_simple_gate(x: Tensor) -> Tensor:
    first_half, second_half = x.chunk(2, dim=1)
    return first_half * second_half


class NAFBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm1 = LayerNorm2d(channels, eps=1e-6)
        self.expand1 = build_conv(channels, 2 * channels, 1)
        self.spatial = build_conv(2 * channels, 2 * channels, groups=2 * channels)
        self.attention = build_sequential(
            pool=nn.AdaptiveAvgPool2d(1), conv=build_conv(channels, channels, 1)
        )
        self.project1 = build_conv(channels, channels, 1)
        self.beta = nn.Parameter(torch.zeros(channels))

        self.norm2 = LayerNorm2d(channels, eps=1e-6)
        self.expand2 = build_conv(channels, 2 * channels, 1)
        self.project2 = build_conv(channels, channels, 1)
        self.gamma = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        y = _apply_simple_gate(self.spatial(self.expand1(self.norm1(x))))
        x = x + self.beta[:, None, None] * self.project1(y * self.attention(y))
        y = _apply_simple_gate(self.expand2(self.norm2(x)))
        return x + self.gamma[:, None, None] * self.project2(y)


def _build_stage(channels: int, block_count: int) -> nn.Module:
    return build_block_stack(partial(NAFBlock, channels), block_count)


class NAFNet(nn.Module):
    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()
        widths = [config.channels * 2**level for level in range(len(config.encoders))]
        self.head = build_conv(3, config.channels)
        self.encoders = nn.ModuleList(map(_build_stage, widths, config.encoders))
        self.downs = nn.ModuleList(nn.Conv2d(width, 2 * width, 2, stride=2) for width in widths)
        self.middle = _build_stage(2 * widths[-1], config.middle)
        self.ups = nn.ModuleList(
            build_conv(2 * width, 4 * width, 1, bias=False) for width in reversed(widths)
        )
        self.decoders = nn.ModuleList(map(_build_stage, reversed(widths), config.decoders))
        self.tail = build_conv(config.channels, 3)

    def forward(self, image: Tensor) -> Tensor:
        height, width = map(int, image.shape[2:])
        size_multiple = 2 ** len(self.encoders)
        padding = (0, -width % size_multiple, 0, -height % size_multiple)
        x = self.head(functional.pad(image, padding))
        skips = []
        for encoder, down in zip(self.encoders, self.downs, strict=True):
            skips.append(encoder(x))
            x = down(skips[-1])
        x = self.middle(x)
        for up, decoder in zip(self.ups, self.decoders, strict=True):
            x = decoder(functional.pixel_shuffle(up(x), 2) + skips.pop())
        return image + self.tail(x)[:, :, :height, :width]
