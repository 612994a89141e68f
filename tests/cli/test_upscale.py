import os
from pathlib import Path

import numpy as np
import pytest
from jax.errors import JaxRuntimeError
from PIL import Image, ImageCms

import jaxsr
from jaxsr.inference.predictor import TilePredictor
from tests.support import reference
from tests.support.helpers import build_random_model, crop_photo, load_with_pillow, save_with_pillow

BICUBIC = ("--model", "bicubic", "--scale", 2)
MANIFEST_NAME = ".jaxsr-outputs.jsonl"


def list_names(directory):
    return sorted(path.name for path in Path(directory).iterdir())


def test_a_file_equals_the_python_result_and_keeps_its_profile(cli):
    model = build_random_model("MiniSR", channels=4, blocks=1)
    jaxsr.save(model, "model.safetensors")
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    save_with_pillow(Path("a.png"), crop_photo(9, 11), icc_profile=profile)
    cli("upscale", "a.png", "-o", "new/sr.png", "--model", "model.safetensors")
    np.testing.assert_array_equal(
        load_with_pillow("new/sr.png"), jaxsr.upscale(model, crop_photo(9, 11))
    )
    with Image.open("new/sr.png") as image:
        assert image.info["icc_profile"] == profile


def test_a_directory_is_mirrored_despite_a_corrupt_file(cli):
    names = ["a.jpg", "a.png", "sub/b.BMP"]
    for name in names:
        save_with_pillow(Path("in", name), crop_photo(9, 11))
    Path("in/0.png").write_text("not an image")
    assert "0.png" in cli("upscale", "in", "-o", "out", *BICUBIC, error="1 of 4").stderr
    assert [load_with_pillow(Path("out", name)).shape for name in names] == [(18, 22, 3)] * 3


def test_inputs_and_existing_files_are_not_overwritten(cli):
    content = save_with_pillow(Path("in/a.png"), crop_photo(9, 11)).read_bytes()
    save_with_pillow(Path("other/a.png"), crop_photo(9, 11))
    cli("upscale", "in", "-o", "in", "--overwrite", *BICUBIC, error="one of the inputs")
    cli("upscale", "other", "-o", "in", *BICUBIC, error="--overwrite")
    cli("upscale", "in", "other", "-o", "out", *BICUBIC, error="Both")
    cli("upscale", "in/a.png", "-o", "a.gif", *BICUBIC, error="end its name")
    assert Path("in/a.png").read_bytes() == content


@pytest.mark.parametrize(
    ("pixels", "output", "message"),
    [
        (np.full((4, 4, 4), 9, np.uint8), "b.jpg", "JPEG does not hold transparency"),
        (np.ones((4, 4), np.uint16), "b.webp", "WebP does not hold 16 bits"),
        (np.ones((1, 9000), np.uint8), "b.webp", "WebP does not hold 18000x2 pixels"),
    ],
)
def test_an_unsuitable_output_format_fails_before_the_network_runs(
    cli, monkeypatch, pixels, output, message
):
    monkeypatch.setattr(TilePredictor, "dispatch_batch", None)
    cli("upscale", save_with_pillow(Path("a.png"), pixels), "-o", output, *BICUBIC, error=message)
    assert list(Path().iterdir()) == [Path("a.png")]


def test_an_interrupted_directory_is_resumed(cli, monkeypatch):
    for name in "abc":
        save_with_pillow(Path("in", f"{name}.png"), crop_photo(9, 11))
    run_tasks = jaxsr.Upscaler.run_tasks
    input_names = []

    def run_tasks_with_interrupt(self, tasks):
        for job, task in run_tasks(self, tasks):
            input_names.append(job.input_path.stem)
            if len(input_names) == 2:
                raise KeyboardInterrupt
            yield job, task

    monkeypatch.setattr(jaxsr.Upscaler, "run_tasks", run_tasks_with_interrupt)
    command = "upscale", "in", "-o", "in/sr", *BICUBIC
    cli(*command, error="Aborted")
    assert list_names("in/sr") == [MANIFEST_NAME, "a.png"]
    cli(*command, error="--resume or --overwrite")
    assert "2 images to in/sr; 1 already there" in cli(*command, "--resume").stdout
    assert "0 images" in cli(*command, "--resume").stdout
    assert input_names == ["a", "b", "b", "c"]


def test_precision_option_selects_the_compute_dtype(cli):
    model = build_random_model("MiniSR", channels=4, blocks=1)
    jaxsr.save(model, "model.safetensors")
    save_with_pillow(Path("a.png"), crop_photo(9, 11))
    command = "upscale", "a.png", "--model", "model.safetensors"
    cli(*command, "-o", "b.png", "--precision", "bfloat16")
    expected = jaxsr.upscale(model, crop_photo(9, 11), precision="bfloat16")
    np.testing.assert_array_equal(load_with_pillow("b.png"), expected)
    assert (expected != jaxsr.upscale(model, crop_photo(9, 11))).any()
    cli(*command, "-o", "c.png", "--precision", "float16", error="highest")


def test_out_of_memory_fails_only_its_file(cli, monkeypatch):
    for name, width in [("a", 11), ("b", 3), ("c", 12)]:
        save_with_pillow(Path("in", f"{name}.png"), crop_photo(9, width))
    dispatch_batch = TilePredictor.dispatch_batch

    def dispatch_with_failure(self, tiles, *arguments):
        if tiles[0].shape[1] == 3:
            raise JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return dispatch_batch(self, tiles, *arguments)

    monkeypatch.setattr(TilePredictor, "dispatch_batch", dispatch_with_failure)
    result = cli("upscale", "in", "-o", "out", *BICUBIC, error="1 of 3")
    assert "b.png: out of memory" in result.stderr
    assert list_names("out") == [MANIFEST_NAME, "a.png", "c.png"]


def test_format_option_keeps_unusual_and_colliding_names(cli):
    stems = ["写真 é [1]", "x" * 240, os.fsdecode(b"caf\xe9"), "a"]
    for stem in stems:
        save_with_pillow(Path("in", stem, f"{stem}.JPG"), crop_photo(9, 11))
    save_with_pillow(Path("in/a/a.png"), crop_photo(5, 7))
    save_with_pillow(Path("in/clip.gif"), crop_photo(5, 7))
    Path("in/._a.png").write_text("Finder's notes")
    assert "clip.gif" in cli("upscale", "in", "-o", "out", "--format", "png", *BICUBIC).stderr
    expected = {Path("out", stem, f"{stem}.png"): (18, 22, 3) for stem in stems}
    expected |= {Path("out/a/a.JPG.png"): (18, 22, 3), Path("out/a/a.png"): (10, 14, 3)}
    assert {path: load_with_pillow(path).shape for path in Path("out").glob("*/*")} == expected


@pytest.mark.parametrize(
    ("options", "shape"),
    [(["--scale", 1.5], (12, 18)), (["--size", "30x"], (20, 30)), (["--size", "9X40"], (40, 9))],
)
def test_scale_and_size_options_set_the_output_shape(cli, options, shape):
    save_with_pillow(Path("a.png"), crop_photo(8, 12)[..., 0])
    cli("upscale", "a.png", "-o", "b.png", "--model", "bicubic", *options)
    assert load_with_pillow("b.png").shape == shape


def test_invalid_options_fail(cli):
    save_with_pillow(Path("a.png"), crop_photo(8, 12))
    command = "upscale", "a.png", "-o", "b.png", "--model", "bicubic"
    cli(*command, "--size", "x", error="3840x2160")
    cli(*command, "--size", "9x9", "--scale", 2, error="only one of")
    cli(*command, "--format", "jpg", error="contradicts")


def test_the_comparison_has_bicubic_beside_the_result(cli):
    model = build_random_model("MiniSR", channels=4, blocks=1)
    jaxsr.save(model, "model.safetensors")
    save_with_pillow(Path("a.png"), crop_photo(9, 20))
    cli("upscale", "a.png", "-o", "b.png", "--model", "model.safetensors", "--compare")
    left, right = (
        half[28:-2, 2:-2] for half in np.hsplit(load_with_pillow("b.png.compare.png"), 2)
    )
    np.testing.assert_array_equal(right, load_with_pillow("b.png"))
    np.testing.assert_allclose(
        left, reference.resize(crop_photo(9, 20), (36, 80)).clip(0, 255), atol=2
    )


def test_a_diverged_model_writes_nothing(cli):
    model = build_random_model("MiniSR", channels=4, blocks=1)
    model.head.kernel[...] *= 1e30
    model.tail.kernel[...] *= 1e30
    jaxsr.save(model, "model.safetensors")
    source = save_with_pillow(Path("a.png"), crop_photo(9, 11))
    cli("upscale", source, "-o", "b.png", "--model", "model.safetensors", error="not finite")
    assert not Path("b.png").exists()


def test_symlinks_non_image_files_and_dotted_directory_names(cli):
    save_with_pillow(Path("in/trip/a.png"), crop_photo(9, 11))
    Path("elsewhere").mkdir()
    Path("in/latest").symlink_to("trip")
    Path("in/out").symlink_to("../elsewhere")
    for _ in range(2):
        cli("upscale", "in", "-o", "in/out", "--resume", *BICUBIC)
    directory_names = [path.parent.name for path in Path("elsewhere").rglob("*.png")]
    assert sorted(directory_names) == ["latest", "trip"]
    Path("Thumbs.db").write_text("not an image")
    cli("upscale", "Thumbs.db", "in/trip/a.png", "-o", "some", *BICUBIC, error="1 of 2")
    cli("upscale", "in/trip/a.png", "-o", "x1.5", *BICUBIC)
    assert (
        load_with_pillow("some/a.png").shape == load_with_pillow("x1.5/a.png").shape == (18, 22, 3)
    )


@pytest.mark.parametrize("command", ["upscale", "degrade"])
def test_a_missing_input_is_named(cli, command):
    cli(command, "missing.jpg", "-o", "sr.png", error="No such file or directory: missing.jpg")


def test_bicubic_takes_its_scale_as_a_setting(cli):
    command = "upscale", save_with_pillow(Path("a.png"), crop_photo(9, 11)), "--model", "bicubic"
    cli(*command, "-o", "b.png", "--set", "scale=2")
    assert load_with_pillow("b.png").shape == (18, 22, 3)
    cli(*command, "-o", "c.png", "--set", "channels=2", error="channels")
    cli(*command, "-o", "c.png", "--set", "scale=2", "--scale", 3, error="contradicts")
    cli(*command, "-o", "c.png", "--blend", "mini-photo", 0.5, error="--blend does not apply")


def test_earlier_outputs_in_the_input_directory_are_not_inputs(cli):
    save_with_pillow(Path("in/sub/a.png"), crop_photo(9, 11))
    cli("upscale", "in", "-o", "in/out", "--compare", *BICUBIC)
    Path("in").rename("moved")
    save_with_pillow(Path("moved/out/new.png"), crop_photo(9, 11))
    cli("upscale", "moved", "-o", "moved/out2", *BICUBIC)
    actual = sorted(path.as_posix() for path in Path("moved/out2").rglob("*.png"))
    assert actual == ["moved/out2/out/new.png", "moved/out2/sub/a.png"]
    cli("upscale", "moved/out", "-o", "again", *BICUBIC)
    assert load_with_pillow("again/sub/a.png").shape == (36, 44, 3)


def test_a_text_file_lists_inputs(cli):
    save_with_pillow(Path("in/a.png"), crop_photo(9, 11))
    Path("list.txt").write_text("in/a.png\n")
    cli("upscale", "list.txt", "-o", "out", *BICUBIC)
    assert load_with_pillow("out/a.png").shape == (18, 22, 3)


def test_resume_rejects_outputs_of_other_settings(cli):
    model = build_random_model("MiniSR", channels=4, blocks=1)
    jaxsr.save(model, "model.safetensors")
    save_with_pillow(Path("in/a.png"), crop_photo(9, 11))
    command = "upscale", "in", "-o", "out", "--resume", "--model"
    cli(*command, "model.safetensors")
    save_with_pillow(Path("in/b.png"), crop_photo(9, 11))
    cli(*command, "model.safetensors", "--scale", 2, error="written with scale=4 (now 2.0)")
    cli(*command, "model.safetensors", "--ensemble", error="ensemble=False (now True)")
    cli(*command, "bicubic", error="model=MiniSR")
    Path("model.safetensors").rename("renamed.safetensors")
    model.head.kernel[...] *= 2
    jaxsr.save(model, "model.safetensors")
    cli(*command, "model.safetensors", error="model=MiniSR")
    assert not Path("out/b.png").exists()
    assert "1 already there" in cli(*command, "renamed.safetensors", "--scale", 4).stdout


def test_resume_redoes_an_output_whose_input_changed(cli):
    save_with_pillow(Path("a.png"), crop_photo(9, 11))
    command = "upscale", "a.png", "-o", "b.png", "--resume", *BICUBIC
    cli(*command)
    assert "1 already there" in cli(*command).stdout
    save_with_pillow(Path("a.png"), crop_photo(9, 11, seed=1))
    cli(*command)
    expected = jaxsr.upscale(jaxsr.models.Bicubic(2), crop_photo(9, 11, seed=1))
    np.testing.assert_array_equal(load_with_pillow("b.png"), expected)


def test_resume_keeps_the_output_of_another_input_with_the_same_name(cli):
    for seed, directory in enumerate("ab"):
        save_with_pillow(Path(directory, "x.png"), crop_photo(9, 11, seed))
    options = "-o", "out", "--resume", *BICUBIC
    cli("upscale", "a", *options)
    content = Path("out/x.png").read_bytes()
    cli("upscale", "b", *options, error=f"{Path('a/x.png')}, not for {Path('b/x.png')}")
    assert Path("out/x.png").read_bytes() == content
    Path("a").rename("moved")
    assert "1 already there" in cli("upscale", "moved", *options).stdout


def test_resume_rejects_and_keeps_a_file_of_unknown_origin(cli):
    save_with_pillow(Path("in/a.png"), crop_photo(9, 11))
    content = save_with_pillow(Path("out/a.png"), crop_photo(5, 7)).read_bytes()
    cli("upscale", "in", "-o", "out", "--resume", *BICUBIC, error="no record")
    assert Path("out/a.png").read_bytes() == content


def test_adopt_keeps_unrecorded_outputs_and_writes_the_rest(cli):
    for name in "ab":
        save_with_pillow(Path("in", f"{name}.png"), crop_photo(9, 11))
    content = save_with_pillow(Path("out/a.png"), crop_photo(18, 22)).read_bytes()
    command = "upscale", "in", "-o", "out", *BICUBIC
    cli(*command, "--resume", error="add --adopt")
    cli(*command, "--overwrite", "--adopt", error="--adopt needs --resume")
    assert "b.png; 1 already there" in cli(*command, "--resume", "--adopt").stdout
    assert "2 already there" in cli(*command, "--resume").stdout
    assert Path("out/a.png").read_bytes() == content


def test_resume_completes_a_partial_overwrite_despite_a_truncated_manifest(cli):
    for name in "ab":
        save_with_pillow(Path("in", f"{name}.png"), crop_photo(9, 11))
    cli("upscale", "in", "-o", "out", "--model", "bicubic", "--size", "5x5")
    Path("in/b.png").write_text("not an image")
    cli("upscale", "in", "-o", "out", "--overwrite", *BICUBIC, error="1 of 2")
    save_with_pillow(Path("in/b.png"), crop_photo(9, 11))
    with Path("out", MANIFEST_NAME).open("a") as file:
        file.write('\n{"output": "b.p')
    assert "1 already there" in cli("upscale", "in", "-o", "out", "--resume", *BICUBIC).stdout
    assert load_with_pillow("out/b.png").shape == (18, 22, 3)
    assert "2 already there" in cli("upscale", "in", "-o", "out", "--resume", *BICUBIC).stdout
