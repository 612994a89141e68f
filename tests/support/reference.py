"""Direct NumPy implementations of the operations, in float64 and NHWC."""

import numpy as np


def conv(x, kernel, bias=0.0, padding=None):
    """Convolves `x` with an HWIO `kernel`. The default `padding` preserves the size."""
    kernel_size = kernel.shape[:2]
    padding = padding or [((size - 1) // 2, size // 2) for size in kernel_size]
    x = np.pad(np.asarray(x, np.float64), ((0, 0), *padding, (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(x, kernel_size, axis=(1, 2))
    return np.einsum("nhwiyx,yxio->nhwo", windows, np.asarray(kernel), optimize=True) + bias


def apply_conv_layer(layer, x):
    """Convolves `x` with the kernel and bias of a jaxsr `Conv`."""
    bias = 0.0 if layer.bias is None else np.asarray(layer.bias[...])
    return conv(x, np.asarray(layer.kernel[...]), bias)


def conv_transpose(x, kernel, bias, stride, padding):
    """Applies a transposed convolution with a square HWOI `kernel`."""
    batch_size, height, width, _ = x.shape
    kernel_size, _, out_channels, _ = kernel.shape
    out_height = (height - 1) * stride + kernel_size
    out_width = (width - 1) * stride + kernel_size
    y = np.zeros((batch_size, out_height, out_width, out_channels))
    for row, column in np.ndindex(height, width):
        top = row * stride
        left = column * stride
        contribution = np.einsum("ni,yxoi->nyxo", x[:, row, column], kernel)
        y[:, top : top + kernel_size, left : left + kernel_size] += contribution
    return y[:, padding : out_height - padding, padding : out_width - padding] + bias


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def pixel_shuffle(x, scale):
    """Moves channels into `scale` x `scale` cells of pixels, in PyTorch's channel order."""
    batch_size, height, width, channels = x.shape
    y = np.zeros((batch_size, height * scale, width * scale, channels // scale**2))
    for row, column in np.ndindex(scale, scale):
        y[:, row::scale, column::scale] = x[..., row * scale + column :: scale**2]
    return y


def resize(image, size):
    """Resizes an (H, W, C) image to `size` with MATLAB's antialiased bicubic kernel."""
    for new_length in size:  # Each iteration resizes axis 0 and swaps it with axis 1.
        old_length = len(image)
        kernel_scale = max(1, old_length / new_length)
        padding = int(2 * kernel_scale) + 2
        padded = np.pad(image, ((padding, padding), (0, 0), (0, 0)), "symmetric")
        positions = range(-padding, old_length + padding)
        rows = []
        for index in range(new_length):
            center = (index + 0.5) * old_length / new_length - 0.5
            weights = [_evaluate_cubic(abs(x - center) / kernel_scale) for x in positions]
            rows.append(np.tensordot(weights, padded, 1) / sum(weights))
        image = np.stack(rows, axis=1)
    return image


def _evaluate_cubic(distance):
    if distance <= 1:
        return 1.5 * distance**3 - 2.5 * distance**2 + 1
    if distance < 2:
        return -0.5 * distance**3 + 2.5 * distance**2 - 4 * distance + 2
    return 0
