"""Samples the memory and the compilations of a training run."""

import gc
import logging
from typing import Any, NamedTuple
from unittest import mock

import jax
import psutil

import jaxsr
from jaxsr.runs.run import Run


class ResourceSample(NamedTuple):
    """The state of the process after a logged step.

    Attributes:
        step: the training step.
        resident_megabytes: the resident set size.
        live_array_count: the number of live JAX arrays.
        program_names: every program compiled so far, including hits in the persistent cache.
    """

    step: int
    resident_megabytes: float
    live_array_count: int
    program_names: list[str]


def train_and_sample_resources(config: Any) -> list[ResourceSample]:
    """Calls `jaxsr.train(config)`, and returns a sample for each logged step."""
    program_names: list[str] = []
    samples = []
    original_write = Run.write_metrics

    def record_compilation(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if message.startswith("Compiling "):
            program_names.append(message.split()[1])
        return False  # Discards the record.

    def write_and_sample(self: Run, step: int, *arguments: Any) -> None:
        original_write(self, step, *arguments)
        gc.collect()
        megabytes = psutil.Process().memory_info().rss / 1e6
        samples.append(ResourceSample(step, megabytes, len(jax.live_arrays()), [*program_names]))

    handler = logging.Handler()
    handler.addFilter(record_compilation)
    with (
        mock.patch.multiple(logging.getLogger("jax"), handlers=[handler], propagate=False),
        mock.patch.object(Run, "write_metrics", write_and_sample),
        jax.log_compiles(),
    ):
        jaxsr.train(config)
    return samples
