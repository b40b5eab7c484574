"""A graph compiled to machine code, and the Python that calls it."""

from __future__ import annotations

import collections
import ctypes
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from treadle.backends.cpu.host import guard_pages, linker, outputs, threads
from treadle.backends.cpu.host.workspace import Workspace, runtime
from treadle.backends.cpu.pipeline import schedule
from treadle.backends.llvm import codegen, state
from treadle.backends.llvm.module import Module
from treadle.backends.llvm.target import Target, host
from treadle.errors import located
from treadle.graph import ops, sizes
from treadle.graph.dtypes import Array, DType
from treadle.graph.effects import routine_address
from treadle.graph.ir import Block, Node, Value
from treadle.graph.printer import format_graph
from treadle.graph.rounding import Rounding
from treadle.loops.ir import format_function
from treadle.lower.abi import is_early, is_number
from treadle.lower.context import RESERVE_SITE


def _array_at(address: int, shape: list[int], dtype: DType) -> Array:
    size = int(np.prod(shape)) * dtype.itemsize
    memory: Any = (ctypes.c_char * size).from_address(address) if size else b""
    return np.frombuffer(memory, dtype).reshape(shape)


class _Handler:
    """Python's side of a program's sites. What it makes waits here until the call returns."""

    def __init__(self, sites: list[Node | int], results: list[Value]) -> None:
        self.sites, self.results = sites, results
        self.failures: dict[int, list[tuple[int, BaseException]]] = {}  # By workspace.
        self.late: dict[int, dict[int, Array]] = {}

    def __call__(self, message: int) -> None:
        call, part, number, place = (ctypes.c_int64 * 4).from_address(message)
        words = ctypes.cast(place, ctypes.POINTER(ctypes.c_int64))
        if number == RESERVE_SITE:
            guard_pages.reserve(call, part, *words[:3])
            return
        site, position = self.sites[number], 0

        def read(value: Value) -> Array:
            nonlocal position
            address, *shape = words[position : position + 1 + value.rank]
            position += 1 + value.rank
            return _array_at(address, shape, value.dtype)

        if isinstance(site, int):
            self.late.setdefault(call, {})[site] = read(self.results[site]).copy()
        elif site.op is ops.CALLBACK:
            given = site.params["target"](*[read(x).copy() for x in site.inputs])
            for value, array in zip(site.outputs, given, strict=True):
                if (target := read(value)).size:
                    target[...] = array
        else:
            details = [read(x).copy() for x in site.inputs[1:]]
            try:
                error = site.params["failure"].exception(details, site.source)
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


class Native:
    """`run(*inputs)` gives the graph's results. `in_place` maps some to inputs they replace."""

    def __init__(
        self, graph: Block, rounding: Rounding, in_place: Mapping[int, int], *, timed: bool = False
    ) -> None:
        self._graph, self._rounding, self._in_place = graph, rounding, in_place
        self._guarded = guard_pages.is_on()
        plan = schedule(graph, host().machine, rounding, in_place, timed, self._guarded)
        context = plan.context
        self.kernels, self.notes = context.kernels, context.notes
        module = Module(plan.functions, host())
        self._library = linker.Library(module, runtime().symbols, threads.get_num_threads())
        self._constants = [
            guard_pages.copy(x) if self._guarded and not isinstance(x, str) else x
            for x in context.constants
        ]
        addresses = [
            routine_address(x) if isinstance(x, str) else x.ctypes.data for x in self._constants
        ]
        self._table = np.array(addresses, np.int64)
        room = max(context.slot_count, len(graph.inputs) + len(graph.results) + 1)
        self.run = self._caller(_Handler(context.sites, graph.results), room, timed)

    def _caller(self, handler: _Handler, room: int, timed: bool) -> Callable[..., list[Array]]:
        """Generated Python, since it runs on every call."""
        graph, shared = self._graph, runtime()
        names = {x: f"a{k}" for k, x in enumerate(graph.inputs)}
        scope: dict[str, Any] = {
            "np": np,
            "empty": np.empty,
            "recycled": outputs.empty,
            "call": shared.call,
            "idle": shared.idle,
            "threads": threads,
            "borrow": functools.partial(_borrow, Workspace, room),
            "handler": handler,
            "alive": (self._library, self._constants, self._table),
        }
        if self._guarded:
            borrow = functools.partial(_borrow, guard_pages.GuardedWorkspace, room)
            scope |= {"borrow": borrow, "idle": collections.deque(maxlen=0)}
            scope |= {"empty": guard_pages.empty, "fenced": guard_pages.copy}
        lines, words, results = [], list(names.values()), []
        for x, name in names.items():
            if not is_number(x):
                scope[f"{name}_type"] = x.dtype
                unfit = f"not {name}.flags.c_contiguous or {name}.dtype is not {name}_type"
                lines.append(f"if {unfit}: {name} = np.asarray({name}, {name}_type, order='C')")
                lines += [f"{name} = fenced({name})"] * self._guarded
        for k, x in enumerate(graph.results):
            if k in self._in_place:
                results.append(words[self._in_place[k]])
            elif is_early(x, graph):
                scope[f"r{k}_type"] = x.dtype
                shape = "".join(f"{sizes.show(n, names.__getitem__)}, " for n in x.shape)
                size = sizes.show(sizes.product(x.shape) * x.dtype.itemsize, names.__getitem__)
                make = f"empty if {size} < {outputs.LARGE_BYTES} else recycled"
                lines.append(f"r{k} = ({make})(({shape}), r{k}_type)")
                words.append(f"r{k}")
                results.append(f"r{k}")
            else:
                results.append(f"handler.late[space.address][{k}]")
        has_late = not all(is_early(x, graph) for x in graph.results)
        parameters = [*names.values(), *["timers"] * timed]
        fixed = (
            f"{self._library.address('main')}, space.address, handler, {self._table.ctypes.data}"
        )
        lines += [
            "try: space = idle.pop()",
            "except IndexError: space = borrow()",
            f"if space.threads != threads.chosen or space.room < {room}: space = borrow()",
            f"status = {state.TOO_LARGE_TO_KEEP}",
            "try:",
            f"    status = call({', '.join([fixed, *words, *['timers'] * timed])})",
            "    if status: handler.raise_for(space.address, status)",
            f"    return [{', '.join(results)}]",
            "finally:",
            f"    if status or {has_late}: handler.forget(space.address)",
            f"    if status < {state.TOO_LARGE_TO_KEEP}: idle.append(space)",
        ]
        exec(f"def run({', '.join(parameters)}):\n    " + "\n    ".join(lines), scope)
        run: Callable[..., list[Array]] = scope.pop("run")
        return run

    # The rest serves `explain`, and schedules again rather than have every program keep its text.

    def module(self, target: Target | None = None) -> Module:
        target = target or host()
        plan = schedule(self._graph, target.machine, self._rounding, self._in_place)
        return Module(plan.functions, target)

    @property
    def scheduled(self) -> str:
        """The graph after the scheduler's own passes."""
        return format_graph(
            schedule(self._graph, host().machine, self._rounding, self._in_place).graph
        )

    @property
    def loops(self) -> str:
        plan = schedule(self._graph, host().machine, self._rounding, self._in_place)
        return "\n\n".join(map(format_function, plan.functions))

    @property
    def llvm(self) -> str:
        return self.module().text

    @property
    def assembly(self) -> str:
        return codegen.assembly(self.module())

    def profile(self, *inputs: Any) -> list[float]:
        """The seconds that each kernel takes in one warm call, which changes no input."""
        timed = Native(self._graph, self._rounding, self._in_place, timed=True)
        timers = np.zeros(len(self.kernels) + 1, np.int64)
        for _ in range(2):
            timers[:] = 0
            timed.run(*[x.copy() if isinstance(x, np.ndarray) else x for x in inputs], timers)
        return [float(nanoseconds) * 1e-9 for nanoseconds in timers[:-1]]


def _borrow(kind: type[Workspace], room: int) -> Workspace:
    return kind(threads.get_num_threads(), max(room, 256))
