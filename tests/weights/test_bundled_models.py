"""The bundled models meet the sizes and scores in docs/shipped.md."""

import json
from pathlib import Path

import numpy as np
import pytest

import jaxsr
from jaxsr import models
from jaxsr.data import BUILT_IN_PHOTOS
from jaxsr.ops.host_resize import downscale_image
from jaxsr.weights import BUNDLED_MODELS
from tests.support.helpers import load_with_pillow, save_with_pillow


@pytest.mark.parametrize("name", BUNDLED_MODELS)
def test_file_size_and_flops_are_small(name):
    vdsr = models.build_abstract_model({"name": "VDSR", "scale": 4})
    assert BUNDLED_MODELS[name].stat().st_size < 3e6
    assert models.count_flops(jaxsr.load(name), 64, 64) < models.count_flops(vdsr, 64, 64) / 10


@pytest.mark.parametrize("name", ["lr.png", "lr.jpg"])
def test_default_model_beats_bicubic_on_a_held_out_photo(cli, name):
    hr = load_with_pillow(BUILT_IN_PHOTOS / "val" / "coffee.png")[:200, 100:380]
    save_with_pillow(Path(name), downscale_image(hr, 4), quality=75)
    cli("upscale", name, "-o", "sr.png")
    cli("upscale", name, "-o", "bicubic.png", "--model", "bicubic")
    model_error = np.square(load_with_pillow("sr.png") - np.float32(hr)).mean()
    bicubic_error = np.square(load_with_pillow("bicubic.png") - np.float32(hr)).mean()
    assert model_error < 0.9 * bicubic_error


def test_mini_clean_reaches_its_set5_psnr(public_data):
    assert jaxsr.evaluate(public_data / "Set5/HR", "mini-clean").psnr >= 31.5


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_the_default_beats_bicubic_on_every_image_of_set14(public_data, cli, suffix):
    hr_directory = public_data / "Set14/HR"
    for path in hr_directory.iterdir():
        lr = downscale_image(jaxsr.data.read_image(path).rgb, 4)
        save_with_pillow(Path("lr", path.stem + suffix), lr, quality=75)
    options = ["--lr", "lr", "--model", "mini-photo", "--model", "bicubic", "--json"]
    model_report, bicubic_report = json.loads(cli("eval", hr_directory, *options).stdout)["results"]
    assert len(model_report["images"]) == 14
    for score, baseline in zip(model_report["images"], bicubic_report["images"], strict=True):
        assert score["psnr"] > baseline["psnr"], score["name"]
