"""An object file that runs a program from C, with no Python.

It holds the program, its constants, and a small run time of its own. Every symbol but the two
public ones is local, so any number of these link together.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from treadle.backends.artifact import Artifact, Check, Job, Late, Operand
from treadle.backends.cpu import c_messages, pipeline
from treadle.backends.cpu.constants import prepared
from treadle.backends.cpu.host import pool, support
from treadle.backends.cpu.host.pool import C_INT, WORD, WORDS
from treadle.backends.llvm import codegen, state
from treadle.backends.llvm.instructions import type_name
from treadle.backends.llvm.module import Module
from treadle.backends.llvm.target import GENERATING, Target
from treadle.graph.dtypes import BOOL, INT64, UINT8
from treadle.loops import code, system_calls
from treadle.loops.code import Reg
from treadle.loops.ir import Function, Type
from treadle.loops.services import POLL_WORK

MESSAGE_BYTES = 256
FAILED, OUT_OF_MEMORY, BAD_ARGUMENTS = state.FAILED, state.OUT_OF_MEMORY, 3
_THREADS = 1  # A word of the pool that it leaves free.

# The run time's text that the loop IR cannot spell: its globals, and calls of a variadic function.
_APPEND = """
define internal void @treadle_append_{kind}(ptr %text, ptr %format, {kind} %x) nounwind {{
  %used = call i64 @strlen(ptr %text)
  %end = getelementptr i8, ptr %text, i64 %used
  %left = sub i64 {size}, %used
  %n = call i32 (ptr, i64, ptr, ...) @snprintf(ptr %end, i64 %left, ptr %format, {kind} %x)
  ret void
}}"""
_SHARED = f"""
declare i64 @strlen(ptr)
declare i32 @snprintf(ptr, i64, ptr, ...)
@treadle_pool_words = internal global [{pool.WORD_COUNT} x i64] zeroinitializer, align 128
define internal ptr @treadle_pool() nounwind {{ ret ptr @treadle_pool_words }}
define internal ptr @treadle_table() nounwind {{ ret ptr @treadle_entries }}
define internal ptr @treadle_worker_entry() nounwind {{ ret ptr @treadle_worker }}
""" + "".join(_APPEND.format(kind=kind, size=MESSAGE_BYTES) for kind in ("i64", "double"))


class Demand(NamedTuple):
    """Something that the arguments must satisfy, and what to say if they do not."""

    holds: Reg
    message: str


@dataclass(frozen=True)
class Interface:
    """The C function's parameters are the graph's inputs, its results, and room for a message.

    A scalar that `is_by_value` is passed so. A result whose shape comes from data takes a place for
    its address, then one for each size. A result in `written` goes where that input is.
    """

    name: str
    written: dict[int, int]
    by_value: list[bool]  # For each input.
    demands: Callable[[list[Reg]], Iterator[Demand]]  # Given the inputs.


def object_file(job: Job, interface: Interface, target: Target) -> bytes:
    plan = pipeline.schedule(job, target.machine)
    writer = _Writer(plan.artifact(Module([], target)), interface)
    own = [
        writer.entry(),
        writer.sites(),
        _poll(),
        _set_threads(),
        support.grow(),
        support.copy(),
        support.report(),
    ]
    module = Module([*plan.functions, *own, *pool.functions()], target)
    parameters = ", ".join(f"{type_name(x.type)} %p{k}" for k, x in enumerate(own[0].parameters))
    text = re.sub(r"^define (hidden )?", "define internal ", module.text, flags=re.MULTILINE)
    text = re.sub(r"^declare .* @treadle_.*\n", "", text, flags=re.MULTILINE)
    # The user's name for the function may be one that the program has for a part of itself.
    text = re.sub(rf"@({interface.name}(?:_set_threads)?)\b", r"@\1.own", text + _SHARED)
    text += f"""
define i32 @{interface.name}({parameters}) nounwind {{
  %status = call i64 @treadle_entry({parameters})
  %short = trunc i64 %status to i32
  ret i32 %short
}}
define void @{interface.name}_set_threads(i32 %n) nounwind {{
  %wide = sext i32 %n to i64
  %status = call i64 @treadle_set_threads(i64 %wide)
  ret void
}}
"""
    with GENERATING:
        parsed, machine = codegen.optimized(text + writer.data(), target)
        return bytes(machine.emit_object(parsed))


class _Writer:
    def __init__(self, artifact: Artifact, interface: Interface) -> None:
        self.artifact, self.interface = artifact, interface
        self.entries: list[bytes] = []
        for entry in artifact.constants:
            assert not isinstance(entry, str), "a routine cannot be exported"
            self.entries.append(prepared(entry, []).tobytes())
        self.message = state.SLOTS + 2 * artifact.slots  # In each thread's block.
        self.stride = (self.message + MESSAGE_BYTES // 8 + 31) // 16 * 16
        # For each late result, where its parameters start among those of all of them.
        self.late: dict[int, int] = {}
        self.late_count = 0
        self.ranks = {x.position: x.array.rank for x in artifact.sites if isinstance(x, Late)}
        for k, rank in sorted(self.ranks.items()):
            self.late[k], self.late_count = self.late_count, self.late_count + 1 + rank

    def data(self) -> str:
        lines = []
        for k, entry in enumerate(self.entries):
            digits = "\\" + entry.hex("\\") if entry else ""
            kind = f"[{len(entry)} x i8]"
            lines.append(f'@treadle_data{k} = private constant {kind} c"{digits}", align 64')
        pointers = ", ".join(f"ptr @treadle_data{k}" for k in range(len(self.entries)))
        lines.append(f"@treadle_entries = private constant [{len(lines)} x ptr] [{pointers}]")
        return "\n".join(lines) + "\n"

    def say(self, text: Reg, form: str, number: Reg | None = None) -> None:
        """Add to a message. `form` is for `printf`, with at most one number."""
        self.entries.append(form.encode(errors="replace") + b"\0")
        where = code.call("treadle_table", WORDS)[len(self.entries) - 1]
        number = code.const(0) if number is None else number
        name = f"treadle_append_{type_name(number.type)}"
        code.call(name, None, text, code.pointer_to(where, UINT8), number)

    def entry(self) -> Function:
        artifact, interface = self.artifact, self.interface
        types = [
            Type(UINT8 if x.dtype == BOOL else x.dtype) if by_value else Type(UINT8, 1, True)
            for x, by_value in zip(artifact.inputs, interface.by_value)
        ]
        returned = [k for k in range(len(artifact.results)) if k not in interface.written]
        types += [WORDS for k in returned for _ in range(1 + self.ranks.get(k, 0))]
        with code.function("treadle_entry", *types, Type(UINT8, 1, True)) as (function, given):
            count = len(artifact.inputs)
            inputs, outputs = given[:count], iter(given[count:-1])
            nowhere = code.address(code.local(UINT8, MESSAGE_BYTES))
            chosen = code.address(given[-1])
            message = code.pointer_to(code.select(chosen.eq(0), nowhere, chosen), UINT8)
            message[0] = 0
            words = [_word(x, operand) for x, operand in zip(inputs, artifact.inputs)]
            late = []
            for k, result in enumerate(artifact.results):
                if k in self.late:
                    late += [next(outputs) for _ in range(1 + self.ranks[k])]
                elif k in returned:
                    words.append(code.address(next(outputs)))
                elif result.replaces is None:
                    words.append(words[interface.written[k]])
            for place in late:
                place[0] = 0
            for demand in interface.demands(inputs):
                with code.when(~demand.holds, rare=True):
                    self.say(message, demand.message.replace("%", "%%"))
                    code.leave(BAD_ARGUMENTS)
            self._run(words, late, message)
        return function

    def _run(self, words: list[Reg], late: list[Reg], message: Reg) -> None:
        shared, status = code.call("treadle_pool", WORDS), code.Variable(code.const(OUT_OF_MEMORY))
        threads = code.maximum(code.instruction("atomic_load", WORD, shared + _THREADS), 1)
        stack = code.local(INT64, self.stride)  # So a small program never touches the heap.
        memory = code.Variable(code.address(stack))
        with code.when(threads > 1):
            memory.set(system_calls.allocate(threads * (8 * self.stride), 128))
        root = code.pointer_to(memory.get(), INT64)
        with code.when(memory.get().ne(0)):
            code.call(
                "memset", WORDS, root, code.const(0, C_INT.dtype), threads * (8 * self.stride)
            )
            with code.loop(0, threads) as part:
                own = root + part * self.stride
                own[state.THREADS], own[state.STRIDE] = 1, self.stride
                own[state.PART], own[state.ROOT] = part, code.address(root)
            root[state.THREADS], root[state.POOL] = threads, code.address(shared)
            root[state.HANDLER] = code.address(_array([code.address(x) for x in late]))
            table = code.call("treadle_table", WORDS)
            status.set(code.call("main", WORD, root, _array(words), table))
            with code.loop(0, threads) as part:
                own = root + part * self.stride
                with code.loop(0, self.artifact.slots) as slot:
                    system_calls.free(own[state.SLOTS + 2 * slot] & -state.PAGE)
                with code.when(message[0].eq(0)):  # The earliest part has the earliest failure.
                    code.call("strcpy", WORDS, message, own + self.message)
            with code.when(threads > 1):
                system_calls.free(memory.get())
        with code.when(status.get().ne(0)):
            for start in self.late.values():
                code.call("free", None, late[start][0])
                late[start][0] = 0
        with code.when(status.get().eq(OUT_OF_MEMORY)):
            message[0] = 0
            self.say(message, "MemoryError: an array could not be allocated")
        code.leave(status.get())

    def sites(self) -> Function:
        """What Python would do at each site: word a failure, or copy out a result."""
        with code.function("treadle_python", WORDS, WORD, WORDS) as (function, given):
            own, number, words = given
            for k, site in enumerate(self.artifact.sites):
                with code.when(number.eq(k)):
                    if isinstance(site, Late):
                        self._copy_out(site, own, words)
                    else:
                        assert isinstance(site, Check), "a callback cannot be exported"
                        text = code.pointer_to(own + self.message, UINT8)
                        for form, detail in c_messages.pieces(site, words):
                            self.say(text, form, detail)
        return function

    def _copy_out(self, site: Late, own: Reg, words: Reg) -> None:
        root = code.pointer_to(own[state.ROOT], INT64)
        places = code.pointer_to(root[state.HANDLER], INT64) + self.late[site.position]
        size = code.const(site.array.dtype.itemsize)
        for axis in range(1, 1 + site.array.rank):
            code.pointer_to(places[axis], INT64)[0] = words[axis]
            size = size * words[axis]
        copy = code.call("malloc", WORD, code.maximum(size, 1))
        with code.when(copy.eq(0)):
            code.leave(OUT_OF_MEMORY)
        with code.when(size > 0):
            target, source = (code.pointer_to(x, INT64) for x in (copy, words[0]))
            code.call("memcpy", WORDS, target, source, size)
        code.pointer_to(places[0], INT64)[0] = copy


def _word(x: Reg, operand: Operand) -> Reg:
    """An input as `main` takes it."""
    if x.type.pointer:
        return code.pointer_to(x, INT64)[0] if operand.is_number else code.address(x)
    if operand.is_number:
        return code.bitcast(x, INT64)
    place = code.local(x.dtype, 1)
    place[0] = x
    return code.address(place)


def _array(words: Sequence[Reg]) -> Reg:
    made = code.local(INT64, len(words))
    for k, word in enumerate(words):
        made[k] = word
    return made


def _poll() -> Function:
    """There is no Ctrl-C to look for, only another thread's failure."""
    with code.function("treadle_poll", WORDS) as (function, (own,)):
        own[state.FUEL] = POLL_WORK
        stop = code.pointer_to(own[state.ROOT], INT64) + state.STOP
        code.leave(code.select(code.instruction("atomic_load", WORD, stop).ne(0), FAILED, 0))
    return function


def _set_threads() -> Function:
    with code.function("treadle_set_threads", WORD) as (function, (wanted,)):
        shared = code.call("treadle_pool", WORDS)
        count = code.minimum(code.maximum(wanted, 1), pool.MAX_THREADS)
        code.call("treadle_start", WORD, shared, code.call("treadle_worker_entry", WORDS), count)
        code.instruction("atomic_store", None, shared + _THREADS, count)
    return function
