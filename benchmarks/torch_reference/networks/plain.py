"""The networks without residual blocks: SRCNN, VDSR and SRVGGNetCompact."""

from types import SimpleNamespace

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.torch_reference.networks.common import (
    build_block_stack,
    build_conv,
    build_sequential,
)


def _compute_bicubic_kernel(scale: int) -> Tensor:
    """Returns the (3 * scale**2, 3, 5, 5) kernel that, with a pixel shuffle, upsamples as MATLAB.

    With antialiasing, PyTorch's bicubic interpolation has MATLAB's kernel. Its impulse responses
    form a convolution, which every inference runtime can convert.
    """
    impulses = functional.pad(torch.eye(75).view(75, 3, 5, 5), [2] * 4)
    responses = functional.interpolate(impulses, scale_factor=scale, mode="bicubic", antialias=True)
    center_responses = functional.pixel_unshuffle(responses, scale)[:, :, 4, 4]
    return center_responses.T.reshape(-1, 3, 5, 5).contiguous()


class PreUpsamplingNet(nn.Module):
    """Upsamples bicubically, then replaces the Y channel with the result of `refine_luma`."""

    def __init__(self, scale: int) -> None:
        super().__init__()
        self.scale = scale
        luma_kernel = torch.tensor([65.481, 128.553, 24.966]).view(1, 3, 1, 1) / 255
        self.register_buffer("luma_kernel", luma_kernel, persistent=False)
        self.register_buffer("bicubic_kernel", _compute_bicubic_kernel(scale), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        # Symmetric padding by 2 pixels, for which `functional.pad` has no mode.
        x = torch.cat([x[:, :, 1:2], x[:, :, :1], x, x[:, :, -1:], x[:, :, -2:-1]], dim=2)
        x = torch.cat([x[..., 1:2], x[..., :1], x, x[..., -1:], x[..., -2:-1]], dim=3)
        x = functional.pixel_shuffle(functional.conv2d(x, self.bicubic_kernel), self.scale)
        y = functional.conv2d(x, self.luma_kernel) + 16 / 255
        return x + (self.refine_luma(y) - y) * (255 / 219)


class SRCNN(PreUpsamplingNet):
    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__(config.scale)
        self.conv1 = build_conv(1, config.channels[0], config.kernel_sizes[0])
        self.conv2 = build_conv(config.channels[0], config.channels[1], config.kernel_sizes[1])
        self.conv3 = build_conv(config.channels[1], 1, config.kernel_sizes[2])

    def refine_luma(self, y: Tensor) -> Tensor:
        y = self.conv1(y).relu_()
        y = self.conv2(y).relu_()
        return self.conv3(y)


class VDSR(PreUpsamplingNet):
    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__(config.scale)

        def build_layer(in_channels: int = config.channels) -> nn.Module:
            conv = build_conv(in_channels, config.channels, bias=False)
            return build_sequential(conv=conv, activation=nn.ReLU(inplace=True))

        self.head = build_layer(in_channels=1)
        self.body = build_block_stack(build_layer, config.layers - 2)
        self.tail = build_conv(config.channels, 1, bias=False)

    def refine_luma(self, y: Tensor) -> Tensor:
        return y + self.tail(self.body(self.head(y)))


class SRVGGNetCompact(nn.Module):
    def __init__(self, config: SimpleNamespace) -> None:
        super().__init__()

        def build_layer(in_channels: int = config.channels) -> nn.Module:
            conv = build_conv(in_channels, config.channels)
            return build_sequential(conv=conv, activation=nn.PReLU(config.channels))

        self.scale = config.scale
        self.head = build_layer(in_channels=3)
        self.body = build_block_stack(build_layer, config.blocks)
        self.tail = build_conv(config.channels, 3 * config.scale**2)

    def forward(self, x: Tensor) -> Tensor:
        residual = functional.pixel_shuffle(self.tail(self.body(self.head(x))), self.scale)
        return residual + functional.interpolate(x, scale_factor=self.scale)
