"""Which images a new run trains on."""

import numpy as np
import pytest

from jaxsr import UserError, data, degrade, media
from jaxsr.config.loading import load_config
from jaxsr.training.inputs import build_batches
from tests.support.helpers import crop_photo, save_with_pillow

SIZE = 16


def sample_targets(settings):
    """Returns the bytes of every training image. Each image is one patch."""
    config = load_config({"data": {"patch_size": SIZE, "batch_size": 16}}, settings)
    degradation = degrade.Bicubic(2)
    batch = build_batches(config, degradation)[0]
    if isinstance(batch, tuple):
        return {patch.tobytes() for patch in batch[1]}
    margin = 2 * degradation.margin
    return {patch.tobytes() for patch in batch[:, margin:-margin, margin:-margin]}


@pytest.fixture(scope="module")
def images():
    return [crop_photo(SIZE, SIZE, seed) for seed in range(4)]


def test_validation_images_and_their_lossless_copies_are_left_out(images, tmp_path, capsys):
    gray = images[3][..., 0]
    save_with_pillow(tmp_path / "train.png", images[0])
    save_with_pillow(tmp_path / "val/color.png", images[2])
    save_with_pillow(tmp_path / "val/gray.png", gray)
    save_with_pillow(tmp_path / "renamed.png", images[2], compress_level=0)
    save_with_pillow(tmp_path / "copy.webp", images[2], lossless=True)
    save_with_pillow(tmp_path / "alpha.tif", np.dstack([images[2], np.full_like(gray, 255)]))
    save_with_pillow(tmp_path / "gray_as_rgb.bmp", np.dstack([gray] * 3))
    save_with_pillow(tmp_path / "gray_16_bit.png", gray * np.uint16(257))
    actual = sample_targets({"data.train": tmp_path, "data.val": tmp_path / "val"})
    assert actual == {images[0].tobytes()}
    assert "7 more left out, as they are validation images" in capsys.readouterr().out


def test_an_image_that_differs_in_one_value_is_not_a_copy(images, tmp_path):
    gray_as_rgb = np.dstack([images[0][..., 0]] * 3)
    similar = gray_as_rgb.copy()
    similar[5, 3, 2] ^= 1
    actual = sample_targets({"data.train": [gray_as_rgb, similar], "data.val": [gray_as_rgb / 255]})
    assert actual == {similar.tobytes()}


def test_pairs_with_a_validation_target_are_left_out(images, tmp_path, capsys):
    for index, hr in enumerate(images[:3]):
        save_with_pillow(tmp_path / f"hr/{index}.png", hr)
        save_with_pillow(tmp_path / f"lr/{index}.png", hr[::2, ::2])
    settings = {"data.train": tmp_path / "hr", "data.train_lr": tmp_path / "lr"}
    actual = sample_targets(
        settings | {"data.val": save_with_pillow(tmp_path / "val.bmp", images[1])}
    )
    assert actual == {images[0].tobytes(), images[2].tobytes()}
    assert "1 more left out" in capsys.readouterr().out


def test_the_inputs_of_a_nested_validation_set_are_left_out(images, tmp_path):
    save_with_pillow(tmp_path / "train.png", images[0])
    save_with_pillow(tmp_path / "set/HR/a.png", crop_photo(2 * SIZE, 2 * SIZE))
    save_with_pillow(tmp_path / "set/LR_bicubic/ax2.png", crop_photo(2 * SIZE, 2 * SIZE)[::2, ::2])
    actual = sample_targets({"data.train": tmp_path, "data.val": tmp_path / "set"})
    assert actual == {images[0].tobytes()}


def test_a_copy_of_the_built_in_validation_photo_is_left_out(images, tmp_path):
    save_with_pillow(tmp_path / "train.png", images[0])
    save_with_pillow(
        tmp_path / "cup.bmp", media.read_pixels(data.BUILT_IN_PHOTOS / "val/coffee.png")
    )
    assert sample_targets({"data.train": tmp_path}) == {images[0].tobytes()}


def test_training_only_on_validation_images_is_refused(images, tmp_path):
    save_with_pillow(tmp_path / "a.png", images[0])
    with pytest.raises(UserError, match=r"Every training image .* is also a validation image"):
        sample_targets({"data.train": tmp_path, "data.val": tmp_path})


@pytest.mark.parametrize("pattern", ["", "*.png"])
def test_low_resolution_versions_are_not_targets(pattern, images, tmp_path):
    for name, pixels in zip(["a_HR", "a_LR4", "b_HR", "b_LR4"], images, strict=True):
        save_with_pillow(tmp_path / f"{name}.png", pixels)
    actual = sample_targets({"data.train": tmp_path / pattern})
    assert actual == {images[0].tobytes(), images[2].tobytes()}
