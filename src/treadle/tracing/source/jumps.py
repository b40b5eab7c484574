"""Turning `break`, `continue` and `return` into flags, so that every block runs to its end."""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

RUNTIME = "__treadle__"  # The free variable through which converted code reaches `runtime`.
RESULT, RETURNED = "_td_result", "_td_returned"
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
LOOPS = (ast.For, ast.While)


def load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def runtime(name: str) -> ast.expr:
    return ast.Attribute(load(RUNTIME), name, ast.Load())


def assign(names: list[str], value: ast.expr, at: ast.AST) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(n, ast.Store()) for n in names], value), at)


def blocks_of(statement: ast.stmt) -> list[list[ast.stmt]]:
    """The lists of statements directly inside a statement, but for those of another scope."""
    if isinstance(statement, SCOPES):
        return []
    parts = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    found = (getattr(part, field, None) for part in parts for field in ("body", "orelse"))
    return [block for block in (*found, getattr(statement, "finalbody", None)) if block]


def _jumps(block: list[ast.stmt]) -> Iterator[type[ast.stmt]]:
    """The kinds of jump that can leave these statements."""
    for statement in block:
        if isinstance(statement, ast.Break | ast.Continue | ast.Return):
            yield type(statement)
        for inner in blocks_of(statement):
            caught = isinstance(statement, LOOPS) and inner is statement.body
            yield from (jump for jump in _jumps(inner) if jump is ast.Return or not caught)


def _never_ends(block: list[ast.stmt]) -> bool:
    """Whether control can never run off the end of these statements."""
    for statement in block:
        match statement:
            case ast.Break() | ast.Continue() | ast.Return() | ast.Raise():
                return True
            case ast.If(_, body, orelse) if _never_ends(body) and _never_ends(orelse):
                return True
            case ast.Try(body, handlers, orelse) if _never_ends(body + orelse) and all(
                _never_ends(handler.body) for handler in handlers
            ):
                return True
            case ast.While(ast.Constant(value), body) if value and ast.Break not in _jumps(body):
                return True
    return False


class _Plainer(ast.NodeTransformer):
    """Turns a `match` on plain values into `if`s, and `with suppress(...)` into a `try`."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, (*SCOPES, ast.expr)):
            return node
        self.generic_visit(node)
        match node:
            case ast.With(
                [
                    ast.withitem(
                        ast.Call(ast.Name("suppress") | ast.Attribute(_, "suppress")) as call, None
                    )
                ]
            ):
                return self._suppressed(node, call)
        if not isinstance(node, ast.Match):
            return node
        name, chain = f"_td_subject{node.lineno}", list[ast.stmt]()
        for case in reversed(node.cases):
            if (test := self._test(case.pattern, name)) is None:
                return node
            test = ast.BoolOp(ast.And(), [test, case.guard]) if case.guard else test
            branch = ast.If(ast.copy_location(test, case.pattern), case.body, chain)
            chain = [ast.copy_location(branch, case.pattern)]
        return [assign([name], node.subject, node), *chain]

    def _suppressed(self, node: ast.With, call: ast.Call) -> ast.stmt:
        own = copy.deepcopy(call)
        handler = ast.ExceptHandler(ast.Tuple(own.args, ast.Load()), None, [ast.Pass()])
        attempt = ast.Try(copy.deepcopy(node.body), [ast.copy_location(handler, node)], [], [])
        is_pythons = ast.copy_location(
            ast.Compare(own.func, [ast.Is()], [runtime("suppress")]), call
        )
        return ast.copy_location(
            ast.If(is_pythons, [ast.copy_location(attempt, node)], [node]), node
        )

    def _test(self, pattern: ast.pattern, subject: str) -> ast.expr | None:
        test: ast.expr
        match pattern:
            case ast.MatchValue(value):
                test = ast.Compare(load(subject), [ast.Eq()], [value])
            case ast.MatchSingleton(constant):
                test = ast.Compare(load(subject), [ast.Is()], [ast.Constant(constant)])
            case ast.MatchAs(None, None):
                test = ast.Constant(True)
            case ast.MatchOr(patterns):
                tests = [x for part in patterns if (x := self._test(part, subject))]
                if len(tests) < len(patterns):
                    return None
                test = ast.BoolOp(ast.Or(), tests)
            case _:
                return None
        return ast.copy_location(test, pattern)


@dataclass(eq=False, repr=False)
class _Loop:
    stop: str  # Set by `break` and `return`.
    skip: str  # Set by those and by `continue`.


class Lowering:
    """Lowers one function. `stops` then has the flag that ends each loop that has one."""

    def __init__(self) -> None:
        self.stops: dict[ast.stmt, str] = {}
        self.native: set[ast.stmt] = set()  # The `try`s with a jump in their `finally`.
        self._loops: list[_Loop] = []
        self._numbers = itertools.count()

    def function(self, body: list[ast.stmt]) -> list[ast.stmt]:
        body = _Plainer().generic_visit(ast.Module(body, [])).body  # type: ignore[attr-defined]
        nested = [statement for statement in body if not isinstance(statement, ast.Return)]
        if ast.Return not in _jumps(nested):
            for k, statement in enumerate(body):
                if isinstance(statement, ast.Return):
                    return [*self._block(body[:k]), statement]
            return self._block(body)
        first, last = body[0], body[-1]
        return [
            assign([RETURNED], ast.Constant(False), first),
            assign([RESULT], runtime("NOTHING"), first),
            *self._block([*body, ast.copy_location(ast.Return(None), last)]),
            ast.copy_location(ast.Return(load(RESULT)), last),
        ]

    def _block(self, block: list[ast.stmt]) -> list[ast.stmt]:
        lowered: list[ast.stmt] = []
        for k, statement in enumerate(block):
            rest = [] if _never_ends([statement]) else block[k + 1 :]
            if rest and any(_jumps([statement])):
                # What follows `if c: break` is its `else`, which needs no second test.
                if isinstance(statement, ast.If) and _never_ends(statement.body):
                    statement.orelse += rest
                elif isinstance(statement, ast.If) and _never_ends(statement.orelse):
                    statement.body += rest
                else:
                    return lowered + self._statement(statement) + self._unless_jumped(rest)
                rest = []
            lowered += self._statement(statement)
            if not rest:
                break
        return lowered

    def _unless_jumped(self, block: list[ast.stmt], flag: str | None = None) -> list[ast.stmt]:
        flag = flag or (self._loops[-1].skip if self._loops else RETURNED)
        return [ast.copy_location(ast.If(load(flag), [], self._block(block)), block[0])]

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        true = ast.Constant(True)
        if isinstance(node, ast.Continue):
            return [assign([self._loops[-1].skip], true, node)]
        if isinstance(node, ast.Break):
            return [assign(_flags(self._loops[-1:]), true, node)]
        if isinstance(node, ast.Return):
            result = assign([RESULT], node.value or ast.Constant(None), node)
            return [result, assign([RETURNED, *_flags(self._loops)], true, node)]
        if isinstance(node, LOOPS):
            return self._loop(node)
        if isinstance(node, ast.Try) and any(_jumps(node.finalbody)):
            self.native.add(node)
        if isinstance(node, ast.Try):
            self._cancel_jumps(node)
        guarded = isinstance(node, ast.Try) and node.orelse and any(_jumps(node.body))
        for block in blocks_of(node):
            is_else = guarded and block is getattr(node, "orelse", None)
            block[:] = self._unless_jumped(block[:]) if is_else else self._block(block[:])
        return [node]

    def _cancel_jumps(self, node: ast.Try) -> None:
        """A `finally` or an `__exit__` that raises in the course of a jump ends that jump."""
        inner = (x for statement in node.body for x in ast.walk(statement))
        cleans_up = any(isinstance(x, ast.With) or getattr(x, "finalbody", None) for x in inner)
        if cleans_up and (jumps := set(_jumps(node.body))):
            returns = ast.Return in jumps
            flags = [RETURNED, *_flags(self._loops)] if returns else _flags(self._loops[-1:])
            for handler in node.handlers:
                handler.body.insert(0, assign(flags, ast.Constant(False), handler))

    def _loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        jumps, number, false = set(_jumps(node.body)), next(self._numbers), ast.Constant(False)
        stop = f"_td_stop{number}"
        self._loops.append(_Loop(stop, f"_td_skip{number}" if ast.Continue in jumps else stop))
        # A trip starts only if no flag is set. Saying so lets the tracer know it.
        start = [assign(_flags(self._loops[-1:]), false, node)] if jumps else []
        if ast.Return in jumps:
            start = [
                assign([RETURNED, *_flags(self._loops)], false, node),
                assign([RESULT], runtime("NOTHING"), node),
            ]
        node.body = start + self._block(node.body)
        self._loops.pop()
        orelse, node.orelse = node.orelse, []
        if not jumps - {ast.Continue}:
            return [node, *self._block(orelse)]
        self.stops[node] = stop
        after = self._unless_jumped(orelse, stop) if orelse else []
        return [assign([stop], false, node), node, *after]


def _flags(loops: list[_Loop]) -> list[str]:
    return list(dict.fromkeys(flag for loop in loops for flag in (loop.stop, loop.skip)))
