"""Random VGG and LPIPS weights with few channels, under the keys of the published files."""

import numpy as np
from safetensors.numpy import save_file

CHANNELS = 2
WIDTHS = [CHANNELS * factor for factor in (1, 2, 4, 8, 8)]
# The indices of the convolutions in torchvision's `features`, for each stage.
CONV_INDICES_BY_DEPTH = {
    16: [(0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28)],
    19: [(0, 2), (5, 7), (10, 12, 14, 16), (19, 21, 23, 25), (28, 30, 32, 34)],
}


def create_vgg_tensors(depth):
    rng = np.random.default_rng(depth)
    in_channels = 3
    tensors = {"head.fc.bias": np.ones(7)}
    for width, indices in zip(WIDTHS, CONV_INDICES_BY_DEPTH[depth], strict=True):
        for index in indices:
            stddev = (4.5 * in_channels) ** -0.5
            tensors[f"features.{index}.weight"] = rng.normal(0, stddev, (width, in_channels, 3, 3))
            tensors[f"features.{index}.bias"] = rng.uniform(0, 0.5, width)
            in_channels = width
    return tensors


def create_lpips_head_tensors():
    rng = np.random.default_rng(0)
    return {
        f"lin{index}.model.1.weight": rng.random((1, width, 1, 1))
        for index, width in enumerate(WIDTHS)
    }


def write_tensors(path, tensors):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: np.float32(tensor) for name, tensor in tensors.items()}, path)
    return str(path)
