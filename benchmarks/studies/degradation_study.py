"""Measures how the training degradation affects the quality on real-world inputs.

One small network trains on TRAIN with bicubic inputs, and another with second-order inputs. Both
are evaluated on LR, which Real-ESRGAN's code degraded from HR. The second is then fine-tuned as a
GAN, with each of two perceptual losses. Finally, a small NAFNet trains on denoising. Run the same
command again to resume.
"""

import json
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import click
import numpy as np

import jaxsr
from jaxsr._utils.files import write_atomically
from jaxsr.evaluation import Report
from jaxsr.media import DecodedImage, find_images, read_image, write_image

_NOISE_SIGMA = 25
_EXPERIMENTS = ("bicubic", "second_order", "gan", "gan_lpips", "denoising")
_VGG16_LAYER_WEIGHTS = {"conv1_2": 0.1, "conv2_2": 0.1, "conv3_3": 1, "conv4_3": 1, "conv5_3": 1}
_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)


def build_configs(workdir: Path, vgg: str, heads: str | None) -> dict[str, dict[str, Any]]:
    """Returns the training config of each of `_EXPERIMENTS`."""
    gan_config = {
        "extends": "real_esrgan_x4",
        "model": None,
        "finetune.source": workdir / "second_order",
        "data": {"batch_size": 8, "patch_size": 64},
        "loss.vgg": {"network": vgg, "layers": _VGG16_LAYER_WEIGHTS},
        "discriminator.channels": 16,
        "optimizer.learning_rate": 3e-4,
        "ema": 0.99,
        "steps": 300,
    }
    return {
        "bicubic": {"extends": "default", "steps": 1500},
        "second_order": {"extends": "default", "degradation": "RealESRGAN", "steps": 1500},
        "gan": gan_config,
        # LPIPS is both this experiment's loss and its metric.
        "gan_lpips": gan_config | {"loss.vgg": 0, "loss.lpips": {"vgg": vgg, "heads": heads}},
        "denoising": {
            "extends": "nafnet_sidd_32",
            "model": {"channels": 16, "encoders": [1, 1], "middle": 1, "decoders": [1, 1]},
            "degradation.sigma": _NOISE_SIGMA,
            "data": {"batch_size": 8, "patch_size": 48, "flip": True, "rotate": True},
            "optimizer.learning_rate": 4e-3,
            "steps": 1500,
        },
    }


def write_noisy_images(hr_directory: Path, output_directory: Path) -> None:
    """Adds Gaussian noise with NumPy, independently of the code that makes the training pairs."""
    rng = np.random.default_rng(0)
    for path in find_images(hr_directory):
        noisy = rng.normal(read_image(path).rgb, _NOISE_SIGMA)
        pixels = noisy.round().clip(0, 255).astype(np.uint8)
        write_image(output_directory / f"{path.stem}.png", DecodedImage(pixels))


def evaluate_with_cache(cache_path: Path, evaluate: Callable[[], Report]) -> dict[str, Any]:
    """Returns the scores in `cache_path`. If it does not exist, `evaluate` computes them first."""
    if not cache_path.exists():
        report = evaluate()
        scores = {"psnr": report.psnr, "ssim": report.ssim, "lpips": report.lpips}
        write_atomically(cache_path, json.dumps(scores).encode())
    return json.loads(cache_path.read_bytes())


def print_table(scores_by_label: dict[str, dict[str, Any]]) -> None:
    print("\n| Model | PSNR | SSIM | LPIPS |\n|---|--:|--:|--:|")
    for label, scores in scores_by_label.items():
        lpips = "" if scores["lpips"] is None else f"{scores['lpips']:.4f}"
        print(f"| {label} | {scores['psnr']:.2f} | {scores['ssim']:.4f} | {lpips} |")


@click.command(help=__doc__)
@click.argument("train", type=_DIRECTORY)
@click.argument("hr", type=_DIRECTORY)
@click.argument("lr", type=_DIRECTORY)
@click.option("--workdir", type=Path, default=Path("runs/degradation_study"), show_default=True)
@click.option(
    "--part",
    "experiments",
    type=click.Choice(_EXPERIMENTS),
    multiple=True,
    default=_EXPERIMENTS,
    help="The experiments to run. By default all.",
)
@click.option(
    "--length", "step_factor", default=1.0, show_default=True, help="Multiplies every step count."
)
@click.option("--vgg", default="vgg16", help="A VGG16 file, instead of the download.")
@click.option("--heads", help="A file of LPIPS's heads, instead of the download.")
def main(
    train: Path,
    hr: Path,
    lr: Path,
    workdir: Path,
    experiments: tuple[str, ...],
    step_factor: float,
    vgg: str,
    heads: str | None,
) -> None:
    workdir /= f"length-{step_factor:g}"  # Cached scores are valid for one length only.
    noisy_directory = workdir / "noisy"
    load_lpips = cache(partial(jaxsr.weights.load_lpips, vgg, heads))
    configs = build_configs(workdir, vgg, heads)
    scores_by_label = {}

    def add_row(name: str, label: str, evaluate: Callable[[], Report]) -> None:
        scores_by_label[label] = evaluate_with_cache(workdir / f"{name}.json", evaluate)

    def train_and_evaluate(name: str) -> Report:
        steps = max(round(configs[name]["steps"] * step_factor), 1)
        overrides = {
            "data.train": train,
            "workdir": workdir / name,
            "steps": steps,
            "log_every": 25,
            "val_every": steps,
            "save_every": 100,
        }
        model = jaxsr.train(configs[name], overrides)
        if name == "denoising":
            return jaxsr.evaluate(hr, model, lr=noisy_directory, y=False, crop=0)
        if name == "bicubic":
            return jaxsr.evaluate(hr, model, lr=lr)
        return jaxsr.evaluate(hr, model, lr=lr, lpips=load_lpips())

    for name in _EXPERIMENTS:
        if name not in experiments:
            continue
        if name == "bicubic":
            evaluate = partial(jaxsr.evaluate, hr, jaxsr.models.Bicubic(4), lr=lr)
            add_row("no_network", "bicubic upsampling, no network (Y)", evaluate)
        if name == "denoising":
            write_noisy_images(hr, noisy_directory)
            evaluate = partial(jaxsr.evaluate, hr, sr=noisy_directory, scale=1, y=False, crop=0)
            add_row("noisy", f"noise of sigma {_NOISE_SIGMA}, no network (RGB)", evaluate)
        channels = "RGB" if name == "denoising" else "Y"
        add_row(name, f"trained: {name} ({channels})", partial(train_and_evaluate, name))
    print_table(scores_by_label)


if __name__ == "__main__":
    main()
