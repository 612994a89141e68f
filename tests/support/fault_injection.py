"""Kills training processes, and compares the resumed run with an uninterrupted one."""

import signal
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from tests.support.training_runs import read_metric_records, read_saved_state, start_train_processes

_TIMING_METRICS = ("images_per_second", "flops_per_second", "data_wait")


def train_with_kills(
    arguments: Sequence[object], workdir: Path, steps: int, kill_count: int, seed: int
) -> int:
    """Runs `jaxsr train` to completion, restarting it after each of `kill_count` SIGKILLs.

    The kills occur at random steps. Every second one first waits for a checkpoint save to begin.

    Returns:
        The number of kills that left a partial checkpoint.
    """
    rng = np.random.default_rng(seed)
    arguments = [*arguments, "--workdir", workdir, "--steps", steps]

    def has_partial_checkpoint() -> bool:
        return any((workdir / "checkpoints").glob("*.partial"))

    def get_last_logged_step() -> int:
        return max((record["step"] for record in read_metric_records(workdir)), default=0)

    def has_logged(step: int) -> bool:
        return get_last_logged_step() >= step

    interrupted_save_count = 0
    kill_steps = np.sort(rng.integers(1, steps * 3 // 4, kill_count))
    for index, kill_step in enumerate(kill_steps):
        min_step = max(kill_step, get_last_logged_step() + 1)
        with start_train_processes(arguments) as (process,):
            process.wait_until(partial(has_logged, min_step))
            max_delay = 0.1
            if index % 2 == 0:
                process.wait_until(has_partial_checkpoint)
                max_delay = 0.02
            time.sleep(rng.uniform(0, max_delay))
        assert process.returncode == -signal.SIGKILL, process.read_output()
        interrupted_save_count += has_partial_checkpoint()
    with start_train_processes(arguments) as (process,):
        assert "Done" in process.read_output(), process.read_output()
    return interrupted_save_count


def assert_runs_identical(workdir: Path, reference_workdir: Path, step: int) -> int:
    """Asserts that two runs have bit-identical states at `step`, model files and metrics.

    Timing metrics are ignored.

    Returns:
        The number of arrays in the state.
    """
    actual_state = read_saved_state(workdir, step)
    expected_state = read_saved_state(reference_workdir, step)
    assert actual_state.keys() == expected_state.keys()
    for name, expected in expected_state.items():
        assert actual_state[name].tobytes() == expected.tobytes(), name
    assert _read_deterministic_metrics(workdir) == _read_deterministic_metrics(reference_workdir)
    for name in ("model.safetensors", "best.safetensors"):
        assert (workdir / name).read_bytes() == (reference_workdir / name).read_bytes(), name
    return len(actual_state)


def _read_deterministic_metrics(workdir: Path) -> list[dict[str, object]]:
    return [record | dict.fromkeys(_TIMING_METRICS) for record in read_metric_records(workdir)]
