from pathlib import Path

import numpy as np
import pytest

from jaxsr import data
from jaxsr.ops.host_resize import downscale_image
from tests.support.helpers import crop_photo, load_with_pillow, save_with_pillow

IMAGE = crop_photo(37, 50, seed=3) // 2 + 64  # Mid-range values, so that noise is not clipped.
NOISE_OPTIONS = ("--recipe", "denoising", "--set", "sigma=10")


@pytest.fixture
def input_directory(tmp_path):
    save_with_pillow(tmp_path / "in" / "a.png", IMAGE)
    save_with_pillow(tmp_path / "in" / "sub" / "b.jpg", IMAGE)
    return tmp_path / "in"


def test_default_recipe_writes_bicubic_inputs_as_png(cli, input_directory):
    cli("degrade", input_directory, "-o", "out", "--scale", 3)
    expected = downscale_image(load_with_pillow(input_directory / "sub/b.jpg"), 3)
    np.testing.assert_array_equal(load_with_pillow("out/sub/b.png"), expected)
    result = cli("eval", input_directory, "--lr", "out", "--model", "bicubic", "--scale", 3)
    assert "given inputs" in result.output


def test_outputs_inside_the_input_directory_are_not_targets(cli, input_directory, capsys):
    cli("degrade", "in", "-o", "in/lr", "--scale", 2)
    reader = data.Reader(2)
    target_paths = [image.source for image in reader.open_targets(["in"])]
    assert target_paths == [Path("in/a.png"), Path("in/sub/b.jpg")]
    assert "Skipped 2 image(s)" in capsys.readouterr().err
    assert len(reader.open_pairs([("in/lr", input_directory)])) == 2
    assert len(reader.open_targets(["in/lr"])) == 2


def test_noise_depends_only_on_the_file_name_and_the_seed(cli, input_directory):
    cli("degrade", input_directory, "-o", "seed_0", *NOISE_OPTIONS)
    cli("degrade", input_directory / "a.png", "-o", "single.png", *NOISE_OPTIONS)
    cli("degrade", input_directory, "-o", "seed_1", *NOISE_OPTIONS, "--seed", 1)
    np.testing.assert_array_equal(load_with_pillow("seed_0/a.png"), load_with_pillow("single.png"))

    def read_noise(output_path, input_name):
        noisy = load_with_pillow(output_path).astype(float)
        return (noisy - load_with_pillow(input_directory / input_name)).ravel()

    noises = [
        read_noise("seed_0/a.png", "a.png"),
        read_noise("seed_0/sub/b.png", "sub/b.jpg"),
        read_noise("seed_1/a.png", "a.png"),
    ]
    np.testing.assert_allclose(np.cov(noises), 100 * np.eye(3), atol=15)


def test_preview_shows_the_pipeline_of_a_config_file(cli, input_directory):
    stages = "[Shrink, {name: GaussianNoise, sigma: [5, 50]}]"
    Path("my.yaml").write_text(f"model.scale: 2\ndegradation: {{name: Pipeline, stages: {stages}}}")
    cli("degrade", input_directory, "--recipe", "my.yaml", "--preview", "preview.png")
    preview = load_with_pillow("preview.png")
    np.testing.assert_array_equal(preview[2:39, 2:52], IMAGE)
    cells = [cell for row in np.vsplit(preview, 2) for cell in np.hsplit(row, 6)]
    assert len({cell.tobytes() for cell in cells}) == 12


def test_existing_files_are_not_overwritten(cli, input_directory):
    command = ("degrade", input_directory)
    save_with_pillow(Path("out/sub/b.png"), crop_photo(5, 5))
    cli(*command, "-o", "out", error="b.png exists")
    cli(*command, "-o", input_directory, "--overwrite", error="one of the inputs")
    cli(*command, "--preview", input_directory / "a.png", "--overwrite", error="one of the inputs")
    save_with_pillow(input_directory / "a.bmp", crop_photo(8, 8))
    same_name_path = save_with_pillow(Path("a.png"), crop_photo(8, 8))
    cli(*command, same_name_path, "-o", "new", error="would be written to")
    output_paths = [*Path("out").rglob("*.*"), *Path("new").rglob("*.*")]
    assert output_paths == [Path("out/sub/b.png")]
    cli(*command, "-o", "new")
    assert load_with_pillow("new/a.bmp.png").shape == (2, 2, 3)
    assert load_with_pillow("new/a.png").shape == (9, 12, 3)


@pytest.mark.parametrize(
    ("argv", "error"),
    [
        (["--recipe", "realesrgn"], "Did you mean 'RealESRGAN'"),
        (["--recipe", "dn", "--set", "sigma=-1"], "degradation.sigma"),
        (["--set", "sigma"], "NAME=VALUE"),
        (["--scale", "64"], "a.png: 50x37 pixels is too small"),
    ],
)
def test_invalid_arguments_fail_with_a_message(cli, input_directory, argv, error):
    cli("degrade", input_directory, "-o", "out", *argv, error=error)


def test_unreadable_file_does_not_stop_the_others_and_can_be_resumed(cli, input_directory):
    (input_directory / "0.png").write_text("not an image")
    command = ("degrade", input_directory, "-o", "out")
    assert "0.png" in cli(*command, "--preview", "preview.png", error="1 of 3").stderr
    assert load_with_pillow("out/a.png").shape == (9, 12, 3)
    assert load_with_pillow("out/sub/b.png").shape == (9, 12, 3)
    save_with_pillow(input_directory / "0.png", IMAGE)
    cli(*command, "--resume", "--seed", 1, error="seed=0 (now 1)")
    cli(*command, "--resume", "--recipe", "bd", "--scale", 4, error="recipe=")
    assert "2 already there" in cli(*command, "--resume").stdout
    np.testing.assert_array_equal(load_with_pillow("out/0.png"), load_with_pillow("out/a.png"))
