import json
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxsr
from jaxsr import UserError, data
from jaxsr.ops.host_resize import downscale_image
from tests.support.helpers import crop_photo

NAME = "tfds:div2k/bicubic_x4"


def assert_same_pixels_in_any_order(images, expected_arrays):
    actual = sorted(image.read_pixels().tobytes() for image in images)
    assert actual == sorted(array.tobytes() for array in expected_arrays)


@pytest.mark.parametrize("is_paired", [False, True])
def test_training_reads_the_div2k_builder(div2k, is_paired, tmp_path):
    fields = ["train", "val"]
    if is_paired:
        fields += ["train_lr", "val_lr"]
    settings = {"tfds_dir": str(tmp_path / "tfds"), "batch_size": 8, "patch_size": 32}
    config = {
        "model": {"name": "MiniSR", "scale": 4, "channels": 4, "blocks": 1},
        "data": settings | dict.fromkeys(fields, NAME),
        "steps": 3,
        "workdir": tmp_path / "run",
    }
    with jax.numpy_dtype_promotion("standard"):
        jaxsr.train(config)
    metric_lines = (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()
    last_record = json.loads(metric_lines[-1])
    assert last_record["step"] == 3
    assert 0 < last_record["loss"] < 0.2


def test_tfrecord_pairs_are_exact_and_read_once(div2k, tmp_path, monkeypatch):
    reader = data.Reader(4, tfds_dir=str(tmp_path / "tfds"))
    reader.open_pairs([(NAME, NAME)])
    monkeypatch.delattr("jaxsr.data.tfds._iterate_examples")
    pairs = reader.open_pairs([(NAME, NAME)])
    assert_same_pixels_in_any_order([pair.hr for pair in pairs], div2k["train"])
    for lr, hr in pairs:
        np.testing.assert_array_equal(lr.read_pixels(), downscale_image(hr.read_pixels(), 4))
    with pytest.raises(UserError, match=r"no split 'test'.*'validation'"):
        reader.open_images(f"{NAME}@test")


SCRIPT_WITHOUT_TENSORFLOW = """
import sys
from importlib.machinery import PathFinder

find_spec = PathFinder.find_spec
PathFinder.find_spec = lambda name, *args: None if name == "tensorflow" else find_spec(name, *args)
from tensorflow_datasets.core.utils import gcs_utils
gcs_utils._is_gcs_disabled = True
from jaxsr import data
images = data.Reader(4, tfds_dir=sys.argv[1]).open_images("tfds:div2k/bicubic_x4@validation")
assert "tensorflow" not in sys.modules
sys.stdout.buffer.write(images[0].read_pixels().tobytes())
"""


def test_array_records_are_read_without_tensorflow(tfds, div2k, tmp_path):
    data_dir = tmp_path / "tfds"
    builder = tfds.builder("div2k/bicubic_x4", data_dir=data_dir, file_format="array_record")
    builder.download_and_prepare()
    command = [sys.executable, "-c", SCRIPT_WITHOUT_TENSORFLOW, data_dir]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    assert output == div2k["valid"][0].tobytes()


def test_the_only_image_feature_is_the_target(tfds, tmp_path):
    images = [crop_photo(9, 11, seed)[..., :1] for seed in (3, 4)]
    features = {"photo": tfds.features.Image(shape=(None, None, 1)), "label": np.int64}
    examples = [(index, {"photo": image, "label": index}) for index, image in enumerate(images)]
    tfds.dataset_builders.store_as_tfds_dataset(
        name="labeled",
        version="1.0.0",
        features=tfds.features.FeaturesDict(features),
        split_datasets={"train": examples},
        data_dir=tmp_path,
    )
    reader = data.Reader(2, tfds_dir=str(tmp_path))
    assert_same_pixels_in_any_order(reader.open_images("tfds:labeled"), images)
    with pytest.raises(UserError, match="none is named lr"):
        reader.open_images("tfds:labeled", inputs=True)
