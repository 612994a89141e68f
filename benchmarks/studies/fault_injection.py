"""Sends signals to training processes, and checks that their runs resume."""

import signal
import tempfile
import time
from functools import partial
from pathlib import Path

import click

from tests.support.fault_injection import assert_runs_identical, train_with_kills
from tests.support.training_runs import list_saved_steps, start_train_processes

_SMALL_RUN = ["model.channels=4", "model.blocks=1", "data.batch_size=4", "data.patch_size=32"]
# A GAN has every type of state: two optimizers, the EMA, singular vectors and degradation keys.
_GAN_RUN = ["degradation=RealESRGAN", "loss={l1: 1, gan: 0.1}", "discriminator.channels=2"]


def get_last_saved_step(workdir: Path) -> int:
    """Returns the step of the latest checkpoint, or -1 if there is none."""
    return max(list_saved_steps(workdir), default=-1)


def has_saved_after(workdir: Path, step: int) -> bool:
    return get_last_saved_step(workdir) > step


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command("run")
@click.option("--kills", "kill_count", default=20, show_default=True)
@click.option("--steps", default=450, show_default=True)
@click.option("--seed", default=0, show_default=True)
@click.option("--gan/--no-gan", default=True, help="Train a GAN on second-order degradations.")
def kill_run(kill_count: int, steps: int, seed: int, gan: bool) -> None:
    """Send SIGKILL to a small run at random times, and compare it with an uninterrupted run."""
    arguments = [*_SMALL_RUN, "log_every=1", "save_every=10", f"val_every={steps // 3}"]
    if gan:
        arguments += _GAN_RUN
    with tempfile.TemporaryDirectory() as directory:
        reference_workdir = Path(directory, "uninterrupted")
        workdir = Path(directory, "interrupted")
        train_with_kills(arguments, reference_workdir, steps, 0, seed)
        interrupted_save_count = train_with_kills(arguments, workdir, steps, kill_count, seed)
        array_count = assert_runs_identical(workdir, reference_workdir, steps)
    print(f"{kill_count} kills, {interrupted_save_count} of them during a save.")
    print(f"All {array_count} state arrays and {steps} log lines equal the uninterrupted run's.")


@main.command("host")
@click.argument("signal_name", type=click.Choice(["SIGKILL", "SIGSTOP", "SIGTERM"]))
@click.option("--timeout", default=60, show_default=True, help="The run's --host-timeout.")
def signal_hosts(signal_name: str, timeout: int) -> None:
    """Signal each of two hosts in turn, time the other's exit, and restart both."""
    with tempfile.TemporaryDirectory() as directory:
        workdir = Path(directory)
        arguments = [*_SMALL_RUN, "save_every=20", "--steps", 10**6]
        arguments += ["--workdir", workdir, "--host-timeout", timeout]
        for host_index in (1, 0):
            resume_step = get_last_saved_step(workdir)
            with start_train_processes(arguments, hosts=2, devices=2) as processes:
                processes[0].wait_until(partial(has_saved_after, workdir, resume_step))
                processes[host_index].send_signal(signal.Signals[signal_name])
                start_time = time.perf_counter()
                status = processes[1 - host_index].wait()
                seconds = time.perf_counter() - start_time
            if resume_step >= 0:
                assert f"resumed at step {resume_step}" in processes[0].read_output()
            print(
                f"{signal_name} to host {host_index}: "
                f"the other exits after {seconds:.1f} s, with status {status}"
            )


if __name__ == "__main__":
    main()
