"""The operators that the native code has PyTorch run, each in its place: draws, and fallbacks.

So `torch.manual_seed` gives eager's numbers, in loops too. A draw is a value like any other
afterwards, which a gradient keeps and never makes again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from treadle.api.custom_rules import custom_vjp
from treadle.errors import ShapeError, UnsupportedError, located, user_source
from treadle.graph import ops
from treadle.graph.dtypes import DType, is_inexact
from treadle.graph.sizes import Shape
from treadle.torch._importer import as_array
from treadle.torch._metadata import aten, dtype_of, example, is_random, tensors_in, torch_dtype
from treadle.torch._source import examples
from treadle.torch._source.session import session
from treadle.tracing.foreign import as_numpy, as_tensor
from treadle.tracing.operands import broadcast_shapes, shape_of
from treadle.tracing.tensors import mapped
from treadle.tracing.trace import current
from treadle.tracing.tracer import Tracer, python_int, wrap
from treadle.transforms.custom import stop_gradient

_FILLS = {"bernoulli", "cauchy", "exponential", "geometric", "log_normal", "normal", "random"}
_FILLS = {f"{name}_" for name in (*_FILLS, "uniform")}
_LIKE = {"rand_like", "randn_like", "randint_like"}
_OTHERS = {"rand", "randn", "randint", "randperm", "bernoulli", "normal", "poisson", "multinomial"}


def _at_run_time(
    name: str, function: Callable[..., Any], given: Any, types: Sequence[tuple[DType, Shape]]
) -> list[Any]:
    """The tensors that `function(*given)` gives in each call, with tensors for the arrays."""
    operands, source = examples.tracers_in(given), user_source()
    are_numbers, count = [x.weak for x in operands], len(operands)
    outline = examples.filled(given, map(_Place, range(count)))

    def target(*arrays: Any) -> list[Any]:
        real = [x.item() if weak else as_tensor(x) for x, weak in zip(arrays, are_numbers)]
        result = function(*mapped(lambda x: real[x] if type(x) is _Place else x, outline))
        found = [result] if type(result) is torch.Tensor else tensors_in(result)
        if [n for x in found for n in x.shape] != arrays[count].tolist():
            raise ShapeError(located(f"the shape of the result of {name} depends on data", source))
        return [as_numpy(x) for x in found]

    lengths = [ops.broadcast(ops.size_value(n), (1,)) for _, shape in types for n in shape]
    values = [stop_gradient(x.value) for x in operands]
    values.append(ops.concat(lengths, 0) if lengths else ops.constant(np.zeros(0, np.int64)))
    current().world.python_calls.append((name, source))
    session().foreign_steps += 1
    return [as_array(x) for x in ops.callback(target, values, types)]


class _Place(int):
    """Stands for an operand."""


def is_draw(op: Any) -> bool:
    """Whether it is a random operator whose result has no gradient."""
    is_out = any(a.is_out for a in op._schema.arguments)
    return is_random(op) and not is_out and op._opname in (*_FILLS, *_LIKE, *_OTHERS)


def draw(op: Any, args: Any, kwargs: dict[str, Any], apply: Callable[..., Any]) -> Any:
    name, first = op._opname, args[0]
    if current().world.gpu is not None:  # It would be the CPU's generator that drew.
        advice = 'Pass the numbers in, use td.random, or use torch.compile(backend="treadle").'
        raise UnsupportedError(located(f"{op} cannot be compiled for a GPU. {advice}"))
    current().world.generators.uses_pytorchs = True
    if name not in _FILLS and name not in _LIKE:
        like = example(examples.node_for(op, args, kwargs)[0])
        types = [(dtype_of(like.dtype), _drawn_shape(op, args, kwargs))]
        return _at_run_time(str(op), lambda a, k: op(*a, **k), (args, kwargs), types)[0]
    # Numbers are drawn in the order of memory, and the tensor's contents are not needed.
    order, own = examples.order_of(first), torch_dtype(first.dtype)

    def run(shape: Any, rest: Any, kwargs: Any) -> Any:
        return op(torch.empty_permuted(shape, order, dtype=own), *rest, **kwargs)

    types = [(dtype_of(kwargs.get("dtype") or own), first.dims)]
    (drawn,) = _at_run_time(str(op), run, (first.shape, args[1:], kwargs), types)
    return drawn if name in _LIKE else apply(aten.copy_.default, (first, drawn))


def _drawn_shape(op: Any, args: Any, kwargs: dict[str, Any]) -> Shape:
    given = dict(zip((a.name for a in op._schema.arguments), args)) | kwargs
    if "size" in given or "n" in given:
        return shape_of(given.get("size", given.get("n")))
    if op._opname == "multinomial":
        return (*args[0].dims[:-1], *shape_of(args[1]))
    return broadcast_shapes(*(x.dims for x in examples.tracers_in(args)))


def fall_back(op: Any, args: Any, kwargs: dict[str, Any], like: Any) -> Any:
    """Have PyTorch run an operator, and its gradient. `like` is an example of its result."""
    operands, results = examples.tracers_in((args, kwargs)), tensors_in(like)
    floats = [k for k, x in enumerate(operands) if not x.weak and is_inexact(x.dtype)]
    obstacles = {
        "it writes to a tensor, or gives a view": op._schema.is_mutable or op.is_view,
        "the size of its result depends on data": torch.Tag.dynamic_output_shape in op.tags,
        "it does not give tensors": len(results) != (len(like) if type(like) is list else 1),
        "its gradient would draw again": is_random(op) and floats and session().trains,
    }
    for obstacle in (text for text, present in obstacles.items() if present):
        raise UnsupportedError(located(f"{op} cannot be compiled, or run in PyTorch: {obstacle}"))
    if torch.Tag.pointwise in op.tags:
        shapes = [broadcast_shapes(*(x.dims for x in operands))] * len(results)
    else:
        for n in examples.sizes_in(operands):
            int(python_int(n))
        shapes = [tuple(x.shape) for x in results]
    types = [(dtype_of(x.dtype), shape) for x, shape in zip(results, shapes)]
    outline = examples.filled((args, kwargs), map(_Operand, range(len(operands))))

    def run(*real: Any) -> Any:
        args, kwargs = mapped(lambda x: real[x] if type(x) is _Operand else x, outline)
        return op(*args, **kwargs)

    def pull(real: list[Any], cotangents: list[Any]) -> list[Any]:
        with torch.inference_mode(False), torch.enable_grad():
            real = [x.clone().requires_grad_() if k in floats else x for k, x in enumerate(real)]
            pairs = [(y, c.conj()) for y, c in zip(tensors_in(run(*real)), cotangents)]
            pairs, wanted = [pair for pair in pairs if pair[0].requires_grad], floats
            inputs = [real[k] for k in wanted]
            if not pairs:
                return [torch.zeros_like(x) for x in inputs]
            outputs, given = zip(*pairs)
            found = torch.autograd.grad(outputs, inputs, given, materialize_grads=True)
        return [x.conj() for x in found]

    def with_floats(chosen: Sequence[Tracer]) -> list[Tracer]:
        replaced = {k: wrap(x.value, operands[k].form) for k, x in zip(floats, chosen)}
        return [replaced.get(k, x) for k, x in enumerate(operands)]

    def forward(chosen: list[Tracer]) -> list[Any]:
        return _at_run_time(str(op), run, with_floats(chosen), types)

    def backward(chosen: list[Tracer], cotangents: list[Tracer]) -> tuple[Any]:
        given = with_floats(chosen), [as_array(x) for x in cotangents]
        return (_at_run_time(str(op), pull, given, [(x.dtype, x.dims) for x in chosen]),)

    if floats and session().trains:
        function = custom_vjp(forward)
        function.defvjp(lambda chosen: (forward(chosen), chosen), backward)
        found = [as_array(x) for x in function([operands[k] for k in floats])]
    else:
        found = forward([operands[k] for k in floats])
    return found if type(like) is list else found[0]


class _Operand(int):
    """Stands for one of the operator's operands."""
