"""The header of an exported function, which is also its manual."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator
from typing import Any

from treadle import system
from treadle.backends.cpu import standalone
from treadle.errors import located
from treadle.graph import sizes
from treadle.graph.dtypes import DType, real_of
from treadle.graph.ir import Block, Value
from treadle.graph.sizes import Size
from treadle.lower.abi import is_early
from treadle.runtime.signature import Traced
from treadle.saving.static import Fixed
from treadle.tracing import trees

# Keywords of C and C++, and macros that common headers define.
_RESERVED = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl complex
concept const const_cast consteval constexpr constinit continue decltype default delete do double
dynamic_cast else enum errno explicit export extern false float for friend goto I if imaginary
inline int linux long main mutable namespace NAN new noexcept not not_eq NULL nullptr operator or
or_eq private protected public register reinterpret_cast requires restrict return short signed
sizeof static static_assert static_cast stderr stdin stdout struct switch template this thread_local
throw true try typedef typeid typename typeof union unix unsigned using virtual void volatile while
xor xor_eq
""".split()  # noqa: SIM905


def function_name(given: str | None, stem: str) -> str:
    name = _identifier(stem) if given is None else given
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or name in _RESERVED:
        problem = "is not a name that C and C++ allow"
    elif name.startswith("treadle_"):
        problem = "starts as Treadle's own names do"
    elif system.is_in_c_library(name):
        problem = "is already a function of the C library"
    else:
        return name
    raise ValueError(located(f"{name!r} {problem}. Choose another with name="))


def _identifier(text: str) -> str:
    return re.sub(r"[\W_]+", "_", text, flags=re.ASCII).strip("_")


def _c_type(dtype: DType) -> str:
    """A complex number is two reals, and a float of 16 bits is its bits."""
    if dtype.kind in "iu":
        return f"{dtype.name}_t"
    known = {"bool": "bool", "float32": "float", "float64": "double"}
    return known.get(real_of(dtype).name, "uint16_t")


def _has_c_type(dtype: DType) -> bool:
    return dtype.kind in "biu" or dtype.name in ("float32", "float64")


class Header:
    def __init__(self, name: str, traced: Traced, cpu: str, static: dict[str, Any]) -> None:
        self.name, self.traced, self.cpu, self.static = name, traced, cpu, static
        inputs, count = traced.graph.inputs, len(traced.axes)
        self._taken = {"message", *_RESERVED}
        self.written = {inputs[count + k] for k in traced.written}
        self.names = {x: self._unique(p.name) for x, p in zip(inputs[count:], traced.parameters)}
        self.names |= {x: self._unique(x.name or "n") for x in inputs[:count]}
        self.by_value = [
            not x.shape and _has_c_type(x.dtype) and x not in self.written for x in inputs
        ]

    def _unique(self, wanted: str) -> str:
        name = _identifier(wanted)
        name = name if name[:1].isalpha() else f"x{name}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def _parameters(self) -> Iterator[tuple[Value, Any]]:
        return zip(self.traced.graph.inputs[len(self.traced.axes) :], self.traced.parameters)

    def conditions(self) -> Iterator[tuple[Size, str, str]]:
        """Each size that must be related to zero in some way, the relation, and both in words."""
        found = [(guard.size, guard.relation) for guard in self.traced.guards]
        found += [(x.expr - p.equals, "==") for x, p in self._parameters() if p.equals is not None]
        for size, relation in found:
            yield size, relation, f"{sizes.show(size, self.names.__getitem__)} {relation} 0"

    def pinned(self) -> Iterator[tuple[Value, Any, str]]:
        for x, parameter in self._parameters():
            if parameter.pinned is not None:
                yield x, parameter.pinned, f"{self.names[x]} == {parameter.pinned}"

    def text(self, graph: Block) -> str:
        """`graph` is the one that was compiled. Its inputs stand for the traced graph's."""
        rows = [*self._inputs(), *self._results(graph)]
        size = f"{self.name.upper()}_MESSAGE_SIZE"
        rows.append(("char *message", f"out: room for {size} bytes, or NULL"))
        width = max(len(declaration) for declaration, _ in rows) + 1
        lines = [
            f"    {declaration + ',' * (k < len(rows) - 1):{width}} /* {note} */"
            for k, (declaration, note) in enumerate(rows)
        ]
        return _TEMPLATE.format(
            name=self.name,
            NAME=self.name.upper(),
            cpu=self.cpu,
            notes="".join(f"\n *\n{_wrapped(note)}" for note in self._notes(graph)),
            parameters="\n".join(lines),
            codes=standalone,
        )

    def _inputs(self) -> Iterator[tuple[str, str]]:
        for k, (x, by_value) in enumerate(zip(self.traced.graph.inputs, self.by_value)):
            name, kind = self.names[x], _c_type(x.dtype)
            if by_value:
                yield f"{kind} {name}", "a size" if k < len(self.traced.axes) else f"in: {x.dtype}"
            elif x in self.written:
                yield f"{kind} *{name}", f"in and out: {_typed(x, self.names)}"
            else:
                yield f"const {kind} *{name}", f"in: {_typed(x, self.names)}"

    def _results(self, graph: Block) -> Iterator[tuple[str, str]]:
        traced = self.traced
        names = {new: self.names[old] for new, old in zip(graph.inputs, traced.graph.inputs)}
        for x, leaf in zip(graph.results, trees.leaf_names(traced.structure, "result")):
            name, kind = self._unique(leaf), _c_type(x.dtype)
            if is_early(x, graph):
                yield f"{kind} *{name}", f"out: {_typed(x, names)}"
                continue
            axes = [self._unique(f"{name}_{axis}") for axis in range(x.rank)]
            yield f"{kind} **{name}", f"out: a new {x.dtype}[{', '.join(axes)}], to free()"
            yield from ((f"int64_t *{axis}", "out: a size") for axis in axes)

    def _notes(self, graph: Block) -> Iterator[str]:
        if conditions := [text for *_, text in (*self.conditions(), *self.pinned())]:
            yield f"The arguments must satisfy: {'; '.join(dict.fromkeys(conditions))}."
        if self.static:
            fixed = ", ".join(f"{name}={Fixed.of(x)}" for name, x in self.static.items())
            yield f"These arguments are compiled in: {fixed}."
        dtypes = {x.dtype for x in (*graph.inputs, *graph.results)}
        if any(dtype.kind == "c" for dtype in dtypes):
            yield "A complex number is its real part, and then its imaginary part."
        if any(dtype.kind in "fV" and dtype.itemsize == 2 for dtype in dtypes):
            yield "A float of 16 bits is held as its bits."


def _typed(x: Value, names: dict[Value, str]) -> str:
    shape = ", ".join(sizes.show(n, names.__getitem__) for n in x.shape)
    return f"{x.dtype}[{shape}]" if shape else f"one {x.dtype}"


def _wrapped(note: str) -> str:
    note = note.replace("*/", "* /").replace("/*", "/ *")
    return textwrap.fill(note, 96, initial_indent=" * ", subsequent_indent=" * ")


_TEMPLATE = """\
/* {name}, compiled by Treadle for {cpu}.
 * Link with -lm -lpthread.
 */

#ifndef TREADLE_{name}_H
#define TREADLE_{name}_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

#define {NAME}_MESSAGE_SIZE {codes.MESSAGE_BYTES}

#define {NAME}_OK 0
#define {NAME}_FAILED {codes.FAILED} /* Python would have raised an exception. */
#define {NAME}_OUT_OF_MEMORY {codes.OUT_OF_MEMORY}
#define {NAME}_BAD_ARGUMENTS {codes.BAD_ARGUMENTS} /* Such as a negative size. */

/* Returns one of the statuses above. Unless that is {NAME}_OK, `message` says what went wrong,
 * and the outputs hold nothing of use. Any number of threads may call it at once.
 *
 * Arrays are dense and row-major, and the caller provides their memory. One that is written must
 * not overlap any other.{notes}
 */
int {name}(
{parameters}
);

/* Lets each later call use up to `n` threads, which last as long as the process. The default is
 * one: the caller's own. Do not call this from two threads at once.
 */
void {name}_set_threads(int n);

#ifdef __cplusplus
}}
#endif

#endif
"""
