import csv
import json
from pathlib import Path

import numpy as np
import pytest
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import jaxsr
from tests.support.helpers import build_random_model, crop_photo, save_with_pillow


@pytest.mark.parametrize(
    ("scale", "bicubic", "rcan"),
    [
        (2, (33.678, 0.9304), (38.274, 0.9614)),
        (3, (30.404, 0.8690), (34.742, 0.9299)),
        (4, (28.431, 0.8113), (32.634, 0.9002)),
    ],
)
def test_known_set5_scores(cli, public_data, scale, bicubic, rcan):
    set5 = public_data / "Set5"
    for argv, (psnr, ssim) in [
        (["--model", "bicubic", "--scale", scale], bicubic),
        (["--model", "bicubic", "--scale", scale, "--lr", set5 / "LR_bicubic"], bicubic),
        (["--sr", set5 / f"rcan_outputs/X{scale}"], rcan),
    ]:
        report = json.loads(cli("eval", set5 / "HR", "--json", *argv).stdout)
        assert report["psnr"] == pytest.approx(psnr, abs=0.002)
        assert report["ssim"] == pytest.approx(ssim, abs=0.0001)


def test_scores_outputs_and_states_the_protocol(cli):
    hr = crop_photo(31, 38)
    sr = crop_photo(30, 36, seed=1)
    save_with_pillow(Path("hr/a.png"), hr)
    save_with_pillow(Path("sr/a_net_x3.png"), sr)
    y_channels = [rgb2ycbcr(image)[3:27, 3:33, 0] for image in (hr, sr)]
    expected = peak_signal_noise_ratio(*y_channels, data_range=255)
    for line in cli("eval", "hr", "--sr", "sr").stdout.splitlines():
        assert f"{expected:.3f} dB" in line
        assert "x3, Y channel, 8-bit, 3 px border" in line


def test_json_stays_valid_for_identical_images(cli):
    save_with_pillow(Path("hr/a.png"), crop_photo(30, 36))
    report = json.loads(cli("eval", "hr", "--sr", "hr", "--scale", 3, "--json").stdout)
    assert report["images"] == [{"name": "a.png", "psnr": None, "ssim": pytest.approx(1)}]


def test_invalid_arguments_fail(cli):
    save_with_pillow(Path("hr/a.png"), crop_photo(31, 38))
    save_with_pillow(Path("sr/a.png"), crop_photo(20, 20))
    cli("eval", "hr", error="either --model or --sr")
    cli("eval", "hr", "--sr", "sr", error="Give --scale")
    cli("eval", "hr", "--sr", "sr", "--scale", 2, error="a.png: the result is 20x20")
    cli("eval", "hr", "--model", "hr", error="no model")


@pytest.mark.parametrize(
    ("options", "crop"),
    [(["rgb", "--scale", 2], 2), (["DIV2K", "--scale", 2], 8), (["restoration"], 0)],
)
def test_named_protocols_match_scikit_image(cli, options, crop):
    hr = crop_photo(30, 36)
    sr = crop_photo(30, 36, seed=1)
    save_with_pillow(Path("hr/a.png"), hr)
    save_with_pillow(Path("sr/a.png"), sr)
    report = json.loads(cli("eval", "hr", "--sr", "sr", "--json", "--protocol", *options).stdout)
    cropped = [image[crop : 30 - crop, crop : 36 - crop] for image in (hr, sr)]
    window = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": -1}
    assert report["psnr"] == pytest.approx(peak_signal_noise_ratio(*cropped))
    assert report["ssim"] == pytest.approx(structural_similarity(*cropped, **window))


@pytest.mark.parametrize("scale", [1, 2])
def test_saved_files_score_as_in_memory(cli, scale):
    jaxsr.save(build_random_model("MiniSR", scale=scale, channels=4, blocks=1), "m.safetensors")
    images = {"rgb": crop_photo(30, 36), "gray": crop_photo(30, 36)[..., 0]}
    images["gray16"] = images["gray"] * np.uint16(250)
    for name, pixels in images.items():
        save_with_pillow(Path(f"hr/{name}.png"), pixels)
        save_with_pillow(Path(f"lr/{name}.png"), pixels[::scale, ::scale])
    input_options = [("lr", ["--lr", "lr"])]
    if scale > 1:
        cli("degrade", "hr", "-o", "degraded", "--scale", scale)
        input_options.append(("degraded", []))
    for inputs, options in input_options:
        cli("upscale", inputs, "-o", f"{inputs}_sr", "--model", "m.safetensors")
        command = "eval", "hr", "--scale", scale, "--json"
        saved_report = json.loads(cli(*command, "--sr", f"{inputs}_sr").stdout)
        model_report = json.loads(cli(*command, "--model", "m.safetensors", *options).stdout)
        assert saved_report["images"] == model_report["images"]


def test_every_table_format_has_the_scores(cli):
    model = build_random_model("MiniSR", scale=2, channels=4, blocks=1)
    name = "=a|b.safetensors"
    jaxsr.save(model, name)
    for seed, dataset in enumerate(["One", "Two"]):
        save_with_pillow(Path(dataset, "HR/a.png"), crop_photo(30, 36, seed))
        save_with_pillow(Path("saved", dataset, "a_x2.png"), crop_photo(30, 36, seed + 5))
    argv = "eval", "One/HR", "Two/HR", "--model", "bicubic", "--model", name, "--sr", "saved"
    text, markdown, csv_text, json_text = (
        cli(*argv, "--format", table_format).stdout
        for table_format in ("text", "markdown", "csv", "json")
    )
    one, two = (jaxsr.evaluate(f"{dataset}/HR", model) for dataset in ("One", "Two"))
    cells = [f"{report.psnr:.2f} / {report.ssim:.4f}" for report in (one, two)]
    assert text.splitlines()[2].split() == " ".join([name, "x2", *cells]).split()
    assert f"PSNR / SSIM: {one.protocol}" in text
    assert markdown.startswith("| Model | Scale | One | Two |\n|---|---|---|---|\n| bicubic | x2 |")
    assert f"| =a\\|b.safetensors | x2 | {cells[0]} | {cells[1]} |" in markdown
    rows = list(csv.DictReader(csv_text.splitlines()))
    assert [row["model"] for row in rows] == ["bicubic", f"'{name}", "saved"]
    assert float(rows[1]["Two psnr"]) == pytest.approx(two.psnr, abs=1e-4)
    results = {(row["model"], row["data"]): row["psnr"] for row in json.loads(json_text)["results"]}
    assert results[name, "One"] == one.psnr
    assert results["saved", "Two"] == jaxsr.evaluate("Two/HR", sr="saved/Two").psnr


def test_only_the_given_outputs_are_scored_against_the_targets(cli, tmp_path):
    for index, name in enumerate(["a/test/p.png", "b/test/p.png", "out/p.png"]):
        save_with_pillow(Path(name), crop_photo(32, 36, seed=index))
    save_with_pillow(Path("out/p.png.compare.png"), crop_photo(32, 72))
    datasets = tmp_path / "a/test", tmp_path / "b/test"
    output = cli("eval", *datasets, "--sr", "out", "--scale", 2, "--json").stdout
    results = json.loads(output)["results"]
    assert [result["psnr"] < 20 for result in results] == [True, True]
    for name in ("Set5/GTmod12/p.png", "Set5/LRbicx2/p.png"):
        save_with_pillow(Path(name), crop_photo(32, 36))
    cli("eval", "Set5", "--model", "bicubic", error="also contains inputs")


def test_one_dataset_with_two_degradations_has_two_columns(cli):
    for index, name in enumerate(["hr", "noisy", "\u5199\u771f\u3000\u4e00"]):
        save_with_pillow(Path(name, "p.png"), crop_photo(32, 36) // (index + 1))
    argv = "eval", "hr", "hr", "--model", "bicubic", "--protocol", "restoration"
    header = cli(*argv, "--lr", "noisy", "--lr", name).stdout.splitlines()[0]
    assert "noisy" in header
    assert name in header
    cli(*argv, error="given twice")


def test_an_input_that_shows_another_image_is_rejected_before_upscaling(cli, monkeypatch):
    save_with_pillow(Path("hr/img.png"), crop_photo(96, 104, seed=1))
    save_with_pillow(Path("lr/img_2.png"), crop_photo(96, 104, seed=4)[::2, ::2])
    command = "eval", "hr", "--lr", "lr", "--model", "bicubic", "--scale", 2
    assert "mean" in cli(*command, "--no-check-pairs").stdout
    monkeypatch.setattr(jaxsr.Upscaler, "run_tasks", None)
    assert "--no-check-pairs" in cli(*command, error="does not show").stderr


def test_bicubic_is_scored_at_its_scale_setting(cli):
    save_with_pillow(Path("hr/a.png"), crop_photo(30, 36))
    output = cli("eval", "hr", "--model", "bicubic", "--set", "scale=2", "--json").stdout
    assert json.loads(output)["protocol"]["scale"] == 2
