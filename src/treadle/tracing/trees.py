"""Pytrees: tuples, lists, dicts, named tuples, dataclasses and None, with anything else a leaf."""

from __future__ import annotations

import copy
import dataclasses
import functools
import threading
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import optree

from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.tracer import Tracer

Structure: TypeAlias = optree.PyTreeSpec

_NAMESPACE = "treadle"
_lock = threading.Lock()
_registered: set[type] = set()

# A dict is iterated in insertion order, so its order is part of its structure. Never exited.
_ordered = optree.dict_insertion_ordered(True, namespace=_NAMESPACE)
_ordered.__enter__()


def register(cls: type, take_apart: Callable[..., Any], rebuild: Callable[..., Any]) -> None:
    """Make a class a node, with optree's pair of functions."""
    kind: Any = cls
    optree.register_pytree_node(kind, take_apart, rebuild, namespace=_NAMESPACE)


class Alternatives:
    """A result that is one of some arrays and numbers. It is rebuilt as the one that `tag` picks.

    `forms` says for each whether it is a Python number (0), a NumPy scalar (1) or an array (2).
    """

    def __init__(self, forms: Sequence[int], tag: Any, *options: Any) -> None:
        self.forms, self.children = tuple(map(int, forms)), (tag, *options)


class _Position(int):
    """A leaf that stands for its own place among the leaves."""


def typical(structure: Structure) -> tuple[list[int], Structure]:
    """The places of a result's leaves, and its structure, if arrays are picked over numbers."""
    return flatten(structure.unflatten(map(_Position, range(structure.num_leaves))))


def _picked(forms: tuple[int, ...], children: Any) -> Any:
    tag, *options = children
    if isinstance(tag, _Position):
        return options[forms.index(max(forms))]
    if isinstance(tag, Tracer):  # A saved function is being traced.
        return FUNCTIONS[Alternatives](tag, options, forms)
    form, option = forms[int(tag)], options[int(tag)]
    if form == 0:
        return option.item()
    return np.asarray(option) if form == 2 and isinstance(option, np.generic) else option


register(Alternatives, lambda x: (x.children, x.forms, ("tag", *x.forms)), _picked)


def _is_state(cls: type, name: str) -> bool:
    """Whether an attribute is part of the value: not Python's own note, nor a cached property."""
    cached = isinstance(getattr(cls, name, None), functools.cached_property)
    return not cached and not name.startswith("__")


def _register(cls: type) -> None:
    declared = [field.name for field in dataclasses.fields(cls)]
    # A property keeps its value under another name.
    fields = tuple(name for name in declared if not isinstance(getattr(cls, name, None), property))
    known, members = set(fields), (item for base in cls.__mro__ for item in vars(base).items())
    slots = [n for n, x in members if type(x) is types.MemberDescriptorType and n not in known]
    slots = [name for name in slots if _is_state(cls, name)]

    def rebuild(names: tuple[str, ...], children: Any) -> Any:
        # `__post_init__` has run once already. One that is a dict too keeps its items in step.
        maker: Any = cls if issubclass(cls, dict) else object
        made = maker.__new__(cls)
        for name, child in zip(names, children):
            maker.__setattr__(made, name, child)
        return made

    def take_apart(x: Any) -> Any:
        names, own = fields, getattr(x, "__dict__", ())
        if slots or not known.issuperset(own):  # `__post_init__` may have added some.
            names += tuple(n for n in own if n not in known and _is_state(cls, n))
            names += tuple(n for n in slots if hasattr(x, n))
        return [getattr(x, name) for name in names], names, names

    with _lock:
        if cls not in _registered:
            register(cls, take_apart, rebuild)
            _registered.add(cls)


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    """The leaves and the structure; `structure.unflatten(leaves)` puts them together again."""
    while True:
        leaves, structure = optree.tree_flatten(tree, is_leaf, namespace=_NAMESPACE)
        records = [x for x in leaves if hasattr(type(x), "__dataclass_fields__")]
        if not (records := [x for x in records if is_leaf is None or not is_leaf(x)]):
            return leaves, structure
        for cls in {x.__class__ for x in records} - _registered:
            _register(cls)
        # A proxy for a dataclass from outside is taken apart as a copy of it would be.
        if proxies := {id(x) for x in records if type(x) is not x.__class__}:
            tree = structure.unflatten(copy.copy(x) if id(x) in proxies else x for x in leaves)


def has_attributes(x: Any) -> bool:
    """Whether `x` is a tuple with attributes of its own, which a pytree would drop."""
    return isinstance(x, tuple) and bool(getattr(x, "__dict__", None))


@functools.lru_cache(maxsize=256)
def may_drop_attributes(structure: Structure) -> bool:
    cls = structure.type
    is_open = cls is not None and issubclass(cls, tuple) and bool(cls.__dictoffset__)
    return is_open or any(map(may_drop_attributes, structure.children()))


@functools.lru_cache(maxsize=256)
def has_number_keys(structure: Structure) -> bool:
    """Structures are equal if their keys are, as 1, 1.0 and True all are."""
    is_dict = structure.type is not None and issubclass(structure.type, dict)
    has_any = is_dict and any(type(key) is not str for key in structure.entries())
    return has_any or any(map(has_number_keys, structure.children()))


def with_items(record: Any, items: Iterable[Any]) -> Any:
    """A named tuple with other items, and the same attributes."""
    made = record._make(items)
    if has_attributes(record):
        vars(made).update(vars(record))
    return made


def leaves_like(structure: Structure, tree: Any) -> list[Any] | None:
    """The leaves of `tree` if it has this structure, but for the order of dict keys."""
    leaves, own = flatten(tree)
    if own == structure:
        return leaves
    try:
        return structure.flatten_up_to(tree) if own.is_prefix(structure) else None
    except ValueError:
        return None


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return structure.unflatten(map(function, leaves))


def leaf_names(structure: Structure, root: str) -> list[str]:
    """Each leaf as Python would spell it: `state[0]['h']`."""
    return [
        root + "".join(f"[{entry.entry!r}]" for entry in accessor)
        for accessor in structure.accessors()
    ]


def describe(structure: Structure) -> str:
    return str(structure).removeprefix("PyTreeSpec(").split(", namespace=")[0].removesuffix(")")
