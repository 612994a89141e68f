"""`jaxsr.train`: its outputs, interruption, and the conditions for resuming a run."""

import shutil
import signal
from pathlib import Path
from typing import NamedTuple

import filelock
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxsr
from jaxsr.training.hooks import LoggingHook
from jaxsr.training.validation import Validation
from tests.support.helpers import (
    assert_same_weights,
    crop_photo,
    load_with_pillow,
    save_with_pillow,
)
from tests.support.training_runs import read_metric_records


@pytest.fixture(scope="module")
def config(photo_directory):
    return {
        "model": {"name": "MiniSR", "scale": 2, "channels": 8, "blocks": 1},
        "data": {
            "train": photo_directory / "train",
            "val": photo_directory / "val",
            "batch_size": 8,
            "patch_size": 24,
        },
        "optimizer": {"learning_rate": 4e-3},
        "steps": 120,
        "log_every": 20,
        "val_every": 60,
        "save_every": 40,
    }


class FinishedRun(NamedTuple):
    workdir: Path
    model: nnx.Module


@pytest.fixture(scope="module")
def finished_run(config, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    return FinishedRun(workdir, jaxsr.train(config, {"workdir": workdir}))


def list_logged_steps(workdir):
    return [record["step"] for record in read_metric_records(workdir)]


def test_a_run_beats_bicubic_and_writes_its_outputs(finished_run, photo_directory):
    workdir, model = finished_run
    assert list_logged_steps(workdir) == [1, 20, 40, 60, 80, 100, 120]
    last_record = read_metric_records(workdir)[-1]
    assert last_record["psnr"] > last_record["bicubic_psnr"] + 0.1
    saved_model = jaxsr.load(workdir)
    report = jaxsr.evaluate(photo_directory / "val", saved_model)
    assert last_record["psnr"] == pytest.approx(report.psnr)
    assert_same_weights(model, saved_model)
    target_panel = load_with_pillow(workdir / "pictures" / "step_0000120.png")[28:-2, -72:-14]
    target = load_with_pillow(photo_directory / "val" / "held_out.png")[:44]
    np.testing.assert_array_equal(target_panel, target)
    assert b"bicubic_psnr" in next((workdir / "tensorboard").iterdir()).read_bytes()


def test_an_interrupted_run_equals_an_uninterrupted_one(
    finished_run, config, tmp_path, monkeypatch
):
    def interrupt_at_step_47(self, step, metrics):
        if step == 47:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(LoggingHook, "after_step", interrupt_at_step_47)
    with pytest.raises(KeyboardInterrupt):
        jaxsr.train(config, {"workdir": tmp_path})
    with (tmp_path / "metrics.jsonl").open("a") as file:  # As a killed run would leave it.
        file.write('{"step": 60, "loss": 9}\n{"step": 8')
    assert_same_weights(jaxsr.train(config, {"workdir": tmp_path}), finished_run.model)
    assert list_logged_steps(tmp_path) == [1, 20, 40, 47, 60, 80, 100, 120]


def test_a_finished_run_is_reported_without_more_steps(finished_run, capsys):
    workdir, model = finished_run
    expected_records = read_metric_records(workdir)
    assert_same_weights(jaxsr.train(workdir / "config.yaml"), model)
    assert read_metric_records(workdir) == expected_records
    assert "over bicubic" in capsys.readouterr().out


def test_train_does_not_change_jax_settings(tiny, tmp_path, one_device):
    cache_directory = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", None)
    try:
        expected_settings = dict(jax.config.values)
        jaxsr.train("default", tiny | {"workdir": tmp_path, "steps": 1})
        assert jax.config.values == expected_settings
    finally:
        jax.config.update("jax_compilation_cache_dir", cache_directory)


@pytest.mark.parametrize(("name", "value"), [("model.blocks", 2), ("seed", 1), ("steps", 50)])
def test_resuming_with_other_settings_raises(finished_run, config, name, value):
    with pytest.raises(jaxsr.UserError, match=rf"other settings: {name} \("):
        jaxsr.train(config, {"workdir": finished_run.workdir, name: value})


def test_resuming_with_an_edited_config_file_raises(finished_run, tmp_path):
    workdir = shutil.copytree(finished_run.workdir, tmp_path / "run")
    config_file = workdir / "config.yaml"
    config_file.write_text(config_file.read_text().replace("rate: 0.004", "rate: 0.4"))
    with pytest.raises(jaxsr.UserError, match=r"optimizer.learning_rate \(0.004 -> 0.4\)"):
        jaxsr.train(config_file, {"workdir": workdir, "steps": 121})
    for path in workdir.glob("checkpoints/*/settings.json"):  # As a search and replace would.
        path.write_text(path.read_text().replace('rate": 0.004', 'rate": 0.4'))
    with pytest.raises(jaxsr.UserError, match="damaged or were edited"):
        jaxsr.train(config_file, {"workdir": workdir, "steps": 121})
    assert_same_weights(jaxsr.load(workdir), finished_run.model)


def test_images_may_move_but_not_change(tiny, photo_directory, tmp_path, one_device, capsys):
    overrides = tiny | {"workdir": tmp_path / "run"}
    jaxsr.train("default", overrides | {"steps": 1})
    moved_directory = shutil.copytree(photo_directory / "train", tmp_path / "moved")
    overrides["data.train"] = moved_directory
    jaxsr.train("default", overrides | {"steps": 2})
    assert "resumed at step 1" in capsys.readouterr().out
    shutil.copy(moved_directory / "0.png", moved_directory / "another.png")
    with pytest.raises(jaxsr.UserError, match=r"other settings: the training images\."):
        jaxsr.train("default", overrides | {"steps": 3})
    (tmp_path / "run/jaxsr-run.json").write_text("")  # The checkpoints identify the run.
    with pytest.raises(jaxsr.UserError, match=r"other settings: the training images\."):
        jaxsr.train("default", overrides | {"steps": 3})


def test_a_locked_or_unrelated_workdir_raises(finished_run, config, photo_directory):
    lock = filelock.FileLock(finished_run.workdir / ".lock")
    with lock, pytest.raises(jaxsr.UserError, match="Another"):
        jaxsr.train(config, {"workdir": finished_run.workdir})
    with pytest.raises(jaxsr.UserError, match="other files"):
        jaxsr.train(config, {"workdir": photo_directory})


def test_immediate_divergence_saves_no_model(config, tmp_path):
    overrides = {"workdir": tmp_path, "optimizer": {"name": "sgd", "learning_rate": 1e30}}
    with pytest.raises(jaxsr.UserError, match="stopped being finite"):
        jaxsr.train(config, overrides)
    assert not (tmp_path / "model.safetensors").exists()


def test_a_user_module_trains_with_a_user_optimizer(config, tmp_path, capsys):
    class UserModel(nnx.Module):
        def __init__(self):
            self.scale = 2
            self.conv = nnx.Conv(3, 12, (3, 3), rngs=nnx.Rngs(0))

        def __call__(self, lr):
            return jaxsr.ops.pixel_shuffle(self.conv(lr), 2)

    trained_model = jaxsr.train(
        config, {"workdir": tmp_path}, model=UserModel(), optimizer=optax.adam(0.02)
    )
    records = read_metric_records(tmp_path)
    assert records[-1]["loss"] < records[0]["loss"] / 5
    assert_same_weights(jaxsr.load(tmp_path, model=UserModel()), trained_model)
    next_code = capsys.readouterr().out.split("Next: ")[1]
    namespace = {"jaxsr": jaxsr, "instance": UserModel(), "image": crop_photo(9, 11)}
    assert eval(next_code, namespace).shape == (18, 22, 3)


def test_resuming_with_other_python_objects_raises(config, tmp_path, one_device):
    def train_with_objects(model_seed=0, learning_rate=1e-3, image_seed=0):
        model = jaxsr.models.EDSR(2, channels=2, blocks=1, rngs=nnx.Rngs(model_seed))
        images = [crop_photo(30, 30, image_seed)]
        overrides = {"workdir": tmp_path, "steps": 1, "data.train": images}
        return jaxsr.train(config, overrides, model=model, optimizer=optax.adam(learning_rate))

    assert_same_weights(train_with_objects(), train_with_objects())
    for arguments, name in [
        ({"model_seed": 1}, "model"),
        ({"learning_rate": 2e-3}, "optimizer"),
        ({"image_seed": 5}, "data"),
    ]:
        with pytest.raises(jaxsr.UserError, match=f"the {name} given from Python"):
            train_with_objects(**arguments)


def test_a_failed_validation_still_saves_the_state(tiny, tmp_path, one_device, monkeypatch):
    monkeypatch.setattr(Validation, "draw_comparison", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        jaxsr.train("default", tiny | {"workdir": tmp_path, "steps": 2})
    assert (tmp_path / "checkpoints" / "2").is_dir()
    assert jaxsr.load(tmp_path).scale == 2


def test_small_images_are_excluded_and_counted(config, photo_directory, tmp_path, capsys):
    shutil.copytree(photo_directory / "train", tmp_path / "data")
    save_with_pillow(tmp_path / "data" / "SMALL.PNG", crop_photo(23, 90))
    jaxsr.train(config, {"workdir": tmp_path / "run", "data.train": tmp_path / "data", "steps": 1})
    assert "1 more left out" in capsys.readouterr().out
