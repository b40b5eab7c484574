"""Running an operator on an example, to learn what converters read from an FX node.

That is the dtype, the rank and the memory order of its results, and whether they are views. The
example holds zeros, since PyTorch's kernels for tensors without data import Dynamo.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

from treadle.errors import TorchCheckError, UnsupportedError, located
from treadle.graph import sizes
from treadle.graph.dtypes import DType, kind
from treadle.graph.ir import Value
from treadle.graph.sizes import Size
from treadle.torch._metadata import (
    aten,
    is_random,
    memory_order,
    operators,
    shares_memory,
    tensors_in,
    torch_dtype,
)
from treadle.torch._source.session import session
from treadle.tracing.operands import size_of
from treadle.tracing.tensors import mapped
from treadle.tracing.trace import current
from treadle.tracing.tracer import Tracer

# Zeros would not fit these: a mask of them picks nothing. Each gives a tensor like its first.
_LIKE_FIRST = operators("index_put.default _unsafe_index_put.default")
_ANY_ORDER = operators("view.default view.dtype view_as_complex.default as_strided.default")
_CONVOLUTIONS = operators("conv1d.default conv2d.default conv3d.default convolution.default")
_SAME_SIZES = operators("batch_norm.default copy_.default")
_LARGE_BYTES = 1 << 20


class _Like(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    order: tuple[int, ...]

    def zeros(self, device: str) -> torch.Tensor:
        dtype = torch_dtype(self.dtype)
        made = torch.empty_permuted(self.shape, self.order, dtype=dtype, device=device)
        if device == "meta":
            return made
        if made.nbytes > _LARGE_BYTES:  # NumPy's zeros cost nothing until they are touched.
            blank = torch.from_numpy(np.zeros(made.nbytes, np.uint8)).view(dtype)
            made = blank.as_strided(made.shape, made.stride())
        else:
            made.zero_()
        if made.ndim > 1 and kind(self.dtype) in "fc":
            made.diagonal(0, -2, -1).fill_(1)  # So that a matrix has an inverse.
        return made


class _Meta(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        if key != "trains":
            raise KeyError(key)
        return session().trains  # It costs a guard, so only if a converter asks.


def guessed(size: Size, guess: int = 2) -> int:
    """A size in the call being traced. What only the run knows is guessed."""
    if isinstance(size, int):
        return size
    trace = current()

    def value(symbol: Any) -> int:
        if symbol in trace.examples:
            return int(trace.examples[symbol])
        if (found := _computed(symbol)) is not None:
            return found
        high = guessed(symbol.high, guess) if symbol.high is not None else guess
        low = symbol.low if isinstance(symbol.low, int) else None
        return min(guess, high) if low is None else max(min(guess, high), low)

    return int(sizes.fold(trace.resolve(size), value))


def _computed(symbol: Any) -> int | None:
    """A size that is no polynomial, if the call's own sizes and numbers decide it."""
    trace, known = current(), session().sizes
    if symbol not in known:
        known[symbol] = None
        if isinstance(symbol, Value) and symbol.node is not None and trace.can_decide(symbol):
            inputs, evaluate = trace.evaluator([symbol])
            with contextlib.suppress(Exception):  # It is a check, and the call fails it.
                known[symbol] = int(evaluate(*(trace.examples[x] for x in inputs))[0])
    return known[symbol]


def order_of(x: Tracer) -> tuple[int, ...]:
    """The axes from outermost to innermost, as far as that is known."""
    axes = range(x.ndim)
    strides = x.known_strides() if len(axes) > 1 and not x.is_row_major() else None
    if strides is None:
        return tuple(axes)
    steps = [abs(guessed(n)) for n in strides]
    moving = [axis for axis, n in enumerate(x.dims) if steps[axis] and guessed(n) > 1]
    ranked = iter(sorted(moving, key=lambda axis: -steps[axis]))
    return tuple(next(ranked) if axis in moving else axis for axis in axes)


def _number(x: Tracer, size: Callable[[Size], int]) -> Any:
    if kind(x.dtype) in "iu":
        return size(size_of(x))
    if (known := current().examples.get(x.value)) is not None:
        return known
    return {"b": True, "f": 1.0, "c": 1j}[kind(x.dtype)]


def _attempts(op: Any, operands: list[Tracer], given: Any) -> Iterator[list[Any]]:
    """What to put for the operands: first the call's own sizes, then other guesses at the rest."""

    def described(size: Callable[[Size], int]) -> list[Any]:
        return [
            _number(x, size) if x.weak else _Like(x.dtype, tuple(map(size, x.dims)), order(x))
            for x in operands
        ]

    def order(x: Tracer) -> tuple[int, ...]:
        return tuple(range(x.ndim)) if op in _ANY_ORDER else order_of(x)

    yield described(guessed)
    found = [current().example(n) for n in sizes_in(operands)]
    if None in found or any(x.weak and kind(x.dtype) == "f" for x in operands):
        mapped(lambda x: found.append(x) if type(x) is int else None, given)
        for guess in dict.fromkeys([1, 0, *(n for n in found if n is not None and 0 < n < 2**16)]):
            yield described(lambda n, guess=guess: guessed(n, guess))  # type: ignore[misc]


def sizes_in(operands: list[Tracer]) -> list[Size]:
    whole = [size_of(x) for x in operands if x.weak and kind(x.dtype) in "iu"]
    return [*whole, *(n for x in operands for n in x.dims)]


def tracers_in(given: Any) -> list[Tracer]:
    found: list[Tracer] = []
    mapped(lambda x: found.append(x) or x if isinstance(x, Tracer) else x, given)  # type: ignore[func-returns-value]
    return found


def filled(given: Any, values: Any) -> Any:
    """Some arguments, with these in the places of their tracers."""
    left = iter(values)
    return mapped(lambda x: next(left) if isinstance(x, Tracer) else x, given)


def _run(op: Any, given: Any, likes: list[Any], device: str) -> tuple[Any, bool]:
    """The result, and whether it shares the memory of the first argument."""
    args, kwargs = filled(given, (x.zeros(device) if type(x) is _Like else x for x in likes))
    if op in _LIKE_FIRST:
        return args[0], False
    if op is aten.masked_scatter.default:
        return aten.broadcast_tensors(args[:2])[0].contiguous(), False
    with contextlib.ExitStack() as stack:
        if is_random(op) or op.namespace != "aten":
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            args, kwargs = mapped(
                lambda x: None if isinstance(x, torch.Generator) else x, (args, kwargs)
            )
        result = op(*args, **kwargs)
    for x in tensors_in(result):
        if x.device.type not in ("cpu", device) or x.layout != torch.strided or x.is_nested:
            raise UnsupportedError(f"it gives a tensor on {x.device} with the layout {x.layout}")
    return result, op.is_view and (not op._can_decompose() or shares_memory(result, args[0]))


def _convolved(op: Any, given: Any, likes: list[Any]) -> torch.Tensor | None:
    """Convolving zeros takes as long as the model does. A batch of no images tells the same."""
    x, weight, *_ = arrays = [like for like in likes if type(like) is _Like]
    is_plain = all(y.dtype == x.dtype and y.order == tuple(sorted(y.order)) for y in arrays)
    if not is_plain or kind(x.dtype) != "f" or len(x.shape) != len(weight.shape) or 0 in x.shape:
        return None
    blanks = [
        torch.empty(y.shape, dtype=torch_dtype(y.dtype)) if type(y) is _Like else y for y in likes
    ]
    args, kwargs = filled(given, [blanks[0][:0], *blanks[1:]])
    with contextlib.suppress(RuntimeError):  # The message should have the real sizes.
        empty = op(*args, **kwargs)
        return torch.empty((x.shape[0], *empty.shape[1:]), dtype=empty.dtype, device="meta")
    return None


def _in_miniature(op: Any, given: Any, likes: list[Any]) -> torch.Tensor | None:
    """For an operator whose result has only its operands' sizes, and which is given large ones."""
    shapes = [x.shape for x in likes if type(x) is _Like]
    if max(map(math.prod, shapes), default=0) < _LARGE_BYTES // 64:
        return None
    lengths = sorted({0, 1}.union(*shapes))
    small = [
        x._replace(shape=tuple(map(lengths.index, x.shape))) if type(x) is _Like else x
        for x in likes
    ]
    with contextlib.suppress(RuntimeError, IndexError, ValueError):
        made, is_view = _run(op, given, small, "cpu")
        if type(made) is torch.Tensor and not is_view and (order := memory_order(made)) is not None:
            shape = [lengths[n] for n in made.shape]
            return torch.empty_permuted(shape, order, dtype=made.dtype, device="meta")
    return None


def _result(op: Any, given: Any, likes: list[Any]) -> tuple[Any, bool]:
    """The kernels of others may have effects, and zeros may be no good as indices or matrices."""
    if op in _CONVOLUTIONS and (found := _convolved(op, given, likes)) is not None:
        return found, False
    keeps_sizes = op.namespace == "aten" and (torch.Tag.pointwise in op.tags or op in _SAME_SIZES)
    if keeps_sizes and (found := _in_miniature(op, given, likes)) is not None:
        return found, False
    is_ours = op.namespace in ("aten", "prims")
    try:
        return _run(op, given, likes, "cpu" if is_ours else "meta")
    except (RuntimeError, IndexError, ValueError) as error:
        has_indices = any(type(x) is _Like and kind(x.dtype) in "biu" for x in likes)
        by_data = "LinAlgError" in type(error).__name__ or "assert" in op._opname
        if is_ours and not (has_indices or by_data or is_random(op)):
            raise
        if is_ours and ("not implemented for" in str(error) or "not supported" in str(error)):
            raise
        with contextlib.suppress(Exception):
            return _run(op, given, likes, "meta" if is_ours else "cpu")
        raise


def _without_data(x: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        return [_without_data(part) for part in x] if isinstance(x, tuple | list) else x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _node(op: Any, given: Any, likes: list[Any]) -> fx.Node:
    result, is_view = _result(op, given, likes)
    graph = fx.Graph()
    inputs = [graph.placeholder(f"x{k}") for k in range(len(likes))]
    for node, x in zip(inputs, likes):
        node.meta["val"] = x.zeros("meta") if type(x) is _Like else x
    args, kwargs = filled(given, inputs)
    node = graph.call_function(op, tuple(args), kwargs)
    node.meta = _Meta(val=_without_data(result), alias=is_view, inputs=inputs)
    return node


def node_for(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[fx.Node, dict[fx.Node, Any]]:
    """A call as a node with examples, and the tracer that each of its inputs stands for."""
    given, nodes, errors = (args, kwargs), session().nodes, []
    operands = tracers_in(given)
    outline = repr(filled(given, [...] * len(operands)))
    for likes in _attempts(op, operands, given):
        key = op, outline, tuple((type(x), x) for x in likes)
        try:
            node = nodes[key] = nodes.get(key) or _node(op, given, likes)
        except (RuntimeError, IndexError, ValueError) as error:
            errors.append(error)
        else:
            return node, dict(zip(node.meta["inputs"], operands))
    if isinstance(errors[0], UnsupportedError):
        raise errors[0]
    trace = current()  # Other sizes may not fail.
    trace.guard_examples([n for n in sizes_in(operands) if trace.example(n) is not None])
    cls = TorchCheckError if type(errors[0]) is RuntimeError else type(errors[0])
    raise cls(located(str(errors[0]))) from None
