"""Tracers: what stands for an array or a number while a function is traced.

Mutation ends here. An array is a `Box` that holds a pure graph value, and a write puts a new value
in the box. A view is the same box and a path into it, so it sees later writes, as in NumPy.
The library gives `Tracer` its operators and methods.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from treadle.errors import TraceError, WrongType, located
from treadle.graph import ops, sizes
from treadle.graph.dtypes import Array, DType, is_supported, kind
from treadle.graph.ir import Value
from treadle.graph.sizes import Shape, Size
from treadle.graph.window import Window
from treadle.tracing import foreign, orders
from treadle.tracing.boxes import READ_ONLY
from treadle.tracing.boxes import Box as Box
from treadle.tracing.dispatch import MEMBERS
from treadle.tracing.trace import active, current


class Form(enum.IntEnum):
    """What the same Python would hold under NumPy."""

    PYTHON = 0  # A bool, int, float or complex: weakly typed.
    SCALAR = 1  # A NumPy scalar.
    ARRAY = 2  # An ndarray, the only form that can be written to.


def form_of(x: Any) -> Form | None:
    """The form of a NumPy array or a number that can be a run-time value. None for all else."""
    if issubclass(type(x), np.ndarray):
        is_special = x.dtype.kind in "Mm" or x.dtype.names is not None
        return None if is_special or foreign.computes_differently(type(x)) else Form.ARRAY
    if issubclass(type(x), np.generic):
        return Form.SCALAR if is_supported(x.dtype) else None
    if type(x) in (float, complex) or (type(x) is int and -(2**63) <= x < 2**64):
        return Form.PYTHON
    return None


def fits_word(signed: bool) -> str:
    """A test in Python of whether the int `{0}` is passed as an int64, or else as a uint64."""
    return f"{-(2**63)} <= {{0}} < {2**63}" if signed else f"{2**63} <= {{0}} < {2**64}"


class UnknownValue(TraceError):
    """Python needs the contents of a value that exists only at run time."""


def _operators(names: str) -> list[Any]:
    def operator(name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: MEMBERS[name](*args, **kwargs)

    return [operator(f"__{name}__") for name in names.split()]


def _assignable(name: str) -> Any:
    return property(lambda x: MEMBERS[name].fget(x), lambda x, new: MEMBERS[name].fset(x, new))


class Tracer:
    """An array or a number whose contents will be known only at run time."""

    __slots__ = ("__weakref__", "box", "copied", "form", "path", "read_only")
    __array_priority__ = 1000.0

    def __init__(
        self,
        box: Box,
        form: Form = Form.ARRAY,
        path: tuple[Window | Shape, ...] = (),
        copied: tuple[Value, Value] | None = None,
        read_only: bool = False,
    ) -> None:
        self.box, self.form = box, form
        self.read_only = read_only  # Of this view alone: other views of the box may be written to.
        self.path = path  # Windows, and the shapes of reshapes, from the box outwards.
        self.copied = copied  # The box's version at a reshape that NumPy may have made a copy for.

    @property
    def value(self) -> Value:
        """The contents at this point of the program."""
        if self.copied is not None and self.copied != self.box.owner.version():
            self._refuse_copy("reading it after the original has changed")
        return self.seen_in(self.box.read())

    def seen_in(self, value: Value) -> Value:
        """This view's part of `value`, which stands for all that is in the box."""
        for step in self.path:
            value = ops.view(value, step) if isinstance(step, Window) else ops.reshape(value, step)
        return value

    @property
    def dims(self) -> Shape:
        """The shape as sizes. (`shape` gives it as user code expects: integers and tracers.)"""
        last = self.path[-1] if self.path else self.box.value.shape
        return last.shape if isinstance(last, Window) else last

    @property
    def dtype(self) -> DType:
        return self.box.value.dtype

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def size(self) -> Any:
        return python_int(sizes.product(self.dims))

    @property
    def weak(self) -> bool:
        return self.form is Form.PYTHON

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its memory, element for element."""
        return not self.path and self.box is self.box.owner

    def through(self, window: Window, read_only: bool = False) -> Tracer:
        """A view that shares this array's memory."""
        path = self.path
        if path and isinstance(last := path[-1], Window):
            path, window = path[:-1], last.then(window)
        box = self.box if self.form is Form.ARRAY else Box(self.value)
        return Tracer(box, Form.ARRAY, (*path, window), self.copied, read_only or self.read_only)

    def seen_as(
        self,
        show: Callable[[Value], Value],
        store: Callable[[Value], Value],
        again: Callable[[Any], Any] | None = None,
    ) -> Tracer:
        """A view of this array's memory through a change, which `store` undoes for a write.

        `again` takes the same view of a real array.
        """
        if self.form is not Form.ARRAY:
            return wrap(show(self.value), self.form)
        return Tracer(Lens(self, show, store, again), read_only=self.read_only)

    def reshaped(self, shape: Shape) -> Tracer:
        """A view in another shape, whose product is the same size."""
        if (window := ops.splitting(self.dims, shape)) is not None:
            return self.through(window)
        is_view = bool(self.lies_in("C"))
        self.box.owner.order_decided |= is_view
        copied = self.copied or (None if is_view else self.box.owner.version())
        return Tracer(self.box, Form.ARRAY, (*self.path, shape), copied, is_view and self.read_only)

    def known_strides(self) -> Shape | None:
        """NumPy's strides, in elements, as far as they decide what is contiguous."""
        if self.copied is not None or (strides := self.box.known_strides()) is None:
            return None
        for step in self.path:
            if isinstance(step, Window):
                moves = [zip(along, strides) for along in step.steps]
                strides = tuple(sizes.total(d * s for d, s in move) for move in moves)
            else:
                strides = orders.strides_of("C", step) or ()
        return strides

    def lies_in(self, order: orders.Order) -> bool | None:
        """Whether NumPy's array is contiguous in this order, whatever the sizes. None if unsure."""
        if self.box.order == order and self.is_whole and self.copied is None:
            return True
        if (strides := self.known_strides()) is None:
            return None
        wanted = orders.strides_of(order, self.dims) or ()
        return all(n == 1 or a == b for n, a, b in zip(self.dims, strides, wanted))

    def is_row_major(self) -> bool:
        """Whether NumPy would surely hold the axes in C order."""
        for step in self.path:
            if isinstance(step, Window):
                axes = [a for along in step.steps for a, d in enumerate(along) if d != 0]
                if axes != sorted(axes):
                    return False
        return orders.is_row_major(self.box.order)

    def assign(self, new: Value) -> None:
        """`self[...] = new`, for a value of exactly this dtype and shape."""
        if self.form is not Form.ARRAY:
            raise WrongType(located("a scalar does not support item assignment"))
        if self.copied is not None:
            self._refuse_copy("writing to it")
        if self.read_only:
            raise ValueError(located(READ_ONLY))
        self.box.write(_written(self.box.read(), self.path, new) if self.path else new)

    def _refuse_copy(self, action: str) -> NoReturn:
        raise TraceError(
            located(
                f"this array comes from a reshape that may or may not copy, so {action} has no "
                "sure meaning. Call .copy() on the result of the reshape."
            )
        )

    def concrete(self, wanted: str) -> Array:
        """The contents now, for Python's sake: possible if no array argument decides them."""
        array = self.box.value.data if active.trace is None and not self.path else None
        array = current().concrete(self.value) if array is None else array
        if array is None:
            raise UnknownValue(
                located(
                    f"Python needs {wanted} here, but this value is known only at run time. "
                    "Use NumPy's functions on it, td.cond or td.while_loop to act on it, "
                    "or td.callback to run plain Python on it."
                )
            )
        return array

    def __bool__(self) -> bool:
        return bool(self.concrete("True or False"))

    def __index__(self) -> int:
        if kind(self.dtype) not in ("biu" if self.weak else "iu") or self.ndim:
            raise WrongType(located(f"{self!r} cannot be interpreted as an integer"))
        return int(self.concrete("an int"))

    def __int__(self) -> int:
        return int(self.concrete("an int"))

    def __float__(self) -> float:
        return float(self.concrete("a float"))

    def __complex__(self) -> complex:
        return complex(self.concrete("a complex number"))

    def __format__(self, spec: str) -> str:
        array = self.concrete("text")
        return format(array.item() if self.weak else array[()], spec)

    def __hash__(self) -> int:
        if self.form is Form.ARRAY:
            raise TypeError("unhashable type: 'numpy.ndarray'")
        return hash(self.concrete("a hashable value").item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.concrete("a NumPy array"), dtype)

    def __len__(self) -> int:
        if not self.ndim:
            raise WrongType(located("len() of unsized object"))
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return iter([self[k] for k in range(len(self))])

    def __repr__(self) -> str:
        if self.weak:
            return f"<traced {type(self.dtype.type().item()).__name__}>"
        return f"<traced {Value(self.dtype, self.dims)!r}>"

    def __getattr__(self, name: str) -> Any:
        if name not in MEMBERS:
            raise AttributeError(f"'Tracer' object has no attribute {name!r}", name=name, obj=self)
        return MEMBERS[name].__get__(self)

    # Python and NumPy look for these on the class, so `__getattr__` cannot supply them.
    __array_function__, __array_ufunc__, __copy__ = _operators("array_function array_ufunc copy")
    __getitem__, __setitem__, __divmod__, __rdivmod__ = _operators("getitem setitem divmod rdivmod")
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = _operators("eq ne lt le gt ge")
    __neg__, __pos__, __abs__, __invert__ = _operators("neg pos abs invert")
    __add__, __radd__, __iadd__ = _operators("add radd iadd")
    __sub__, __rsub__, __isub__ = _operators("sub rsub isub")
    __mul__, __rmul__, __imul__ = _operators("mul rmul imul")
    __truediv__, __rtruediv__, __itruediv__ = _operators("truediv rtruediv itruediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floordiv rfloordiv ifloordiv")
    __mod__, __rmod__, __imod__ = _operators("mod rmod imod")
    __pow__, __rpow__, __ipow__ = _operators("pow rpow ipow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul rmatmul imatmul")
    __and__, __rand__, __iand__ = _operators("and rand iand")
    __or__, __ror__, __ior__ = _operators("or ror ior")
    __xor__, __rxor__, __ixor__ = _operators("xor rxor ixor")
    __lshift__, __rlshift__, __ilshift__ = _operators("lshift rlshift ilshift")
    __rshift__, __rrshift__, __irshift__ = _operators("rshift rrshift irshift")
    shape: tuple[Any, ...] = _assignable("shape")
    flat, real, imag = map(_assignable, ["flat", "real", "imag"])


class Lens(Box):
    """Memory that belongs to another array: reads and writes are translated, and go there."""

    __slots__ = ("again", "array", "show", "store")

    def __init__(
        self,
        array: Tracer,
        show: Callable[[Value], Value],
        store: Callable[[Value], Value],
        again: Callable[[Any], Any] | None,
    ) -> None:
        order: orders.Order = orders.ROWS if array.is_row_major() else orders.UNSURE
        super().__init__(show(array.value), order=order)
        self.array, self.show, self.store, self.again = array, show, store, again

    @property
    def owner(self) -> Box:
        return self.array.box.owner

    def known_strides(self) -> Shape | None:
        if self.value.shape != self.array.dims:
            return orders.strides_of("C", self.value.shape) if self.array.lies_in("C") else None
        theirs = self.array.known_strides()
        ratio = self.array.dtype.itemsize // self.value.dtype.itemsize
        return theirs and tuple(stride * ratio for stride in theirs)

    def get(self) -> Value:
        return self.show(self.array.value)

    def write(self, value: Value) -> None:
        self.array.assign(self.store(value))


def joined_order(order: orders.Order, x: Tracer) -> orders.Order:
    """The order of an array that is either in `order`, itself such a join or "C", or is `x`."""
    if not x.is_row_major():
        return orders.UNSURE
    return orders.ROWS if order == "C" and not x.lies_in("C") else order


def _written(base: Value, path: tuple[Window | Shape, ...], new: Value) -> Value:
    if not path:
        return new
    step = path[0]
    if not isinstance(step, Window):
        return ops.reshape(_written(ops.reshape(base, step), path[1:], new), base.shape)
    if not all(sizes.at_least(1, step.shape[axis]) for axis in step.repeated_axes()):
        raise ValueError(located(READ_ONLY))
    inner = _written(ops.view(base, step), path[1:], new) if path[1:] else new
    return ops.update(base, inner, step)


def wrap(value: Value, form: Form | None = None) -> Tracer:
    """A new array holding `value`; by default a NumPy scalar if it has no axes."""
    if form is None or value.shape:
        form = Form.ARRAY if value.shape else Form.SCALAR
    return Tracer(Box(value), form)


def python_int(size: Size) -> Any:
    """A size as user code sees it: an int if it is known, else a tracer that acts as one."""
    return size if isinstance(size, int) else wrap(ops.size_value(size), Form.PYTHON)
