"""Estimates the time of a train step's collectives, relative to its compute time.

The collectives and their bytes come from the full-size steps, compiled for eight H100s. It needs
the `cuda` extra, but no GPU.
"""

import click
import jax

from jaxsr import compilation
from jaxsr.config.loading import load_config
from jaxsr.training import inputs
from jaxsr.training.flops import count_flops_per_patch

# Patches per device: the batch that each paper puts on one GPU.
_PATCH_COUNTS = {"rcan_x4": 16, "real_esrgan_x4": 12}
_COMPILED_TARGET = "h100:8"
_DEVICE_COUNTS = (8, 64, 256)


def estimate_collective_seconds(
    counts: compilation.ProgramCounts, device_count: int, bandwidth: float, latency: float
) -> float:
    """Returns the time of ring all-reduces, for `bandwidth` in bytes/s and `latency` in s/hop."""
    hop_count = 2 * (device_count - 1)
    transfer_seconds = counts.collective_bytes / device_count / bandwidth
    return hop_count * (transfer_seconds + counts.collective_count * latency)


def measure_recipe(name: str) -> tuple[int, compilation.ProgramReport]:
    """Returns the FLOPs per patch, and the report of the compiled step."""
    devices = compilation.get_target_devices(_COMPILED_TARGET)
    batch_size = _PATCH_COUNTS[name] * len(devices)
    config = load_config(name, {"precision": "bfloat16", "data.batch_size": batch_size})
    model, step = compilation.build_abstract_step(config, devices)
    lowered = step.lower(inputs.build_abstract_batch(config, step.degradation))
    patch_flops = count_flops_per_patch(step, model, config.data.patch_size)
    return patch_flops, compilation.compile_program(lowered)


@click.command()
@click.option("--tflops", default=80.0, show_default=True, help="Sustained by one device.")
@click.option("--gbytes", default=50.0, show_default=True, help="Sent per second by one device.")
@click.option("--latency", default=5.0, show_default=True, help="Microseconds per hop of the ring.")
def main(tflops: float, gbytes: float, latency: float) -> None:
    """Estimate the step time, assuming that collectives do not overlap with compute."""
    jax.config.update("jax_platforms", "cpu")
    for name, published_patch_count in _PATCH_COUNTS.items():
        patch_flops, report = measure_recipe(name)
        counts = report.counts
        print(
            f"{name}: {patch_flops / 1e9:.0f} GFLOP per patch, {counts.collective_count} "
            f"collectives of {counts.collective_bytes / 1e6:.1f} MB, "
            f"{report.memory_bytes / 1e9:.1f} GB per device, "
            f"compiled in {report.compile_seconds:.0f} s"
        )
        print("| Devices | Patches per device | Compute, ms | Collectives, ms | Compute share |")
        for patch_count in (published_patch_count, 1):
            compute_seconds = patch_count * patch_flops / (tflops * 1e12)
            for device_count in _DEVICE_COUNTS:
                collective_seconds = estimate_collective_seconds(
                    counts, device_count, gbytes * 1e9, latency * 1e-6
                )
                share = compute_seconds / (compute_seconds + collective_seconds)
                print(
                    f"| {device_count} | {patch_count} | {compute_seconds * 1e3:.1f} "
                    f"| {collective_seconds * 1e3:.1f} | {share:.0%} |",
                    flush=True,
                )
        jax.clear_caches()


if __name__ == "__main__":
    main()
