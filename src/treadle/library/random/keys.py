"""Keys, and the bits that they stand for.

A key is two uint32s. Element `i` of a draw is Threefry-2x32 of the counter `i` under the key, so
elements are independent work for vectors and threads.
"""

from __future__ import annotations

from typing import Any

from treadle.errors import TraceError, located
from treadle.graph import formula as f
from treadle.graph import ops, sizes
from treadle.graph.dtypes import INT64, UINT32, UINT64, DType, kind
from treadle.graph.formula import Term
from treadle.graph.ir import Primitive, Value
from treadle.graph.sizes import Shape
from treadle.library.registry import compiled
from treadle.tracing.operands import conform, lift, shape_of, supported
from treadle.tracing.tracer import wrap
from treadle.transforms.rules import batches_leading_axes

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def _twenty_rounds(*operands: Value) -> list[Value]:
    """Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3" (2011)."""
    first, second, x, y = map(Term, operands)
    schedule = (first, second, first ^ second ^ 0x1BD11BDA)
    x, y = x + first, y + second
    for group in range(1, 6):
        for count in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = x ^ ((y << count) | (y >> 32 - count))
        x, y = x + schedule[group % 3], y + (schedule[(group + 1) % 3] + group)
    return [x.value, y.value]


# From the two words of a key and the two of a counter, to two words. As a composite it is one node
# to the transformations, instead of a hundred.
THREEFRY = Primitive(
    "threefry",
    lambda *words: [Value(UINT32, words[0].shape) for _ in range(2)],
    expand=_twenty_rounds,
)
batches_leading_axes(THREEFRY)


def _words(number: Term) -> list[Term]:
    return [(number >> 32).cast(UINT32), number.cast(UINT32)]


def _hashed(key: Term, counter: Term) -> list[Term]:
    words = (key.pick(0, 0), key.pick(0, 1), *_words(counter))
    return [
        Term(x) for x in ops.emit(THREEFRY, *(x.broadcast(*counter.shape).value for x in words))
    ]


def checked(key: Any) -> Term:
    given = lift(key)
    if given.dtype != UINT32 or given.ndim != 1:
        advice = "Make one with td.random.key(seed), and use td.vmap for several."
        raise TraceError(located(f"a key is an array of two uint32s, not {given!r}. {advice}"))
    return Term(conform(given.value, (2,), "a key is an array of two uint32s"))


def subkeys(key: Term, shape: Shape) -> Term:
    return f.stack(_hashed(key, f.iota([sizes.product(shape)])), -1).reshape(*shape, 2)


def pair(key: Term) -> tuple[Term, Term]:
    both = subkeys(key, (2,))
    return both.pick(0, 0), both.pick(0, 1)


def raw_bits(key: Term, shape: Shape, dtype: DType) -> Term:
    high, low = _hashed(key, f.iota([sizes.product(shape)]))
    joined = (high.cast(UINT64) << 32) | low.cast(UINT64) if dtype == UINT64 else high ^ low
    return joined.cast(dtype).reshape(*shape)


def _integer(x: Any, name: str) -> Term:
    given = lift(x)
    if given.ndim or kind(given.dtype) not in "iu":
        raise TraceError(located(f"{name} must be one integer, not {given!r}"))
    return Term(given.value).cast(INT64)


@compiled
def key(seed: Any) -> Any:
    """The key for an integer seed."""
    number = _integer(seed, "a seed")
    # JAX reads a seed as 32 bits by default, so a small negative one has no high word.
    number = f.where((number < 0) & (number >= -(2**31)), number & 0xFFFFFFFF, number)
    return wrap(f.stack(_words(number), 0).value)


@compiled
def split(key: Any, num: Any = 2) -> Any:
    """`num` new keys (a count or a shape), along the leading axes."""
    return wrap(subkeys(checked(key), shape_of(num)).value)


@compiled
def fold_in(key: Any, data: Any) -> Any:
    """A new key from a key and a 32-bit integer, such as a loop's index."""
    counter = _integer(data, "what is folded into a key") & 0xFFFFFFFF
    return wrap(f.stack(_hashed(checked(key), counter), 0).value)


@compiled
def bits(key: Any, shape: Any = (), dtype: Any = None) -> Any:
    """Uniform bits, as unsigned integers: uint32 by default."""
    dtype = supported(UINT32 if dtype is None else dtype)
    if kind(dtype) != "u":
        raise ValueError(located(f"the dtype of bits must be an unsigned integer, not {dtype}"))
    return wrap(raw_bits(checked(key), shape_of(shape), dtype).value)
