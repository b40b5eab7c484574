"""What traced code holds for a tensor, for its shape, and for a result such as that of `max`.

`methods` gives `Tensor` its methods and operators.
"""

from __future__ import annotations

import collections
import functools
import math
from typing import Any

import torch

from treadle.errors import TraceError, UnsupportedError, located
from treadle.torch._metadata import torch_dtype
from treadle.torch._source.devices import CPU, refuse_autocast
from treadle.torch._source.session import session
from treadle.tracing import foreign
from treadle.tracing.boxes import serials
from treadle.tracing.outside.script import Ref
from treadle.tracing.tensors import TracedTensor
from treadle.tracing.trace import current
from treadle.tracing.tracer import Tracer


class Tensor(TracedTensor, torch.Tensor):
    _ref: Ref | None = None  # Set if it is the caller's own.
    _serial: int

    def __new__(cls, array: Tracer) -> Tensor:
        session()  # Its settings are read before the function can change them.
        with torch._C._DisableTorchDispatch():
            made = torch.Tensor._make_wrapper_subclass(
                cls, (), dtype=torch_dtype(array.dtype), device=CPU
            )
        vars(made).update(_array=array, _serial=next(serials))
        return made

    def __init__(self, array: Tracer) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise UnsupportedError(located(f"{op} was reached in a way that cannot be compiled"))

    def __stands_for__(self) -> torch.Tensor:
        """An object of the type that this would have in plain Python."""
        empty = torch.empty(0, dtype=self.dtype)
        is_parameter = self._ref is not None and isinstance(self._ref.value, torch.nn.Parameter)
        return torch.nn.Parameter(empty, requires_grad=False) if is_parameter else empty

    def _marked(self, requires_grad: Any) -> Tensor:
        """As a leaf of the function's own. Nobody can ask for its gradient, so none is taken."""
        vars(self)["_is_leaf"] = is_leaf = bool(requires_grad)
        session().has_leaves |= is_leaf
        return self

    def _rebind(self, array: Tracer) -> None:
        """Show other memory from now on, as after `unsqueeze_`."""
        is_older = any(self._serial < log.serial for log in current().journals[-1:])
        if self._ref is not None or is_older:
            problem = "this changes the shape or the memory of a tensor in place"
            raise UnsupportedError(located(f"{problem}. Assign the result of a plain operator."))
        vars(self)["_array"] = array


def given(array: Tracer, ref: Ref) -> Tensor:
    """The tensor for an argument, or for one that is read from outside."""
    state = session()
    if foreign.is_tensor(ref.value):
        foreign.refuse_subclass(ref.value, ref.name)
        if ref.value.requires_grad and state.world.declare is None and state.world.frozen is None:
            raise TraceError(located(f"{ref.name} needs a gradient, so it cannot be a constant"))
    if state.world.gpu is not None:
        refuse_autocast(in_each_call=True)
    made = Tensor(array)
    vars(made)["_ref"] = state.sources[array.value] = ref
    return made


class Size(tuple[Any, ...]):
    """A `torch.Size` that can hold traced ints."""

    __slots__ = ()

    @classmethod
    def _make(cls, lengths: Any) -> Size:
        return cls(lengths)

    def __finished__(self) -> Any:
        return torch.Size, (tuple(self),)

    def __stands_for__(self) -> torch.Size:
        return torch.Size()

    def numel(self) -> Any:
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        found = tuple.__getitem__(self, index)
        return Size(found) if isinstance(index, slice) else found

    def __add__(self, other: Any) -> Any:
        return Size((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return Size((*other, *self)) if isinstance(other, tuple) else NotImplemented

    def __repr__(self) -> str:
        return f"torch.Size({list(self)})"


@functools.cache
def record_like(cls: Any) -> Any:
    """A named tuple for one of `torch.return_types`. Loops and branches can carry those."""
    define: Any = collections.namedtuple
    made = define(cls.__name__, cls.__match_args__)
    made.__finished__ = lambda self: (cls, (tuple(self),))
    return made
