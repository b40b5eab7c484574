"""The data structures of the loop IR.

A function is a list of instructions, some of which hold lists of their own. A register is assigned
once, and is visible in the rest of its list and below. What changes lives in a variable or memory.
`code.py` builds instructions, and says what each one means.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from treadle.graph.dtypes import DType, short_name


class Machine(NamedTuple):
    """What the scheduler needs to know about a processor."""

    vector_bytes: int
    vector_registers: int
    l1_bytes: int
    l2_bytes: int
    cores: int
    pair_dots: bool = False  # Whether it multiplies bfloat16s twice as fast as float32s.
    byte_dots: bool = False  # Whether it adds four products of bytes to each of 16 int32s at once.
    has_fma: bool = True

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize


class Type(NamedTuple):
    """A scalar, a vector of `lanes` scalars, or a pointer to elements of `dtype`."""

    dtype: DType
    lanes: int = 1
    pointer: bool = False

    def __str__(self) -> str:
        lanes = f"x{self.lanes}" if self.lanes > 1 else ""
        return "*" * self.pointer + short_name(self.dtype) + lanes


class Register:
    """An instruction's result, a parameter, or a constant: one number, or one for each lane."""

    __slots__ = ("constant", "dtype", "lanes", "type")

    def __init__(self, type: Type, constant: Any = None) -> None:
        self.type, self.constant = type, constant
        self.dtype, self.lanes, _ = type


@dataclass(eq=False, repr=False, slots=True)
class Instruction:
    op: str
    args: tuple[Register, ...]
    result: Register | None = None
    detail: Any = None
    binds: tuple[Register, ...] = ()  # What its bodies see besides: a loop's index, a task's part.
    bodies: tuple[list[Instruction], ...] = ()


@dataclass(eq=False, repr=False)
class Function:
    """Returns an int64 status, which is 0 unless it leaves early. The default is to return 0."""

    name: str
    parameters: list[Register]
    body: list[Instruction] = field(default_factory=list)


def walk(body: list[Instruction]) -> Iterator[Instruction]:
    for instruction in body:
        yield instruction
        for inner in instruction.bodies:
            yield from walk(inner)


def free_registers(instruction: Instruction) -> list[Register]:
    """The registers from outside that an instruction's bodies use, in order of first use."""
    own: set[Register | None] = set(instruction.binds)
    found: dict[Register, None] = {}
    for body in instruction.bodies:
        for inner in walk(body):
            for arg in inner.args:
                if arg.constant is None and arg not in own:
                    found[arg] = None
            own.add(inner.result)
            own.update(inner.binds)
    return list(found)


class _Names(dict[Register, str]):
    count = 0

    def __missing__(self, x: Register) -> str:
        self[x] = name = f"%{self.count}" if x.constant is None else str(x.constant)
        self.count += x.constant is None
        return name


def format_function(function: Function) -> str:
    name, shown = _Names().__getitem__, functools.cache(str)
    parameters = ", ".join(f"{name(x)}: {x.type}" for x in function.parameters)
    lines = [f"{function.name}({parameters}):"]

    def add(body: list[Instruction], indent: str) -> None:
        for each in body:
            made, line = each.result, each.op
            if made is not None:
                line = f"{name(made)}: {shown(made.type)} = {line}"
            if each.detail is not None:
                line += f"[{each.detail}]"
            if each.args:
                line += " " + ", ".join(map(name, each.args))
            if each.binds:
                line += " as " + ", ".join(map(name, each.binds))
            if not each.bodies:
                lines.append(indent + line)
            for k, inner in enumerate(each.bodies):
                if inner or not k:
                    lines.append(f"{indent}{'else' if k else line}:")
                    add(inner, indent + "  ")

    add(function.body, "  ")
    return "\n".join(lines)


def verify_function(function: Function) -> None:
    """Registers are defined before they are used, and variables stay out of inner tasks."""

    def check(body: list[Instruction], visible: set[Register], variables: set[Register]) -> None:
        added = []
        for each in body:
            for arg in each.args:
                assert arg.constant is not None or arg in visible, f"{each.op} reads too early"
            if each.op in ("get", "set"):
                assert each.args[0] in variables, "a variable is used outside its task"
            visible.update(each.binds)
            for inner in each.bodies:
                check(inner, visible, set() if each.op == "task" else variables)
            visible.difference_update(each.binds)
            if each.result is not None:
                assert each.result not in visible, "a register is assigned twice"
                visible.add(each.result)
                added.append(each.result)
                if each.op == "variable":
                    variables.add(each.result)
        visible.difference_update(added)

    check(function.body, set(function.parameters), set())
