"""Trains BasicSR's EDSR baseline x4 recipe, with BasicSR's code, for a fixed time.

python -m benchmarks.studies.basicsr_recipe T91 -o basicsr --minutes 20
"""

import itertools
import time
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from basicsr.data import build_dataset
from basicsr.models import build_model
from PIL import Image

from jaxsr.media import find_images
from jaxsr.ops import crop_to_multiple
from jaxsr.ops.host_resize import downscale_image

_SCALE = 4
_PATCH_SIZE = 192
_BATCH_SIZE = 16
_RECIPE: dict[str, Any] = {
    "model_type": "SRModel",
    "num_gpu": 0,
    "is_train": True,
    "dist": False,
    "path": {},
    "network_g": {"type": "EDSR", "num_in_ch": 3, "num_out_ch": 3, "upscale": _SCALE},
    "train": {
        "ema_decay": 0.999,
        "optim_g": {"type": "Adam", "lr": 1e-4, "betas": [0.9, 0.99]},
        "scheduler": {"type": "MultiStepLR", "milestones": [200_000], "gamma": 0.5},
        "pixel_opt": {"type": "L1Loss"},
    },
}


def prepare_paired_dataset(image_directory: Path, output_directory: Path) -> Any:
    """Writes `hr` and `lr` subdirectories, and returns BasicSR's dataset of them."""
    for path in find_images(image_directory):
        hr = crop_to_multiple(np.asarray(Image.open(path).convert("RGB")), _SCALE)
        if min(hr.shape[:2]) < _PATCH_SIZE:  # BasicSR would reject the image.
            continue
        for name, image in {"hr": hr, "lr": downscale_image(hr, _SCALE)}.items():
            (output_directory / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(output_directory / name / f"{path.stem}.png")
    options = {
        "type": "PairedImageDataset",
        "name": "train",
        "phase": "train",
        "scale": _SCALE,
        "dataroot_gt": str(output_directory / "hr"),
        "dataroot_lq": str(output_directory / "lr"),
        "io_backend": {"type": "disk"},
        "gt_size": _PATCH_SIZE,
        "use_hflip": True,
        "use_rot": True,
    }
    return build_dataset(options)


@click.command()
@click.argument("images", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("-o", "--output", "output_directory", type=Path, required=True)
@click.option("--minutes", type=float, default=20, show_default=True)
def main(images: Path, output_directory: Path, minutes: float) -> None:
    """Write raw.pth and ema.pth, for `jaxsr eval`. Start-up and data preparation are not timed."""
    torch.manual_seed(10)
    dataset = prepare_paired_dataset(images, output_directory)
    loader = torch.utils.data.DataLoader(dataset, _BATCH_SIZE, shuffle=True, drop_last=True)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    model = build_model(_RECIPE)
    deadline = time.perf_counter() + minutes * 60
    for step, batch in enumerate(batches, start=1):
        model.update_learning_rate(step)
        model.feed_data(batch)
        model.optimize_parameters(step)
        if time.perf_counter() > deadline:
            break
    for name, network in {"raw": model.net_g, "ema": model.net_g_ema}.items():
        torch.save({"params": network.state_dict()}, output_directory / f"{name}.pth")
    print(f"{step} steps in {minutes:g} minutes")


if __name__ == "__main__":
    main()
