"""Rewriting a generator function into the two forms that `generators` describes."""

from __future__ import annotations

import ast
import copy
from collections.abc import Sequence
from typing import Any

from treadle.tracing.source.jumps import SCOPES, load, runtime
from treadle.tracing.source.names import own_nodes
from treadle.tracing.source.syntax import PREFIX, Expressions, Statements, define, parameters

_GIVE = f"{PREFIX}give"


class _Pushed(ast.NodeTransformer):
    """Turns `yield x` into `if give(x): return`. One in a `try` or a `with` is left, since that
    would then be around the body of the loop too."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, (*SCOPES, ast.expr, ast.Try, ast.TryStar, ast.With)):
            return node
        match node:
            case ast.Expr(ast.Yield(value)):
                return self._give(value or ast.Constant(None), node)
            case ast.Expr(ast.YieldFrom(items)):
                name = f"{PREFIX}yielded"
                loop = ast.For(
                    ast.Name(name, ast.Store()), items, [self._give(load(name), node)], []
                )
                return ast.fix_missing_locations(ast.copy_location(loop, node))
        return self.generic_visit(node)

    def _give(self, value: ast.expr, at: ast.stmt) -> ast.stmt:
        made = ast.If(ast.Call(load(_GIVE), [value], []), [ast.Return(None)], [])
        return ast.fix_missing_locations(ast.copy_location(made, at))


def generator_body(node: ast.FunctionDef, first: str | None, free: Sequence[str]) -> list[ast.stmt]:
    """A body that returns a `Yielding`. `first` and `free` are as for `Statements`."""
    names = [x.arg for x in ast.walk(node.args) if isinstance(x, ast.arg)]
    pushed: Any = _Pushed().generic_visit(ast.Module(copy.deepcopy(node.body), []))
    forms = [define(f"{PREFIX}pull", parameters(names), Expressions(first).statements(node.body))]
    if not any(isinstance(x, ast.Yield | ast.YieldFrom) for x in own_nodes(pushed.body)):
        forms.append(define(f"{PREFIX}push", parameters([_GIVE, *names]), pushed.body))
        forms[1].body = Statements(first).function(ast.copy_location(forms[1], node), free)
    given = [load(forms[0].name), load(forms[1].name) if forms[1:] else ast.Constant(None)]
    result = ast.Return(ast.Call(runtime("Yielding"), [*given, *map(load, names)], []))
    return [ast.copy_location(x, node) for x in (*forms, result)]
