"""Padding named axes, so that requests of different lengths can share a batch."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.errors import ShapeError
from treadle.serving._rows import Rows, has_rows
from treadle.serving._signature import Signature, leaf_paths
from treadle.tracing import trees
from treadle.tracing.foreign import is_tensor
from treadle.tracing.gpu_arrays import is_cupys

# A batch may cost this many times its requests' own positions, and this many more.
_MOST_WASTE, _FREE_POSITIONS = 4, 4096
_MAX_STRUCTURES = 256


class _Place(NamedTuple):
    """An axis of one of a request's leaves that is padded."""

    leaf: int
    axis: int
    name: str
    fill: Any


class _Measured(NamedTuple):
    sizes: dict[str, int]
    places: list[_Place]


# A request's own size along each padded axis, and where those are. Empty if nothing is padded.
Lengths = _Measured | tuple[()]


def worth_padding(parts: Sequence[tuple[int, Lengths]]) -> int:
    """How many of these (rows, lengths) to batch, so that a very long one is not multiplied."""
    rows = own = 0
    longest: dict[str, int] = {}
    for taken, (count, lengths) in enumerate(parts):
        sizes = _sizes(lengths)
        longest = {name: max(n, longest.get(name, 0)) for name, n in sizes.items()}
        rows, own = rows + count, own + count * math.prod(sizes.values())
        if rows * math.prod(longest.values()) > _MOST_WASTE * own + _FREE_POSITIONS:
            return taken
    return len(parts)


class Padding:
    def __init__(
        self,
        axes: str | Iterable[str],
        shapes: Mapping[str, str],
        fill: Any,
        models: Sequence[Any],
        hooks: Sequence[str],
    ) -> None:
        self._axes = (axes,) if isinstance(axes, str) else tuple(axes)
        if not self._axes:
            raise ValueError("shapes says where the padded axis is, so it needs pad_axis too.")
        self._shapes = {name: _words(name, text, self._axes) for name, text in shapes.items()}
        self._fills = dict(fill) if isinstance(fill, Mapping) else dict.fromkeys(shapes, fill)
        self._signatures = {id(model): Signature(model) for model in models}
        self._names: dict[Hashable, list[str]] = {}
        results, roots = ["return", *hooks], {name: name.partition(".")[0] for name in shapes}
        for name in results:
            if name not in roots.values():
                raise ValueError(
                    f"shapes needs an entry for {name!r}, to say whether it is trimmed: "
                    f"'batch {self._axes[0]} ...' if so, and 'batch ...' if not."
                )
        signatures, taken = self._signatures.values(), set()
        for name, root in roots.items():
            if any(signature.takes(root) for signature in signatures) and root != "return":
                taken.update(self._shapes[name])
            elif root not in results:
                raise ValueError(f"shapes has {name!r}, but the model has no parameter {root!r}.")
        for axis in self._axes:
            if axis not in taken:
                raise ValueError(f"pad_axis is {axis!r}, but no argument in shapes has that axis.")
        for name in self._fills.keys() - self._shapes.keys():
            raise ValueError(f"pad_value has {name!r}, which is not in shapes.")

    def measure(self, model: Any, rows: Rows) -> tuple[Hashable, Lengths]:
        """A request's kind, in which padded axes have no size, and its lengths."""
        sizes: dict[str, int] = {}
        places, emptied = [], list(rows.leaves)
        for index, name in enumerate(self._leaf_names(id(model), rows.tree)):
            leaf, entry = rows.leaves[index], self._entry(name)
            if entry is None or not has_rows(leaf):
                continue
            for axis, word in self._padded_axes(entry, name, leaf):
                if sizes.setdefault(word, leaf.shape[axis]) != leaf.shape[axis]:
                    raise ShapeError(
                        f"{word} is {leaf.shape[axis]} in {name}, but {sizes[word]} before that."
                    )
                places.append(_Place(index, axis, word, self._fills.get(entry, 0)))
                emptied[index] = _narrowed(emptied[index], axis, 0)
        kind = Rows(rows.tree, emptied, rows.count).kind()
        return kind, _Measured(sizes, places) if places else ()

    def pad(self, parts: list[Rows], lengths: Sequence[Lengths]) -> list[Rows]:
        """The parts, each as long as the longest."""
        longest, padded = _longest(lengths), []
        for part, own in zip(parts, lengths):
            leaves = list(part.leaves)
            for place in own.places if own else ():
                size = longest[place.name]
                leaves[place.leaf] = _extended(leaves[place.leaf], place.axis, size, place.fill)
            padded.append(Rows(part.tree, leaves, part.count))
        return padded

    def trim(self, root: str, parts: list[Rows], lengths: Sequence[Lengths]) -> list[Rows]:
        """Each request's rows of the result or a hook's value, cut back to its own lengths."""
        longest, first = _longest(lengths), parts[0]
        trimmed = [Rows(part.tree, list(part.leaves), part.count) for part in parts]
        for index, name in enumerate(self._leaf_names(root, first.tree)):
            if not has_rows(leaf := first.leaves[index]):
                continue
            if (entry := self._entry(name)) is None:
                raise ShapeError(f"shapes needs an entry for {name}, to say whether it is trimmed.")
            for axis, word in self._padded_axes(entry, name, leaf):
                if word not in longest:  # these requests have no argument with that axis
                    continue
                if leaf.shape[axis] != longest[word]:
                    raise ShapeError(
                        f"{word} is {longest[word]} in the arguments, but {leaf.shape[axis]} in "
                        f"{name}, so that cannot be trimmed."
                    )
                for part, own in zip(trimmed, lengths):
                    part.leaves[index] = _narrowed(part.leaves[index], axis, _sizes(own)[word])
        return trimmed

    def _leaf_names(self, root: str | int, tree: trees.Structure) -> list[str]:
        """The leaves' dotted names. `root` is a result's name, or the id of the model called."""
        if (names := self._names.get((root, tree))) is None:
            paths = leaf_paths(tree)
            if isinstance(root, str):
                paths = [[root, *path] for path in paths]
            else:
                name_of = self._signatures[root].name_of
                paths = [[x if by_name else name_of(x), *rest] for by_name, x, *rest in paths]
            if len(self._names) >= _MAX_STRUCTURES:
                self._names.clear()
            names = self._names[root, tree] = [".".join(map(str, path)) for path in paths]
        return names

    def _entry(self, name: str) -> str | None:
        """The key of `shapes` for a leaf: its own name, or that of the nearest thing it is in."""
        while name and name not in self._shapes:
            name = name.rpartition(".")[0]
        return name or None

    def _padded_axes(self, entry: str, name: str, leaf: Any) -> list[tuple[int, str]]:
        words = self._shapes[entry]
        if "..." in words and leaf.ndim >= len(words) - 1:
            gap = words.index("...")
            words = [*words[:gap], *[""] * (leaf.ndim - len(words) + 1), *words[gap + 1 :]]
        if len(words) != leaf.ndim or words[0] in self._axes:
            declared = " ".join(self._shapes[entry])
            raise ShapeError(f"{name} has {leaf.ndim} axes, which does not suit {declared!r}.")
        return [(axis, word) for axis, word in enumerate(words) if word in self._axes]


def _words(name: str, text: Any, axes: Sequence[str]) -> list[str]:
    words = text.split() if isinstance(text, str) else []
    if not words or words.count("...") > 1 or words[0] in axes:
        raise ValueError(
            f"shapes[{name!r}] must name the axes, with the rows first and at most one '...', "
            f"as in 'batch {axes[0]} ...', not {text!r}."
        )
    return words


def _sizes(lengths: Lengths) -> dict[str, int]:
    return lengths.sizes if lengths else {}


def _longest(lengths: Sequence[Lengths]) -> dict[str, int]:
    return {name: max(_sizes(own)[name] for own in lengths) for name in _sizes(lengths[0])}


def _narrowed(leaf: Any, axis: int, size: int) -> Any:
    return leaf[(*[slice(None)] * axis, slice(size))]


def _extended(leaf: Any, axis: int, size: int, fill: Any) -> Any:
    if leaf.shape[axis] == size:
        return leaf
    shape = (*leaf.shape[:axis], size, *leaf.shape[axis + 1 :])
    if is_cupys(leaf):
        with leaf.device:
            longer = np.full_like(leaf, fill, shape=shape)
            _narrowed(longer, axis, leaf.shape[axis])[...] = leaf
        return longer
    longer = leaf.new_full(shape, fill) if is_tensor(leaf) else np.full(shape, fill, leaf.dtype)
    _narrowed(longer, axis, leaf.shape[axis])[...] = leaf
    return longer
