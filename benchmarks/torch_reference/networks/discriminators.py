"""Real-ESRGAN's discriminator and perceptual loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.torch_reference.loss_weights import VGG_LAYER_WEIGHTS
from benchmarks.torch_reference.networks.common import build_conv

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


class SpectralConv(nn.Conv2d):
    """A convolution with spectral normalization. It uses no hook, so it compiles as one graph."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding=1, bias=False)
        self.register_buffer("u", torch.zeros(out_channels))

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            matrix = self.weight.flatten(1)
            with torch.no_grad():
                v = functional.normalize(self.u @ matrix, dim=0)
                u = functional.normalize(matrix @ v, dim=0)
                self.u.copy_(u)
            weight = self.weight / (u @ (matrix @ v))
        return functional.conv2d(x, weight, None, self.stride, self.padding)


class UNetDiscriminator(nn.Module):
    """Maps (N, 3, H, W) images to (N, 1, H, W) logits."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        widths = [channels, 2 * channels, 4 * channels]
        self.head = build_conv(3, channels)
        self.tail = build_conv(channels, 1)
        self.downs = nn.ModuleList(SpectralConv(width, 2 * width, 4, stride=2) for width in widths)
        self.ups = nn.ModuleList(SpectralConv(2 * width, width) for width in reversed(widths))
        self.refine = nn.ModuleList(SpectralConv(channels, channels) for _ in range(2))

    def forward(self, images: Tensor) -> Tensor:
        x = functional.leaky_relu(self.head(images), 0.2, inplace=True)
        skips = []
        for down in self.downs:
            skips.append(x)
            x = functional.leaky_relu(down(x), 0.2, inplace=True)
        for up in self.ups:
            x = functional.interpolate(x, scale_factor=2, mode="bilinear")
            x = functional.leaky_relu(up(x), 0.2, inplace=True) + skips.pop()
        for layer in self.refine:
            x = functional.leaky_relu(layer(x), 0.2, inplace=True)
        return self.tail(x)


class VGGLoss(nn.Module):
    """The weighted L1 distance between VGG19 features, before the last activation of each stage."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.stages = nn.ModuleList()
        in_channels = 3
        for multiplier, conv_count in zip((1, 2, 4, 8, 8), (2, 2, 4, 4, 4), strict=True):
            stage = nn.ModuleList()
            for _ in range(conv_count):
                stage.append(build_conv(in_channels, channels * multiplier))
                in_channels = channels * multiplier
            self.stages.append(stage)
        for name, values in {"mean": _IMAGENET_MEAN, "std": _IMAGENET_STD}.items():
            self.register_buffer(name, torch.tensor(values).view(1, 3, 1, 1), persistent=False)
        self.requires_grad_(False)

    def extract_features(self, images: Tensor) -> list[Tensor]:
        """Returns the output of the last convolution of each stage."""
        x = (images - self.mean) / self.std
        features = []
        for index, (first_conv, *other_convs) in enumerate(self.stages):
            if index > 0:
                x = functional.max_pool2d(x.relu(), 2)
            x = first_conv(x)
            for conv in other_convs:
                x = conv(x.relu_())
            features.append(x)
        return features

    def forward(self, sr: Tensor, hr: Tensor) -> Tensor:
        sr_features = self.extract_features(sr)
        hr_features = self.extract_features(hr)
        terms = zip(VGG_LAYER_WEIGHTS.values(), sr_features, hr_features, strict=True)
        return sum(weight * functional.l1_loss(x, target) for weight, x, target in terms)
