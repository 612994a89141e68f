"""Saving, pruning and restoring checkpoints, alone and in a training run."""

import resource
import shutil

import jax
import numpy as np
import pytest

import jaxsr
from jaxsr.config import load_config
from jaxsr.runs.checkpoints import BestScore, Checkpoint, CheckpointStore, TrainingStatus
from jaxsr.training.validation import Validation
from tests.support.helpers import load_with_pillow, save_with_pillow
from tests.support.resource_usage import train_and_sample_resources
from tests.support.training_runs import list_saved_steps, read_metric_records, read_saved_state


def build_arrays(step):
    rng = np.random.default_rng(step)
    return {"step": np.array(step), "kernel": rng.random((99, 333), np.float32)}


@pytest.fixture
def store(tmp_path):
    """A store in `tmp_path` with the checkpoints of steps 1 and 2."""
    store = CheckpointStore(tmp_path)
    for step in (1, 2):
        store.save(Checkpoint(step, build_arrays(step), TrainingStatus(skipped=step)))
    return store


def find_largest_file(directory):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return max(paths, key=lambda path: path.stat().st_size)


def flip_bit(checkpoint_directory):
    path = find_largest_file(checkpoint_directory)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate_arrays(checkpoint_directory):
    find_largest_file(checkpoint_directory).write_bytes(b"abc")


def remove_metadata(checkpoint_directory):
    (checkpoint_directory / "notes.json").unlink()


def remove_arrays(checkpoint_directory):
    shutil.rmtree(checkpoint_directory / "default")


@pytest.mark.parametrize("corrupt", [flip_bit, truncate_arrays, remove_metadata, remove_arrays])
def test_restore_skips_and_reports_a_damaged_checkpoint(store, tmp_path, corrupt, capsys):
    corrupt(store.get_path(2))
    checkpoint = store.restore(build_arrays(0))
    np.testing.assert_equal(tuple(checkpoint), (1, build_arrays(1), TrainingStatus(skipped=1)))
    stderr = capsys.readouterr().err
    assert "step 2 is damaged" in stderr
    assert "Falling back to step 1" in stderr
    assert len(list(tmp_path.glob("checkpoints/2.damaged-*"))) == 1

    corrupt(store.get_path(1))
    with pytest.raises(jaxsr.UserError, match="No checkpoint of this run can be read"):
        store.restore(build_arrays(0))
    assert store.list_steps() == [1]


def test_a_failed_save_leaves_earlier_checkpoints_intact(store, tmp_path):
    store.save(Checkpoint(3, build_arrays(3), TrainingStatus()))
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, hard_limit))  # Simulates a full disk.
    try:
        with pytest.raises(OSError, match="File too large"):
            store.save(Checkpoint(4, build_arrays(4), TrainingStatus()))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["1", "2", "3"]
    np.testing.assert_equal(store.restore(build_arrays(0)).arrays, build_arrays(3))


def test_the_last_three_the_best_and_the_last_good_checkpoints_are_retained(store):
    status = TrainingStatus(best=BestScore(step=1, psnr=30, baseline=28), last_good_save=3)
    for step in range(3, 8):
        store.save(Checkpoint(step, build_arrays(step), status))
    assert store.list_steps() == [1, 3, 5, 6, 7]


def test_the_best_model_is_retained_across_a_restart(tiny, tmp_path, one_device, monkeypatch):
    psnr_values = iter([20, 30, 25, 26, 27, 28])
    monkeypatch.setattr(
        Validation, "get_metrics", lambda *_: {"psnr": next(psnr_values), "bicubic_psnr": 9}
    )
    overrides = tiny | {"workdir": tmp_path, "val_every": 1, "save_every": 1}
    for steps in (3, 6):
        jaxsr.train("default", overrides | {"steps": steps})
    assert list_saved_steps(tmp_path) == [2, 4, 5, 6]
    state = read_saved_state(tmp_path, 2)
    ema_bytes = {array.tobytes() for name, array in state.items() if name.startswith("ema.")}
    best_arrays = jax.tree.leaves(jaxsr.load(tmp_path / "best.safetensors"))
    assert {np.asarray(array).tobytes() for array in best_arrays} == ema_bytes

    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(jaxsr.UserError, match="trained model but no checkpoint"):
        jaxsr.train("default", overrides | {"steps": 6})


def test_another_validation_set_keeps_the_earlier_best(tiny, tmp_path, one_device, capsys):
    workdir = tmp_path / "run"
    overrides = tiny | {"workdir": workdir, "save_every": 1}
    jaxsr.train("default", overrides | {"steps": 1})
    earlier_best = (workdir / "best.safetensors").read_bytes()
    # A mirrored image has the same bicubic PSNR, so only the pixels distinguish the two sets.
    mirrored_image = load_with_pillow(tiny["data.val"] / "held_out.png")[:, ::-1]
    save_with_pillow(tmp_path / "val" / "mirrored.png", mirrored_image)
    jaxsr.train("default", overrides | {"steps": 5, "data.val": tmp_path / "val"})
    assert list_saved_steps(workdir) == [1, 3, 4, 5]
    assert (workdir / "best-step-1.safetensors").read_bytes() == earlier_best
    final_model = (workdir / "model.safetensors").read_bytes()
    assert (workdir / "best.safetensors").read_bytes() == final_model
    assert str(workdir / "best-step-1.safetensors") in capsys.readouterr().out


def test_a_full_disk_raises_a_user_error(tiny, tmp_path, one_device, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(CheckpointStore, "save", raise_disk_full)
    with pytest.raises(jaxsr.UserError, match=r"No space left .* Earlier checkpoints are intact"):
        jaxsr.train("default", tiny | {"workdir": tmp_path, "steps": 999, "save_every": 2})
    assert len(read_metric_records(tmp_path)) <= 4


def test_the_step_compiles_once_and_no_arrays_leak(tiny, tmp_path, one_device):
    overrides = tiny | {"workdir": tmp_path, "steps": 200, "profile": [3, 4]}
    overrides |= {"log_every": 50, "val_every": 50, "save_every": 50}
    samples = train_and_sample_resources(load_config("default", overrides))
    assert samples[-1].program_names.count("jit(_step)") == 1
    assert samples[-1].program_names == samples[2].program_names
    assert samples[-1].live_array_count <= samples[2].live_array_count + 8  # Prefetched batches.
    assert len(list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))) == 1

    last_record = read_metric_records(tmp_path)[-1]
    forward_flops = jaxsr.models.count_flops(jaxsr.load(tmp_path), 8, 8)
    flops_per_image = last_record["flops_per_second"] / last_record["images_per_second"]
    assert flops_per_image == pytest.approx(3 * forward_flops)
    assert 0 <= last_record["data_wait"] <= 1
