"""Writes a test set with Real-ESRGAN's degradation code.

python -m benchmarks.studies.real_esrgan_test_set Set14 -o real
"""

from pathlib import Path

import click
import numpy as np

from jaxsr.media import DecodedImage, find_images, read_image, write_image
from jaxsr.ops import crop_to_multiple
from tests.support.real_esrgan import UpstreamDegradation, sharpen_with_opencv


@click.command()
@click.argument("source", type=Path)
@click.option("-o", "--output", "output_directory", type=Path, required=True)
@click.option("--scale", default=4, show_default=True)
@click.option("--copies", "copy_count", default=1, show_default=True, help="Samples per image.")
@click.option("--seed", default=0, show_default=True)
def main(source: Path, output_directory: Path, scale: int, copy_count: int, seed: int) -> None:
    """Write OUTPUT/hr and OUTPUT/lr, with matching file names, for `jaxsr eval --lr`."""
    if output_directory.exists():
        raise click.ClickException(f"The output directory {output_directory} already exists.")
    degradation = UpstreamDegradation(scale, sharpen=False, seed=seed)
    for path in find_images(source):
        hr = crop_to_multiple(read_image(path).rgb, scale)
        sharpened_hr = sharpen_with_opencv(hr[None].astype(np.float32) / 255)
        for index in range(copy_count):
            lr = np.rint(degradation(sharpened_hr)[0] * 255).astype(np.uint8)
            name = f"{path.stem}_{index}.png" if copy_count > 1 else f"{path.stem}.png"
            write_image(output_directory / "hr" / name, DecodedImage(hr))
            write_image(output_directory / "lr" / name, DecodedImage(lr))


if __name__ == "__main__":
    main()
