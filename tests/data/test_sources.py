import cv2
import numpy as np
import pytest

from jaxsr import UserError, data
from tests.support.helpers import crop_photo, save_with_pillow


def list_relative_paths(pairs, root):
    def get_relative_path(image):
        return image.source.relative_to(root).as_posix()

    return [(get_relative_path(lr), get_relative_path(hr)) for lr, hr in pairs]


@pytest.mark.parametrize(
    ("lr_pattern", "hr_pattern", "expected"),
    [
        ("*/blur", "*/sharp", [(f"{s}/blur/01.png", f"{s}/sharp/01.png") for s in "ab"]),
        (
            "*/*NOISY*",
            "*/*GT*",
            [(f"s[1]/1_NOISY_SRGB_{n}.PNG", f"s[1]/1_GT_SRGB_{n}.PNG") for n in (10, 11)],
        ),
        ("input", "target", [(f"input/{s}/01.png", f"target/{s}/01.png") for s in "ab"]),
    ],
    ids=["GoPro", "SIDD", "mirrored directories"],
)
def test_restoration_dataset_layouts_are_paired(lr_pattern, hr_pattern, expected, tmp_path):
    for name in np.ravel(expected):
        save_with_pillow(tmp_path / name, crop_photo(5, 7))
    sources = [(tmp_path / lr_pattern, tmp_path / hr_pattern)]
    assert list_relative_paths(data.Reader(1).open_pairs(sources), tmp_path) == expected

    lr_name, hr_name = expected[0]
    unmatched_name = lr_name.replace("01", "02").replace("_10", "_12")
    (tmp_path / lr_name).rename(tmp_path / unmatched_name)
    with pytest.raises(UserError, match=r"match:\n\S+ has no matching input.$") as error:
        data.Reader(1).open_pairs(sources)
    assert hr_name in str(error.value)


def test_one_error_lists_every_missing_input_and_wrong_size(tmp_path):
    sources = [(tmp_path / name / "lr", tmp_path / name / "hr") for name in "ab"]
    for lr_directory, hr_directory in sources:
        for index in range(12):
            save_with_pillow(hr_directory / f"{index}.png", crop_photo(8, 12))
        save_with_pillow(lr_directory / "1x2.png", crop_photo(4, 6))
        for index in range(3, 12, 2):
            save_with_pillow(lr_directory / f"{index}x2.png", crop_photo(4, 5))
    with pytest.raises(UserError) as error:
        data.Reader(2).open_pairs(sources)
    assert str(error.value).count("has no matching input") == 12
    assert str(error.value).count("is 12x8 and needs 6x4") == 10


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_16_bit_files_are_batched_losslessly(channel_count, suffix, tmp_path, rng):
    pixels = rng.integers(2**16, size=(6, 6, channel_count), dtype=np.uint16)
    cv2.imwrite(tmp_path / f"a.{suffix}", pixels[..., ::-1])
    images = data.Reader(1).open_images(tmp_path)
    shape = data.PatchShape(size=6, scale=1, margin=0)
    (patch,) = data.patch_batches(images, shape, batch_size=1, seed=0)[0]
    np.testing.assert_array_equal(patch, pixels, strict=True)


def test_pngsuite_is_read_at_its_own_bit_depth(public_data):
    images = data.cache_images(data.find_images(public_data / "formats" / "pngsuite"))
    assert sum(image.dtype == np.uint16 for image in images) == 33
    for image in images:
        actual = image.read_pixels() / np.iinfo(image.dtype).max * 255
        assert np.abs(actual - data.read_image(image.source).rgb).max() <= 1


def test_one_error_lists_every_invalid_array():
    channels_first = np.zeros((3, 8, 8))
    valid = crop_photo(4, 4)
    floats_above_one = valid + 2.0
    signed_integers = np.zeros((4, 4), int)
    message = r"(?s)image 0: its shape.*image 2: its floats.*3: it is int"
    with pytest.raises(UserError, match=message):
        data.Reader(1).open_images([channels_first, valid, floats_above_one, signed_integers])


def test_dataset_names_resolve_under_the_data_root(tmp_path, monkeypatch):
    expected = [
        ("DIV2K/DIV2K_train_LR_bicubic/X2/0001x2.png", "DIV2K/DIV2K_train_HR/0001.png"),
        ("DIV2K_valid_LR_bicubic/X2/0801x2.png", "DIV2K_valid_HR/0801.png"),
        ("benchmark/B100/LR_bicubic/X2/3096x2.png", "benchmark/B100/HR/3096.png"),
    ]
    for lr_name, hr_name in expected:
        save_with_pillow(tmp_path / lr_name, crop_photo(4, 6))
        save_with_pillow(tmp_path / hr_name, crop_photo(8, 12))
    monkeypatch.setenv("JAXSR_DATA", str(tmp_path))
    pairs = data.Reader(2).open_pairs([("DIV2K", "div2k")])
    pairs += data.Reader(2, training=False).open_pairs([("DIV2K", "DIV2K"), ("BSD100", "B100")])
    assert list_relative_paths(pairs, tmp_path) == expected
