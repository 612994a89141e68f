"""Which images a resumed run accepts, and trains on."""

import json

import numpy as np
import pytest

import jaxsr
from jaxsr import UserError, degrade
from jaxsr.config import load_config
from jaxsr.runs.fingerprints import RunIdentity
from jaxsr.training.inputs import TrainingSet
from tests.support.helpers import crop_photo, save_with_pillow

# What jaxsr 0.2.1 stored for the `dataset` fixture with data.val set to its `val` subdirectory.
FORMAT_2_FINGERPRINTS = {"training images": [6912.0, 414045.32331594825]}


@pytest.fixture
def dataset(tmp_path):
    for seed, name in enumerate(["a_HR.png", "a_LR4.png", "b.png", "val/c.png"]):
        save_with_pillow(tmp_path / "dataset" / name, crop_photo(21, 26, seed))
    return tmp_path / "dataset"


def compare_with_saved(saved, train, val):
    """Returns the comparison with the `saved` fingerprints, and the run's batches."""
    config = load_config({"data": {"train": train, "val": val, "batch_size": 4, "patch_size": 16}})
    training_set = TrainingSet(config, degrade.Bicubic(2))
    identity = RunIdentity(config, None, None, None, training_set)
    comparison = identity.compare(json.loads(json.dumps(saved)))
    return comparison, training_set.build_batches(comparison.fingerprints)


def test_a_change_to_any_training_image_is_refused(tiny, tmp_path, one_device):
    paths = [
        save_with_pillow(tmp_path / f"hr/{seed}.png", crop_photo(21, 26, seed)) for seed in range(8)
    ]
    overrides = tiny | {"workdir": tmp_path / "run", "data.train": tmp_path / "hr", "steps": 1}
    jaxsr.train("default", overrides)
    for seed in (0, 7):
        pixels = crop_photo(21, 26, seed).copy()
        pixels[-1, -1, 0] ^= 1
        save_with_pillow(paths[seed], pixels)
        with pytest.raises(UserError, match=r"other settings: the training images\."):
            jaxsr.train("default", overrides)
        save_with_pillow(paths[seed], crop_photo(21, 26, seed))


def test_every_array_from_python_is_compared():
    images = [crop_photo(21, 26, seed) for seed in range(9)]
    saved = compare_with_saved(None, images, None)[0].fingerprints
    assert compare_with_saved(saved, images, None)[0].images_match
    for index in range(len(images)):
        modified = [*images[:index], images[index] ^ 1, *images[index + 1 :]]
        assert compare_with_saved(saved, modified, None)[0].changes == [
            "the data given from Python"
        ]


def test_held_out_images_stay_out_when_the_validation_set_changes(dataset):
    first_comparison, expected_batches = compare_with_saved(None, dataset, dataset / "val")
    assert expected_batches.example_count == 2
    save_with_pillow(dataset / "val/added.png", crop_photo(21, 26, seed=8))
    saved = first_comparison.fingerprints
    for val in (dataset / "val", None):
        comparison, batches = compare_with_saved(saved, dataset, val)
        assert (comparison.changes, comparison.images_match) == ([], True)
        np.testing.assert_array_equal(batches[3], expected_batches[3])
        saved = comparison.fingerprints


def test_validating_on_images_that_the_run_has_trained_on_is_refused(dataset):
    saved = compare_with_saved(None, dataset, dataset / "val")[0].fingerprints
    with pytest.raises(UserError, match="has trained on 1 of the new validation images"):
        compare_with_saved(saved, dataset, dataset / "b.png")


def test_a_format_2_run_keeps_its_images_and_gains_the_full_check(dataset, capsys):
    migrated, batches = compare_with_saved(FORMAT_2_FINGERPRINTS, dataset, dataset / "val")
    assert (migrated.changes, migrated.images_match, batches.example_count) == ([], True, 4)
    assert "1 are also validation images" in capsys.readouterr().out
    resumed, batches = compare_with_saved(migrated.fingerprints, dataset, dataset / "val")
    assert (resumed.changes, batches.example_count) == ([], 4)
    save_with_pillow(dataset / "a_LR4.png", crop_photo(21, 26, seed=8))
    for saved in (FORMAT_2_FINGERPRINTS, migrated.fingerprints):
        assert compare_with_saved(saved, dataset, dataset / "val")[0].changes == [
            "the training images"
        ]


def test_a_format_1_run_is_identified_by_the_path_of_its_images(dataset):
    comparison, batches = compare_with_saved({}, dataset, dataset)
    assert (comparison.changes, comparison.images_match, batches.example_count) == ([], False, 4)
