"""The jobs of OpenVINO and ncnn: forward passes in float32, on every core."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

import numpy as np

from benchmarks import torch_reference
from benchmarks.speed.harness.cases import BenchmarkCase
from benchmarks.speed.harness.job import Job, Outputs

ForwardFunction = Callable[[], np.ndarray]

_DISPLAY_NAMES = {"openvino": "OpenVINO", "ncnn": "ncnn"}
_THREAD_COUNT = os.cpu_count() or 1


def build_job(case: BenchmarkCase, setting_name: str, shared_directory: Path) -> Job:
    """Builds the job from the weights and input that jaxsr's worker wrote."""
    return _RuntimeJob(setting_name, shared_directory)


class _RuntimeJob(Job):
    def __init__(self, runtime: str, shared_directory: Path) -> None:
        self._runtime = runtime
        self._shared_directory = shared_directory
        self.description = f"{_DISPLAY_NAMES[runtime]} {version(runtime)}"

    def compile(self) -> None:
        model_directory = _export_with_cache(self._runtime, self._shared_directory)
        load_model = {"openvino": _load_openvino_model, "ncnn": _load_ncnn_model}[self._runtime]
        self._forward = load_model(model_directory, read_shared_input(self._shared_directory))

    def compute_outputs(self, call_index: int) -> Outputs:
        return {"output": self._forward().transpose(0, 2, 3, 1).copy()}

    def run(self) -> None:
        self._forward()


def read_shared_input(shared_directory: Path) -> np.ndarray:
    """Returns the input that jaxsr's worker wrote, as (N, C, H, W)."""
    lr = np.load(shared_directory / "data.npz")["lr"][0]
    return np.ascontiguousarray(lr.transpose(0, 3, 1, 2))


def import_openvino() -> ModuleType:
    """Imports OpenVINO with its telemetry disabled."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


def _export_with_cache(runtime: str, shared_directory: Path) -> Path:
    """Exports the network for `runtime` unless it is cached, and returns its directory."""
    cache_key = _compute_cache_key(runtime, shared_directory)
    model_directory = Path(os.environ["BENCHMARK_CACHE"], f"{runtime}_{cache_key}")
    marker_path = model_directory / "done"
    if not marker_path.exists():
        model_directory.mkdir(exist_ok=True)
        command = [sys.executable, "-m", "benchmarks.speed.harness.runtime_export"]
        command += [runtime, str(shared_directory), str(model_directory)]
        if subprocess.run(command, stdin=subprocess.DEVNULL).returncode:
            raise RuntimeError(f"{runtime} cannot convert this network")
        marker_path.touch()
    return model_directory


def _compute_cache_key(runtime: str, shared_directory: Path) -> str:
    """Hashes the runtime's version, the input shape, and the network's config, code and weights."""
    input_shape = read_shared_input(shared_directory).shape
    digest = hashlib.sha256(f"{version(runtime)} {input_shape}".encode())
    source_paths = sorted(Path(torch_reference.__file__).parent.rglob("*.py"))
    for path in [shared_directory / "config.json", *source_paths]:
        digest.update(path.read_bytes())
    with (shared_directory / "model.safetensors").open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        file.seek(header_size, os.SEEK_CUR)  # The order of the header's keys varies.
        return hashlib.file_digest(file, lambda: digest).hexdigest()[:16]


def _load_openvino_model(model_directory: Path, lr: np.ndarray) -> ForwardFunction:
    options = {
        "INFERENCE_PRECISION_HINT": "f32",  # The default is bfloat16 if the CPU supports it.
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": _THREAD_COUNT,
        "ENABLE_HYPER_THREADING": True,
    }
    model = import_openvino().Core().compile_model(model_directory / "model.xml", "CPU", options)
    request = model.create_infer_request()
    return lambda: request.infer([lr], share_inputs=True, share_outputs=True)[0]


def _load_ncnn_model(model_directory: Path, lr: np.ndarray) -> ForwardFunction:
    import ncnn

    network = ncnn.Net()
    network.opt.num_threads = _THREAD_COUNT
    network.opt.use_fp16_packed = False
    network.opt.use_fp16_storage = False
    network.opt.use_fp16_arithmetic = False
    network.opt.use_bf16_storage = False
    network.opt.use_vulkan_compute = False
    prefix = model_directory / "model.ncnn"
    if network.load_param(f"{prefix}.param") or network.load_model(f"{prefix}.bin"):
        raise RuntimeError("ncnn cannot convert this network")

    def run_forward() -> np.ndarray:
        with network.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(lr[0]).clone())
            status, output = extractor.extract("out0")
            if status:
                raise RuntimeError(f"ncnn cannot run this network (status {status})")
            return np.array(output)[None]

    return run_forward
