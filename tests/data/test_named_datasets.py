import pytest

from jaxsr import UserError
from jaxsr.data.named_datasets import locate_dataset


def test_dataset_directory_resolves_to_the_requested_subdirectory(tmp_path):
    names = ["DIV2K/DIV2K_train_HR", "DIV2K/DIV2K_valid_HR", "custom/HR", "custom/LR_bicubic"]
    expected = [tmp_path / name for name in names]
    for directory in expected:
        directory.mkdir(parents=True)
    actual = [
        locate_dataset(tmp_path / "DIV2K", training=True),
        locate_dataset(tmp_path / "DIV2K"),
        locate_dataset(tmp_path / "custom"),
        locate_dataset(tmp_path / "custom", input_scale=4),
    ]
    assert actual == expected


def test_missing_dataset_error_names_the_root_and_the_archive(tmp_path):
    with pytest.raises(UserError, match=r"Set5 is not at .*other_root.*benchmark.tar"):
        locate_dataset("set5", tmp_path / "other_root")
