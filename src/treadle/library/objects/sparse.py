"""Products of SciPy's sparse matrices with dense arrays."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.graph import ops
from treadle.graph.dtypes import BOOL, INT64
from treadle.library.arguments import as_array, as_vector, refuse
from treadle.library.objects import compressed
from treadle.library.objects.base import Model, fixed, is_untraced, leave_operators, read
from treadle.library.registry import unsupported
from treadle.tracing.dispatch import DECLINED, FUNCTIONS
from treadle.tracing.operands import conform, length_of, lift, require, value_of
from treadle.tracing.outside import loans, plans, proxies, python_calls
from treadle.tracing.regions import keep_symbolic
from treadle.tracing.tracer import wrap

_ARRAYS = ("data", "indices", "indptr")
_FORMATS = ("csr", "csc", "coo", "dia", "bsr", "lil")


def _class(format: str, is_matrix: bool) -> Any:
    from scipy import sparse

    return getattr(sparse, f"{format}_{'matrix' if is_matrix else 'array'}")


def _is_sparse(x: Any) -> bool:
    from scipy import sparse

    return isinstance(x, Compressed) or sparse.issparse(x)


def _is_matrix(x: Any) -> bool:
    """Whether it is of the older kind, whose `*` is a matrix product."""
    from scipy import sparse

    return x.is_matrix if isinstance(x, Compressed) else isinstance(x, sparse.spmatrix)


def _is_scalar(x: Any) -> bool:
    return not _is_sparse(x) and not lift(x).ndim


class Compressed(Model):
    """A sparse matrix. If its `format` is not "csc", its arrays are those of its CSR form."""

    what, ndim = "a sparse matrix", 2

    def __init__(self, format: str, is_matrix: bool, shape: Any, arrays: tuple[Any, ...]) -> None:
        vars(self).update(format=format, is_matrix=is_matrix, shape=shape, arrays=arrays)
        vars(self).update(dtype=arrays[0].dtype)
        if format in ("csr", "csc"):
            vars(self).update(zip(_ARRAYS, arrays))

    def __reaches__(self) -> tuple[Any, ...]:
        return self.format, self.is_matrix, self.shape, self.arrays

    def __finished__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        format = self.format
        cls = _class("csc" if format == "csc" else "csr", self.is_matrix)
        return lambda *parts: cls(*parts).asformat(format), (self.arrays, self.shape)

    def __stands_for__(self) -> Any:
        return _class(self.format, self.is_matrix)((1, 1))

    @property
    def T(self) -> Compressed:
        other = "csr" if self.format == "csc" else "csc"
        return Compressed(other, self.is_matrix, self.shape[::-1], self.arrays)

    def transpose(self) -> Compressed:
        return self.T

    def __imul__(self, other: Any) -> Any:
        return self._changed(operator.imul, other)

    def __itruediv__(self, other: Any) -> Any:
        return self._changed(operator.imul, 1.0 / other)

    def _changed(self, change: Callable[..., Any], number: Any) -> Any:
        if not _is_scalar(number):
            return NotImplemented
        change(self.arrays[0], number)
        return self

    def times(self, other: Any) -> Any:
        x = as_array(other)
        if x.ndim not in (1, 2):
            refuse(f"a sparse product needs one or two axes, but is given {x.ndim}", ValueError)
        dtype = np.result_type(self.dtype, x.dtype)
        dtype = np.result_type(dtype, np.float32) if dtype == np.float16 else dtype
        work = INT64 if dtype == BOOL else dtype
        rows, columns = map(length_of, self.shape)
        keep_symbolic(rows + columns)
        what = "a sparse matrix needs a column for each row of the other operand"
        dense = conform(value_of(x, work), (columns, *x.dims[1:]), what)
        matrix = map(value_of, self.arrays, (work, None, None))
        made = compressed.product(*matrix, dense, count=rows, transposed=self.format == "csc")
        return wrap(ops.cast(made, dtype=dtype))


def _parts(a: Any) -> Compressed:
    """Any sparse matrix. One of another format is converted to CSR, in every call."""
    if isinstance(a, Compressed):
        return a
    if fixed(a, "{}.ndim") != 2:
        unsupported("a product with a sparse array that is not a matrix")
    format = fixed(a, "{}.format")
    held = a if format in ("csr", "csc") else _as_csr(a)
    arrays = tuple(lift(read(held, f"{{}}.{name}")) for name in _ARRAYS)
    return Compressed(format, _is_matrix(a), read(a, "{}.shape"), arrays)


def _as_csr(a: Any) -> Any:
    """Python converts it before the native code runs, and so would miss a write to its arrays."""
    if isinstance(a, proxies.Proxy):
        for loan in (plan := plans.Plan(len, (a,), {})).loans:
            loans.require_current(loan)
        if plan.changes or plan.written:
            unsupported("a product with a sparse matrix that is written to and is not CSR or CSC")
    return read(a, "{}.tocsr()")


def _product(a: Any, other: Any, reflected: bool = False) -> Any:
    if _is_sparse(other):
        return DECLINED
    if reflected:
        return _parts(a).T.times(as_array(other).T).T
    return _parts(a).times(other)


def _scaled(a: Any, change: Callable[..., Any], *number: Any) -> Any:
    if not all(map(_is_scalar, number)):
        return DECLINED
    if not isinstance(a, Compressed) and is_untraced(a, *number):
        return DECLINED
    format, is_matrix, shape, (data, indices, indptr) = _parts(a).__reaches__()
    return Compressed(
        format, is_matrix, shape, (change(data, *number), indices.copy(), indptr.copy())
    )


def _star(a: Any, other: Any, reflected: bool = False) -> Any:
    if _is_matrix(a) and not _is_scalar(other):
        return _product(a, other, reflected)
    return _scaled(a, operator.mul, other)


def _divided(data: Any, number: Any) -> Any:
    """SciPy multiplies by the reciprocal, in double precision if the elements fit there."""
    return data.astype(np.result_type(data.dtype, np.float64)) * (1.0 / number)


_METHODS: dict[str, Callable[..., Any]] = {
    "__matmul__": _product,
    "__rmatmul__": functools.partial(_product, reflected=True),
    "__mul__": _star,
    "__rmul__": functools.partial(_star, reflected=True),
    "__truediv__": lambda a, other: _scaled(a, _divided, other),
    "__neg__": lambda a: _scaled(a, operator.neg),
    "dot": lambda a, other: (_star if _is_scalar(other) else _product)(a, other),
}


def _as_method(name: str) -> Callable[..., Any]:
    def method(self: Compressed, *args: Any) -> Any:
        made = _METHODS[name](self, *args)
        return getattr(self.real(f"`{name}`"), name)(*args) if made is DECLINED else made

    return method


for _name in _METHODS:
    setattr(Compressed, _name, _as_method(_name))
leave_operators(Compressed, "add radd sub rsub pow abs getitem eq ne")


def _construct(
    format: str,
    is_matrix: bool,
    arg1: Any,
    shape: Any = None,
    dtype: Any = None,
    copy: bool = False,
) -> Any:
    if is_untraced(arg1, shape):
        call = functools.partial(_class(format, is_matrix), dtype=dtype, copy=copy)
        return python_calls.call(call, (arg1, shape), {}, query=True)
    if not isinstance(arg1, tuple) or len(arg1) != 3 or shape is None:
        unsupported("a sparse matrix that is not made from (data, indices, indptr) and a shape")
    data, indices, indptr = map(as_vector, arg1, _ARRAYS, (dtype, None, None))
    lines = shape[format == "csc"]
    fits = (indptr.size == lines + 1) & (indices.size == data.size)
    require(value_of(fits), ValueError, "the sizes of data, indices and indptr do not fit")
    arrays = tuple(x.copy() if copy else x for x in (data, indices, indptr))
    return Compressed(format, is_matrix, tuple(shape), arrays)


def _register() -> None:
    from scipy import sparse

    FUNCTIONS[sparse.issparse] = _is_sparse
    for is_matrix in (False, True):
        for format in _FORMATS:
            FUNCTIONS.update({(_class(format, is_matrix), k): f for k, f in _METHODS.items()})
        for format in ("csr", "csc"):
            FUNCTIONS[_class(format, is_matrix)] = functools.partial(_construct, format, is_matrix)


FUNCTIONS.when_imported("scipy.sparse", _register)
