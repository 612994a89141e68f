"""Counts what one execution of a compiled program does on one device."""

import collections
import dataclasses
from collections.abc import Iterator

from jaxsr.compilation import memory_traffic
from jaxsr.compilation.hlo import Computation, Instruction, Module, parse_module

HOST_SYNCHRONIZATION = "host-synchronization"
"""The kernel type of the copy that gives the host the predicate of a branch or a loop."""

_COLLECTIVE_OPCODES = (
    "all-reduce",
    "all-gather",
    "all-to-all",
    "ragged-all-to-all",
    "reduce-scatter",
    "collective-permute",
    "collective-broadcast",
)
_OPCODES_WITHOUT_KERNEL = (
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "after-all",
    "add-dependency",
    "opt-barrier",
)
_BRANCH_ATTRIBUTES = ("branch_computations", "true_computation", "false_computation")
_TRIP_COUNT = r'"known_trip_count":\{"n":"(\d+)"'


@dataclasses.dataclass
class Totals:
    """A number of executions, and the sum of their bytes. Branches make both fractional."""

    count: float = 0
    byte_count: float = 0

    def add_executions(self, count: float, bytes_per_execution: int) -> None:
        self.count += count
        self.byte_count += count * bytes_per_execution


@dataclasses.dataclass(frozen=True)
class ProgramCounts:
    """A loop counts once per iteration, and a conditional as the mean of its branches.

    Attributes:
        kernels: by opcode or custom call target, the launches and the bytes read and written.
        collectives: by opcode, the executions and the bytes that one device contributes.
        dynamic_loop_count: the loops whose trip count is unknown. Each counts as one iteration.
        in_place_launch_count: the custom kernel launches whose aliased buffers are not counted.
    """

    kernels: dict[str, Totals]
    collectives: dict[str, Totals]
    dynamic_loop_count: int
    in_place_launch_count: float

    @property
    def launch_count(self) -> int:
        """All kernels, including collectives and host synchronizations."""
        return round(sum(totals.count for totals in self.kernels.values()))

    @property
    def moved_bytes(self) -> int:
        return round(sum(totals.byte_count for totals in self.kernels.values()))

    @property
    def host_synchronization_count(self) -> int:
        return self.count_launches(HOST_SYNCHRONIZATION)

    @property
    def collective_count(self) -> int:
        return round(sum(totals.count for totals in self.collectives.values()))

    @property
    def collective_bytes(self) -> int:
        return round(sum(totals.byte_count for totals in self.collectives.values()))

    @property
    def cudnn_convolution_count(self) -> int:
        return self.count_launches("__cudnn$conv")

    @property
    def pallas_launch_count(self) -> int:
        return self.count_launches("mosaic_gpu")

    def count_launches(self, prefix: str) -> int:
        """Returns the launches of the kernel types that start with `prefix`."""
        counts = [totals.count for name, totals in self.kernels.items() if name.startswith(prefix)]
        return round(sum(counts))


def count_program(hlo_text: str) -> ProgramCounts:
    """Counts the kernels and collectives of a compiled program.

    Args:
        hlo_text: the result of `jax.stages.Compiled.as_text`.

    Returns:
        The counts for one execution on one device.
    """
    module = parse_module(hlo_text)
    kernels: dict[str, Totals] = collections.defaultdict(Totals)
    collectives: dict[str, Totals] = collections.defaultdict(Totals)
    dynamic_loop_count = 0
    in_place_launch_count = 0.0
    for instruction, computation, count in _walk_executions(module, module.entry_name, 1):
        opcode = instruction.opcode.removesuffix("-start")
        kernel_type = memory_traffic.get_custom_call_target(instruction) or opcode
        if opcode in ("while", "conditional"):
            kernel_type = HOST_SYNCHRONIZATION
            traffic = memory_traffic.KernelTraffic(0)
        elif opcode == "fusion":
            (body_name,) = instruction.get_callees("calls")
            traffic = memory_traffic.count_fused_bytes(module.computations[body_name])
        else:
            traffic = memory_traffic.count_unfused_bytes(instruction, computation)
        kernels[kernel_type].add_executions(count, traffic.byte_count)
        if opcode in _COLLECTIVE_OPCODES:
            operand_bytes = memory_traffic.count_operand_bytes(instruction, computation)
            collectives[opcode].add_executions(count, operand_bytes)
        if opcode == "while":
            dynamic_loop_count += 1
        if traffic.excludes_aliased_buffers:
            in_place_launch_count += count
    return ProgramCounts(
        dict(kernels), dict(collectives), dynamic_loop_count, in_place_launch_count
    )


def _walk_executions(
    module: Module, computation_name: str, count: float
) -> Iterator[tuple[Instruction, Computation, float]]:
    """Yields each instruction that launches a kernel or synchronizes the host, with its count."""
    computation = module.computations[computation_name]
    for instruction in computation.values():
        if _has_no_kernel(instruction):
            continue
        callees = []
        callee_count = count
        if instruction.opcode in ("call", "async-start"):
            callees = instruction.get_callees("to_apply", "calls")
        elif instruction.opcode == "conditional":
            yield instruction, computation, count
            callees = instruction.get_callees(*_BRANCH_ATTRIBUTES)
            callee_count /= len(callees)
        elif instruction.opcode == "while":
            callees = instruction.get_callees("body")
            trip_count = instruction.find_attribute(_TRIP_COUNT)
            if trip_count is None:
                yield instruction, computation, count
            else:
                callee_count *= int(trip_count)
        else:
            yield instruction, computation, count
        for callee in callees:
            yield from _walk_executions(module, callee, callee_count)


def _has_no_kernel(instruction: Instruction) -> bool:
    if instruction.opcode in _OPCODES_WITHOUT_KERNEL or instruction.opcode.endswith("-done"):
        return True
    return memory_traffic.get_custom_call_target(instruction) == "AllocateBuffer"
