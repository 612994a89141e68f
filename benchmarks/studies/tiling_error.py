"""Measures how far tiled upscaling deviates from upscaling the whole image."""

import argparse
from pathlib import Path

import numpy as np

import jaxsr
from jaxsr.evaluation import Protocol
from jaxsr.media import read_image
from jaxsr.ops import crop_to_multiple
from jaxsr.ops.host_resize import downscale_image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("images", nargs="+", type=Path, help="targets, to downscale and upscale")
    parser.add_argument("--tile", type=int, default=100)
    arguments = parser.parse_args()
    model = jaxsr.load(arguments.model, quiet=True)
    protocol = Protocol(model.scale, crop=model.scale)
    print("| Image | Whole, dB | Tiled minus whole, dB | Largest difference, of 255 |")
    print("|---|--:|--:|--:|")
    for path in arguments.images:
        hr = crop_to_multiple(read_image(path).rgb, model.scale)
        lr = downscale_image(hr, model.scale) / np.float32(255)
        whole_sr = jaxsr.upscale(model, lr, tile=max(lr.shape))
        tiled_sr = jaxsr.upscale(model, lr, tile=arguments.tile)
        whole_psnr = protocol.score(whole_sr, hr).psnr
        psnr_change = protocol.score(tiled_sr, hr).psnr - whole_psnr
        max_difference = 255 * np.abs(tiled_sr - whole_sr).max()
        print(f"| {path.name} | {whole_psnr:.3f} | {psnr_change:+.4f} | {max_difference:.2f} |")


if __name__ == "__main__":
    main()
