"""Parses a pickle as data. It records the imports and calls that `pickle.load` would execute."""

import pickletools
import re
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from jaxsr._utils.errors import UserError
from jaxsr._utils.types import PyTree

# An RCAN that is pickled as a whole module needs a tenth of this.
_MAX_OPCODE_COUNT = 2_000_000
_MAX_NAME_LENGTH = 200

_LITERAL_OPCODE = re.compile(r"(SHORT_)?(BIN)?(INT|LONG|FLOAT|STRING|UNICODE|BYTES|BYTEARRAY)\d?")
_CONSTANT_OPCODES = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_OPERAND_COUNTS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2, "POP": 1}


@dataclass(eq=False, repr=False)
class RecordedCall:
    """A placeholder for the object that a call in a pickle would have returned.

    Attributes:
        name: the dotted name of the class or function.
        arguments: its positional arguments.
        items: what the pickle assigns to the object by key.
        state: what the pickle passes to the object's `__setstate__`.
    """

    name: str
    arguments: tuple[Any, ...]
    items: dict[str, Any] = field(default_factory=dict)
    state: PyTree = None


@dataclass
class ParsedPickle:
    """The content of a pickle.

    Attributes:
        value: the pickled object. Each persistent object in it is represented by its id.
        persistent_ids: those ids, in order.
    """

    value: Any
    persistent_ids: list[Any]


def parse_pickle(stream: BinaryIO) -> ParsedPickle:
    """Reads one pickle from `stream`. Classes and functions become their dotted names.

    >>> import io
    >>> call = parse_pickle(io.BytesIO(b"cos\\ngetcwd\\n)R.")).value
    >>> call.name, call.arguments
    ('os.getcwd', ())
    """
    interpreter = _PickleInterpreter()
    for opcode_count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        if opcode_count > _MAX_OPCODE_COUNT:
            raise UserError(f"Its pickle is longer than {_MAX_OPCODE_COUNT:,} instructions.")
        interpreter.execute_opcode(opcode.name, argument)
    return ParsedPickle(interpreter.stack.pop(), interpreter.persistent_ids)


class _PickleInterpreter:
    """The stack machine of the pickle protocol, limited to the opcodes that PyTorch writes."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.persistent_ids: list[Any] = []

    def execute_opcode(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case "BINPUT" | "LONG_BINPUT":
                self.memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case "MEMOIZE":
                self.memo[len(self.memo)] = stack[-1]
            case "MARK":
                self.marks.append(len(stack))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" | "FROZENSET":
                stack.append(self._pop_operands(opcode))
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self._pop_operands(opcode)
                if isinstance(stack[-1], list):
                    stack[-1].extend(values)
            case "SETITEM" | "SETITEMS":
                self._set_items(self._pop_operands(opcode))
            case "GLOBAL":
                stack.append(argument.replace(" ", "."))
            case "STACK_GLOBAL":
                name = stack.pop()[:_MAX_NAME_LENGTH]
                module = stack.pop()[:_MAX_NAME_LENGTH]
                stack.append(".".join((module, name)))
            case "REDUCE" | "NEWOBJ":
                self._record_call()
            case "NEWOBJ_EX":
                stack.pop()  # The keyword arguments.
                self._record_call()
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "BINPERSID":
                self.persistent_ids.append(stack[-1])
            case "POP" | "POP_MARK":
                self._pop_operands(opcode)
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _ if opcode in _CONSTANT_OPCODES:
                stack.append(_CONSTANT_OPCODES[opcode])
            case _ if _LITERAL_OPCODE.fullmatch(opcode):
                stack.append(argument)
            case _:
                raise ValueError(f"PyTorch never writes the pickle instruction {opcode}")

    def _pop_operands(self, opcode: str) -> tuple[Any, ...]:
        """Pops the opcode's fixed number of operands, or else all values above the last mark."""
        start = -_OPERAND_COUNTS[opcode] if opcode in _OPERAND_COUNTS else self.marks.pop()
        operands = tuple(self.stack[start:])
        del self.stack[start:]
        return operands

    def _set_items(self, keys_and_values: tuple[Any, ...]) -> None:
        items = self.stack[-1]
        if isinstance(items, RecordedCall):
            items = items.items
        for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
            if isinstance(key, str | int):
                items[str(key)] = value
            else:  # Hashing a deeply nested tuple can take exponential time.
                items[f"#{len(items)}"] = value

    def _record_call(self) -> None:
        arguments = self.stack.pop()
        name = self.stack.pop()
        if isinstance(name, tuple):
            # The legacy format refers to a module's class as ("module", class, file, source).
            name = name[1]
        if not isinstance(name, str):
            name = "?"
        self.stack.append(RecordedCall(name, arguments))
