"""Model files and run directories of released versions still load."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxsr

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format_1"


@pytest.mark.parametrize("path", sorted(FORMAT_1.glob("*.safetensors")), ids=lambda path: path.stem)
def test_model_files_reproduce_their_outputs(path):
    outputs = np.load(FORMAT_1 / "outputs.npz")
    np.testing.assert_allclose(jaxsr.load(path)(outputs["lr"]), outputs[path.stem], atol=1e-4)


@pytest.mark.parametrize("version", ["format_1", "format_2"])
def test_run_directory_resumes(version, tmp_path, one_device):
    released_directory = FORMAT_1.with_name(version) / "run"
    run_directory = shutil.copytree(released_directory, tmp_path / "run")
    with jax.numpy_dtype_promotion("standard"):
        restored = jaxsr.train(run_directory / "config.yaml", {"workdir": run_directory})
        jaxsr.train(run_directory / "config.yaml", {"workdir": run_directory, "steps": 4})
    saved = jaxsr.load(released_directory)
    for actual, expected in zip(jax.tree.leaves(restored), jax.tree.leaves(saved), strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert [json.loads(line)["step"] for line in (run_directory / "metrics.jsonl").open()] == [
        1,
        2,
        4,
    ]
    assert json.loads((run_directory / "jaxsr-run.json").read_text())["format_version"] == 3
    assert sorted(path.name for path in (run_directory / "checkpoints").iterdir()) == ["2", "4"]
