"""Real-ESRGAN's upscaling and BasicSR's evaluation, for `benchmarks.speed.commands`."""

import argparse
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from basicsr.archs.srvgg_arch import SRVGGNetCompact

_SCALE = 4


def upscale_directory(
    weights_path: str, input_directory: Path, output_directory: Path, tile_size: int
) -> None:
    """Upscales every image with the options of Real-ESRGAN's inference script, in float32."""
    from realesrgan import RealESRGANer

    upscaler = RealESRGANer(
        _SCALE, weights_path, model=SRVGGNetCompact(), tile=tile_size, pre_pad=0, device="cpu"
    )
    output_directory.mkdir()
    for path in sorted(input_directory.iterdir()):
        sr, _ = upscaler.enhance(cv2.imread(str(path), cv2.IMREAD_UNCHANGED))
        cv2.imwrite(str(output_directory / f"{path.stem}.png"), sr)


def evaluate_directory(weights_path: str, hr_directory: Path) -> None:
    """Prints the mean PSNR and SSIM on the Y channel."""
    from basicsr.metrics import calculate_psnr, calculate_ssim
    from basicsr.utils import img2tensor, tensor2img
    from basicsr.utils.matlab_functions import imresize

    network = SRVGGNetCompact().eval()
    network.load_state_dict(torch.load(weights_path, "cpu")["params"])
    scores = []
    for path in sorted(hr_directory.iterdir()):
        hr: Any = cv2.imread(str(path))
        height, width = hr.shape[:2]
        hr = hr[: height - height % _SCALE, : width - width % _SCALE]
        lr = np.rint(imresize(hr.astype(np.float32), 1 / _SCALE).clip(0, 255)) / 255
        with torch.inference_mode():
            sr = tensor2img(network(img2tensor(lr)[None]))
        psnr = calculate_psnr(sr, hr, crop_border=_SCALE, test_y_channel=True)
        ssim = calculate_ssim(sr, hr, crop_border=_SCALE, test_y_channel=True)
        scores.append((psnr, ssim))
    print(*np.mean(scores, axis=0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights")
    parser.add_argument("source", type=Path)
    parser.add_argument(
        "--output", type=Path, help="upscale to this directory instead of evaluating"
    )
    parser.add_argument("--tile", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.output:
        upscale_directory(arguments.weights, arguments.source, arguments.output, arguments.tile)
    else:
        evaluate_directory(arguments.weights, arguments.source)
