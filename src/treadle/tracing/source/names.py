"""Which variables a statement binds, and which are still needed after it."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from treadle.tracing.source.jumps import SCOPES, blocks_of


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and all below them, but for the bodies of inner functions and classes."""
    stack = list(nodes)
    while stack:
        node = stack.pop()
        yield node
        if not isinstance(node, SCOPES):
            # `ast.iter_child_nodes` takes three times as long, and conversion walks a lot.
            for name in ("iter", "ifs") if type(node) is ast.comprehension else node._fields:
                if isinstance(child := getattr(node, name, None), ast.AST):
                    stack.append(child)
                elif type(child) is list:
                    stack += [x for x in child if isinstance(x, ast.AST)]


def bound_names(nodes: Iterable[ast.AST]) -> set[str]:
    found: set[str] = set()
    for node in own_nodes(nodes):
        match node:
            case ast.Name(name, ast.Store() | ast.Del()):
                found.add(name)
            case ast.alias(name, asname):
                found.add(asname or name.partition(".")[0])
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                found.add(node.name)
            case ast.ExceptHandler() | ast.MatchAs() | ast.MatchStar() if node.name:
                found.add(node.name)
            case ast.MatchMapping() if node.rest:
                found.add(node.rest)
    return found


def _mentioned(node: ast.AST) -> set[str]:
    """Every name that `node` could read."""
    found: set[str] = set()
    for part in ast.walk(node):
        match part:
            case ast.Name(name, ast.Load() | ast.Del()) | ast.AugAssign(ast.Name(name)):
                found.add(name)
            case ast.Nonlocal(names):
                found.update(names)
    return found


class Liveness:
    """For each `if`, `try` and loop, the variables that may be read once its blocks have run.

    The others need not be merged or carried, so they can hold anything. Jumps are lowered already.
    """

    def __init__(self, body: list[ast.stmt], stops: dict[ast.stmt, str], always: set[str]) -> None:
        self.needed: dict[ast.stmt, set[str]] = {}
        self._stops = stops
        # An inner function can read its variables at any time.
        lazy = (n for n in own_nodes(body) if isinstance(n, (*SCOPES, ast.GeneratorExp)))
        self._always = always.union(*map(_mentioned, lazy))
        self._block(body, set())

    def _block(self, block: list[ast.stmt], live: set[str]) -> set[str]:
        for statement in reversed(block):
            live = self._statement(statement, live)
        return live

    def _statement(self, node: ast.stmt, live: set[str]) -> set[str]:
        if isinstance(node, ast.If):
            self.needed[node] = live | self._always
            arms = self._block(node.body, live) | self._block(node.orelse, live)
            return arms | _mentioned(node.test)
        if isinstance(node, ast.For | ast.While):
            return self._loop(node, live)
        if isinstance(node, ast.With):
            return self._block(node.body, live).union(*map(_mentioned, node.items))
        if isinstance(node, ast.Try):
            return self._try(node, live)
        if blocks := blocks_of(node):  # Python runs it, and it may go on anywhere.
            live = live | _mentioned(node)
            outer, self._always = self._always, self._always | live
            for block in blocks:
                self._block(block, live)
            self._always = outer
            return live
        sure: list[ast.expr] = node.targets if isinstance(node, ast.Assign) else []
        if isinstance(node, ast.AnnAssign) and node.value:
            sure = [node.target]
        return live - bound_names(sure) | _mentioned(node)

    def _try(self, node: ast.Try, live: set[str]) -> set[str]:
        """Control may leave the body anywhere, for a handler or for the `finally`."""
        outer = self._always
        live = self._block(node.finalbody, live)
        leaving = set(live) if node.finalbody else set()
        self._always = outer | leaving
        for handler in node.handlers:
            leaving |= self._block(handler.body, live) - {handler.name}
            leaving |= _mentioned(handler.type) if handler.type else set()
        after = self._block(node.orelse, live)
        self._always = outer | leaving
        self.needed[node] = live | after | self._always
        entry = self._block(node.body, after)
        self._always = outer
        return entry | leaving

    def _loop(self, node: ast.For | ast.While, live: set[str]) -> set[str]:
        head = live | ({self._stops[node]} if node in self._stops else set())
        head |= _mentioned(node.test if isinstance(node, ast.While) else node.target)
        targets = bound_names([node.target]) if isinstance(node, ast.For) else set()
        while not (entry := self._block(node.body, head) - targets) <= head:
            head |= entry
        self.needed[node] = head | self._always
        return head | _mentioned(node.iter) if isinstance(node, ast.For) else head
