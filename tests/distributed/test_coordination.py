"""Two real processes on the loopback interface, each with a directory as its local disk."""

import json
import os
import socket
import subprocess
import sys

import pytest

PROGRAM = """
import json, logging, signal, sys, time
from pathlib import Path
from unittest import mock
import jax
import jaxsr
from jaxsr import backend
from jaxsr.cli.train import _configure_compilation_cache
from jaxsr.distributed import collectives, join_hosts, preemption, shared_storage

address, index = sys.argv[1], int(sys.argv[2])
join_hosts(address, 2, index, timeout=600)
shared_storage._VISIBILITY_TIMEOUT_SECONDS = 0
local_directory = Path(f"disk{index}").absolute()
results = {}

def record_result(name, function, *arguments):
    try:
        with collectives.synchronize_errors():
            results[name] = function(*arguments)
    except Exception as error:
        results[name] = f"{type(error).__name__}: {error}"

def fail_on_second_host():
    with collectives.synchronize_errors():
        if index == 1:
            raise KeyError("bug")

def is_info_logged():
    logger = logging.getLogger("jaxsr.training")
    with collectives.suppress_non_primary_stdout():
        inside_context = logger.isEnabledFor(logging.INFO)
    return [inside_context, logger.isEnabledFor(logging.INFO)]

def record_cache_results(name, location):
    jax.config.update("jax_enable_compilation_cache", True)
    jax.config.update("jax_compilation_cache_dir", location)
    record_result(f"{name}_in_library", shared_storage.check_compilation_cache_is_safe)
    _configure_compilation_cache()
    results[f"{name}_in_command"] = jax.config.values["jax_enable_compilation_cache"]

record_result("exception", fail_on_second_host)
record_result("info_logged", is_info_logged)
check_workdir = shared_storage.check_pod_workdir_is_shared
record_result("cpu_local_workdir", check_workdir, local_directory)
with backend.use_backend(backend.TPU):
    record_result("tpu_shared_workdir", check_workdir, Path("shared").absolute())
    record_result("tpu_bucket", check_workdir, "memory://run")
    settings = {"workdir": local_directory, "steps": 1, "model.channels": 4, "model.blocks": 1}
    record_result("tpu_local_workdir", lambda: bool(jaxsr.train("default", settings)))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 1e6)
record_cache_results("cpu_cache", "cache")
with mock.patch.object(backend, "is_host_platform", return_value=False):
    record_cache_results("shared_cache", "cache")
    record_cache_results("local_cache", str(local_directory / "cache"))
    record_cache_results("cache_on_one_host", ["cache", None][index])
    record_cache_results("unwritable_cache", "file/cache")

if index == 1:
    signal.raise_signal(signal.SIGTERM)
with preemption.defer_interrupts() as should_stop:
    for step in range(1, 60_000):
        if should_stop():
            results["stop_step"] = step
            break
        time.sleep(0.01)
collectives.gather_from_processes(None)
Path(f"results{index}.json").write_text(json.dumps(results))
"""


@pytest.fixture(scope="module")
def job_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("job")
    (directory / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = [sys.executable, "-c", PROGRAM, f"127.0.0.1:{server.getsockname()[1]}"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    processes = [
        subprocess.Popen([*command, str(index)], cwd=directory, env=environment)
        for index in range(2)
    ]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return directory


def read_results(directory, name):
    """Returns the return value or error message of the case `name` in each process."""
    paths = [directory / f"results{index}.json" for index in range(2)]
    return [json.loads(path.read_text())[name] for path in paths]


def test_any_exception_is_raised_on_every_host(job_directory):
    primary_error, original_error = read_results(job_directory, "exception")
    assert primary_error.endswith("On host 1: KeyError: 'bug'")
    assert original_error == "KeyError: 'bug'"


def test_only_the_primary_process_logs_progress(job_directory):
    assert read_results(job_directory, "info_logged") == [[True, True], [False, True]]


def test_sigterm_before_the_first_step_stops_all_hosts_at_the_same_step(job_directory):
    first_step, second_step = read_results(job_directory, "stop_step")
    assert first_step == second_step


def test_a_local_workdir_on_a_tpu_pod_is_refused(job_directory):
    for message in read_results(job_directory, "tpu_local_workdir"):
        assert "is not shared by all hosts" in str(message)
    assert not list(job_directory.glob("disk*/checkpoints"))


@pytest.mark.parametrize("name", ["cpu_local_workdir", "tpu_shared_workdir", "tpu_bucket"])
def test_other_workdirs_are_accepted(job_directory, name):
    assert read_results(job_directory, name) == [None, None]
    assert not list(job_directory.rglob(".probe*"))


@pytest.mark.parametrize(
    ("name", "is_safe"),
    [
        ("shared_cache", True),
        ("cpu_cache", False),
        ("local_cache", False),
        ("cache_on_one_host", False),
        ("unwritable_cache", False),
    ],
)
def test_an_unsafe_cache_is_disabled_by_the_command_and_refused_by_the_library(
    job_directory, name, is_safe
):
    assert read_results(job_directory, f"{name}_in_command") == [is_safe, is_safe]
    for error in read_results(job_directory, f"{name}_in_library"):
        if is_safe:
            assert error is None
        else:
            assert "JAX_ENABLE_COMPILATION_CACHE=false" in error
