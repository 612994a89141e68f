"""Real-ESRGAN's degradation in PyTorch, applied per batch on the device as in the original.

It exists to be timed. It omits the original's pair pool and its device synchronizations.
"""

import math
import random

import torch
from torch import Tensor, nn
from torch.nn import functional

_RGB_TO_YCBCR = ((0.299, 0.587, 0.114), (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312))
_BLUR_KERNEL_SIZE = 21
_SHARPEN_KERNEL_SIZE = 51


class UnsharpMask(nn.Module):
    """Real-ESRGAN's sharpening. The original is not `separable`: it uses a 51x51 convolution."""

    def __init__(self, separable: bool) -> None:
        super().__init__()
        taps = _compute_gaussian_taps(_SHARPEN_KERNEL_SIZE, sigma=8)
        self.separable = separable
        self.register_buffer("taps", taps if separable else torch.outer(taps, taps))

    def forward(self, x: Tensor) -> Tensor:
        residual = x - self._blur(x)
        mask = self._blur((residual.abs() * 255 > 10).float())
        sharpened = (x + residual / 2).clamp(0, 1)
        return torch.lerp(x, sharpened, mask)

    def _blur(self, x: Tensor) -> Tensor:
        padded = functional.pad(x.contiguous(), [_SHARPEN_KERNEL_SIZE // 2] * 4, "reflect")
        if not self.separable:
            planes = padded.flatten(0, 1)[:, None]
            return functional.conv2d(planes, self.taps[None, None]).reshape(x.shape)
        # Products with banded matrices are faster than single-channel convolutions on any device.
        height, width = x.shape[2:]
        return self._build_banded_matrix(height) @ padded @ self._build_banded_matrix(width).T

    def _build_banded_matrix(self, row_count: int) -> Tensor:
        """Returns the matrix whose row `i` holds the taps from column `i` on."""
        padded_taps = functional.pad(self.taps, (0, row_count))
        return padded_taps.repeat(row_count)[:-row_count].view(row_count, -1)


class JPEG(nn.Module):
    """4:2:0 compression at a random quality per sample, with one synthetic quantization table."""

    def __init__(self) -> None:
        super().__init__()
        indices = torch.arange(8.0)
        dct = torch.cos((2 * indices + 1) * indices[:, None] * math.pi / 16) / 2
        dct[0] /= math.sqrt(2)
        self.register_buffer("dct", torch.kron(dct, dct))
        self.register_buffer("table", (12 + 7 * (indices + indices[:, None])).flatten() / 255)
        self.register_buffer("to_ycbcr", torch.tensor(_RGB_TO_YCBCR))
        self.register_buffer("to_rgb", torch.tensor(_RGB_TO_YCBCR).inverse())

    def forward(self, x: Tensor) -> Tensor:
        batch_size, _, height, width = x.shape
        quality = x.new_empty(batch_size, 1, 1, 1, 1).uniform_(30, 95)
        step_sizes = self.table * torch.where(quality < 50, 50 / quality, 2 - quality / 50)
        x = functional.pad(x.clamp(0, 1), (0, -width % 16, 0, -height % 16))
        x = torch.einsum("oc,nchw->nohw", self.to_ycbcr, x - 0.5)
        luma = self._quantize_blocks(x[:, :1], step_sizes)
        chroma = self._quantize_blocks(functional.avg_pool2d(x[:, 1:], 2), step_sizes)
        x = torch.cat([luma, functional.interpolate(chroma, scale_factor=2)], dim=1)
        x = torch.einsum("oc,nchw->nohw", self.to_rgb, x) + 0.5
        return x.clamp(0, 1)[:, :, :height, :width]

    def _quantize_blocks(self, planes: Tensor, step_sizes: Tensor) -> Tensor:
        blocks = planes.unfold(2, 8, 8).unfold(3, 8, 8).flatten(4)
        coefficients = (blocks @ self.dct.T / step_sizes).round() * step_sizes
        blocks = coefficients @ self.dct
        return blocks.unflatten(4, (8, 8)).transpose(3, 4).reshape(planes.shape)


class Degradation(nn.Module):
    """The second-order degradation, followed by a random crop to `lr_size` input pixels."""

    def __init__(self, lr_size: int, scale: int, separable: bool) -> None:
        super().__init__()
        self.lr_size = lr_size
        self.scale = scale
        self.sharpen = UnsharpMask(separable)
        self.jpeg = JPEG()

    def forward(self, patches: Tensor, kernels: Tensor) -> tuple[Tensor, Tensor]:
        """Returns `(lr, hr)` for square (N, 3, S, S) patches and `sample_blur_kernels(N)`."""
        patch_size = patches.shape[-1]
        final_size = patch_size // self.scale

        x = _blur(self.sharpen(patches), kernels[0])
        x = _resize(x, patch_size * _sample_resize_factor(0.15, 1.5, (0.7, 0.2, 0.1)))
        x = self.jpeg(_add_noise(x, max_sigma=30, max_poisson_scale=3))

        if random.random() < 0.8:
            x = _blur(x, kernels[1])
        x = _resize(x, final_size * _sample_resize_factor(0.3, 1.2, (0.4, 0.3, 0.3)))
        x = _add_noise(x, max_sigma=25, max_poisson_scale=2.5)
        if random.random() < 0.5:
            x = self.jpeg(_blur(_resize(x, final_size), kernels[2]))
        else:
            x = _blur(_resize(self.jpeg(x), final_size), kernels[2])

        top = random.randint(0, final_size - self.lr_size)
        left = random.randint(0, final_size - self.lr_size)

        def crop_images(images: Tensor, scale: int) -> Tensor:
            size = self.lr_size * scale
            return images.narrow(2, top * scale, size).narrow(3, left * scale, size)

        return _round_to_8_bits(crop_images(x, 1)), crop_images(patches, self.scale)


def sample_blur_kernels(batch_size: int) -> Tensor:
    """Returns (3, batch_size, 21, 21) Gaussians, in place of the original data loader's kernels."""
    sigma = torch.empty(3, batch_size, 1).uniform_(0.2, 2)
    taps = _compute_gaussian_taps(_BLUR_KERNEL_SIZE, sigma)
    return taps[..., None] * taps[..., None, :]


def _compute_gaussian_taps(size: int, sigma: float | Tensor) -> Tensor:
    offsets = torch.arange(float(size)) - size // 2
    return torch.softmax(-(offsets**2) / (2 * sigma**2), dim=-1)


def _blur(x: Tensor, kernels: Tensor) -> Tensor:
    size = _BLUR_KERNEL_SIZE
    planes = functional.pad(x.contiguous(), [size // 2] * 4, "reflect").flatten(0, 1)[None]
    weights = kernels[:, None].expand(-1, 3, -1, -1).reshape(-1, 1, size, size)
    return functional.conv2d(planes, weights, groups=len(weights)).reshape(x.shape)


def _sample_resize_factor(
    minimum: float, maximum: float, probabilities: tuple[float, float, float]
) -> float:
    """Samples a factor. `probabilities` are those of downscaling, upscaling and neither."""
    factors = random.uniform(minimum, 1), random.uniform(1, maximum), 1
    return random.choices(factors, probabilities)[0]


def _resize(x: Tensor, size: float) -> Tensor:
    return functional.interpolate(x, int(size), mode=random.choice(["area", "bilinear", "bicubic"]))


def _add_noise(x: Tensor, max_sigma: float, max_poisson_scale: float) -> Tensor:
    strength = x.new_empty(len(x), 1, 1, 1)
    if random.random() < 0.5:
        strength.uniform_(1 / 255, max_sigma / 255)
        color_noise = torch.randn_like(x)
        gray_noise = torch.randn_like(x[:1, :1])
    else:
        strength.uniform_(0.05, max_poisson_scale)
        color_noise = _sample_poisson_noise(x)
        gray_noise = _sample_poisson_noise(x.mean(1, keepdim=True))
    is_gray = torch.rand_like(strength) < 0.4
    return (x + strength * torch.where(is_gray, gray_noise, color_noise)).clamp(0, 1)


def _sample_poisson_noise(x: Tensor) -> Tensor:
    """Samples noise whose peak count is the number of distinct values, rounded up to 2**n."""
    x = _round_to_8_bits(x)
    values = (x * 255).round().long().flatten(1)
    is_present = x.new_zeros(len(x), 256).scatter_(1, values, 1.0)
    peak_counts = is_present.sum(1).log2().ceil().exp2().view(-1, 1, 1, 1)
    return torch.poisson(x * peak_counts) / peak_counts - x


def _round_to_8_bits(x: Tensor) -> Tensor:
    return (x * 255).round().clamp(0, 255) / 255
