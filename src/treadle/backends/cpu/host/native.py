"""Loading an artifact into this process, and the Python that calls it."""

from __future__ import annotations

import collections
import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from treadle.backends.artifact import Artifact, Callback, Late, Operand, Site
from treadle.backends.cpu.constants import prepared
from treadle.backends.cpu.host import guard_pages, linker, outputs, threads
from treadle.backends.cpu.host.workspace import Workspace, runtime
from treadle.backends.cpu.trimming import trimmed
from treadle.backends.llvm import state
from treadle.errors import located
from treadle.graph.dtypes import Array, DType
from treadle.graph.effects import routine_address
from treadle.graph.ir import Value
from treadle.lower.context import RESERVE_SITE

LEAST_ROOM = 256  # Of any workspace.


class Loaded(NamedTuple):
    main: int
    table: int
    room: int  # That its workspace must have.
    is_brief: bool  # It has no use for a workspace, and never runs long enough to look for Ctrl-C.
    alive: object


def loaded(run: Callable[..., Any]) -> Loaded:
    """The program behind a function that `load` has given."""
    found: Loaded = run.__globals__["loaded"]
    return found


_Memory: Any = ctypes.c_char * (1 << 47)  # One type for every length, since making one is slow.


def _array_at(address: int, shape: list[int], dtype: DType) -> Array:
    count = math.prod(shape)
    return np.frombuffer(_Memory.from_address(address) if count else b"", dtype, count).reshape(
        shape
    )


class _Handler:
    """Python's side of a program's sites. What it makes waits here until the call returns."""

    def __init__(self, sites: list[Site]) -> None:
        self.sites = sites
        self.failures: dict[int, list[tuple[int, BaseException]]] = {}  # By workspace.
        self.late: dict[int, dict[int, Array]] = {}

    def __call__(self, message: int) -> None:
        call, part, number, place = (ctypes.c_int64 * 4).from_address(message)
        words = ctypes.cast(place, ctypes.POINTER(ctypes.c_int64))
        if number == RESERVE_SITE:
            guard_pages.reserve(call, part, *words[:3])
            return
        site, position = self.sites[number], 0

        def read(value: Operand) -> Array:
            nonlocal position
            address, *shape = words[position : position + 1 + value.rank]
            position += 1 + value.rank
            return _array_at(address, shape, value.dtype)

        if isinstance(site, Late):
            self.late.setdefault(call, {})[site.position] = read(site.array).copy()
        elif isinstance(site, Callback):
            given = site.target(*[read(x).copy() for x in site.inputs])
            for value, array in zip(site.outputs, given, strict=True):
                if (target := read(value)).size:
                    target[...] = array
        else:
            details = [read(x).copy() for x in site.details]
            try:
                error = site.failure.exception(details, site.source)
            except Exception as other:  # This may be a worker, which cannot raise.
                error = other
            self.failures.setdefault(call, []).append((part, error))

    def raise_for(self, call: int, status: int) -> None:
        """The earliest part's failure is the earliest iteration's."""
        if status & state.OUT_OF_MEMORY:
            raise MemoryError(located("a compiled function could not allocate an array"))
        if status & state.FAILED:
            raise min(self.failures[call], key=lambda failure: failure[0])[1]

    def forget(self, call: int) -> None:
        self.failures.pop(call, None)
        self.late.pop(call, None)


def load(artifact: Artifact) -> Callable[..., list[Array]]:
    shared, guarded = runtime(), guard_pages.is_on()
    library = linker.Library(artifact.code, artifact.externals, ["main"], shared.symbols)
    matrices: list[Value] = []
    entries = [x if isinstance(x, str) else prepared(x, matrices) for x in artifact.constants]
    entries = [guard_pages.copy(x) if guarded and not isinstance(x, str) else x for x in entries]
    addresses = [routine_address(x) if isinstance(x, str) else x.ctypes.data for x in entries]
    main, table = library.address("main"), np.array(addresses, np.int64)
    room = max(artifact.slots, len(artifact.inputs) + len(artifact.results) + 1)
    has_routines = any(isinstance(x, str) for x in entries)
    is_brief = not has_routines and shared.symbols.keys().isdisjoint(artifact.externals)
    alive = library, matrices, entries, table
    scope: dict[str, Any] = {
        "np": np,
        "empty": np.empty,
        "recycled": outputs.empty,
        "trimmed": trimmed,
        "call": shared.call,
        "idle": shared.idle,
        "threads": threads,
        "borrow": functools.partial(_borrow, Workspace, room),
        "handler": _Handler(artifact.sites),
        "loaded": Loaded(main, table.ctypes.data, room, is_brief, alive),
    }
    scope |= {f"a{k}_type": np.dtype(x.dtype.type) for k, x in enumerate(artifact.inputs)}
    scope |= {f"r{k}_type": np.dtype(x.dtype.type) for k, x in enumerate(artifact.results)}
    if guarded:
        borrow = functools.partial(_borrow, guard_pages.GuardedWorkspace, room)
        scope |= {"borrow": borrow, "idle": collections.deque(maxlen=0)}
        scope |= {"empty": guard_pages.empty, "fenced": guard_pages.copy}
    fixed = f"{main}, space.address, handler, {table.ctypes.data}"
    exec(_caller(artifact, fixed, room, guarded), scope)
    run: Callable[..., list[Array]] = scope.pop("run")
    return run


def _caller(artifact: Artifact, fixed: str, room: int, guarded: bool) -> str:
    """Python's text for the function that makes the call, since that runs every time."""
    names = [f"a{k}" for k in range(len(artifact.inputs))]
    lines, words, results, timers = [], list(names), [], ["timers"] * artifact.timed
    for operand, name in zip(artifact.inputs, names):
        if not operand.is_number:
            unfit = f"not {name}.flags.c_contiguous or {name}.dtype is not {name}_type"
            lines.append(f"if {unfit}: {name} = np.asarray({name}, {name}_type, order='C')")
            lines += [f"{name} = fenced({name})"] * guarded
    for k, x in enumerate(artifact.results):
        if x.replaces is not None:
            results.append(words[x.replaces])
        elif x.shape is not None:
            size = "".join(f"({n}) * " for n in x.shape) + str(x.dtype.itemsize)
            make = f"empty if {size} < {outputs.LARGE_BYTES} else recycled"
            lines.append(f"r{k} = ({make})(({''.join(n + ', ' for n in x.shape)}), r{k}_type)")
            words.append(f"r{k}")
            results.append(f"r{k}")
        else:
            results.append(f"handler.late[space.address][{k}]")
    for k, length in artifact.lengths.items():
        results[k] = f"trimmed(r{k}, r{length})"
    del results[len(results) - len(artifact.lengths) :]
    has_late = any(x.shape is None for x in artifact.results)
    lines += [
        "try: space = idle.pop()",
        "except IndexError: space = borrow()",
        f"if space.threads != threads.chosen or space.room < {room}: space = borrow()",
        f"status = {state.TOO_LARGE_TO_KEEP}",
        "try:",
        f"    status = call({', '.join([fixed, *words, *timers])})",
        "    if status: handler.raise_for(space.address, status)",
        f"    return [{', '.join(results)}]",
        "finally:",
        f"    if status or {has_late}: handler.forget(space.address)",
        f"    if status < {state.TOO_LARGE_TO_KEEP}: idle.append(space)",
    ]
    return f"def run({', '.join(names + timers)}):\n    " + "\n    ".join(lines)


def _borrow(kind: type[Workspace], room: int) -> Workspace:
    return kind(threads.get_num_threads(), max(room, LEAST_ROOM))
