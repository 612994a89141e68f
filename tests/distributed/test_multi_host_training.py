"""Training in real processes, which connect on the loopback interface or are killed."""

import signal

import numpy as np
import pytest

import jaxsr
from jaxsr.cli.train import parse_config_arguments
from tests.support.fault_injection import assert_runs_identical, train_with_kills
from tests.support.helpers import assert_close, crop_photo, save_with_pillow
from tests.support.training_runs import (
    list_saved_steps,
    read_metric_records,
    read_saved_state,
    start_train_processes,
    write_random_vgg19,
)

SGD_ARGUMENTS = ["optimizer.name=sgd", "optimizer.learning_rate=0.01"]


@pytest.fixture
def arguments(tiny):
    """The `tiny` overrides as command-line arguments."""
    return [f"{name}={value}" for name, value in tiny.items()]


def train_in_this_process(arguments, workdir, steps):
    config_source, overrides = parse_config_arguments(arguments)
    jaxsr.train(config_source, overrides | {"workdir": workdir, "steps": steps})


def assert_runs_close(workdir, reference_workdir, step, metric_names):
    """Asserts that two runs agree in their metrics up to `step`, and in their parameters there."""
    actual_records = read_metric_records(workdir)
    expected_records = read_metric_records(reference_workdir)
    assert [record["step"] for record in actual_records] == list(range(1, step + 1))
    for name in metric_names:
        actual = [record[name] for record in actual_records]
        expected = [record[name] for record in expected_records]
        np.testing.assert_allclose(actual, expected, rtol=2e-4)

    actual_state = read_saved_state(workdir, step)
    for name, expected_array in read_saved_state(reference_workdir, step).items():
        if "params." in name and expected_array.any():
            assert_close(actual_state[name], expected_array, 1e-3)


@pytest.mark.slow
def test_two_hosts_resume_after_a_kill_stop_together_and_match_one_host(
    arguments, tmp_path, one_device
):
    for index in range(3):  # Two images for one host, and one for the other.
        save_with_pillow(tmp_path / "val" / f"{index}.png", crop_photo(45, 58, seed=index))
    arguments += [*SGD_ARGUMENTS, "optimizer.learning_rate=1e-3", f"data.val={tmp_path / 'val'}"]
    arguments += ["save_every=10", "val_every=10"]
    workdir = tmp_path / "two_hosts"
    long_run_arguments = [*arguments, "--workdir", workdir, "--steps", 10**6]

    with start_train_processes(long_run_arguments, hosts=2, devices=2) as (primary, secondary):
        primary.wait_until(lambda: list_saved_steps(workdir))
        primary.kill()
        assert secondary.wait(300) != 0
    resumed_step = list_saved_steps(workdir)[-1]

    with start_train_processes(long_run_arguments, hosts=2, devices=2) as (primary, secondary):
        primary.wait_until(lambda: list_saved_steps(workdir)[-1] > resumed_step)
        secondary.send_signal(signal.SIGINT)
        primary_output = primary.read_output()
        secondary_output = secondary.read_output()
    stop_step = list_saved_steps(workdir)[-1]
    assert "Devices: 4 x cpu" in primary_output
    assert f"resumed at step {resumed_step}" in primary_output
    assert f"Stopping at step {stop_step}." in primary_output
    assert (primary.returncode, secondary.returncode) == (1, 1)
    assert "step" not in secondary_output.lower()

    final_step = stop_step + 2
    reference_workdir = tmp_path / "one_host"
    train_in_this_process(arguments, workdir, final_step)  # From four devices to one.
    train_in_this_process(arguments, reference_workdir, final_step)
    assert_runs_close(workdir, reference_workdir, final_step, ["loss", "gradient_norm"])
    actual_scores = read_metric_records(workdir)[9]
    expected_scores = read_metric_records(reference_workdir)[9]
    for name in ("psnr", "ssim", "bicubic_psnr"):
        assert actual_scores[name] == pytest.approx(expected_scores[name], rel=1e-4)


@pytest.mark.slow
def test_two_hosts_match_one_host_on_the_real_esrgan_recipe(photo_directory, tmp_path, one_device):
    save_with_pillow(tmp_path / "hr" / "a.png", crop_photo(32, 32))
    save_with_pillow(tmp_path / "lr" / "a.png", crop_photo(8, 8))
    arguments = [
        "real_esrgan_x4",
        "finetune.source=null",
        "model={channels: 4, growth: 2, blocks: 1}",
        "discriminator.channels=2",
        f"loss.vgg.network={write_random_vgg19(tmp_path / 'vgg', 2)}",
        "loss.vgg.layers={conv1_2: 1}",
        f"data={{train: {photo_directory / 'train'}, batch_size: 4, patch_size: 16}}",
        f"data.val={tmp_path / 'hr'}",
        f"data.val_lr={tmp_path / 'lr'}",
        "log_every=1",
        *SGD_ARGUMENTS,
    ]
    workdir = tmp_path / "two_hosts"
    reference_workdir = tmp_path / "one_host"
    job_arguments = [*arguments, "--workdir", workdir, "--steps", 3]
    with start_train_processes(job_arguments, hosts=2, devices=2) as processes:
        train_in_this_process(arguments, reference_workdir, 3)
        exit_codes = [process.wait(600) for process in processes]
        assert exit_codes == [0, 0], processes[0].read_output()
    metric_names = ["l1", "vgg", "gan", "discriminator"]
    metric_names += ["gradient_norm", "discriminator_gradient_norm"]
    assert_runs_close(workdir, reference_workdir, 3, metric_names)


def test_an_error_in_the_primary_process_ends_every_process(arguments, photo_directory):
    arguments += ["--workdir", photo_directory]
    with start_train_processes(arguments, hosts=2, devices=2) as processes:
        for process in processes:
            assert "holds other files" in process.read_output()
            assert "Traceback" not in process.read_output()


def test_a_killed_run_equals_an_uninterrupted_one(arguments, tmp_path):
    arguments += ["save_every=4", "val_every=20"]
    # The reference is a subprocess too: this process has more threads, which sum in another order.
    train_with_kills(arguments, tmp_path / "reference", steps=60, kill_count=0, seed=0)
    train_with_kills(arguments, tmp_path / "killed", steps=60, kill_count=1, seed=0)
    array_count = assert_runs_identical(tmp_path / "killed", tmp_path / "reference", 60)
    assert array_count > 20
