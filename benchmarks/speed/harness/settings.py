"""The library configurations under which a case can run."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Setting:
    """A library and its options.

    Attributes:
        library: "runtime" is an inference runtime, OpenVINO or ncnn.
        precision: "float32" is the library's default, which convolves in TF32 on a GPU.
        is_tuned: enables channels-last, fused Adam, a fused EMA update, uint8 batches in pinned
            memory and separable sharpening, and skips reading the losses back to the host.
            Otherwise PyTorch runs with BasicSR's defaults.
        compile_scope: `torch.compile` is applied to the repeated blocks of deep networks
            ("regions"), or to every network as a whole.
        uses_cuda_graph: the whole step is replayed as one CUDA graph.
        uses_fused_conv: enables jaxsr's Pallas convolutions, which need a Hopper GPU.
    """

    library: Literal["jax", "torch", "runtime"]
    precision: Literal["highest", "float32", "bfloat16"] = "float32"
    is_tuned: bool = False
    compile_scope: Literal["regions", "whole"] | None = None
    uses_cuda_graph: bool = False
    uses_fused_conv: bool = False


SETTINGS = {
    "jaxsr": Setting("jax"),
    "jaxsr-bfloat16": Setting("jax", "bfloat16"),
    "jaxsr-fused": Setting("jax", "bfloat16", uses_fused_conv=True),
    "jaxsr-exact": Setting("jax", "highest"),
    "exact": Setting("torch", "highest"),
    "eager": Setting("torch"),
    "channels-last": Setting("torch", is_tuned=True),
    "compile": Setting("torch", is_tuned=True, compile_scope="regions"),
    "compile-whole": Setting("torch", is_tuned=True, compile_scope="whole"),
    "tuned": Setting("torch", "bfloat16", is_tuned=True, compile_scope="regions"),
    "graphs": Setting(
        "torch", "bfloat16", is_tuned=True, compile_scope="regions", uses_cuda_graph=True
    ),
    "openvino": Setting("runtime"),
    "ncnn": Setting("runtime"),
}
