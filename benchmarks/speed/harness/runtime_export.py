"""Exports a PyTorch reference network for OpenVINO or ncnn.

It runs in its own process, so that its memory does not count toward the runtime's.
"""

import sys
from pathlib import Path

import torch

from benchmarks.speed.harness.runtime_job import import_openvino, read_shared_input
from benchmarks.torch_reference.loading import load_network

_MODEL_FILE_NAMES = ("model.xml", "model.bin", "model.ncnn.param", "model.ncnn.bin")


def export_network(runtime: str, shared_directory: Path, output_directory: Path) -> None:
    """Exports the network in `shared_directory`, for the shape of the input there."""
    network = load_network(shared_directory).eval()
    lr = torch.from_numpy(read_shared_input(shared_directory))
    with torch.no_grad():
        if runtime == "openvino":
            openvino = import_openvino()
            traced = torch.jit.trace(network, lr, check_trace=False)
            converted = openvino.convert_model(traced, example_input=lr, input=[lr.shape])
            openvino.save_model(converted, output_directory / "model.xml", compress_to_fp16=False)
        else:
            import pnnx

            trace_path = str(output_directory / "model.pt")
            pnnx.export(network, trace_path, lr, check_trace=False, fp16=False)
    # pnnx also writes intermediate files, which ncnn does not read.
    for path in output_directory.iterdir():
        if path.is_file() and path.name not in _MODEL_FILE_NAMES:
            path.unlink()


if __name__ == "__main__":
    export_network(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
