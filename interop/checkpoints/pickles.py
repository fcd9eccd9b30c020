"""A pickle as inert data.

`pickletools` parses the opcodes. Here they only build records of what `pickle` would have done:
nothing is imported, called or hashed, so a file can neither run code nor take more time than its
length.
"""

import dataclasses
import pickletools
from typing import Any, BinaryIO

from interop.checkpoints.limits import MAX_HEADER_BYTES, check_header

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_CONTAINERS = {
    **dict.fromkeys(["EMPTY_DICT", "DICT"], "dict"),
    **dict.fromkeys(["EMPTY_LIST", "LIST"], "list"),
    **dict.fromkeys(["EMPTY_SET", "FROZENSET"], "set"),
}
_ADDITIONS = {"SETITEM", "SETITEMS", "APPEND", "APPENDS", "ADDITEMS"}
PERSISTENT = "a persistent id"


@dataclasses.dataclass(frozen=True, slots=True)
class Global:
    """A class, function or constant, by its dotted name."""

    name: str


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Object:
    """A container, or what calling `kind` would have made."""

    kind: str
    args: tuple[Any, ...] = ()
    items: list[Any] = dataclasses.field(default_factory=list)  # of a dict: key, value, key, ...
    state: Any = None


def read_pickle(file: BinaryIO) -> Any:
    """The next pickle in `file`. A faulty one raises `ValueError`."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    bounded: Any = _Bounded(file)
    try:
        for opcode, arg, _ in pickletools.genops(bounded):
            name = opcode.name
            if name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
                memo[len(memo) if arg is None else arg % 2**32] = stack[-1]
            elif name in ("BINGET", "LONG_BINGET", "GET"):
                stack.append(memo[arg])
            elif name == "MARK":
                marks.append(len(stack))
            elif name == "STOP":
                break
            elif name not in ("PROTO", "FRAME"):
                first = _first_operand(opcode, stack, marks)
                stack[first:] = [_apply(name, arg, stack[first:])] if opcode.stack_after else []
        return stack[-1]
    except (LookupError, TypeError, AttributeError, DeprecationWarning) as error:
        raise ValueError(f"its pickle is malformed: {type(error).__name__}") from None


def _first_operand(opcode: Any, stack: list[Any], marks: list[int]) -> int:
    before = opcode.stack_before
    if pickletools.markobject in before:
        first = marks.pop() - before.index(pickletools.markobject)
    else:
        first = len(stack) - len(before)
    if first < 0:
        raise IndexError
    return first


def _apply(name: str, arg: Any, operands: list[Any]) -> Any:
    if "TUPLE" in name:
        return tuple(operands)
    if name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
        callee, args = operands[:2]
        if type(args) is not tuple:
            raise TypeError
        return Object(callee.name if type(callee) is Global else "object", args)
    if name == "BINPERSID":
        return Object(PERSISTENT, tuple(operands))
    if name in _CONTAINERS:
        return Object(_CONTAINERS[name], items=operands)
    if name in _ADDITIONS:
        operands[0].items.extend(operands[1:])
        return operands[0]
    if name == "BUILD":
        operands[0].state = operands[1]
        return operands[0]
    if name in ("GLOBAL", "STACK_GLOBAL"):
        return Global(".".join(part[:200] for part in operands or arg.split(" ")))
    if name in ("INST", "OBJ"):  # Python 2's old-style classes
        return Object("object", tuple(operands))
    if name in _CONSTANTS:
        return _CONSTANTS[name]
    if operands or arg is None or name.startswith(("EXT", "PERSID")):
        raise ValueError(f"its pickle uses {name}, which torch does not write")
    return arg


class _Bounded:
    """A file of which no more than a header's worth can be read."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._count = file, 0

    def read(self, nbytes: int) -> bytes:
        self._count += nbytes
        check_header(self._count, "it")
        return self._file.read(nbytes)

    def readline(self) -> bytes:
        self._count += len(line := self._file.readline(MAX_HEADER_BYTES))
        check_header(self._count, "it")
        return line
