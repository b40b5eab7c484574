"""Making a team's code safe: a barrier wherever threads could meet in memory.

A write in scalar code is left to the team's first thread, and so is a failure's report.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from treadle.backends.cuda import instructions as gpu
from treadle.backends.cuda.instructions import Scope, Team
from treadle.loops import code
from treadle.loops.ir import Instruction, Register, walk


class Origins:
    """Which allocation each pointer leads into."""

    def __init__(self, body: list[Instruction]) -> None:
        self._found: dict[Register | None, object] = {}
        self._swapped = {slot for each in walk(body) if each.op == "swap" for slot in each.detail}
        for each in walk(body):
            if each.op in ("offset", "pointer") and each.args[0].type.pointer:
                self._found[each.result] = self[each.args[0]]
            elif each.op in ("reserve", "slot"):
                slot = each.detail[0] if each.op == "reserve" else each.detail
                self._found[each.result] = "swapped" if slot in self._swapped else slot

    def __getitem__(self, pointer: Register) -> object:
        return self._found.get(pointer, pointer)


class _Accesses(NamedTuple):
    read: frozenset[object] = frozenset()
    written: frozenset[object] = frozenset()

    def joined(self, other: _Accesses) -> _Accesses:
        return _Accesses(self.read | other.read, self.written | other.written)

    def meets(self, other: _Accesses) -> bool:
        return bool(self.written & (other.read | other.written) or self.read & other.written)


def synchronise(
    body: list[Instruction], team: Team, origins: Origins, report: Callable[[Instruction], None]
) -> None:
    """`report` writes what one thread does for a `fail`."""
    _single_out(body, team, origins, report)
    if team.scope is not Scope.THREAD:
        _Barriers(team.scope, origins).place(body, _Accesses(), [])


def _single_out(
    body: list[Instruction], team: Team, origins: Origins, report: Callable[[Instruction], None]
) -> None:
    old, body[:] = list(body), []
    for each in old:
        if each.op == "fail" or (each.op == "store" and team.scope is not Scope.THREAD):
            with code.inside(body, sealed=True):
                with gpu.region(), code.when(team.rank().eq(0)):
                    (report if each.op == "fail" else gpu.append)(each)
                if each.op == "fail":
                    code.leave(1)
            continue
        body.append(each)
        if each.op != "region":
            for inner in each.bodies:
                _single_out(inner, team, origins, report)
        elif each.detail is not None:
            synchronise(each.bodies[0], team._replace(scope=each.detail), origins, report)


class _Barriers:
    def __init__(self, scope: Scope, origins: Origins) -> None:
        self.scope, self.origins = scope, origins
        self._accesses: dict[Instruction, _Accesses] = {}

    def accesses(self, outer: Instruction) -> _Accesses:
        def by(*ops: str) -> frozenset[Any]:
            return frozenset(self.origins[x.args[0]] for x in walk([outer]) if x.op in ops)

        if outer not in self._accesses:
            self._accesses[outer] = _Accesses(by("load"), by("store", "atomic_add"))
        return self._accesses[outer]

    def place(self, body: list[Instruction], since: _Accesses, exits: list[_Accesses]) -> _Accesses:
        """`since` is what may have happened since the last barrier. Returns that at the end."""
        old, body[:] = list(body), []
        for each in old:
            if each.op in ("load", "region"):
                if since.meets(self.accesses(each)):
                    body.append(Instruction("barrier", (), None, self.scope))
                    since = _Accesses()
                since = since.joined(self.accesses(each))
            elif each.op in ("barrier", "return"):
                since = _Accesses()
            elif each.op == "break_if":
                exits.append(since)
            elif each.op == "if":
                yes, no = (self.place(inner, since, exits) for inner in each.bodies)
                since = yes.joined(no)
            elif each.bodies:
                since = self._loop(each.bodies[0], since)
            body.append(each)
        return since

    def _loop(self, body: list[Instruction], since: _Accesses) -> _Accesses:
        while True:
            exits: list[_Accesses] = []
            before, since = since, since.joined(self.place(body, since, exits))
            if since == before:
                break
        for each in exits:
            since = since.joined(each)
        return since
