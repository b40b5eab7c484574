"""A call's checks and allocations as machine code, for a program that takes less time than they do.

An entry either makes the whole call or does nothing, and leaves the call to Python. It also does
that when the program fails, so the program may have no effect but writes that can be taken back,
or that come after its last check.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy._core.multiarray import _ARRAY_API

from treadle.backends.cpu.host import outputs, support, threads
from treadle.backends.cpu.host.linker import Library
from treadle.backends.cpu.host.native import Loaded
from treadle.backends.cpu.host.pool import C_INT, WORD, WORDS
from treadle.backends.cpu.host.support import HEADER, words_at
from treadle.backends.cpu.host.workspace import python_function, runtime
from treadle.backends.llvm import codegen, state
from treadle.backends.llvm.module import Module
from treadle.backends.llvm.target import host
from treadle.graph import sizes
from treadle.graph.dtypes import BOOL, INT32, INT64, UINT8
from treadle.graph.ir import Block, Value
from treadle.graph.sizes import Size
from treadle.loops import code, scalar
from treadle.loops.code import Operand, Reg
from treadle.lower.abi import is_number

# These are all part of NumPy's binary interface: the words of an array after its header, two flags,
# and the positions of `PyArray_NewFromDescr` and `PyArray_Return` in its table of functions.
_DATA, _RANK, _SHAPE, _DTYPE, _FLAGS = (HEADER + k for k in (0, 1, 2, 5, 6))
_C_CONTIGUOUS, _WRITEABLE = 1, 0x400
_NEW_ARRAY, _AS_SCALAR = 94, 76

_ITEMS = tuple.__basicsize__ // 8
_MOST_WRITTEN = 1 << 15  # Bytes, which are kept on the stack.


class Input(NamedTuple):
    leaf: int
    cls: type  # An ndarray, a NumPy scalar, an int or a float.
    value: Value
    equals: Size | None
    is_written: bool  # In place, as one of the graph's last results.


class Signature(NamedTuple):
    """The calls that a program takes. Sizes are expressions in the graph's inputs."""

    classes: Sequence[type]  # Of the arguments.
    gather: Callable[[Any, Any, None], Any] | None  # From them to a tuple of all the leaves.
    graph: Block
    axes: Sequence[tuple[int, int]]  # For each of its first inputs: which of `inputs`, and where.
    inputs: Sequence[Input]
    guards: Sequence[tuple[Size, str]]  # Each stands in that relation to zero.
    finish: Callable[..., Any] | None  # Takes the leaves, then the results. None returns the first.
    is_exposed: bool  # Whether a check may fail after a write.


def native_entry(signature: Signature, loaded: Loaded, mismatch: object) -> Callable[..., Any]:
    """`entry(function, arguments)`, which gives the call's result, or else `mismatch`."""
    with code.function("enter", WORDS, WORDS, WORD) as (function, (_, given, _)):
        writer = _Writer(signature, loaded)
        writer.write(given[0], given[1], mismatch)
    module = Module([function], host(), level=0)
    # The code holds this process's addresses, so the disk cache is of no use to it.
    library = Library(codegen.generate(module, 1), module.externals(), ["enter"], {})
    return python_function(library.address("enter"), (library, loaded, writer.mentioned))


def _numpy_function(position: int) -> Reg:
    opened = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_char_p)
    table = opened(("PyCapsule_GetPointer", ctypes.pythonapi))(_ARRAY_API, None)
    return words_at(code.const(table[position]))


def _require(condition: Reg) -> None:
    code.break_if(~condition)


def _made(pointer: Reg) -> Reg:
    _require(pointer.ne(0))
    return pointer


def _class_of(x: Reg) -> Reg:
    return words_at(x)[HEADER - 1]


def _c_int(word: Reg) -> Reg:
    return code.cast(code.pointer_to(word, INT32)[0], INT64)


def _call(function: Reg, *arguments: Reg) -> Reg:
    vector = code.local(INT64, len(arguments))
    for k, x in enumerate(arguments):
        vector[k] = x
    return _made(code.call("PyObject_Vectorcall", WORD, function, vector, len(arguments), 0))


@dataclass(eq=False, repr=False)
class _Exact:
    """An int64 whose arithmetic gives up the call where it would wrap."""

    word: Reg

    def _apply(self, op: str, other: _Exact | int) -> _Exact:
        _require(~code.overflows(op, self.word, _word(other)))
        return _Exact(code.apply(op, self.word, _word(other)))

    def __add__(self, other: _Exact | int) -> _Exact:
        return self._apply("add", other)

    def __mul__(self, other: _Exact | int) -> _Exact:
        return self._apply("mul", other)

    __radd__, __rmul__ = __add__, __mul__


def _word(x: _Exact | int) -> Reg:
    if isinstance(x, _Exact):
        return x.word
    _require(code.const(is_word := -(2**63) <= x < 2**63, BOOL))
    return code.const(x * is_word)


def _quotient(a: _Exact | int, b: _Exact | int) -> _Exact:
    _require(_word(b) > 0)
    return _Exact(scalar.floor_divide(_word(a), _word(b)))


class _Writer:
    def __init__(self, signature: Signature, loaded: Loaded) -> None:
        self.signature, self.loaded = signature, loaded
        self.mentioned: list[Any] = []
        self.words: dict[Any, Reg] = {}  # For each of the graph's inputs.
        self.data: dict[Value, Reg] = {}  # Where those that are leaves have their elements.
        self.owned: list[code.Variable] = []  # References to drop at the end. Each may be null.
        self.start = code.here()

    def write(self, function: Reg, arguments: Reg, mismatch: object) -> None:
        answer, attempt = code.Variable(self._object(mismatch)), []  # type: ignore[var-annotated]
        with code.inside(attempt), code.forever():  # Whatever fails leaves this loop.
            leaves = self._leaves(function, arguments)
            self._bind(words_at(leaves) + _ITEMS)
            written, wanted = self._written(), self.signature.graph.results
            saved = self._saved(written) if self.signature.is_exposed else []
            results = [self._own(self._empty(x)) for x in wanted[: len(wanted) - len(written)]]
            with code.when(~(succeeds := self._run([words_at(x)[_DATA] for x in results]))):
                for data, copy, size in saved:
                    code.call("memcpy", WORDS, data, copy, size)
            _require(succeeds)
            answer.set(self._own(self._finished(leaves, results)))
            _require(code.const(False, BOOL))
        self.start[-1][0].extend(attempt)  # After the variables that it has asked for.
        result = code.select(code.call("PyErr_Occurred", WORD).eq(0), answer.get(), 0)
        code.call("Py_IncRef", None, result)
        for reference in self.owned:
            code.call("Py_DecRef", None, reference.get())
        code.leave(result)

    def _object(self, x: object) -> Reg:
        self.mentioned.append(x)
        return code.const(id(x))

    def _own(self, reference: Reg) -> Reg:
        with code.at(self.start):
            self.owned.append(code.Variable(code.const(0)))
        self.owned[-1].set(reference)
        return reference

    def _size(self, size: Size) -> _Exact | int:
        return sizes.fold(  # type: ignore[no-any-return]
            size,
            lambda x: _Exact(self.words[x]),
            lambda x: _Exact(code.maximum(_word(x), 0)),
            _quotient,
        )

    def _leaves(self, function: Reg, arguments: Reg) -> Reg:
        classes, gather = self.signature.classes, self.signature.gather
        _require(words_at(arguments)[HEADER].eq(len(classes)))
        for k, cls in enumerate(classes):
            _require(_class_of(words_at(arguments)[_ITEMS + k]).eq(self._object(cls)))
        if gather is None:
            return arguments
        leaves = self._own(_call(self._object(gather), function, arguments, self._object(None)))
        _require(_class_of(leaves).eq(self._object(tuple)))
        return leaves

    def _bind(self, leaves: Reg) -> None:
        signature = self.signature
        shapes = [self._read(leaves[x.leaf], x) for x in signature.inputs]
        for symbol, (k, axis) in zip(signature.graph.inputs, signature.axes):
            self.words[symbol] = shapes[k][axis]
        for x, shape in zip(signature.inputs, shapes):
            equal = [] if x.equals is None else [(self.words[x.value], x.equals)]
            for have, want in [*zip(shape, x.value.shape), *equal]:
                _require(have.eq(_word(self._size(want))))
        for size, relation in signature.guards:
            word = _word(self._size(size))
            _require(word >= 0 if relation == ">=" else word.eq(0) ^ (relation == "!="))

    def _read(self, leaf: Reg, x: Input) -> list[Reg]:
        """Check a leaf's type, and note the word that the program takes for it. Gives its shape."""
        _require(_class_of(leaf).eq(self._object(x.cls)))
        fields, shape = words_at(leaf), []
        data = fields + HEADER  # Where a float and a NumPy scalar hold their values.
        if x.cls is int:
            data, overflows = code.local(INT64, 1), code.local(INT32, 1)
            data[0] = code.call("PyLong_AsLongLongAndOverflow", WORD, leaf, overflows)
            _require(overflows[0].eq(0))
        elif x.cls is np.ndarray:
            _require(fields[_DTYPE].eq(self._object(np.dtype(x.value.dtype.type))))
            _require(_c_int(fields + _RANK).eq(x.value.rank))
            flags = _C_CONTIGUOUS | _WRITEABLE * x.is_written
            _require((_c_int(fields + _FLAGS) & flags).eq(flags))
            data = words_at(fields[_DATA])
            shape = [words_at(fields[_SHAPE])[axis] for axis in range(x.value.rank)]
        self.data[x.value] = code.address(data)
        self.words[x.value] = data[0] if is_number(x.value) else self.data[x.value]
        return shape

    def _bytes(self, x: Value) -> Reg:
        return _word(math.prod(map(self._size, x.shape), start=x.dtype.itemsize))

    def _written(self) -> list[tuple[Reg, Reg]]:
        """The data and size of each array that is written, which must overlap no other."""
        arrays, found = [x for x in self.signature.inputs if x.cls is np.ndarray], []
        for x in (x for x in arrays if x.is_written):
            start, size = self.data[x.value], self._bytes(x.value)
            for other in (y.value for y in arrays if y is not x):
                theirs = self.data[other]
                _require((start + size <= theirs) | (theirs + self._bytes(other) <= start))
            found.append((words_at(start), size))
        return found

    def _saved(self, written: list[tuple[Reg, Reg]]) -> list[tuple[Reg, Reg, Reg]]:
        """Copy those arrays. Gives each one's data, copy and size."""
        room, saved, used = code.local(UINT8, _MOST_WRITTEN), [], code.const(0)
        for data, size in written:
            _require(size <= _MOST_WRITTEN - used)
            code.call("memcpy", WORDS, room + used, data, size)
            saved.append((data, room + used, size))
            used += size
        return saved

    def _empty(self, x: Value) -> Reg:
        shape = code.local(INT64, x.rank)
        for axis, n in enumerate(map(self._size, x.shape)):
            shape[axis] = _word(n)
        _require(self._bytes(x) < outputs.LARGE_BYTES)
        code.call("Py_IncRef", None, dtype := self._object(np.dtype(x.dtype.type)))
        rank, flags = code.const(x.rank, INT32), code.const(0, INT32)
        given: list[Operand] = [self._object(np.ndarray), dtype, rank, shape, 0, 0, flags, 0]
        return _made(code.call(_numpy_function(_NEW_ARRAY), WORD, *given))

    def _run(self, results: list[Reg]) -> Reg:
        """Gives whether it has succeeded."""
        given = [*(self.words[x] for x in self.signature.graph.inputs), *results]
        words, idle = code.local(INT64, len(given)), runtime().idle
        for k, word in enumerate(given):
            words[k] = word
        program, table = (words_at(code.const(x)) for x in (self.loaded.main, self.loaded.table))
        if self.loaded.is_brief:
            root = code.local(INT64, state.SLOTS)
            root[state.THREADS] = 1
            status: Reg = code.call(program, WORD, root, words, table)
            return status.eq(0)

        def attribute(owner: Reg, name: str) -> Reg:
            return self._own(_made(code.call("PyObject_GetAttr", WORD, owner, self._object(name))))

        _require(words_at(self._object(idle))[HEADER].ne(0))
        space = self._own(_call(self._object(idle.pop)))
        # Python has one object for each small int.
        _require(attribute(space, "threads").eq(attribute(self._object(threads), "chosen")))
        root = words_at(code.call("PyLong_AsLongLong", WORD, attribute(space, "address")))
        status = support.run(program, root, self._object(id), words, table)  # `id` ignores a site.
        if not self.signature.is_exposed and any(x.is_written for x in self.signature.inputs):
            with code.when((status & state.OUT_OF_MEMORY).ne(0)):  # Python must not write again.
                code.call("PyErr_NoMemory", WORD)
        has_no_error = code.call("PyErr_Occurred", WORD).eq(0)
        with code.when(status.eq(0) & has_no_error):
            code.call("PyList_Append", C_INT, self._object(idle), space)
        return (status & ~state.TOO_LARGE_TO_KEEP).eq(0) & has_no_error  # type: ignore[no-any-return]

    def _finished(self, leaves: Reg, results: list[Reg]) -> Reg:
        if self.signature.finish is not None:
            return _call(self._object(self.signature.finish), leaves, *results)
        code.call("Py_IncRef", None, results[0])
        return _made(code.call(_numpy_function(_AS_SCALAR), WORD, results[0]))
