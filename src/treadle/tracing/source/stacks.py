"""Rewriting a function that calls itself as one loop, with lists for its stack.

The body is cut into *states* at each such call, and a trip runs one state. A call pushes the
variables that are still needed and the state to go on in; a `return` pops that state.
`recursion` says when this form is used.
"""

from __future__ import annotations

import ast
import copy
import itertools
from collections.abc import Sequence
from typing import Any

from treadle.tracing.source.jumps import LOOPS, SCOPES, load, runtime
from treadle.tracing.source.names import Liveness, bound_names, own_nodes
from treadle.tracing.source.syntax import PREFIX, Statements, Unchecked, define, parameters

DEEPEST = 2**22  # Endless recursion must fail before the memory does.
_STATE, _STATES, _RESULT, _LEAVING = "<state>", "<states>", "<result>", "<leaving>"
_STRICT = (ast.BinOp, ast.UnaryOp, ast.Tuple, ast.List, ast.Subscript, ast.Attribute, ast.Call)
_TAKE_ALL = ("sum", "max", "min", "list", "tuple", "sorted")


class _Unsupported(Exception):
    """A recursive call is where the body cannot be cut."""


def _code(text: str, at: ast.AST, **parts: Any) -> list[ast.stmt]:
    """Statements in which each name among `parts` is replaced by a variable or an expression."""

    class Filling(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> Any:
            part = parts.get(node.id, node.id)
            return ast.copy_location(ast.Name(part, node.ctx), at) if type(part) is str else part

    tree = ast.parse(text)
    for node in ast.walk(tree):
        ast.copy_location(node, at)
    return Filling().visit(tree).body  # type: ignore[no-any-return]


class _Live(Liveness):
    """The variables that each state needs."""

    def __init__(self, states: list[list[ast.stmt]], targets: dict[ast.stmt, int]) -> None:
        self._targets = targets
        self.at: list[set[str]] = [set() for _ in states]
        self._heads: list[set[str]] = []
        super().__init__([], {}, set())
        while (found := [self._block(body, set()) for body in states]) != self.at:
            self.at = found

    def _statement(self, node: ast.stmt, live: set[str]) -> set[str]:
        if isinstance(node, ast.Continue) and not self._heads:
            return self.at[self._targets[node]] if node in self._targets else set()
        if isinstance(node, ast.Break | ast.Continue):
            return live | self._heads[-1]
        if not isinstance(node, LOOPS):
            return super()._statement(node, live)
        self._heads.append(live | {x.id for x in ast.walk(node) if isinstance(x, ast.Name)})
        live = self._block(node.orelse, live) | live
        found = super()._statement(node, live)
        self._heads.pop()
        return found


class _Machine:
    def __init__(self, node: ast.FunctionDef, name: str) -> None:
        args = node.args
        self.name, self.positional = name, [x.arg for x in (*args.posonlyargs, *args.args)]
        self.names = self.positional + [x.arg for x in args.kwonlyargs]
        self.calls = [x for x in ast.walk(node) if self._is_call(x)]
        declared = (x for x in own_nodes(node.body) if isinstance(x, ast.Global | ast.Nonlocal))
        self.outer = {name for x in declared for name in x.names}
        self.assigned = bound_names(node.body) - self.outer
        self.states: list[list[ast.stmt]] = [[]]
        self.here, self.numbers = self.states[0], itertools.count()
        self.loops: list[tuple[int, int]] = []  # Where `continue` and `break` go.
        self.sites: list[tuple[list[ast.stmt], int, int, ast.AST]] = []
        self.targets: dict[ast.stmt, int] = {}  # Of the jumps, but for calls and returns.
        self.varying: set[str] = self.assigned & set(self.names)

    def _is_call(self, x: ast.AST) -> bool:
        match x:
            case ast.Call(ast.Name(name)):
                return name == self.name
            case ast.Call(ast.Attribute(ast.Name(owner), name)):
                return name == self.name and [owner] == self.positional[:1]
        return False

    def has_call(self, *nodes: ast.AST) -> bool:
        return any(self._is_call(x) for node in nodes for x in ast.walk(node))

    def new_state(self) -> int:
        self.states.append([])
        return len(self.states) - 1

    def goto(self, target: int, at: ast.AST, enters: bool = False) -> list[ast.stmt]:
        jump = ast.copy_location(ast.Continue(), at)
        self.targets |= {} if enters else {jump: target}
        return [*_code(f"S = {target}", at, S=_STATE), jump]

    def go_on_in(self, state: int, at: ast.AST) -> None:
        self.here += self.goto(state, at)
        self.here = self.states[state]

    def kept(self, value: ast.expr, name: str | None = None) -> ast.expr:
        """Compute a value now, into a new variable."""
        name = name or f"<value {next(self.numbers)}>"
        self.assigned.add(name)
        self.here += _code("X = V", value, X=name, V=value)
        return ast.copy_location(load(name), value)

    def block(self, body: Sequence[ast.stmt]) -> None:
        for statement in body:
            if self.has_call(statement):
                self.cut(statement)
            else:
                self.here += self.whole(statement)

    def whole(self, node: ast.stmt, depth: int = 0) -> list[ast.stmt]:
        """A statement with no such call, inside so many loops that have none."""
        leave = ast.copy_location(ast.Break() if depth else ast.Continue(), node)
        if isinstance(node, ast.Return):
            text = "R = V; S = T.pop() if T else -1; L = True"
            value = node.value or ast.Constant(None)
            return [*_code(text, node, R=_RESULT, V=value, S=_STATE, T=_STATES, L=_LEAVING), leave]
        if isinstance(node, ast.Continue | ast.Break) and not depth:
            return self.goto(self.loops[-1][isinstance(node, ast.Break)], node)
        if isinstance(node, SCOPES):
            return [node]
        returns = any(isinstance(x, ast.Return) for x in own_nodes([node]))
        for part in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
            for field in ("body", "orelse", "finalbody"):
                inner = depth + (isinstance(node, LOOPS) and field == "body")
                if block := getattr(part, field, None):
                    block[:] = [y for x in block for y in self.whole(x, inner)]
        if isinstance(node, LOOPS) and returns:
            return [node, ast.copy_location(ast.If(load(_LEAVING), [leave], []), node)]
        return [node]

    def cut(self, node: ast.stmt) -> None:
        match node:
            case ast.Return() | ast.Expr() | ast.Assign() | ast.AnnAssign() if node.value:
                node.value = self.value(node.value)
                if self.has_call(node):
                    raise _Unsupported
                self.here += self.whole(node)
            case ast.AugAssign(target, op, value):
                if any(isinstance(x, ast.Call) for x in ast.walk(target)):
                    raise _Unsupported
                old: Any = copy.copy(target)
                old.ctx = ast.Load()
                old = self.kept(old)
                step = ast.AugAssign(ast.Name(old.id, ast.Store()), op, self.value(value))
                self.here += [ast.copy_location(x, node) for x in (step, ast.Assign([target], old))]
            case ast.If(test, body, orelse):
                self.either(self.value(test), lambda: self.block(body), lambda: self.block(orelse))
            case ast.While(test, body, orelse):
                self.loop(node, lambda: self.value(test), body, orelse)
            case ast.For():
                self.walk(node)
            case _:
                raise _Unsupported

    def either(self, test: ast.expr, then: Any, otherwise: Any) -> None:
        branch, after = ast.copy_location(ast.If(test, [], []), test), self.new_state()
        self.here.append(branch)
        for self.here, arm in ((branch.body, then), (branch.orelse, otherwise)):
            arm()
            self.here += self.goto(after, test)
        self.here = self.states[after]

    def loop(self, at: ast.stmt, test: Any, body: list[ast.stmt], orelse: list[ast.stmt]) -> None:
        head, after = self.new_state(), self.new_state()
        self.go_on_in(head, at)
        branch = ast.copy_location(ast.If(test(), [], []), at)
        self.here.append(branch)
        self.here = branch.body
        self.loops.append((head, after))
        self.block(body)
        self.loops.pop()
        self.here += self.goto(head, at)
        self.here = branch.orelse
        self.block(orelse)
        self.go_on_in(after, at)

    def walk(self, node: ast.For) -> None:
        """A `for`, by index. A `range` is kept as its numbers, and an iterator as a list."""
        items, parts = self.value(node.iter), dict[str, Any](X=node.target)

        def keep(name: str, text: str) -> None:
            value: Any = _code(text, node, **parts)[0]
            parts[name] = self.kept(value.value).id  # type: ignore[attr-defined]

        parts["V"] = items
        keep("K", "0")
        match items:
            case ast.Call(ast.Name("range")):
                for name, text in {"R": "V", "A": "R.start", "D": "R.step", "N": "len(R)"}.items():
                    keep(name, text)
                test, item = "K < N", "A + K * D"
            case _:
                if isinstance(items, ast.Name) and items.id not in self.assigned:
                    parts["R"] = items.id
                else:
                    keep("R", "list(V)" if isinstance(items, ast.Call) else "V")
                test, item = "K < len(R)", "R[K]"
        body = _code(f"X = {item}; K += 1", node, **parts) + node.body
        more: Any = _code(test, node, **parts)[0]
        self.loop(node, lambda: more.value, body, node.orelse)

    def value(self, node: ast.expr) -> ast.expr:
        """An expression with no such call, once the statements that make its calls have run."""
        if not self.has_call(node):
            return node
        name = f"<value {next(self.numbers)}>"
        result = ast.copy_location(load(name), node)
        match node:
            case ast.IfExp(test, yes, no):
                arms = (lambda arm=arm: self.kept(self.value(arm), name) for arm in (yes, no))
                self.either(self.value(test), *arms)
            case ast.BoolOp(op, [first, *others]):
                rest = ast.copy_location(ast.BoolOp(op, others), node) if others[1:] else others[0]
                ways = [lambda: self.kept(self.value(rest), name), lambda: None]
                test = self.kept(self.value(first), name)
                self.either(test, *(ways if isinstance(op, ast.And) else ways[::-1]))
            case ast.ListComp():
                self.gather(node, name, "[]", "X.append(V)")
            case ast.Call(ast.Name("sum"), [ast.GeneratorExp() as items], []):
                self.gather(items, name, "0", "X = X + V")
            case ast.Call(ast.Name(taker), [ast.GeneratorExp() as items]) if taker in _TAKE_ALL:
                self.gather(items, name, "[]", "X.append(V)")
                node.args = [result]
                return self.value(node)
            case _:
                self.operands(node)
                if not isinstance(node, ast.Call) or not self._is_call(node):
                    return node
                self.call(node, name)
        return result

    def gather(
        self, node: ast.ListComp | ast.GeneratorExp, name: str, first: str, add: str
    ) -> None:
        """A comprehension as loops, with new names for its variables."""
        own = bound_names(clause.target for clause in node.generators)
        outermost = set(ast.walk(node.generators[0].iter))
        for x in ast.walk(node):
            if isinstance(x, ast.Name) and x.id in own and x not in outermost:
                x.id = f"{x.id} of {name}"
                self.assigned.add(x.id)
        body = _code(add, node, X=name, V=node.elt)
        for clause in reversed(node.generators):
            for test in reversed(clause.ifs):
                body = [ast.copy_location(ast.If(test, body, []), node)]
            body = [ast.copy_location(ast.For(clause.target, clause.iter, body, []), node)]
        self.assigned.add(name)
        self.block([*_code(f"X = {first}", node, X=name), *body])

    def operands(self, node: ast.expr) -> None:
        """Make the calls in an expression's operands. What comes before one is computed first."""
        if not (isinstance(node, _STRICT) or (isinstance(node, ast.Compare) and not node.ops[1:])):
            raise _Unsupported
        holders = [node, *getattr(node, "keywords", ())]
        parts = [x for at in holders for x in ast.iter_child_nodes(at) if isinstance(x, ast.expr)]
        new = {}
        for k, part in enumerate(parts):
            new[part] = self.value(part)
            fixed = isinstance(part, ast.Name) and part.id not in self.outer
            is_method = isinstance(part, ast.Attribute) and part is getattr(node, "func", None)
            if self.has_call(*parts[k + 1 :]) and not (fixed or is_method):
                if isinstance(part, ast.Starred | ast.Slice):
                    raise _Unsupported
                new[part] = self.kept(new[part])

        def swapped(x: Any) -> Any:
            return list(map(swapped, x)) if type(x) is list else new.get(x, x)

        for at in holders:
            for field, x in ast.iter_fields(at):
                setattr(at, field, swapped(x))

    def call(self, node: ast.Call, result: str) -> None:
        args = [node.func.value] if isinstance(node.func, ast.Attribute) else []
        given = dict(zip(self.positional, args := args + node.args))
        given |= {x.arg or "": x.value for x in node.keywords}
        is_plain = len(given) == len(args) + len(node.keywords) and given.keys() <= {*self.names}
        if not is_plain or any(isinstance(x, ast.Starred) for x in args):
            raise _Unsupported
        for name in self.names:
            default = [copy.deepcopy(node.func), ast.Constant(name)]
            given.setdefault(name, ast.Call(runtime("default_of"), default, []))
        changed = {
            name: self.kept(ast.copy_location(x, node))
            for name, x in given.items()
            if name in self.assigned or getattr(x, "id", None) != name
        }
        self.varying |= changed.keys()
        after = self.new_state()
        self.sites.append((self.here, len(self.here), after, node))
        text = f"T.append({after})\nif len(T) > {DEEPEST}: raise RecursionError(M)"
        self.here += _code(
            text, node, T=_STATES, M=ast.Constant("maximum recursion depth exceeded")
        )
        for name, x in changed.items():
            self.here += _code("X = V", node, X=name, V=x)
        self.here += self.goto(0, node, enters=True)
        self.here = self.states[after]
        self.kept(ast.copy_location(load(_RESULT), node), result)

    def statements(self, node: ast.FunctionDef) -> list[ast.stmt]:
        self.block([*node.body, ast.copy_location(ast.Return(None), node.body[-1])])
        start = _code("S = 0; T = []", node, S=_STATE, T=_STATES)
        # A state needs what is saved at the calls that it makes, so those are added as found.
        saved: dict[int, set[str]] = {after: set() for _, _, after, _ in self.sites}
        marks = {after: ast.Tuple([], ast.Load()) for after in saved}
        for block, place, after, at in reversed(self.sites):
            block.insert(place, ast.copy_location(ast.Expr(marks[after]), at))
        while True:
            live = _Live(self.states, self.targets).at
            found = {after: live[after] & (self.assigned | self.varying) for after in saved}
            if found == saved:
                break
            saved = found
            for after, names in saved.items():
                marks[after].elts = list(map(load, names))
        for block, _, after, at in self.sites:
            (place,) = (k for k, x in enumerate(block) if getattr(x, "value", 0) is marks[after])
            del block[place]
            for name in sorted(saved[after]):
                stack = f"<{name} in the calls at line {at.lineno}, {after}>"  # type: ignore[attr-defined]
                start += _code("T = []", at, T=stack)
                block[place:place] = _code(
                    "T.append(V)", at, T=stack, V=Unchecked(name, ast.Load())
                )
                self.states[after][:0] = _code("X = T.pop()", at, X=name, T=stack)
        chain = self.states[-1]
        for k, body in reversed(list(enumerate(self.states[:-1]))):
            test: Any = _code(f"S == {k}", node, S=_STATE)[0]
            chain = [ast.copy_location(ast.If(test.value, body, chain), node)]
        loop: Any = _code("while S >= 0: L = False", node, S=_STATE, L=_LEAVING)[0]
        loop.body += chain
        return [*start, loop, *_code("return R", node, R=_RESULT)]


def with_looped_form(node: ast.FunctionDef, name: str, first: Any, free: Any) -> list[ast.stmt]:
    """What goes before the converted body of a function: nothing, unless it calls itself."""
    machine = _Machine(node, name)
    if not machine.calls or node.args.vararg or node.args.kwarg or name in machine.assigned:
        return []
    callee = Statements(first).expression(copy.deepcopy(machine.calls[0].func))  # type: ignore[attr-defined]
    try:
        body = (machine := _Machine(node := copy.deepcopy(node), name)).statements(node)
    except _Unsupported:
        return []
    looped = ast.copy_location(define(f"{PREFIX}looped", parameters(machine.names), body), node)
    looped.body = Statements(first).function(ast.fix_missing_locations(looped), free)
    varying = ast.Tuple(list(map(load, sorted(machine.varying))), ast.Load())
    test = ast.Call(runtime("is_looped"), [ast.Lambda(parameters(), callee), varying], [])
    call = ast.Return(ast.Call(load(looped.name), list(map(load, machine.names)), []))
    return [ast.copy_location(ast.If(test, [looped, call], []), node)]
