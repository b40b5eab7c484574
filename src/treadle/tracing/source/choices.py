"""Values whose very kind is decided at run time: None or an array, one string or another."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from treadle.errors import TraceError, located
from treadle.graph import ops
from treadle.graph.dtypes import BOOL, INT64, DType
from treadle.graph.ir import Value
from treadle.tracing import trees
from treadle.tracing.boxes import NO
from treadle.tracing.dispatch import FUNCTIONS
from treadle.tracing.operands import lift, python_number, result_type, value_of
from treadle.tracing.source.state import NOTHING, UNBOUND, Marker
from treadle.tracing.tensors import TracedTensor
from treadle.tracing.trace import current, is_tracing
from treadle.tracing.tracer import Form, Tracer, wrap

FORGOTTEN = Marker("<an object made in a compiled loop>")
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_OTHER_OPERATORS = "eq ne lt le gt ge neg pos abs invert getitem setitem"


class Choice:
    """`options[tag]`, for a tag known only at run time. No two options are of one kind."""

    __slots__ = ("_options", "_tag")

    def __init__(self, tag: Value, options: Sequence[Any]) -> None:
        self._tag, self._options = tag, tuple(options)

    def __reaches__(self) -> tuple[Any, ...]:
        return self._options

    def __traced__(self) -> Any:
        return self.__promoted__(broadcasts=False)

    def __promoted__(self, broadcasts: bool = True) -> Any:
        """As one tracer, for `td.scan`, the transformations and their kin, which need one type."""
        value = narrowed(self)
        value = settled(value) if holds_numbers(value) else value
        return _promoted(value, broadcasts) if type(value) is Choice else value

    def __apply__(self, function: Callable[[Any], Any]) -> Any:
        return apply(function, narrowed(self))

    def __copy__(self) -> Any:
        return apply(copy.copy, self)

    def __deepcopy__(self, memo: Any) -> Any:
        return apply(copy.deepcopy, self)

    def __len__(self) -> int:
        return int(length_of(self)) if holds_numbers(self) else len(decided(self))

    def __iter__(self) -> Iterator[Any]:
        if holds_numbers(self):
            return iter([apply(operator.getitem, self, k) for k in range(len(self))])
        x = narrowed(self)
        items: Iterator[Any] = iter(decided(x) if isinstance(x, Choice) else x)
        return items

    def __is_integer__(self) -> bool:
        return False

    def __array_ufunc__(self, ufunc: np.ufunc, name: str, *args: Any, **options: Any) -> Any:
        return _call(getattr(ufunc, name), args, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if not any(isinstance(x, Choice) for x in (*args, *options.values())):
            return lift(0).__array_function__(function, types, args, options)  # It is in a list.
        return _call(function, args, options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not is_tracing():
            raise AttributeError(name)
        return apply(lambda x: getattr(x, name), narrowed(self))

    def __repr__(self) -> str:
        return " or ".join(map(repr, self._options))


def _call(function: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]) -> Any:
    """A NumPy function that unconverted code gave a choice to."""
    if type(out := options.get("out")) is tuple and len(out) == 1:
        options = options | {"out": out[0]}

    def call(*given: Any) -> Any:
        return function(*given[: len(args)], **dict(zip(options, given[len(args) :])))

    return apply(call, *args, *options.values())


def _ends(x: Any) -> list[Any]:
    """The options of a value, with those of the choices among them."""
    return [y for option in x._options for y in _ends(option)] if isinstance(x, Choice) else [x]


def flattened(x: Any) -> tuple[Value, list[Any]]:
    """The `_ends` of a value, and a tag for them."""
    if not isinstance(x, Choice):
        return ops.size_value(0), [x]
    tag, options = ops.size_value(0), list[Any]()
    for k, (own, inner) in enumerate(map(flattened, x._options)):
        tag = ops.select(is_number(x._tag, k), ops.add(own, len(options)), tag)
        options += inner
    return x._tag if len(options) == len(x._options) else tag, options


def holds_numbers(x: Any) -> bool:
    """Whether `x` is a choice of nothing but numbers and arrays."""
    from treadle.tracing.source.mixed import is_scalar  # Its numbers are choices.

    return isinstance(x, Choice) and all(
        is_scalar(y) or isinstance(y, Tracer | TracedTensor | np.ndarray) for y in _ends(x)
    )


def has_several_ranks(x: Any) -> bool:
    return holds_numbers(x) and len({lift(y).ndim for y in _ends(x)}) > 1


def picked(x: Any, tag: Value, k: int) -> Any:
    """Nested lists, with option `k` for each choice in them that has this tag."""
    if type(x) in (list, tuple):
        return type(x)(picked(part, tag, k) for part in x)
    return x._options[k] if isinstance(x, Choice) and x._tag is tag and k < len(x._options) else x


def length_of(x: Choice) -> Any:
    """`len(x)`, for a choice of arrays."""
    return apply(lambda y: lift(y).shape[0] if lift(y).ndim else len(y), x)


def promotion(options: Sequence[Tracer]) -> DType:
    """NumPy's promotion of some tracers.

    A constant is mostly what a Python number became, as in `np.sqrt(0)`, so it is weak if it fits.
    """
    if len({x.dtype for x in options}) == 1:
        return options[0].dtype
    constants = [np.asarray(x.value.data) for x in options if not x.weak and _is_constant(x)]
    others = [x for x in options if x.weak or not _is_constant(x)]
    dtype = result_type(*others, *(number.item() for number in constants))
    with np.errstate(all="ignore"):
        fit = all(np.array_equal(x.astype(dtype), x, equal_nan=True) for x in constants)
    return dtype if fit and not all(x.weak for x in others) else result_type(*options)


def _is_constant(x: Tracer) -> bool:
    return not x.ndim and x.value.data is not None


def _promoted(x: Choice, broadcasts: bool) -> Any:
    """A choice of numbers and arrays as one array. A number is broadcast, if that is allowed."""
    options = [lift(y) for y in _ends(x)] if holds_numbers(x) else []
    options = [y for y in options if y.dims != (0,)] or options  # `np.array([])` has no type.
    ranks = {y.ndim for y in options}
    if not options or len(ranks - {0} if broadcasts else ranks) > 1:
        advice = "Give it one type and rank in every branch."
        raise TraceError(located(f"this value is {x!r}, depending on a branch. {advice}"))
    dtype, model = promotion(options), max(options, key=lambda y: y.ndim)

    def fitted(option: Any) -> Tracer:
        y = lift(option)
        if y.dims == (0,) and model.ndim:
            return wrap(ops.empty((0, *model.dims[1:]), dtype))
        value = value_of(y, dtype)
        return wrap(value if y.ndim else ops.broadcast(value, model.dims), Form.ARRAY)

    return apply(fitted, x)


def choice(tag: Value, options: Sequence[Any]) -> Any:
    if len(options) == 1 or tag.data is not None:
        return options[0 if len(options) == 1 else int(tag.data)]  # type: ignore[arg-type]
    return Choice(tag, options)


def one_of(tag: Tracer, options: Sequence[Tracer], forms: Sequence[int]) -> Any:
    """The value that `trees.Alternatives` stands for, from its traced leaves."""
    from treadle.tracing.source.branches import choose

    index = ops.minimum(ops.maximum(value_of(tag, INT64), 0), len(options) - 1)
    given = [wrap(x.value, Form(form)) for x, form in zip(options, forms, strict=True)]
    return choose(index, [functools.partial(lift, x) for x in given])


def parts(x: Any) -> tuple[Value, tuple[Any, ...]]:
    """The tag and the options of any value."""
    return (x._tag, x._options) if isinstance(x, Choice) else (ops.size_value(0), (x,))


def is_number(tag: Value, k: int) -> Value:
    """`tag == k`. Where the tag was selected from constants, that is the condition itself."""
    if (node := tag.made_by(ops.select)) is not None:
        condition, yes, no = node.inputs
        if yes.data is not None and no.data is not None:
            cases = [(condition, yes), (ops.invert(condition), no)]
            return functools.reduce(ops.bit_or, (test for test, n in cases if n.data == k), NO)
    return ops.eq(tag, k)


def renumbered(tag: Value, numbers: Sequence[int]) -> Value:
    """`numbers[tag]`."""
    if list(numbers) == list(range(len(numbers))):
        return tag
    result = ops.size_value(numbers[0])
    for k, number in list(enumerate(numbers))[1:]:
        result = ops.select(is_number(tag, k), ops.size_value(number), result)
    return result


def without(x: Choice, absent: Any, failure: ops.Failure) -> Any:
    """`x`, once the run has failed if it is `absent`."""
    tag, options = parts(x)
    for k, option in enumerate(options):
        if option is absent:
            ops.check(ops.ne(tag, k), failure)
            numbers = [j - (j >= max(k, 1)) for j in range(len(options))]
            return choice(renumbered(tag, numbers), options[:k] + options[k + 1 :])
    return x


def narrowed(x: Any) -> Any:
    """`x`, for a use that None would not allow."""
    if not isinstance(x, Choice):
        return x
    return without(x, None, ops.Failure(TypeError, "this value is None"))


def bound(x: Any, name: str) -> Any:
    """The value of a variable that a loop or a branch may have left unbound."""
    if not isinstance(x, Choice | Marker):
        return x
    message = f"cannot access local variable {name!r} where it is not associated with a value"
    if any(option is FORGOTTEN for option in parts(x)[1]):
        raise TraceError(
            located(
                f"`{name}` holds an object that was made in a compiled loop, and is not an array, "
                "a number or a container of them. Make it before the loop, or use it only there."
            )
        )
    if x is UNBOUND:
        raise UnboundLocalError(message)
    failure = ops.Failure(UnboundLocalError, message, verbatim=True)
    return without(x, UNBOUND, failure) if isinstance(x, Choice) else x


def apply(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, in one branch for each option of each argument that is a choice."""
    if not (found := [x for x in args if isinstance(x, Choice)]):
        return function(*args)
    from treadle.tracing.source import branches, mixed  # Merging branches makes choices.

    others = [x for x in found if not isinstance(x, mixed.Mixed)]
    if not others and (result := mixed.without_branching(function, args)) is not NOTHING:
        return result
    tag, options = parts((others or found)[0])

    def arm(k: int) -> Any:
        def option(x: Any) -> Any:
            shares = isinstance(x, Choice) and x._tag is tag and len(x._options) == len(options)
            return x._options[k] if shares else x

        return apply(function, *map(option, args))

    if holds_numbers((others or found)[0]) and (known := guarded(tag)) is not None:
        return arm(known)
    arms = [functools.partial(arm, k) for k in range(len(options))]
    return branches.choose(tag, arms, lenient=True)


def settled(x: Any) -> Any:
    """`x`, or its option if guards can decide that."""
    tag, options = parts(x)
    return x if (known := guarded(tag)) is None else options[known]


def guarded(x: Value, budget: int = 8) -> int | None:
    """A tag or a truth, under guards, if comparisons of the call's sizes are all that decide it.

    That is mostly whether a loop ran at all. A branch would keep the arrays after it from fusing.
    """
    if x.data is not None:
        return int(x.data)
    if x.node is None or not x.node.op.elementwise or not budget:
        return None
    op, inputs, trace = x.node.op, x.node.inputs, current()
    if op is ops.select:
        truth = guarded(inputs[0], budget - 1)
        return None if truth is None else guarded(inputs[2 - truth], budget - 1)
    if x.dtype != BOOL:
        return None
    if all(y.dtype == INT64 and trace.example(ops.as_size(y)) is not None for y in inputs):
        return int(bool(trace.concrete(x)))
    found = [guarded(y, budget - 1) if y.dtype in (BOOL, INT64) else None for y in inputs]
    if None in found or op.evaluate is None:
        return None
    return int(op.evaluate(*map(np.asarray, found, (y.dtype for y in inputs)), **x.node.params))


def is_option(x: Choice, other: Any) -> Any:
    """`x is other`."""
    tag, options = parts(x)
    found = [k for k, option in enumerate(options) if option is other]
    return python_number(ops.eq(tag, found[0])) if found else False


def _forward(name: str, function: Callable[..., Any], reflected: bool = False) -> None:
    def method(*args: Any) -> Any:
        args = args if name in ("eq", "ne") else tuple(map(narrowed, args))
        return apply(function, *(args[::-1] if reflected else args))

    setattr(Choice, f"__{name}__", method)


def decided(x: Choice) -> Any:
    """The option that the arguments decide, for Python's own protocols."""
    tag, options = parts(x)
    option = options[known if (known := guarded(tag)) is not None else python_number(tag)]
    return decided(option) if isinstance(option, Choice) else option


def _define_protocols() -> None:
    for name in _ARITHMETIC.split():
        _forward(name, getattr(operator, f"__{name}__"))
        _forward(f"r{name}", getattr(operator, f"__{name}__"), reflected=True)
        _forward(f"i{name}", getattr(operator, f"__i{name}__"))
    for name in _OTHER_OPERATORS.split():
        _forward(name, getattr(operator, name))
    _forward("divmod", lambda a, b: (a // b, a % b))
    _forward("rdivmod", lambda a, b: (a // b, a % b), reflected=True)
    for protocol in (bool, int, float, complex, hash, str, format, operator.index):
        setattr(Choice, f"__{protocol.__name__}__", lambda x, *a, f=protocol: f(decided(x), *a))


_define_protocols()


FUNCTIONS[trees.Alternatives] = one_of
