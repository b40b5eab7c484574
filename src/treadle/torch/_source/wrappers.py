"""Tensors of a subclass that wraps plain ones, as torchao's quantized weights do.

Such a class takes itself apart with `__tensor_flatten__`. Traced code holds the parts. Each of
PyTorch's functions is given the subclass again, around `Operand`s, so that its own Python decides
which operators run.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from treadle.errors import UnsupportedError, located
from treadle.tracing.dispatch import TORCH
from treadle.tracing.outside import unseen
from treadle.tracing.outside.purity import ARITHMETIC
from treadle.tracing.outside.script import Ref
from treadle.tracing.outside.world import World


class Wrapper:
    def __init__(self, model: Any, part: Callable[[str], Any]) -> None:
        """`part` gives what traced code holds for each of the model's tensors, by its name."""
        names, self._options = model.__tensor_flatten__()
        self._model, self._parts = model, {name: part(name) for name in names}

    def around(self, theirs: Callable[[Any], Any]) -> Any:
        """An object of the real class, which holds what `theirs` gives for each part."""
        parts, model = {name: theirs(x) for name, x in self._parts.items()}, self._model
        layout = model.shape, model.stride()
        with torch._C._InferenceMode(True):  # Like an `Operand`, it stays below autograd.
            return type(model).__tensor_unflatten__(parts, self._options, *layout)

    def __stands_for__(self) -> Any:
        return self._model

    def __reaches__(self) -> list[Any]:
        return list(self._parts.values())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(method := getattr(type(self._model), name, None)):
            return functools.partial(TORCH["call"], method, self)
        return TORCH["call"](operator.attrgetter(name), self)

    def __len__(self) -> int:
        return len(self._model)


def _special(name: str) -> Callable[..., Any]:
    return lambda self, *args: TORCH["call"](getattr(type(self._model), name), self, *args)


_OPERATORS = [side + name for name in ARITHMETIC for side in ("", "r", "i")]
for _name in [*_OPERATORS, "eq", "ne", "lt", "le", "gt", "ge", "neg", "bool", "getitem"]:
    if hasattr(torch.Tensor, f"__{_name}__"):
        setattr(Wrapper, f"__{_name}__", _special(f"__{_name}__"))


def shadow(world: World, ref: Ref) -> Wrapper:
    """Its parts are live, as any tensor's contents are. All else about it is guarded."""
    script, x = world.script, ref.value
    if x.requires_grad:
        problem = f"{ref.name} is a {type(x).__name__} that needs a gradient"
        raise UnsupportedError(located(f"{problem}. Use torch.compile, or turn that off."))
    script.guard(ref, "type({0}) is {1} and not {0}.requires_grad", type(x))
    layout = x.shape, copy.deepcopy(x.__tensor_flatten__())
    script.guard(ref, "({0}.shape, {0}.__tensor_flatten__()) == {1}", layout)
    classes = [cls for cls in type(x).__mro__ if cls not in torch.Tensor.__mro__]
    unseen.fix_reads(world, classes, whole=True)
    return Wrapper(x, lambda name: world.enter(script.attribute(ref, name)))
