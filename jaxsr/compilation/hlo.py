"""A parser for the text of a compiled HLO module. JAX has no public API for its instructions."""

import dataclasses
import math
import re

_COMMENT = re.compile(r"/\*.*?\*/")
_COMPUTATION_HEADER = re.compile(r"(?P<entry>ENTRY )?%(?P<name>[\w.-]+) .*\{")
_INSTRUCTION = re.compile(
    r"\s+(?P<root>ROOT )?%(?P<name>[\w.-]+) = (?P<shape>.+?) "
    r"(?P<opcode>[a-z][a-z0-9-]*)\((?P<operands>[^)]*)\)(?P<attributes>.*)"
)
_NAME = re.compile(r"%([\w.-]+)")
_ARRAY_SHAPE = re.compile(r"\b(?:pred|[a-z]+(?P<bits>\d+)\w*)\[(?P<dimensions>[\d,]*)\]")


@dataclasses.dataclass(frozen=True)
class Instruction:
    """One line of a computation.

    Attributes:
        array_bytes: the size of each array in the result, which may be a tuple.
        operands: the names of the instructions whose results it reads.
        attributes: the unparsed text after the operands.
    """

    name: str
    opcode: str
    array_bytes: tuple[int, ...]
    operands: tuple[str, ...]
    attributes: str
    is_root: bool

    @property
    def result_bytes(self) -> int:
        return sum(self.array_bytes)

    def find_attribute(self, pattern: str) -> str | None:
        """Returns the first group of the regular expression `pattern` in the attributes."""
        match = re.search(pattern, self.attributes)
        if match is None:
            return None
        return match[1]

    def get_callees(self, *attribute_names: str) -> list[str]:
        """Returns the names of the computations in these attributes, such as `body`."""
        callees = []
        for attribute_name in attribute_names:
            value = self.find_attribute(rf", {attribute_name}=(\{{[^}}]*\}}|%[\w.-]+)")
            callees += _NAME.findall(value or "")
        return callees


Computation = dict[str, Instruction]
"""Instructions by name, in the order of the text."""


@dataclasses.dataclass(frozen=True)
class Module:
    """The computations by name, and the name of the one that a call executes."""

    computations: dict[str, Computation]
    entry_name: str


def parse_module(hlo_text: str) -> Module:
    """Parses the result of `jax.stages.Compiled.as_text`.

    Raises:
        ValueError: if the text has no entry computation, or an instruction of unknown syntax.
    """
    computations: dict[str, Computation] = {}
    computation: Computation = {}
    entry_name = None
    for line in hlo_text.splitlines():
        header = _COMPUTATION_HEADER.fullmatch(line)
        if header:
            computation = {}
            computations[header["name"]] = computation
            if header["entry"]:
                entry_name = header["name"]
        elif line.lstrip().startswith(("%", "ROOT %")):
            instruction = _parse_instruction(line)
            computation[instruction.name] = instruction
    if entry_name is None:
        raise ValueError("hlo_text has no ENTRY computation.")
    return Module(computations, entry_name)


def parse_array_bytes(shape_text: str) -> tuple[int, ...]:
    """Returns the size of each array in an HLO shape.

    >>> parse_array_bytes("(bf16[2,3]{1,0}, pred[5]{0}, f32[])")
    (12, 5, 4)
    """
    sizes = []
    for match in _ARRAY_SHAPE.finditer(shape_text):
        bits = int(match["bits"] or 8)
        element_count = math.prod(map(int, re.findall(r"\d+", match["dimensions"])))
        sizes.append(math.ceil(bits / 8) * element_count)
    return tuple(sizes)


def _parse_instruction(line: str) -> Instruction:
    match = _INSTRUCTION.fullmatch(_COMMENT.sub("", line))
    if match is None:
        raise ValueError(f"Cannot parse the HLO instruction {line[:200]!r}.")
    return Instruction(
        name=match["name"],
        opcode=match["opcode"],
        array_bytes=parse_array_bytes(match["shape"]),
        operands=tuple(_NAME.findall(match["operands"])),
        attributes=match["attributes"],
        is_root=bool(match["root"]),
    )
