"""Counts the kernel launches and memory traffic of full-size programs on an H100.

It needs the `cuda` extra but no GPU, and exits with status 1 if a program exceeds its limit.
"""

import math
import re
import time
from dataclasses import dataclass, field
from typing import Any, Literal

import click
import jax

from jaxsr import backend, compilation, degrade
from jaxsr.config.loading import load_config


@dataclass(frozen=True)
class CountCase:
    """One program in bfloat16, and the limits on its counts."""

    label: str
    job: Literal["train", "forward", "degrade"]
    config: str = "default"
    max_launches: float = math.inf
    max_gigabytes: float = math.inf
    overrides: dict[str, Any] = field(default_factory=dict)
    is_fused: bool = False

    @property
    def name(self) -> str:
        return f"{self.label}, fused" if self.is_fused else self.label


_RRDBNET_BATCH = {"data.batch_size": 12, "data.patch_size": 256}
CASES = [
    CountCase("EDSR baseline step, 16x48²", "train", "edsr_baseline_x4", 300),
    CountCase("RCAN step, 16x48²", "train", "rcan_x4", 4000, 30),
    CountCase("RRDBNet step, 12x64²", "train", "rrdbnet_x4", 2500, 45, _RRDBNET_BATCH),
    CountCase("Compact forward, 480x640", "forward", "compact_x4"),
    CountCase("RCAN forward, 480x640", "forward", "rcan_x4", 1400, 60),
    CountCase("RRDBNet forward, 480x640", "forward", "rrdbnet_x4", 800, 80),
    CountCase("Real-ESRGAN degradation, 12x320²", "degrade", max_launches=500),
    CountCase("EDSR baseline step, 16x48²", "train", "edsr_baseline_x4", is_fused=True),
    CountCase("RCAN step, 16x48²", "train", "rcan_x4", is_fused=True),
    CountCase(
        "RRDBNet step, 12x64²", "train", "rrdbnet_x4", overrides=_RRDBNET_BATCH, is_fused=True
    ),
    CountCase(
        "Compact forward, 480x640", "forward", "compact_x4", max_gigabytes=1.6, is_fused=True
    ),
    CountCase("RCAN forward, 480x640", "forward", "rcan_x4", is_fused=True),
    CountCase("RRDBNet forward, 480x640", "forward", "rrdbnet_x4", is_fused=True),
]


def lower_case(case: CountCase) -> jax.stages.Lowered:
    """Lowers the program of `case` for one H100."""
    devices = compilation.get_target_devices("h100")
    config = load_config(case.config, case.overrides | {"precision": "bfloat16"})
    with backend.use_backend(backend.HOPPER if case.is_fused else backend.GPU):
        if case.job == "train":
            return compilation.lower_train_step(config, devices)
        if case.job == "forward":
            return compilation.lower_upscale(config, 480, 640, devices)
        batch = jax.ShapeDtypeStruct((12, 320, 320, 3), "float32")
        degradation = degrade.RealESRGAN(scale=4)
        return compilation.lower_function(degradation, jax.random.key(0), batch, devices=devices)


def is_within_limits(case: CountCase, counts: compilation.ProgramCounts) -> bool:
    """Whether `counts` meet the limits of `case`, with no host synchronization."""
    return (
        counts.launch_count <= case.max_launches
        and counts.moved_bytes <= case.max_gigabytes * 1e9
        and counts.host_synchronization_count == 0
    )


@click.command()
@click.option("--only", default="", metavar="REGEX", help="Select programs by name.")
def main(only: str) -> None:
    """Print a Markdown table. The compile time includes tracing."""
    jax.config.update("jax_platforms", "cpu")
    print("| Program | Launches | GB moved | Memory, GB | Compile time, s | Within limits |")
    print("|---|--:|--:|--:|--:|---|")
    exceeds_limits = False
    for case in CASES:
        if not re.search(only, case.name):
            continue
        start_time = time.perf_counter()
        report = compilation.compile_program(lower_case(case))
        seconds = time.perf_counter() - start_time
        counts = report.counts
        passes = is_within_limits(case, counts)
        exceeds_limits |= not passes
        print(
            f"| {case.name} | {counts.launch_count:,} | {counts.moved_bytes / 1e9:.2f} "
            f"| {report.memory_bytes / 1e9:.2f} | {seconds:.0f} | {passes} |",
            flush=True,
        )
    raise SystemExit(exceeds_limits)


if __name__ == "__main__":
    main()
