"""The bytes that one kernel reads from and writes to device memory."""

import collections
import re
from typing import NamedTuple

from jaxsr.compilation.hlo import Computation, Instruction

_SLICING_OPCODES = ("slice", "dynamic-slice", "gather")
# These libraries read and write all of a buffer that is both operand and result.
_LIBRARY_PREFIXES = ("__cudnn", "__cublas")
# The estimate is JSON inside a string, whose quotation marks are escaped as \22 or \".
_ESTIMATED_BYTES = r'bytes_accessed(?:\\22|\\*")?\s*[:=]\s*"?(\d+)'
_ALIASING_ATTRIBUTE = r"output_to_operand_aliasing=\{(.*?\))\}"
_OPERAND_SHAPES = r"operand_layout_constraints=\{(.*?\})\}"
_DIMENSIONS = re.compile(r"\[([\d,]+)\]")
_ALIASED_OPERAND_INDEX = re.compile(r": \((\d+),")


class KernelTraffic(NamedTuple):
    """`excludes_aliased_buffers` is set if `byte_count` is only a lower bound."""

    byte_count: int
    excludes_aliased_buffers: bool = False


def count_operand_bytes(instruction: Instruction, computation: Computation) -> int:
    """Returns the total size of the operands of `instruction`, which is in `computation`."""
    return sum(computation[name].result_bytes for name in instruction.operands)


def count_unfused_bytes(instruction: Instruction, computation: Computation) -> KernelTraffic:
    """Counts the operands and results of a kernel whose body is not in the HLO.

    A custom kernel that updates a buffer in place may access only a part of it. Its cost estimate
    is used if it has one. Otherwise such buffers are excluded.
    """
    byte_count = count_operand_bytes(instruction, computation) + instruction.result_bytes
    target = get_custom_call_target(instruction)
    if target is None or target.startswith(_LIBRARY_PREFIXES):
        return KernelTraffic(byte_count)
    if "/fused_conv/" in instruction.attributes:
        return KernelTraffic(_count_fused_conv_bytes(instruction, computation))
    estimated_bytes = instruction.find_attribute(_ESTIMATED_BYTES)
    if estimated_bytes is not None:
        return KernelTraffic(int(estimated_bytes))
    aliasing = instruction.find_attribute(_ALIASING_ATTRIBUTE) or ""
    aliased = [instruction.operands[int(i)] for i in _ALIASED_OPERAND_INDEX.findall(aliasing)]
    # An aliased buffer is also a result, and may be passed again as a read-only operand.
    for name in aliased:
        byte_count -= computation[name].result_bytes
    for name in instruction.operands:
        if name in aliased:
            byte_count -= computation[name].result_bytes
    return KernelTraffic(byte_count, excludes_aliased_buffers=bool(aliased))


def _count_fused_conv_bytes(instruction: Instruction, computation: Computation) -> int:
    """`ops.gpu.conv` gets the weights and tapes of a whole stack, and accesses one layer's."""
    output_bytes = instruction.array_bytes[0]
    shapes = _DIMENSIONS.findall(instruction.find_attribute(_OPERAND_SHAPES) or "")
    byte_count = output_bytes
    for name, shape in zip(instruction.operands, shapes, strict=True):
        dimensions = shape.split(",")
        if len(dimensions) == 4:  # A batch of images, or a tape of such batches.
            byte_count += output_bytes
        else:
            byte_count += computation[name].result_bytes // int(dimensions[0])
    return byte_count


def count_fused_bytes(body: Computation) -> KernelTraffic:
    """Counts the parameters and results of a fusion, but only the slices that it accesses."""
    accessed_bytes: collections.Counter[str] = collections.Counter()
    written_bytes = 0
    for instruction in body.values():
        if instruction.is_root:
            written_bytes += instruction.result_bytes
        if instruction.opcode == "bitcast":
            continue
        operands = [_skip_bitcasts(body[name], body) for name in instruction.operands]
        if instruction.opcode in _SLICING_OPCODES:
            accessed_bytes[operands.pop(0).name] += instruction.result_bytes
        elif instruction.opcode == "dynamic-update-slice":
            buffer = operands.pop(0)
            written_bytes -= buffer.result_bytes - operands[0].result_bytes
        for operand in operands:
            accessed_bytes[operand.name] += operand.result_bytes
    read_bytes = sum(
        min(accessed_bytes[name], instruction.result_bytes)
        for name, instruction in body.items()
        if instruction.opcode == "parameter"
    )
    return KernelTraffic(read_bytes + max(written_bytes, 0))


def get_custom_call_target(instruction: Instruction) -> str | None:
    """Returns the function that a custom call invokes, or None for any other instruction."""
    return instruction.find_attribute(r'custom_call_target="([^"]*)"')


def _skip_bitcasts(instruction: Instruction, computation: Computation) -> Instruction:
    while instruction.opcode == "bitcast":
        instruction = computation[instruction.operands[0]]
    return instruction
