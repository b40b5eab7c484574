"""Rewriting a function's syntax tree so that `runtime` decides what each construct does.

The blocks of `if`, `for` and `while` become inner functions that share the function's variables,
so the tracer can run them any number of times. Inner functions and lambdas are left as they are:
each is converted when it is called. Every new node takes the position of the one that it replaces.
"""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Iterable
from typing import Any

from treadle.tracing.source.jumps import RUNTIME, Lowering, assign, load, runtime
from treadle.tracing.source.names import Liveness, bound_names, own_nodes

PREFIX = "_td_"
# These look at the frame that calls them.
_INTROSPECTIVE = {"super", "locals", "globals", "vars", "eval", "exec", "dir"}
_OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv",
    ast.Mod: "mod", ast.Pow: "pow", ast.MatMult: "matmul", ast.BitAnd: "and", ast.BitOr: "or",
    ast.BitXor: "xor", ast.LShift: "lshift", ast.RShift: "rshift",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
    ast.Is: "is", ast.IsNot: "is not", ast.In: "in", ast.NotIn: "not in",
}  # fmt: skip


def parameters(names: Iterable[str] = ()) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def define(name: str, arguments: ast.arguments, body: list[ast.stmt]) -> ast.FunctionDef:
    node: Any = ast.parse("def f(): pass").body[0]  # The fields differ between versions of Python.
    node.name, node.args, node.body = name, arguments, body
    return node  # type: ignore[no-any-return]


def _call(name: str, at: ast.AST, *args: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(runtime(name), list(args), []), at)


def _lazily(node: ast.expr) -> ast.expr:
    """A rewritten expression of which one part is wanted: a container need not be read whole."""
    match node:
        case ast.Call(ast.Attribute(ast.Name(owner), "resolved"), [inner]) if owner == RUNTIME:
            return inner
    return node


def _loaded(node: ast.Attribute | ast.Subscript) -> ast.expr:
    return _call("resolved", node, node) if isinstance(node.ctx, ast.Load) else node


def _later(body: ast.expr, *names: str) -> ast.expr:
    return ast.Lambda(parameters(names), body)


def _can_wait(nodes: Iterable[ast.AST]) -> bool:
    """Whether these expressions mean the same inside a lambda."""
    tied = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)
    return not any(isinstance(node, tied) for node in own_nodes(nodes))


def _makes_closures(node: ast.ListComp | ast.GeneratorExp) -> bool:
    """Whether something made in a comprehension may read its variables after a later trip."""
    inner = [part for part in ast.walk(node) if part is not node]
    return any(isinstance(part, ast.Lambda | ast.GeneratorExp) for part in inner)


def _operator(op: ast.AST) -> ast.expr:
    return ast.Constant(_OPERATORS[type(op)])


class Unchecked(ast.Name):
    """A variable's value as it is held, bound or not."""


class Expressions(ast.NodeTransformer):
    """Rewrites expressions and simple statements. That is all that a pulled generator gets."""

    def __init__(self, first_parameter: str | None) -> None:
        self.first_parameter = first_parameter
        self.unsure: set[str] = set()  # The variables that may be unbound at run time.

    def _unchanged(self, node: ast.AST) -> ast.AST:
        return node

    visit_Lambda = visit_ClassDef = visit_FunctionDef = _unchanged
    visit_AsyncFunctionDef = _unchanged

    def statements(self, block: list[ast.stmt]) -> list[ast.stmt]:
        holder = ast.Module(block, [])
        self.generic_visit(holder)
        return holder.body

    def expression(self, node: ast.expr) -> ast.expr:
        rewritten: ast.expr = self.visit(node)
        return rewritten

    def test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and _can_wait(node.values[1:]):
            return self._logic(node, [self.test(value) for value in node.values])
        return _call("truth", node, self.expression(node))

    def _logic(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        result = values[-1]
        for value in reversed(values[:-1]):
            name = "and_" if isinstance(node.op, ast.And) else "or_"
            result = _call(name, node, value, _later(result))
        return result

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if not isinstance(node.ctx, ast.Load) or node.id.startswith(PREFIX):
            return node
        if node.id in self.unsure:
            return _call("resolved", node, _call("bound", node, node, ast.Constant(node.id)))
        return _call("resolved", node, node)

    def visit_Unchecked(self, node: Unchecked) -> ast.expr:
        return load(node.id)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if not _can_wait(node.values[1:]):
            return self.generic_visit(node)
        return self._logic(node, [self.expression(value) for value in node.values])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return _call("not_", node, self.test(node.operand))
        if isinstance(node.operand, ast.Constant):
            return node
        return _call("new", node, self.generic_visit(node))  # type: ignore[arg-type]

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        left, right = self.expression(node.left), self.expression(node.right)
        return _call("binary", node, _operator(node.op), left, right)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not _can_wait([node.body, node.orelse]):
            return self.generic_visit(node)
        arms = (_later(self.expression(arm)) for arm in (node.body, node.orelse))
        return _call("if_", node, self.test(node.test), *arms)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if not _can_wait(node.comparators[1:]):
            return self.generic_visit(node)
        first, second, *rest = map(self.expression, [node.left, *node.comparators])
        if isinstance(node.ops[0], ast.In | ast.NotIn) and not rest:
            second = _lazily(second)
        links = [x for op, y in zip(node.ops[1:], rest) for x in (_operator(op), _later(y))]
        return _call("compare", node, first, _operator(node.ops[0]), second, *links)

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        node.value = _call("items", node, _lazily(node.value))
        return _loaded(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        if isinstance(node.value, ast.Name) and node.value.id == RUNTIME:
            return node
        self.generic_visit(node)
        wrapper = "attributes" if isinstance(node.ctx, ast.Load) else "Fields"
        node.value = _call(wrapper, node, _lazily(node.value))
        return _loaded(node)

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        value = node.value
        node.value = (
            self.visit_Call(value, True) if isinstance(value, ast.Call) else self.visit(value)
        )
        return node

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> list[ast.stmt]:
        names = sorted(bound_names([node]))
        return [node, *(assign([x], _call("resolved", node, load(x)), node) for x in names)]

    visit_ImportFrom = visit_Import

    def visit_withitem(self, node: ast.withitem) -> ast.withitem:
        self.generic_visit(node)
        node.context_expr = _call("entering", node.context_expr, node.context_expr)
        return node

    def visit_Call(self, node: ast.Call, discarded: bool = False) -> Any:
        name = getattr(node.func, "id", None) or getattr(node.func, "attr", "")
        looks_at_frame = name in _INTROSPECTIVE and not (name in ("dir", "vars") and node.args)
        if isinstance(node.func, ast.Name) and (looks_at_frame or name.startswith(PREFIX)):
            if name == "super" and not node.args and self.first_parameter:
                node.args = [load("__class__"), load(self.first_parameter)]
            if name in ("locals", "vars") and not node.args:
                return _call("own_locals", node, node)
            if name == "globals":
                return _call("own_globals", node, node)
            if name == "exec" and list(map(ast.unparse, node.args[1:])) == ["globals()"]:
                return _call("refuse_exec", node)
            if name in ("eval", "exec"):  # These take only a real dict.
                is_kept = [ast.unparse(x) == "globals()" for x in node.args]
                node.args = [x if k else self.expression(x) for x, k in zip(node.args, is_kept)]
                return node
            return self.generic_visit(node)
        for k, argument in enumerate(node.args):
            if isinstance(argument, ast.GeneratorExp):
                node.args[k] = self.visit_GeneratorExp(argument, is_argument=name == "next")
            elif isinstance(argument, ast.Starred) and name != "zip":
                argument.value = _call("spread", argument, self.expression(argument.value))
            else:
                node.args[k] = self.expression(argument)
        for keyword in node.keywords:
            keyword.value = self.expression(keyword.value)
        if name == "len" and isinstance(node.func, ast.Name):
            node.args = list(map(_lazily, node.args))
        node.func = _call(
            "callee", node, self.expression(node.func), *[ast.Constant(True)] * discarded
        )
        return node

    def _generator(
        self, node: ast.ListComp | ast.GeneratorExp, is_argument: bool = False
    ) -> ast.expr | None:
        """A comprehension as a `Clause`: each `for` clause is a function of one item."""
        if not _can_wait([node]) or any(clause.is_async for clause in node.generators):
            return None
        shares = _makes_closures(node)
        result = self.expression(node.elt)
        for clause in reversed(node.generators):
            tests = [_later(self.test(test)) for test in clause.ifs]
            pair = ast.Tuple([_later(result), *tests], ast.Load())
            item = _unpacked(load(f"{PREFIX}item"), clause.target)
            once = ast.comprehension(clause.target, ast.Tuple([item], ast.Load()), [], 0)
            if shares:
                names = [x.id for x in ast.walk(clause.target) if isinstance(x, ast.Name)]
                targets = _later(ast.Tuple(list(map(load, names)), ast.Load()))
                once.ifs.append(ast.Call(load(f"{PREFIX}cells"), [targets], []))
            step = _later(ast.ListComp(pair, [once]), f"{PREFIX}item")
            innermost = ast.Constant(clause is node.generators[-1])
            result = _call("Clause", node, self.expression(clause.iter), step, innermost)
            if clause is node.generators[0]:
                result.args.append(ast.Constant(is_argument))  # type: ignore[attr-defined]
        if shares:
            return ast.Call(_later(result, f"{PREFIX}cells"), [_call("SharedCells", node)], [])
        return result

    def visit_GeneratorExp(self, node: ast.GeneratorExp, is_argument: bool = False) -> Any:
        return self._generator(node, is_argument) or self.generic_visit(node)

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        if generator := self._generator(node):
            return _call("made", node, _call("collect", node, generator))
        self.generic_visit(node)
        return _call("made", node, node)

    def visit_DictComp(self, node: ast.DictComp | ast.SetComp) -> ast.AST:
        if isinstance(node, ast.SetComp):
            name, item = "set_", node.elt
        else:
            name, item = "dict_", ast.Tuple([node.key, node.value], ast.Load())
        items = ast.copy_location(ast.GeneratorExp(item, node.generators), node)
        generator = self._generator(items)
        return _call(name, node, generator) if generator else self.generic_visit(node)

    def visit_SetComp(self, node: ast.SetComp) -> ast.AST:
        return self.visit_DictComp(node)

    def visit_List(self, node: ast.List) -> ast.AST:
        self.generic_visit(node)
        return _call("made", node, node) if isinstance(node.ctx, ast.Load) else node

    def visit_Dict(self, node: ast.Dict) -> ast.expr:
        self.generic_visit(node)
        if None in node.keys or all(isinstance(key, ast.Constant) for key in node.keys):
            return _call("made", node, node)
        pairs = [ast.Tuple([key, x], ast.Load()) for key, x in zip(node.keys, node.values) if key]
        return _call("dict_", node, ast.Tuple(list(pairs), ast.Load()))

    def visit_Set(self, node: ast.Set) -> ast.expr:
        self.generic_visit(node)
        if all(isinstance(x, ast.Constant) for x in node.elts):
            return _call("made", node, node)
        return _call("set_", node, ast.Tuple(node.elts, ast.Load()))

    def visit_comprehension(self, node: ast.comprehension | ast.For) -> Any:
        """A loop that Python runs itself."""
        self.generic_visit(node)
        node.iter = _call("spread", node.iter, node.iter)
        return node

    def visit_For(self, node: ast.For) -> Any:
        return self.visit_comprehension(node)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        parts: list[ast.expr] = []
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                spec = self.expression(part.format_spec or ast.Constant(""))
                fields = [self.expression(part.value), ast.Constant(part.conversion), spec]
                part = ast.Tuple(fields, ast.Load())
            parts.append(part)
        return _call("f_string", node, *parts)

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        self.generic_visit(node)
        if not isinstance(node.value, ast.Tuple):
            node.value = _unpacked(node.value, node.targets[0])
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        if node.value is None:
            return ast.copy_location(ast.Pass(), node)
        return self.visit_Assign(ast.copy_location(ast.Assign([node.target], node.value), node))

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        target, value, op = node.target, self.expression(node.value), _operator(node.op)
        if isinstance(target, ast.Name):
            old = self.expression(ast.copy_location(load(target.id), node))
            return assign([target.id], _call("in_place", node, op, old, value), node)
        proxy = "Updated" if isinstance(target, ast.Subscript) else "Fields"
        self.generic_visit(target)
        target.value, node.value = _call(proxy, node, _lazily(target.value)), value
        return node

    def visit_Match(self, node: ast.Match) -> list[ast.stmt]:
        """One that `jumps` could not turn into `if`s. A pattern may hold names, but no calls."""
        patterns = [case.pattern for case in node.cases]
        for case in node.cases:
            case.pattern = ast.MatchAs()
        self.generic_visit(node)
        node.subject = _call("subject", node.subject, node.subject)
        classes = []
        for case, pattern in zip(node.cases, patterns):
            case.pattern = pattern
            for part in ast.walk(pattern):
                if isinstance(part, ast.MatchClass):
                    name = f"{PREFIX}class{part.lineno}_{part.col_offset}"
                    classes.append(assign([name], _call("pattern_class", part, part.cls), part))
                    part.cls = load(name)
        return [*classes, node]

    def visit_Raise(self, node: ast.Raise) -> ast.stmt:
        self.generic_visit(node)
        node.exc = node.exc and _call("raised", node, node.exc)
        node.cause = node.cause and _call("cause", node, node.cause)
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        if not __debug__:
            return ast.copy_location(ast.Pass(), node)
        message = [_later(self.expression(node.msg))] if node.msg and _can_wait([node.msg]) else []
        check = _call("assert_", node, self.test(node.test), *message)
        return ast.copy_location(ast.Expr(check), node)

    def visit_Try(self, node: ast.Try) -> Any:
        self.generic_visit(node)
        if not node.handlers:
            return node
        # The refusal is raised from outside the statement, where its handlers cannot catch it.
        name = f"{PREFIX}try{node.lineno}"
        node.body = [ast.copy_location(ast.With([ast.withitem(load(name))], node.body), node)]
        watch = ast.withitem(_call("trying", node), ast.Name(name, ast.Store()))
        return ast.copy_location(ast.With([watch], [node]), node)


def _unpacked(value: ast.expr, target: ast.expr) -> ast.expr:
    if not isinstance(target, ast.Tuple | ast.List):
        return value
    starred = any(isinstance(part, ast.Starred) for part in target.elts)
    return _call("spread", target, value, ast.Constant(None if starred else len(target.elts)))


class Statements(Expressions):
    """Rewrites compound statements too."""

    def function(
        self, node: ast.FunctionDef, free: Iterable[str], before: Iterable[ast.stmt] = ()
    ) -> list[ast.stmt]:
        """The new body of a function that has these free variables, after what goes `before`."""
        declarations = [n for n in own_nodes(node.body) if isinstance(n, ast.Global | ast.Nonlocal)]
        self._globals = {x for n in declarations if isinstance(n, ast.Global) for x in n.names}
        given = {n.arg for n in ast.walk(node.args) if isinstance(n, ast.arg)} | set(free)
        lowering = Lowering()
        body = lowering.function(node.body)
        self._variables = (bound_names(body) | given) - self._globals
        self._stops, self._native, self._numbers = (
            lowering.stops,
            lowering.native,
            itertools.count(),
        )
        reads_all = any(isinstance(n, ast.Name) and n.id == "locals" for n in own_nodes(body))
        self._needed = Liveness(
            body, self._stops, set(self._variables if reads_all else free)
        ).needed
        unset = self._variables - given if self._needed else set()
        self.unsure = {name for name in unset | set(free) if not name.startswith(PREFIX)}
        start = [assign(sorted(unset), runtime("UNBOUND"), node)] if unset else []
        return [*map(copy.copy, declarations), *before, *start, *self.statements(body)]

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> ast.stmt:
        return ast.copy_location(ast.Pass(), node)

    visit_Nonlocal = visit_Global

    def _part(self, at: ast.stmt, block: list[ast.stmt], *names: str) -> ast.FunctionDef:
        """A block as a function that binds the variables of the function around it."""
        bound = bound_names(block)
        shared, outer = sorted(bound & self._variables), sorted(bound & self._globals)
        body: list[ast.stmt] = [ast.Nonlocal(shared)] if shared else []
        body += [ast.Global(outer)] if outer else []
        body += self.statements(block) or [ast.Pass()]
        part = define(f"{PREFIX}{next(self._numbers)}", parameters(names), body)
        return ast.copy_location(part, at)

    def _compound(
        self, node: ast.stmt, name: str, head: list[ast.expr], parts: list[ast.FunctionDef]
    ) -> list[ast.stmt]:
        # The tracer finds the variables that are still needed in this function's closure.
        needed = [load(x) for x in sorted(self._needed[node] & self._variables)]
        scope = _later(ast.Tuple(needed, ast.Load()))
        stop = [_later(load(self._stops[node]))] if node in self._stops else []
        call = _call(name, node, *head, *(load(part.name) for part in parts), scope, *stop)
        call.end_lineno, call.end_col_offset = call.lineno, call.col_offset + 2
        return [*parts, ast.copy_location(ast.Expr(call), call)]

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        parts = [self._part(node, node.body), self._part(node, node.orelse)]
        return self._compound(node, "if_", [self.test(node.test)], parts)

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        item = f"{PREFIX}item"
        bind = ast.copy_location(ast.Assign([node.target], load(item)), node.target)
        body = self._part(node, [bind, *node.body], item)
        return self._compound(node, "for_", [self.expression(node.iter)], [body])

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        test = self._part(node, [ast.copy_location(_Test(node.test), node.test)])
        return self._compound(node, "while_", [], [test, self._part(node, node.body)])

    def visit_Try(self, node: ast.Try) -> Any:
        if node in self._native:
            return super().visit_Try(node)
        if node.finalbody:
            body, final = node.body, node.finalbody
            if node.handlers:
                body = [ast.copy_location(ast.Try(body, node.handlers, node.orelse, []), node)]
                self._needed[body[0]] = self._needed[node]
            parts = [self._part(node, body), self._part(node, final)]
            return self._compound(node, "finally_", [], parts)
        error, named = f"{PREFIX}error", list[ast.expr]()
        parts = [self._part(node, node.body), self._part(node, node.orelse)]
        for handler in node.handlers:
            classes = self.expression(handler.type) if handler.type else runtime("EVERY_ERROR")
            named.append(ast.copy_location(_later(classes), handler))
            block = handler.body
            if handler.name:
                bind, unbind = (
                    assign([handler.name], x, handler) for x in (load(error), runtime("UNBOUND"))
                )
                block = [bind, *block, unbind]
            parts.append(self._part(node, block, error))
        return self._compound(node, "try_", [ast.Tuple(named, ast.Load())], parts)

    def visit_Raise(self, node: ast.Raise) -> ast.stmt:
        if node.exc is not None:
            return super().visit_Raise(node)
        node.exc = _call("raised", node, _call("handled", node))
        return node

    def visit__Test(self, node: _Test) -> ast.stmt:
        return ast.copy_location(ast.Return(self.test(node.value)), node)


class _Test(ast.Expr):
    """The test of a `while`, as the only statement of a function that returns its truth."""
