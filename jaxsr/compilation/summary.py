"""A report in relation to its target: as JSON values and as text."""

import dataclasses
from typing import Any

from jaxsr.compilation.report import ProgramReport
from jaxsr.compilation.targets import PREALLOCATED_FRACTION, Target

# CUDA's context, cuDNN and NCCL allocate outside JAX's pool.
_MAX_MEMORY_FRACTION = 0.95


def summarize_report(report: ProgramReport, target: Target) -> dict[str, Any]:
    """Returns the figures of `report` for one device of `target`, as JSON values."""
    counts = report.counts
    memory_limit_bytes = int(PREALLOCATED_FRACTION * target.card.memory_bytes)
    return {
        "device_kind": target.card.device_kind,
        "device_count": target.device_count,
        "memory_bytes": report.memory_bytes,
        "argument_bytes": report.argument_bytes,
        "output_bytes": report.output_bytes,
        "temporary_bytes": report.temporary_bytes,
        "device_memory_bytes": target.card.memory_bytes,
        "memory_limit_bytes": memory_limit_bytes,
        "fits": report.memory_bytes <= memory_limit_bytes,
        "launch_count": counts.launch_count,
        "moved_bytes": counts.moved_bytes,
        "host_synchronization_count": counts.host_synchronization_count,
        "collective_count": counts.collective_count,
        "collective_bytes": counts.collective_bytes,
        "cudnn_convolution_count": counts.cudnn_convolution_count,
        "pallas_launch_count": counts.pallas_launch_count,
        "compile_seconds": round(report.compile_seconds, 2),
        **dataclasses.asdict(counts),
    }


def format_report(report: ProgramReport, target: Target, memory_hint: str) -> str:
    """Returns `report` as lines of text.

    Args:
        report: from `compile_program`.
        target: the cards that the program was compiled for.
        memory_hint: how to reduce the memory. It is shown if the program does not fit.
    """
    counts = report.counts
    collectives = [
        f"{totals.count:,.0f} {opcode} of {_format_bytes(totals.byte_count)}"
        for opcode, totals in counts.collectives.items()
    ]
    rows = {
        "Memory per device": (
            f"{_format_bytes(report.memory_bytes)} of {_format_bytes(target.card.memory_bytes)} "
            f"(arguments {_format_bytes(report.argument_bytes)}, "
            f"outputs {_format_bytes(report.output_bytes)}, "
            f"temporaries {_format_bytes(report.temporary_bytes)})"
        ),
        "Fits": _describe_fit(report.memory_bytes / target.card.memory_bytes, memory_hint),
        "Kernel launches": f"{counts.launch_count:,}",
        "Bytes moved": _format_bytes(counts.moved_bytes),
        "Host synchronizations": f"{counts.host_synchronization_count:,}",
        "Collectives": ", ".join(collectives) or "0",
        "Convolutions": (
            f"{counts.cudnn_convolution_count:,} cuDNN calls (xla), "
            f"{counts.pallas_launch_count:,} Pallas kernels (fused)"
        ),
        "Compile time": f"{report.compile_seconds:.1f} s, without autotuning",
    }
    lines = [f"{label + ':':23}{value}" for label, value in rows.items()]
    lines.append(f"\n{'Kernel type':40}{'Launches':>10}{'Bytes moved':>14}")
    for kernel_type, totals in sorted(counts.kernels.items(), key=lambda item: -item[1].count):
        lines.append(f"{kernel_type:40}{totals.count:10,.0f}{_format_bytes(totals.byte_count):>14}")
    if counts.in_place_launch_count:
        lines.append(
            f"\nBytes moved is a lower bound: it excludes the buffers that "
            f"{counts.in_place_launch_count:,.0f} custom kernel launches update in place."
        )
    if counts.dynamic_loop_count:
        lines.append(
            f"\nLoops with an unknown trip count, counted as one iteration each: "
            f"{counts.dynamic_loop_count}."
        )
    return "\n".join(lines)


def _describe_fit(memory_fraction: float, memory_hint: str) -> str:
    if memory_fraction <= PREALLOCATED_FRACTION:
        return f"yes, in the {PREALLOCATED_FRACTION:.0%} of the memory that JAX uses by default"
    if memory_fraction <= _MAX_MEMORY_FRACTION:
        return (
            f"only with XLA_PYTHON_CLIENT_MEM_FRACTION={_MAX_MEMORY_FRACTION}; "
            f"JAX uses {PREALLOCATED_FRACTION:.0%} of the memory by default"
        )
    return f"no. {memory_hint}"


def _format_bytes(byte_count: float) -> str:
    if byte_count >= 1e9:
        return f"{byte_count / 1e9:,.2f} GB"
    if byte_count >= 1e6:
        return f"{byte_count / 1e6:.1f} MB"
    return f"{byte_count / 1e3:.1f} kB"
