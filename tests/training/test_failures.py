"""After any failure, a run saves its newest good state, and its message gives the path."""

import errno
import re
import shutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxsr
from jaxsr.data.patches import PatchBatches
from jaxsr.runs.checkpoints import CheckpointStore
from jaxsr.runs.metric_writer import MetricWriter
from jaxsr.training import TrainStep
from jaxsr.training.batch_stream import BatchStream
from jaxsr.training.validation import Validation
from tests.support.training_runs import (
    list_saved_steps,
    read_metric_records,
    read_saved_state,
    start_train_processes,
)

OUT_OF_MEMORY = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")
DISK_FULL = OSError(errno.ENOSPC, "No space left on device")

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture
def workdir(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def overrides(tiny, workdir):
    return tiny | {"workdir": workdir, "steps": 6, "log_every": 2}


@pytest.fixture(scope="module")
def reference_states():
    return {}


@pytest.fixture
def assert_saved(tiny, reference_states, tmp_path_factory):
    """Compares a run's newest checkpoint and its model file with an uninterrupted run's."""
    if not reference_states:
        directory = tmp_path_factory.mktemp("reference")

        def record_arrays(_, checkpoint):
            reference_states[checkpoint.step] = checkpoint.arrays

        with mock.patch.object(CheckpointStore, "save", record_arrays):
            jaxsr.train("default", tiny | {"workdir": directory, "steps": 6, "save_every": 1})

    def assert_saved(directory, step):
        assert list_saved_steps(directory)[-1:] == [step]
        expected = reference_states[step]
        np.testing.assert_equal(read_saved_state(directory, step), expected)
        expected_ema = {x.tobytes() for name, x in expected.items() if name.startswith("ema.")}
        model_arrays = jax.tree.leaves(jaxsr.load(directory))
        assert {np.asarray(x).tobytes() for x in model_arrays} == expected_ema

    return assert_saved


def inject_error(monkeypatch, owner, method_name, error, should_fail):
    """Makes a method raise `error` when `should_fail` accepts its positional arguments."""
    method = getattr(owner, method_name)

    def call_or_fail(self, *arguments, **options):
        if should_fail(*arguments):
            raise error
        return method(self, *arguments, **options)

    monkeypatch.setattr(owner, method_name, call_or_fail)


def match_location(directory, step):
    return re.escape(f"step {step} is intact in {directory / 'checkpoints' / str(step)}")


def test_a_data_error_saves_the_last_step(assert_saved, overrides, workdir):
    error = FileNotFoundError(errno.ENOENT, "No such file", "image.npy")
    with pytest.MonkeyPatch.context() as monkeypatch:
        inject_error(monkeypatch, PatchBatches, "read_rows", error, lambda index, _: index >= 3)
        with pytest.raises(jaxsr.UserError, match=f"image.npy.*{match_location(workdir, 3)}"):
            jaxsr.train("default", overrides)
    assert_saved(workdir, 3)
    jaxsr.train("default", overrides)
    assert_saved(workdir, 6)
    assert [record["step"] for record in read_metric_records(workdir)] == [1, 2, 3, 4, 6]


def test_a_logging_error_saves_its_step(assert_saved, overrides, workdir, monkeypatch):
    inject_error(monkeypatch, MetricWriter, "write", KeyError("logger"), lambda step, *_: step == 4)
    with pytest.raises(KeyError, match=match_location(workdir, 4)):
        jaxsr.train("default", overrides)
    assert_saved(workdir, 4)


def test_a_validation_out_of_memory_saves_its_step(assert_saved, overrides, workdir, monkeypatch):
    inject_error(monkeypatch, Validation, "get_metrics", OUT_OF_MEMORY, lambda _: True)
    with pytest.raises(jaxsr.UserError, match=f"Out of memory.*{match_location(workdir, 3)}"):
        jaxsr.train("default", overrides | {"val_every": 3})
    assert_saved(workdir, 3)
    assert [record["step"] for record in read_metric_records(workdir)] == [1, 2, 3]


def test_a_step_that_loses_the_state_saves_the_last_logged_one(
    assert_saved, overrides, workdir, monkeypatch
):
    def delete_state_in_step_6(state, _):
        if int(state.step) < 5:
            return False
        jax.tree.map(lambda array: array.delete(), state)
        return True

    inject_error(monkeypatch, TrainStep, "__call__", OUT_OF_MEMORY, delete_state_in_step_6)
    with pytest.raises(jaxsr.UserError, match=match_location(workdir, 4)):
        jaxsr.train("default", overrides)
    assert_saved(workdir, 4)


@pytest.fixture
def default_sigint_handler():
    """A shell's background job, such as a CI run, inherits an ignored SIGINT."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.usefixtures("default_sigint_handler")
def test_a_second_interrupt_saves(assert_saved, overrides, workdir, monkeypatch, capsys):
    steps = iter(range(1, 7))

    def interrupt_twice_in_step_4():
        if next(steps) == 4:
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)

    inject_error(monkeypatch, BatchStream, "read_batch", None, interrupt_twice_in_step_4)
    with pytest.raises(KeyboardInterrupt):
        jaxsr.train("default", overrides)
    assert_saved(workdir, 3)
    assert re.search(match_location(workdir, 3), capsys.readouterr().out)


@pytest.fixture
def diverge_in_step_4(assert_saved, monkeypatch):
    run_step = TrainStep.__call__

    def corrupt_weights_in_step_4(self, state, batch):
        state, metrics = run_step(self, state, batch)
        if int(state.step) == 4:  # Its own loss is still normal.
            state = jax.tree.map(lambda x: x * 1e4 if x.dtype == np.float32 else x, state)
        return state, metrics

    monkeypatch.setattr(TrainStep, "__call__", corrupt_weights_in_step_4)


def test_divergence_saves_a_state_from_before_it(
    diverge_in_step_4, assert_saved, overrides, workdir
):
    with pytest.raises(jaxsr.UserError, match=f"exploded.*{match_location(workdir, 2)}"):
        jaxsr.train("default", overrides | {"stop.exploded_steps": 2})
    assert_saved(workdir, 2)


def test_a_data_error_after_unreported_divergence_saves_an_earlier_state(
    diverge_in_step_4, assert_saved, overrides, workdir, monkeypatch
):
    error = OSError("unreadable image")
    inject_error(monkeypatch, PatchBatches, "read_rows", error, lambda index, _: index >= 5)
    message = f"unreadable image.*exploded.*{match_location(workdir, 2)}"
    with pytest.raises(jaxsr.UserError, match=message):
        jaxsr.train("default", overrides | {"stop.exploded_steps": 1})
    assert_saved(workdir, 2)


def test_a_run_that_ends_diverged_keeps_a_good_model(diverge_in_step_4, overrides, workdir, capsys):
    final_model = jaxsr.train("default", overrides)
    kept_file = workdir / "model-step-2.safetensors"
    assert f"kept in {kept_file}" in capsys.readouterr().err
    assert list_saved_steps(workdir) == [2, 6]
    assert max(abs(x).max() for x in jax.tree.leaves(jaxsr.load(kept_file))) < 100
    assert max(abs(x).max() for x in jax.tree.leaves(final_model)) > 100


@pytest.mark.parametrize("is_cache_full", [False, True])
def test_an_unwritable_workdir_saves_elsewhere_and_resumes(
    assert_saved, overrides, workdir, tmp_path, monkeypatch, capsys, is_cache_full
):
    temp_directory = tmp_path / "temp"
    temp_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temp_directory))

    def is_on_full_disk(path):
        if is_cache_full:
            return not path.is_relative_to(temp_directory)
        return path.is_relative_to(workdir)

    with pytest.MonkeyPatch.context() as full_disk:
        inject_error(full_disk, ocp.Checkpointer, "save", DISK_FULL, is_on_full_disk)
        with pytest.raises(jaxsr.UserError, match=r"No space.* step 6 is intact in") as failure:
            jaxsr.train("default", overrides)
    recovery_directory = Path(re.search(r"intact in (\S+)/checkpoints", str(failure.value))[1])
    assert recovery_directory.is_relative_to(temp_directory) == is_cache_full
    assert_saved(recovery_directory, 6)
    jaxsr.train("default", overrides)
    assert "resumed at step 6" in capsys.readouterr().out
    assert_saved(workdir, 6)
    assert (workdir / "best.safetensors").exists()
    assert not recovery_directory.exists()


def test_a_full_disk_removes_superseded_checkpoints(assert_saved, overrides, workdir, monkeypatch):
    def is_full(_):
        return len(list_saved_steps(workdir)) >= 3

    inject_error(monkeypatch, ocp.Checkpointer, "save", DISK_FULL, is_full)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: mock.Mock(free=0))
    jaxsr.train("default", overrides | {"steps": 4, "save_every": 1})
    assert list_saved_steps(workdir) == [3, 4]
    assert_saved(workdir, 4)


def test_processes_without_a_distributed_runtime_are_refused(overrides, workdir, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda *_: 2)
    with pytest.raises(jaxsr.UserError, match=r"distributed runtime.* remove --hosts 1"):
        jaxsr.train("default", overrides)
    assert not workdir.exists()


# Two starts of a job whose hosts have separate disks. In the second, the disks are exchanged.
HOST_SETUP = """
import sys

import jaxsr.training
from jaxsr.data.patches import PatchBatches

host_index = int(sys.argv[-1])
train = jaxsr.training.train
read_rows = PatchBatches.read_rows


def fail_on_host_1(self, index, rows):
    if host_index == 1 and index >= 5:
        raise OSError("unreadable image")
    return read_rows(self, index, rows)


def train_twice(config, overrides):
    for disk_index in (host_index, 1 - host_index):
        try:
            train(config, overrides | {"workdir": overrides["workdir"] + str(disk_index)})
        except (jaxsr.UserError, OSError) as error:
            print(error, flush=True)


jaxsr.training.train = train_twice
PatchBatches.read_rows = fail_on_host_1
"""


@pytest.mark.slow
def test_two_hosts_save_after_a_data_error_and_detect_a_changed_primary(overrides, tmp_path):
    setup_file = tmp_path / "host_setup.py"
    setup_file.write_text(HOST_SETUP)
    settings = overrides | {"steps": 99, "log_every": 4}
    arguments = ["--import", setup_file, *(f"{name}={value}" for name, value in settings.items())]
    with start_train_processes(arguments, hosts=2) as processes:
        outputs = [process.read_output() for process in processes]
    first_disk = tmp_path / "run0"
    assert re.search(f"unreadable image.*{match_location(first_disk, 4)}", outputs[0]), outputs[0]
    assert list_saved_steps(first_disk) == [4]
    for output in outputs:
        assert f"of step 4, is in {first_disk} on" in output
    assert not (tmp_path / "run1").exists()
