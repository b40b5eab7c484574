"""Pytrees whose arrays share an axis of rows: how they are compared, joined and cut."""

from __future__ import annotations

import array
import contextlib
import copy
from collections.abc import Hashable, Iterable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from treadle.errors import ShapeError, UnsupportedError, located
from treadle.serving import _gpus
from treadle.tracing import trees
from treadle.tracing.foreign import is_tensor
from treadle.tracing.gpu_arrays import is_cupys

_SCALARS = (bool, int, float, complex, str, bytes, np.generic)
_SMALL_BYTES = 1 << 16
_PLAIN_CLASSES = (object, np.ndarray, np.memmap, np.recarray)
# What a subclass of ndarray may replace, and still compute as an ndarray does.
_HARMLESS = {
    "__doc__", "__module__", "__new__", "__init__", "__array_finalize__", "__array_priority__",
    "__repr__", "__str__", "__reduce__", "__reduce_ex__", "__setstate__", "__dict__",
}  # fmt: skip
_ONE_ARGUMENT = trees.flatten(((0,), {}))[1]


class Rows:
    """A flattened pytree of `count` rows.

    A leaf without an axis (a number, a string, a rank-0 array) belongs to all the rows alike.
    """

    __slots__ = ("_kind", "count", "leaves", "tree")

    def __init__(
        self, tree: trees.Structure, leaves: list[Any], count: int, kind: Hashable = None
    ) -> None:
        self.tree, self.leaves, self.count, self._kind = tree, leaves, count, kind

    @staticmethod
    def of_call(args: Sequence[Any], kwargs: dict[str, Any]) -> Rows:
        """The arguments of one request."""
        if len(args) == 1 and not kwargs and type(args[0]) is np.ndarray and args[0].ndim:
            return Rows(_ONE_ARGUMENT, [args[0]], len(args[0]))
        leaves, tree = flatten((tuple(args), kwargs))
        counts = sorted({len(leaf) for leaf in leaves if has_rows(leaf)})
        if not counts:
            raise ShapeError(
                "A request needs an array whose axis 0 holds its rows, and this one has none. "
                "For a single example, try x[None]."
            )
        if len(counts) > 1:
            raise ShapeError(f"The arrays of a request must have equally many rows, not {counts}.")
        return Rows(tree, leaves, counts[0])

    @staticmethod
    def of_result(value: Any, count: int, what: str, *, shared: bool = False) -> Rows:
        """What a model gave for `count` rows. Leaves without an axis pass only if `shared`."""
        leaves, tree = flatten(value)
        for leaf in leaves:
            if len(leaf) != count if has_rows(leaf) else not shared:
                found = f"shape {tuple(leaf.shape)}" if has_rows(leaf) else "no axis 0"
                raise ShapeError(
                    f"{what} has {found}, for a batch of {count} rows. "
                    "Each array needs one row on axis 0 for each row of the input."
                )
        return Rows(tree, leaves, count)

    @staticmethod
    def of_one(value: Any, what: str) -> Rows:
        """A copy of a value that has no axis of rows, as one row."""
        leaves, tree = flatten(value)
        rows = [_copy(x)[None] if is_tensor(x) else np.array(x)[None] for x in leaves]
        for place, (leaf, row) in enumerate(zip(leaves, rows)):
            if not is_tensor(row) and row.dtype.kind in "OSUT":
                name = trees.leaf_names(tree, what)[place]
                found = getattr(leaf, "dtype", type(leaf).__name__)
                raise TypeError(f"{name} must be a number or an array of them, not {found}.")
        return Rows(tree, rows, 1)

    @staticmethod
    def join(parts: Sequence[Rows], pad_to: int = 0) -> Rows:
        """The rows of `parts`, which are of one kind, in new arrays. The last fills to `pad_to`."""
        count = sum([part.count for part in parts])
        if 0 < count < pad_to:
            # A real row, since zeros may be something that the model refuses or loops on.
            last = parts[-1]
            parts = [*parts, *[last.view(last.count - 1, last.count)] * (pad_to - count)]
            count = pad_to
        columns = zip(*[part.leaves for part in parts])
        return Rows(parts[0].tree, [_concatenate(column) for column in columns], count)

    def kind(self) -> Hashable:
        """What must be equal for two of these to be joined."""
        return self._kind or (self.tree, self.count > 0, *map(_kind, self.leaves))

    def view(self, start: int, stop: int) -> Rows:
        leaves = [leaf[start:stop] if has_rows(leaf) else leaf for leaf in self.leaves]
        return Rows(self.tree, leaves, stop - start)

    def split(self, counts: Iterable[int]) -> list[Rows]:
        """Views of consecutive runs of rows, where every leaf has rows."""
        parts, start = [], 0
        for count in counts:
            run = itemgetter(slice(start, start + count))
            parts.append(Rows(self.tree, [*map(run, self.leaves)], count))
            start += count
        return parts

    def copy(self) -> Rows:
        return Rows(self.tree, list(map(_copy, self.leaves)), self.count)

    def value(self) -> Any:
        return self.tree.unflatten(self.leaves)

    def nbytes(self) -> int:
        return sum(getattr(leaf, "nbytes", 0) for leaf in self.leaves)


def flatten(value: Any) -> tuple[list[Any], trees.Structure]:
    """The leaves of `value`, where a list of numbers or strings is one array."""
    leaves, tree = trees.flatten(value, _is_literal)
    return [leaf if type(leaf) is np.ndarray else _as_leaf(leaf) for leaf in leaves], tree


def has_rows(leaf: Any) -> bool:
    return (isinstance(leaf, np.ndarray) or is_tensor(leaf) or is_cupys(leaf)) and leaf.ndim > 0


def _is_literal(value: Any) -> bool:
    if type(value) is not list:
        return False
    return not value or isinstance(value[0], _SCALARS) or _is_literal(value[0])


def _as_leaf(leaf: Any) -> Any:
    if is_cupys(leaf):
        return leaf
    _refuse_own_meaning(leaf)
    if type(leaf) is list:
        # As objects, texts of different lengths have one dtype, and so can share a batch.
        text = bool(leaf) and isinstance(leaf[0], str | bytes)
        return np.array(leaf, dtype=object if text else None)
    if hasattr(leaf, "__array__") and not isinstance(leaf, np.generic) and not is_tensor(leaf):
        return np.asarray(leaf)
    return leaf


def _refuse_own_meaning(leaf: Any) -> None:
    """Batches are plain arrays, so a mask, a label or a unit would be lost on the way."""
    if type(leaf) is list:
        if not all(issubclass(kind, _SCALARS) for kind in set(map(type, leaf))):
            for item in leaf:
                _refuse_own_meaning(item)
    elif _has_own_meaning(type(leaf)) and not is_tensor(leaf):
        message = (
            f"A {type(leaf).__name__} computes differently from an ndarray, and cannot be part of "
            "a batch. Use plain arrays, such as its data and its mask, or np.asarray(x)."
        )
        raise UnsupportedError(located(message))


def _has_own_meaning(kind: type) -> bool:
    if not issubclass(kind, np.ndarray):  # pandas, xarray and their like answer for NumPy's ufuncs.
        return hasattr(kind, "__array__") and getattr(kind, "__array_ufunc__", None) is not None
    added = (vars(base) for base in kind.__mro__ if base not in _PLAIN_CLASSES)
    return any(hasattr(np.ndarray, name) and name not in _HARMLESS for own in added for name in own)


def _copy(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    if isinstance(leaf, bytearray | array.array):
        return copy.copy(leaf)
    if is_tensor(leaf):
        return _gpus.copy(leaf) if leaf.is_cuda else leaf.detach().clone()
    return _gpus.copy(leaf) if is_cupys(leaf) else leaf


def _concatenate(column: Sequence[Any]) -> Any:
    first = column[0]
    if not has_rows(first):
        return _copy(first)
    if not isinstance(first, np.ndarray):
        return _gpus.concatenate(column)
    if first.dtype.kind in "biufc" and 0 < first.nbytes <= _SMALL_BYTES and len(column) > 1:
        # NumPy lets go of the GIL for each part, and getting it back costs far more than a copy.
        with contextlib.suppress(TypeError):  # a part is not contiguous
            flat = np.frombuffer(bytearray().join(column), first.dtype)
            return flat.reshape(-1, *first.shape[1:])
    return np.concatenate(column)


def _kind(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype, leaf.shape[1:] if leaf.ndim else repr(leaf.item())
    if is_tensor(leaf) or is_cupys(leaf):
        return leaf.dtype, leaf.shape[1:] if leaf.ndim else repr(leaf.item()), str(leaf.device)
    # `repr` tells apart 0.0 and -0.0, which `==` does not.
    return type(leaf), repr(leaf) if isinstance(leaf, _SCALARS) else id(leaf)
