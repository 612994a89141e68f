"""Compiles programs for GPUs that this machine need not have, and reports what they cost."""

from jaxsr.compilation.counting import ProgramCounts, count_program
from jaxsr.compilation.programs import (
    build_abstract_step,
    lower_function,
    lower_train_step,
    lower_upscale,
)
from jaxsr.compilation.report import ProgramReport, compile_program
from jaxsr.compilation.targets import GPU_SPECS, GPUSpec, Target, get_target_devices, parse_target

__all__ = [
    "GPU_SPECS",
    "GPUSpec",
    "ProgramCounts",
    "ProgramReport",
    "Target",
    "build_abstract_step",
    "compile_program",
    "count_program",
    "get_target_devices",
    "lower_function",
    "lower_train_step",
    "lower_upscale",
    "parse_target",
]
