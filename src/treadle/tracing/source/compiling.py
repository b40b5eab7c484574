"""Finding a function's source, and compiling its rewritten form under the same file and lines."""

from __future__ import annotations
import __future__

import ast
import bisect
import copy
import dis
import functools
import inspect
import itertools
import linecache
import pickle
import re
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, ModuleType
from typing import Any, TypeVar

from treadle.errors import BLOCK
from treadle.tracing.source.jumps import RUNTIME
from treadle.tracing.source.prompt import typed_lines
from treadle.tracing.source.stacks import with_looped_form
from treadle.tracing.source.syntax import PREFIX, Statements, define, parameters
from treadle.tracing.source.yields import generator_body

_NAME = "treadle_converted"
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_INCIDENTAL = {"PUSH_NULL", "EXTENDED_ARG", "NOP", "COPY_FREE_VARS"}

T = TypeVar("T")
_OfCode = Callable[[CodeType, dict[str, Any]], T]


def _once_for_each_code(function: _OfCode[T]) -> _OfCode[T]:
    made: dict[int, tuple[Any, T]] = {}  # By identity: those of different files can be equal.

    def remembered(code: CodeType, module: dict[str, Any]) -> T:
        if (key := id(code)) not in made:
            made[key] = weakref.ref(code, functools.partial(made.pop, key)), function(code, module)
        return made[key][1]

    return remembered


@_once_for_each_code
def _source(code: CodeType, module: dict[str, Any]) -> ast.FunctionDef | None:
    if code.co_flags & _ASYNC:
        return None
    if (found := _definition(code, module)) is None:
        linecache.checkcache(code.co_filename)  # The module may have been edited and reloaded.
    return found or _definition(code, module)


def has_source(code: CodeType, module: dict[str, Any]) -> bool:
    return _source(code, module) is not None


@_once_for_each_code
def converted_code(code: CodeType, module: dict[str, Any]) -> CodeType | None:
    """The rewritten code, with `RUNTIME` as one more free variable. None if there is no source."""
    if (found := _source(code, module)) is None:
        return None
    node: ast.FunctionDef = pickle.loads(pickle.dumps(found))  # Much faster than `deepcopy`.
    is_method = "__class__" in code.co_freevars and code.co_argcount
    first = code.co_varnames[0] if is_method else None
    if code.co_flags & inspect.CO_GENERATOR:
        node.body = generator_body(node, first, code.co_freevars)
    else:
        may_recur = code.co_name in (*_names_in(code), *code.co_freevars)
        looped = with_looped_form(node, code.co_name, first, code.co_freevars) if may_recur else []
        node.body = Statements(first).function(node, code.co_freevars, looped)
    return _renamed(_compile(ast.fix_missing_locations(node), code), code, code.co_qualname)


@functools.lru_cache(maxsize=32)
def _definitions(source: str) -> dict[tuple[str, int], list[ast.FunctionDef]]:
    """A file's functions and lambdas, by name and first line, without decorators or defaults."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return {}
    found: dict[tuple[str, int], list[ast.FunctionDef]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            body: list[ast.stmt] = [ast.copy_location(ast.Return(node.body), node.body)]
            key = "<lambda>", node.lineno
        elif isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(x.lineno for x in node.decorator_list)])
            body, key = node.body, (node.name, first)
        else:
            continue
        arguments = copy.copy(node.args)
        arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
        found.setdefault(key, []).append(ast.copy_location(define(_NAME, arguments, body), node))
    return found


def _excerpts(lines: list[str], code: CodeType) -> Iterator[str]:
    """Texts that may hold a function, at its own lines. The last is the whole file, since parsing a
    long one takes longer than tracing does."""
    if 1 < code.co_firstlineno <= len(lines):
        yield from _lambdas(lines, code) if code.co_name == "<lambda>" else [_def(lines, code)]
    yield "".join(lines)


def _lambdas(lines: list[str], code: CodeType) -> Iterator[str]:
    first = code.co_firstlineno
    last, column = max((line or 0, end or 0) for _, line, _, end in code.co_positions())
    if first <= last <= len(lines):
        own = [line.encode() for line in lines[first - 1 : last]]  # Columns count bytes.
        own[-1] = own[-1][:column]
        for word in re.finditer(rb"\blambda\b", own[0]):
            text = b" " * word.start() + b"".join(own)[word.start() :]
            for brackets in (")", "))"):  # The body may be in a pair of its own.
                yield "\n" * (first - 2) + "(\n" + text.decode(errors="replace") + brackets


def _def(lines: list[str], code: CodeType) -> str:
    first = code.co_firstlineno

    def depth(line: str) -> int:
        return len(line) - len(line.lstrip())

    own = depth(lines[first - 1])
    end = max(first, *(position[1] or 0 for position in code.co_positions()))
    while end < len(lines) and (lines[end].lstrip()[:1] in ("", "#") or depth(lines[end]) > own):
        end += 1
    return "\n" * (first - 2) + ("if 1:\n" if own else "\n") + "".join(lines[first - 1 : end])


def _definition(code: CodeType, module: dict[str, Any]) -> ast.FunctionDef | None:
    """The text that `code` was compiled from. A file that has changed since does not have it."""
    kept, key = linecache.getlines(code.co_filename, module), (code.co_name, code.co_firstlineno)
    texts = (x for lines in ([kept] if kept else typed_lines(code)) for x in _excerpts(lines, code))
    for node in (x for text in texts for x in _definitions(text).get(key, [])):
        if any(name.startswith("@py") for name in _names_in(code)):
            return node  # pytest has rewritten its assertions.
        try:
            # Python calls an attribute of an imported name by other instructions.
            modules = [x for x in _names_in(code) if isinstance(module.get(x), ModuleType)]
            again = _compile(node, code, modules)
        except SyntaxError:
            continue
        if _bytecode(again) == _bytecode(code) or list(_essence(again)) == list(_essence(code)):
            return node
    return None


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(x) for x in code.co_consts if isinstance(x, CodeType))
    return set(code.co_names).union(*inner)


def _bytecode(code: CodeType) -> list[Any]:
    """It is much quicker to compare than `_essence`, and mostly enough."""
    constants = [_bytecode(x) if isinstance(x, CodeType) else repr(x) for x in code.co_consts]
    names = code.co_names, code.co_varnames, code.co_cellvars, code.co_freevars
    return [code.co_code, code.co_argcount + code.co_kwonlyargcount, names, constants]


def _essence(code: CodeType) -> Iterator[Any]:
    """The instructions, but for what depends on the code around the function."""
    yield code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    steps = [step for step in dis.get_instructions(code) if step.opname not in _INCIDENTAL]
    offsets = [step.offset for step in steps]
    for step in steps:
        yield step.opname.replace("LOAD_METHOD", "LOAD_ATTR")
        if isinstance(step.argval, CodeType):
            yield from _essence(step.argval) if step.argval.co_flags & inspect.CO_OPTIMIZED else ()
        elif step.opcode in dis.hasjrel:
            yield bisect.bisect_left(offsets, step.argval)
        else:
            yield step.argval if isinstance(step.argval, frozenset) else repr(step.argval)


def _compile(node: ast.FunctionDef, like: CodeType, imported: Sequence[str] = ()) -> CodeType:
    """Compile a function among the free variables of `like`, and in its class if it has one."""
    inner: Any = node
    path = like.co_qualname.split(".")
    classes = [a for a, b in itertools.pairwise(path) if "<" not in a and b != "<locals>"]
    if classes:  # Private names are mangled with the class's name, less its leading underscores.
        inner = ast.parse(f"class ___{classes[-1]}: pass").body[0]
        inner.body = [node]
    outer = define("outer", parameters([RUNTIME, *like.co_freevars]), [])
    imports = [ast.Import([ast.alias(name)]) for name in imported]
    module = ast.fix_missing_locations(ast.Module([*imports, outer], []))
    outer.body = [inner]
    flags = like.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore"):
        code: CodeType = compile(module, like.co_filename, "exec", flags, dont_inherit=True)
    while code.co_name != _NAME:
        code = [x for x in code.co_consts if isinstance(x, CodeType)][-1]
    return code


def _renamed(code: CodeType, like: CodeType, qualname: str) -> CodeType:
    """`code` and the functions made from its blocks, under the name of the user's function."""

    def rename(x: Any) -> Any:
        if not isinstance(x, CodeType):
            return x
        if x.co_name.startswith(PREFIX) or RUNTIME in x.co_freevars:
            return _renamed(x, like, like.co_qualname + BLOCK)
        return _moved(x, f"{like.co_qualname}.<locals>.")

    constants = tuple(map(rename, code.co_consts))
    return code.replace(co_name=like.co_name, co_qualname=qualname, co_consts=constants)


def _moved(code: CodeType, prefix: str) -> CodeType:
    """An inner function or class of the user's, with the qualified name that it had."""
    name = prefix + code.co_name
    inside = name + (".<locals>." if code.co_flags & inspect.CO_OPTIMIZED else ".")

    def move(x: Any) -> Any:
        return (
            _moved(x, inside) if isinstance(x, CodeType) else name if x == code.co_qualname else x
        )

    return code.replace(co_qualname=name, co_consts=tuple(map(move, code.co_consts)))
