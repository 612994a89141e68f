"""The residual networks: EDSR, SRBaseline, RCAN, CAN and RRDBNet."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.torch_reference.networks.common import (
    build_block_stack,
    build_conv,
    build_sequential,
)


class Residual(nn.Module):
    """Computes `x + residual_scale * layers(x)`."""

    def __init__(self, residual_scale: float = 1, **layers: nn.Module) -> None:
        super().__init__()
        self.residual_scale = residual_scale
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for layer in self.children():
            y = layer(y)
        return torch.add(x, y, alpha=self.residual_scale)


class ResidualNetBase(nn.Module):
    """A mean shift, a head, `body` with a skip connection, and `tail` or a pixel-shuffle tail."""

    def __init__(
        self, config: SimpleNamespace, body: nn.Module, tail: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(config.mean).view(1, 3, 1, 1), persistent=False)
        self.pixel_range = config.pixel_range
        self.head = build_conv(3, config.channels)
        self.body = body
        self.after_body = build_conv(config.channels, config.channels)
        self.tail = tail or _build_pixel_shuffle_tail(config.channels, config.scale)

    def forward(self, x: Tensor) -> Tensor:
        x = self.apply_head(x)
        return self.apply_tail(x, self.body(x))

    def apply_head(self, lr: Tensor) -> Tensor:
        return self.head((lr - self.mean) * self.pixel_range)

    def apply_tail(self, head_features: Tensor, body_features: Tensor) -> Tensor:
        sr = self.tail(head_features + self.after_body(body_features))
        return sr / self.pixel_range + self.mean


def _build_pixel_shuffle_tail(channels: int, scale: int) -> nn.Module:
    factors = [3] if scale == 3 else [2] * (scale.bit_length() - 1)
    stages = nn.Sequential()
    for factor in factors:
        conv = build_conv(channels, channels * factor**2)
        stages.append(build_sequential(conv=conv, shuffle=nn.PixelShuffle(factor)))
    return build_sequential(stages=stages, output=build_conv(channels, 3))


def _build_residual_block(config: SimpleNamespace, **final_layers: nn.Module) -> nn.Module:
    activation: nn.Module = nn.LeakyReLU(0.2, inplace=True)
    if config.activation == "relu":
        activation = nn.ReLU(inplace=True)
    return Residual(
        config.residual_scale,
        conv1=build_conv(config.channels, config.channels),
        activation=activation,
        conv2=build_conv(config.channels, config.channels),
        **final_layers,
    )


class EDSR(ResidualNetBase):
    def __init__(self, config: SimpleNamespace) -> None:
        body = build_block_stack(lambda: _build_residual_block(config), config.blocks)
        super().__init__(config, body)


SRBaseline = EDSR  # They differ only in their configs.


class ChannelAttention(nn.Module):
    """RCAN's attention: global average pooling and a bottleneck gate."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gate = build_sequential(
            squeeze=build_conv(channels, channels // 16, 1),
            activation=nn.ReLU(inplace=True),
            excite=build_conv(channels // 16, channels, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(functional.adaptive_avg_pool2d(x, 1)).sigmoid()


class CANAttention(nn.Module):
    """CAN's attention: cosine similarity pooling and a back-projection gate."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.grid_size = round(channels**0.5)
        # Neither OpenVINO nor ncnn converts `Tensor.diagonal`.
        self.register_buffer("diagonal_mask", torch.eye(channels)[None], persistent=False)
        self.gate = nn.ModuleDict()
        for name in ("down1", "down2"):
            self.gate[name] = nn.Conv2d(1, 1, 8, stride=4, padding=2)
        for name in ("up1", "up2"):
            self.gate[name] = nn.ConvTranspose2d(1, 1, 8, stride=4, padding=2)

    def forward(self, x: Tensor) -> Tensor:
        vectors = x.flatten(2)
        gram_matrix = vectors @ vectors.transpose(1, 2)
        inverse_norms = ((gram_matrix * self.diagonal_mask).sum(2) + 1e-12).rsqrt()
        cosines = gram_matrix * inverse_norms[:, None] * inverse_norms[:, :, None]
        statistics = ((cosines + 1) / 2).mean(2).view(-1, 1, self.grid_size, self.grid_size)
        code = self.gate["down1"](statistics).relu()
        mask = self.gate["up1"](code).sigmoid()
        projection_error = self.gate["down2"](mask).relu() - code
        mask = mask + self.gate["up2"](projection_error).sigmoid()
        return x * (1 + mask.reshape(len(x), -1, 1, 1))


class RCAN(ResidualNetBase):
    def __init__(
        self,
        config: SimpleNamespace,
        build_attention: Callable[[int], nn.Module] = ChannelAttention,
    ) -> None:
        def build_block() -> nn.Module:
            return _build_residual_block(config, attention=build_attention(config.channels))

        def build_group() -> nn.Module:
            blocks = build_block_stack(build_block, config.blocks)
            return Residual(body=blocks, conv=build_conv(config.channels, config.channels))

        super().__init__(config, build_block_stack(build_group, config.groups))


class CAN(RCAN):
    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__(config, CANAttention)


def _build_activated_conv(
    in_channels: int, out_channels: int, **first_layers: nn.Module
) -> nn.Module:
    conv = build_conv(in_channels, out_channels)
    return build_sequential(**first_layers, conv=conv, activation=nn.LeakyReLU(0.2, inplace=True))


class DenseBlock(nn.Module):
    def __init__(self, channels: int, growth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            _build_activated_conv(channels + index * growth, growth) for index in range(4)
        )
        self.output = build_conv(channels + 4 * growth, channels)

    def forward(self, x: Tensor) -> Tensor:
        features = x
        for layer in self.layers:
            features = torch.cat([features, layer(features)], dim=1)
        return torch.add(x, self.output(features), alpha=0.2)


class RRDBNet(ResidualNetBase):
    """RRDBNet at scale 4."""

    def __init__(self, config: SimpleNamespace) -> None:
        channels = config.channels

        def build_rrdb() -> nn.Module:
            dense_blocks = build_block_stack(lambda: DenseBlock(channels, config.growth), 3)
            return Residual(0.2, body=dense_blocks)

        def build_upsampling_stage() -> nn.Module:
            return _build_activated_conv(channels, channels, upsample=nn.Upsample(scale_factor=2))

        tail = build_sequential(
            stages=nn.Sequential(build_upsampling_stage(), build_upsampling_stage()),
            refine=_build_activated_conv(channels, channels),
            output=build_conv(channels, 3),
        )
        super().__init__(config, build_block_stack(build_rrdb, config.blocks), tail)
