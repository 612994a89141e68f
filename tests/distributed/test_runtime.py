"""Cluster detection. JAX's start-up or its metadata requests are mocked: nothing is contacted."""

import importlib.machinery
import itertools
import os
import sys
import types
from unittest import mock

import jax
import pytest
from jax._src import clusters
from jax._src.clusters import cloud_tpu_cluster

from jaxsr import UserError
from jaxsr.distributed import join_hosts, runtime

SRUN = {"SLURM_STEP_NODELIST": "n[1-2]", "SLURM_NTASKS": "16", "SLURM_PROCID": "9"}
MPI = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "3"}
TPU = {"TPU_ML_PLATFORM": "JAX"}
TPU_WITHOUT_METADATA = TPU | {"TPU_SKIP_MDS_QUERY": "1"}
KUBERNETES = {"KUBERNETES_SERVICE_HOST": "unused"}


@pytest.fixture
def initialize(monkeypatch):
    monkeypatch.setattr(runtime, "_has_joined", False)
    monkeypatch.setattr(type(jax.config), "values", {"jax_platforms": None})
    with mock.patch.object(jax.distributed, "initialize") as mock_initialize:
        yield mock_initialize


@pytest.fixture
def kubernetes_package(monkeypatch):
    module = types.ModuleType("kubernetes")
    module.__spec__ = importlib.machinery.ModuleSpec("kubernetes", None)
    monkeypatch.setitem(sys.modules, "kubernetes", module)


def join_in_environment(environment, *arguments):
    with mock.patch.dict(os.environ, environment, clear=True):
        join_hosts(*arguments)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (SRUN, {"num_processes": 16, "process_id": 9}),
        (SRUN | {"SLURM_STEP_NUM_NODES": "16"}, {"local_device_ids": []}),
        (SRUN | {"SLURM_LOCALID": "1", "JAX_LOCAL_DEVICE_IDS": "2,3"}, {}),
        (SRUN | MPI, {"num_processes": 4, "process_id": 3}),
        (MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, {"local_device_ids": []}),
        (MPI | {"OMPI_COMM_WORLD_LOCAL_RANK": "1"}, {"local_device_ids": [1]}),
        (TPU, {}),
        (TPU_WITHOUT_METADATA | {"TPU_WORKER_HOSTNAMES": "a,b"}, {}),
        (KUBERNETES | {"JOB_COMPLETION_INDEX": "1"}, {}),
    ],
)
def test_launchers_are_detected(initialize, kubernetes_package, environment, expected):
    join_in_environment(environment)
    join_in_environment(environment)
    initialize.assert_called_once()
    options = initialize.call_args.kwargs
    assert options.items() >= expected.items()
    assert ("local_device_ids" in options) == ("local_device_ids" in expected)
    assert options["heartbeat_timeout_seconds"] == 60


@pytest.mark.parametrize(
    ("environment", "arguments"),
    [
        ({}, ()),
        ({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, ()),  # A batch script without srun.
        (SRUN | {"SLURM_NTASKS": "1"}, ()),
        (TPU_WITHOUT_METADATA | {"TPU_WORKER_HOSTNAMES": "localhost"}, ()),
        (KUBERNETES, ()),  # A pod that is not part of an indexed job, such as a notebook server.
        (SRUN, (None, 1)),
    ],
)
def test_a_single_process_does_not_initialize_the_runtime(
    initialize, kubernetes_package, environment, arguments
):
    join_in_environment(environment, *arguments)
    join_in_environment(environment)
    initialize.assert_not_called()


@pytest.mark.parametrize(("addresses", "expected"), [("a:1,b:1\n", True), ("a:1\n", False)])
def test_the_tpu_address_file_has_precedence(initialize, tmp_path, addresses, expected):
    path = tmp_path / "addresses"
    path.write_text(addresses)
    environment = TPU_WITHOUT_METADATA | {"TPU_PROCESS_ADDRESSES_PATH": str(path)}
    if not expected:
        environment["TPU_PROCESS_ADDRESSES"] = "a:1,b:1"
    join_in_environment(environment)
    assert initialize.called == expected


@pytest.mark.parametrize("content", [None, "\n"])
def test_an_unusable_tpu_address_file_raises(initialize, tmp_path, content):
    path = tmp_path / "addresses"
    if content is not None:
        path.write_text(content)
    with pytest.raises(UserError, match="TPU_PROCESS_ADDRESSES_PATH"):
        join_in_environment(TPU_WITHOUT_METADATA | {"TPU_PROCESS_ADDRESSES_PATH": str(path)})


def test_tpu_detection_agrees_with_jax(initialize, monkeypatch, tmp_path):
    metadata = {"agent-worker-number": "0", "worker-network-endpoints": "a,b,c", "tpu-env": ""}
    monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", lambda key: (metadata[key], 200))
    monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", True)
    (tmp_path / "one").write_text("a:1")
    (tmp_path / "two").write_text("a:1,b:1")
    values = {
        "TPU_SKIP_MDS_QUERY": [None, "1", ""],
        "TPU_PROCESS_ADDRESSES": [None, "", "local", "a:1,b:1"],
        "TPU_WORKER_HOSTNAMES": [None, "localhost", "a,b"],
        "MEGASCALE_NUM_SLICES": [None, "", "1", "2"],
    }
    if jax.__version_info__ >= (0, 12):  # JAX 0.10 does not read the variable.
        values["TPU_PROCESS_ADDRESSES_PATH"] = [None, str(tmp_path / "one"), str(tmp_path / "two")]
    for combination in itertools.product(*values.values()):
        variables = zip(values, combination, strict=True)
        environment = TPU | {name: value for name, value in variables if value is not None}
        runtime._has_joined = False
        initialize.reset_mock()
        with mock.patch.dict(os.environ, environment | {"TPU_WORKER_ID": "0"}, clear=True):
            # With a coordinator address, JAX resolves no hostname.
            _, process_count, _, _ = clusters.ClusterEnv.auto_detect_unset_distributed_params(
                "127.0.0.1:9", None, None, [], None, 0
            )
            join_hosts()
        assert initialize.called == (process_count not in (None, 1)), environment


@pytest.mark.parametrize(
    ("environment", "coordinator"),
    [(SRUN, "127.0.0.1:9"), ({"JAX_COORDINATOR_ADDRESS": "127.0.0.1:9"}, None)],
)
def test_explicit_options_disable_detection(initialize, environment, coordinator):
    join_in_environment(environment, coordinator, 2, 1)
    expected = {"coordinator_bind_address": "127.0.0.1:9", "num_processes": 2, "process_id": 1}
    expected |= {"cluster_detection_method": "deactivate"}
    assert initialize.call_args.kwargs.items() >= expected.items()


@pytest.mark.parametrize(("environment", "name"), [(SRUN, "Slurm"), (TPU, "Cloud TPU")])
def test_the_wait_for_detected_hosts_is_announced(initialize, capsys, environment, name):
    messages = []
    initialize.side_effect = lambda **_: messages.append(capsys.readouterr().err)
    join_in_environment(environment)
    assert f"Waiting up to 300 s for the other hosts of this {name} job" in messages[0]
    assert initialize.call_args.kwargs["initialization_timeout"] == 300


@pytest.mark.parametrize(
    ("environment", "arguments", "message"),
    [
        ({}, ("a", 2, 0), "ADDRESS:PORT"),
        ({}, ("a:1", 2, 2), "0 to 1, not 2"),
        ({}, (None, 2), "together"),
        (SRUN, (None, 2), "16 tasks, but --hosts is 2"),
        (SRUN, (None, None, 2), "rank 9, but --host-index is 2"),
    ],
)
def test_invalid_arguments_raise(initialize, environment, arguments, message):
    with pytest.raises(UserError, match=message):
        join_in_environment(environment, *arguments)


def test_a_failed_metadata_request_raises_a_user_error(initialize):
    initialize.side_effect = ConnectionError("No route to the metadata server")
    with pytest.raises(UserError, match=r"No route to the metadata server\. Pass --coordinator"):
        join_in_environment(TPU)


def test_using_jax_first_is_an_error_only_with_several_hosts(initialize):
    initialize.side_effect = RuntimeError("initialize() must be called before any JAX calls")
    with pytest.raises(UserError, match=r"Start the program with jaxsr\.training\.join_hosts"):
        join_in_environment(SRUN)
    join_in_environment(TPU)
