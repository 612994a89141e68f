"""The batches and the validation set that a config describes."""

import numpy as np
import pytest

from jaxsr import UserError, degrade
from jaxsr.config.loading import dump_config, load_config, parse_yaml
from jaxsr.evaluation import evaluate
from jaxsr.models import Bicubic
from jaxsr.training.inputs import build_batches, build_validation
from tests.support.helpers import crop_photo, save_with_pillow


def build_config(settings):
    """Loads `settings` twice, so that they also pass through a `Config`, as they do in a run."""
    return load_config(load_config({"data": {"patch_size": 8, "batch_size": 4}}, settings))


def create_flat_image(value, size=8):
    return np.full((size, size, 3), value, np.uint8)


@pytest.mark.parametrize("directories", ["a,b", ["a", "b"]])
def test_several_directories_use_the_configured_cache(directories, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for value, name in enumerate(["a/1.png", "a/2.png", "b/1.png", "b/2.png"]):
        save_with_pillow(tmp_path / name, create_flat_image(value))
    config = build_config({"data.train": directories, "data.cache": "cache"})
    assert sorted(build_batches(config, degrade.Bicubic(2))[0][:, 0, 0, 0]) == [0, 1, 2, 3]
    assert len(list(tmp_path.glob("cache/**/*.npy"))) == 4
    assert load_config(parse_yaml(dump_config(config), "saved")) == config


class LazyPairs:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return create_flat_image(index, 4), create_flat_image(index + 10)


@pytest.mark.parametrize(
    "settings",
    [
        {"data.train": LazyPairs()},
        {"data.train": list(map(LazyPairs().__getitem__, range(4)))},
        {
            "data.train": np.stack([create_flat_image(index + 10) for index in range(4)]),
            "data.train_lr": [create_flat_image(index, 4) for index in range(4)],
        },
    ],
)
def test_pairs_from_python_are_batched(settings):
    config = build_config(settings)
    lr, hr = build_batches(config, degrade.Bicubic(2))[0]
    assert sorted(lr[:, 0, 0, 0]) == [0, 1, 2, 3]
    np.testing.assert_array_equal(hr[:, ::2, ::2], lr + 10)
    with pytest.raises(UserError, match="came from Python"):
        build_batches(load_config(parse_yaml(dump_config(config), "saved")), degrade.Bicubic(2))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.train_lr": "lr"}, "needs data.train"),
        ({"data.train": "a,b", "data.train_lr": "lr"}, "one entry for each"),
        (
            {"data.train": [create_flat_image(0)] * 2, "data.train_lr": [create_flat_image(0, 4)]},
            "1 inputs for 2 targets",
        ),
        ({"data.train": 1.5}, "give a directory"),
        ({"data.train": "nowhere/*/sharp"}, "Nothing matches"),
    ],
)
def test_invalid_data_settings_raise(settings, message):
    with pytest.raises(UserError, match=message):
        build_batches(build_config(settings), degrade.Bicubic(2))


def test_validation_on_pairs_scores_as_eval_does(tmp_path):
    hr, lr = tmp_path / "hr", tmp_path / "lr"
    save_with_pillow(hr / "a.png", crop_photo(41, 58, seed=3))
    save_with_pillow(lr / "ax2.png", crop_photo(41, 58, seed=3)[:40:2, ::2])
    validation = build_validation(build_config({"data.val": hr, "data.val_lr": lr}), 2)
    expected = evaluate(hr, Bicubic(2), lr=lr)
    assert validation.protocol == expected.protocol
    assert validation.baseline.report.psnr == pytest.approx(expected.psnr)


@pytest.mark.parametrize("channels", [1, 3])
def test_validation_degradation_is_deterministic(channels):
    settings = {"degradation": "Denoising", "model.image_channels": channels}
    validation = build_validation(
        build_config(settings | {"data.val": [create_flat_image(128, 99)]}), 1
    )
    result = validation.run(Bicubic(1))
    assert result.report.psnr == pytest.approx(20 * np.log10(255 / 25), abs=0.2)
    assert "+0.00 dB over input" in validation.format_summary(result)
    assert "Denoising inputs" in str(validation.protocol)
    assert result.first_output.shape == (99, 99, channels)
    assert validation.draw_comparison(result).shape[-1] == 3
