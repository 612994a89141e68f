"""Compiles a lowered program, and collects its memory use and its counts."""

import dataclasses
import time
from collections.abc import Mapping
from typing import Any

import jax

from jaxsr.compilation.counting import ProgramCounts, count_program


@dataclasses.dataclass(frozen=True)
class ProgramReport:
    """The cost of one execution of a program on one device.

    Attributes:
        argument_bytes: the inputs, such as the weights, the optimizer state and the batch.
        output_bytes: the results that do not reuse the memory of a donated input.
        temporary_bytes: the intermediate values, such as activations.
        compile_seconds: XLA's compile time, which includes neither tracing nor autotuning.
    """

    counts: ProgramCounts
    argument_bytes: int
    output_bytes: int
    temporary_bytes: int
    compile_seconds: float
    hlo_text: str = dataclasses.field(repr=False)

    @property
    def memory_bytes(self) -> int:
        return self.argument_bytes + self.output_bytes + self.temporary_bytes


def compile_program(
    lowered: jax.stages.Lowered, compiler_options: Mapping[str, Any] | None = None
) -> ProgramReport:
    """Compiles a program for the devices that it was lowered for.

    Args:
        lowered: from `lower_train_step`, `lower_upscale`, `lower_function` or a `jax.jit`.
        compiler_options: XLA options in addition to the program's own.

    Returns:
        The report. Nothing is executed.
    """
    start_time = time.perf_counter()
    compiled = lowered.compile(dict(compiler_options or {}))
    compile_seconds = time.perf_counter() - start_time
    hlo_text = compiled.as_text() or ""
    memory: Any = compiled.memory_analysis()
    return ProgramReport(
        counts=count_program(hlo_text),
        argument_bytes=memory.argument_size_in_bytes,
        output_bytes=memory.output_size_in_bytes - memory.alias_size_in_bytes,
        temporary_bytes=memory.temp_size_in_bytes,
        compile_seconds=compile_seconds,
        hlo_text=hlo_text,
    )
