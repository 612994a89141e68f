"""Runs the degradation code of the installed Real-ESRGAN package on the CPU."""

import random
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from basicsr.utils import DiffJPEG, USMSharp, img_process_util
from PIL import Image
from realesrgan.data.realesrgan_dataset import RealESRGANDataset
from realesrgan.models import realesrgan_model

from tests.support.upstream_networks import to_torch_nchw

_KERNEL_TYPES = [
    "iso",
    "aniso",
    "generalized_iso",
    "generalized_aniso",
    "plateau_iso",
    "plateau_aniso",
]
# The options of Real-ESRGAN's train_realesrgan_x4plus.yml.
_FIRST_STAGE_OPTIONS = {
    "blur_kernel_size": 21,
    "kernel_list": _KERNEL_TYPES,
    "kernel_prob": [0.45, 0.25, 0.12, 0.03, 0.12, 0.03],
    "sinc_prob": 0.1,
    "blur_sigma": [0.2, 3],
    "betag_range": [0.5, 4],
    "betap_range": [1, 2],
    "resize_prob": [0.2, 0.7, 0.1],
    "resize_range": [0.15, 1.5],
    "gaussian_noise_prob": 0.5,
    "noise_range": [1, 30],
    "poisson_scale_range": [0.05, 3],
    "gray_noise_prob": 0.4,
    "jpeg_range": [30, 95],
}
_SECOND_STAGE_OPTIONS = _FIRST_STAGE_OPTIONS | {
    "blur_sigma": [0.2, 1.5],
    "resize_prob": [0.3, 0.4, 0.3],
    "resize_range": [0.3, 1.2],
    "noise_range": [1, 25],
    "poisson_scale_range": [0.05, 2.5],
}
_OPTIONS = {
    **_FIRST_STAGE_OPTIONS,
    **{f"{name}2": value for name, value in _SECOND_STAGE_OPTIONS.items()},
    "second_blur_prob": 0.8,
    "final_sinc_prob": 0.8,
    "use_hflip": False,
    "use_rot": False,
}


class UpstreamDegradation:
    """Real-ESRGAN's dataset, which samples the blur kernels, and its model's `feed_data`.

    Args:
        scale: the downscaling factor.
        sharpen: whether `feed_data` applies the unsharp mask, which takes most of its time.
        crop_size: the size of the random crop of the target. By default images are not cropped.
        seed: seeds the global generators of Python, NumPy and PyTorch, which Real-ESRGAN uses.
    """

    def __init__(
        self, scale: int = 4, *, sharpen: bool = True, crop_size: int | None = None, seed: int = 0
    ) -> None:
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        torch.manual_seed(seed)

        # The dataset must read an image, although only its kernels are used.
        self._temp_directory = tempfile.TemporaryDirectory()
        directory = Path(self._temp_directory.name)
        Image.new("RGB", (400, 400)).save(directory / "blank.bmp")
        (directory / "list").write_text("blank.bmp")
        file_options = {
            "dataroot_gt": str(directory),
            "meta_info": str(directory / "list"),
            "io_backend": {"type": "disk"},
        }
        self._dataset = RealESRGANDataset(_OPTIONS | file_options)

        # The constructor is skipped, because it needs a GPU and builds the networks.
        model = object.__new__(realesrgan_model.RealESRGANModel)
        model.opt = _OPTIONS | {"scale": scale, "gt_size": crop_size}
        model.device = "cpu"
        model.is_train = True
        model.jpeger = DiffJPEG(differentiable=False)
        model.usm_sharpener = USMSharp() if sharpen else torch.nn.Identity()
        model._dequeue_and_enqueue = lambda: None  # The pair pool only reorders samples.
        self._model = model

    def __call__(self, hr: np.ndarray) -> np.ndarray:
        """Degrades (N, H, W, 3) floats to (N, H / scale, W / scale, 3)."""
        return self.degrade_batch(self.make_batch(hr))

    def make_batch(self, hr: np.ndarray) -> dict[str, Any]:
        """Returns the data loader's batch for (N, H, W, 3) floats: the targets and blur kernels."""
        batch = torch.utils.data.default_collate([self._dataset[0] for _ in hr])
        return batch | {"gt": to_torch_nchw(hr.astype(np.float32))}

    def degrade_batch(self, batch: dict[str, Any]) -> np.ndarray:
        """Runs `feed_data` on a result of `make_batch`, and returns the (N, h, w, 3) inputs."""
        self._model.feed_data(batch)
        return self._model.lq.permute(0, 2, 3, 1).numpy()


def sharpen_with_opencv(images: np.ndarray) -> np.ndarray:
    """Applies BasicSR's `usm_sharp`, a much faster equivalent of `USMSharp`, to (N, H, W, 3)."""
    return np.stack([img_process_util.usm_sharp(image) for image in images])


def _filter_contiguous(images: Any, kernels: Any) -> Any:
    return img_process_util.filter2D(images.contiguous(), kernels)  # Required on a CPU.


def _crop_if_requested(hr: Any, lr: Any, crop_size: int | None, scale: int) -> Any:
    if crop_size is None:
        return hr, lr
    return _paired_random_crop(hr, lr, crop_size, scale)


_paired_random_crop = realesrgan_model.paired_random_crop
realesrgan_model.paired_random_crop = _crop_if_requested
realesrgan_model.filter2D = _filter_contiguous
