"""The functions that kernels call: reporting a failure, and what a processor asks of the C library.

A function of the loop IR returns an int64, so these return a float as its bits.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import cast

from treadle.backends.cuda import instructions as gpu
from treadle.backends.cuda import record
from treadle.backends.cuda.instructions import WORD, WORDS
from treadle.graph.dtypes import BOOL, FLOAT64, INT64, UINT64
from treadle.loops import code
from treadle.loops.code import Reg, fma, select
from treadle.loops.ir import Function, Instruction, Type
from treadle.loops.math.floats import PI, Format, even_series, flip_sign, odd_series

_DOUBLE = Type(FLOAT64)
_TABLE_WORDS = 21  # One of zeros, and then enough bits of 2 / pi for the largest float.


def report_failure(words: Reg, serial: Reg, trip: Reg, site: int, details: list[Reg]) -> None:
    padding = [0] * (record.MOST_DETAILS - len(details))
    code.call("device_fail", WORD, words, serial, trip, site, *details, *padding)


def _fail(name: str) -> Function:
    kinds = [WORD] * (3 + record.MOST_DETAILS)
    with code.function(name, WORDS, *kinds) as (function, (words, serial, trip, site, *details)):
        urgency, lock = 2**62 - trip, words + record.LOCK

        def is_earliest() -> Reg:
            recorded: Reg = code.instruction("atomic_load", WORD, words + record.URGENCY)
            return recorded < urgency

        with code.forever():
            code.break_if(~is_earliest())
            free, held = code.const(0), code.const(1)
            with code.when(code.instruction("exchange_if", Type(BOOL), lock, free, held)):
                with code.when(is_earliest()):
                    words[record.FAILED_IN], words[record.SITE] = serial, site
                    for k, detail in enumerate(details):
                        words[record.DETAILS + k] = detail
                    code.instruction("atomic_store", None, words + record.URGENCY, urgency)
                code.instruction("atomic_store", None, lock, free)
    return function


def _fmod(name: str) -> Function:
    """Long division, in which every subtraction is exact."""
    with code.function(name, _DOUBLE, _DOUBLE) as (function, (a, b)):
        with code.when(~((abs(a) < math.inf) & (abs(b) > 0))):
            code.leave(gpu.as_word(code.const(math.nan, FLOAT64)))
        rest, multiple = code.Variable(abs(a)), code.Variable(abs(b))
        with code.forever():
            twice = multiple.get() * 2
            code.break_if(twice > abs(a))
            multiple.set(twice)
        with code.forever():
            left, step = rest.get(), multiple.get()
            code.break_if(left < abs(b))
            rest.set(select(left >= step, left - step, left))
            multiple.set(step * 0.5)
        code.leave(gpu.as_word(flip_sign(rest.get(), a)))
    return function


@functools.cache
def _two_over_pi() -> list[int]:
    """Its bits in words, the most significant first. Pi comes from Machin's formula."""
    bits = 64 * (_TABLE_WORDS - 1)
    one = 1 << bits + 64

    def arccot(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(bits // 4))

    scaled = (2 * one << bits) // (16 * arccot(5) - 4 * arccot(239))
    return [scaled >> 64 * k & 2**64 - 1 for k in reversed(range(_TABLE_WORDS))]


def _reduced(x: Reg) -> tuple[Reg, Reg]:
    """`r` and `n`, where a large `|x| = n pi / 2 + r`, by Payne and Hanek's method.

    Of 2 / pi, only 192 bits matter: earlier ones give whole turns, and later ones too little.
    """
    bits = code.bitcast(abs(x), UINT64)
    mantissa, first = bits & 2**52 - 1 | 2**52, (bits >> 52) - (1075 - 62)
    words = []
    for k in range(4):
        word = code.const(0, UINT64)
        for position, entry in enumerate(_two_over_pi()[k:]):
            word = select((first >> 6).eq(position), code.const(entry, UINT64), word)
        words.append(word)
    shift = first & 63
    a, b, c = (high << shift | low >> 1 >> 63 - shift for high, low in itertools.pairwise(words))
    middle = mantissa * b + code.apply("mul_high", mantissa, c)
    top = (
        mantissa * a
        + code.apply("mul_high", mantissa, b)
        + code.cast(middle < mantissa * b, UINT64)
    )
    high, low = top << 2 | middle >> 62, middle << 2 | mantissa * c >> 62
    rounds_up = (high >> 63).ne(0)
    high, low = select(rounds_up, ~high, high), select(rounds_up, ~low, low)
    large = code.cast(high >> 11, FLOAT64) * 2.0**-53
    small = fma(code.cast(low, FLOAT64), 2.0**-128, code.cast(high & 2047, FLOAT64) * 2.0**-64)
    half_pi, rest = Format(x).pieces(PI / 2)
    r = fma(large, half_pi, fma(small, half_pi, (large + small) * rest))
    return select(rounds_up, -r, r), (top >> 62) + code.cast(rounds_up, UINT64)


def _trigonometric(name: str) -> Function:
    """Only for the arguments that are too large for `loops/math`."""
    with code.function(name, _DOUBLE) as (function, (x,)):
        r, turns = _reduced(x)
        sine, cosine = odd_series(r, "sin"), even_series(r, "cos")

        def turned(n: Reg) -> Reg:
            size = select((n & 1).ne(0), cosine, sine)
            return select((n & 2).ne(0), -size, size)

        y = turned(turns + 1)
        if name != "device_cos":
            y = flip_sign(turned(turns) / y if name == "device_tan" else turned(turns), x)
        code.leave(gpu.as_word(select(abs(x) < math.inf, y, math.nan)))
    return function


FUNCTIONS: dict[str, Callable[[str], Function]] = {
    "device_fail": _fail,
    "device_fmod": _fmod,
    **{f"device_{name}": _trigonometric for name in ("sin", "cos", "tan")},
}


def replace_c_library(body: list[Instruction]) -> None:
    old, body[:] = list(body), []
    for each in old:
        for inner in each.bodies:
            replace_c_library(inner)
        if each.op != "call" or each.detail in FUNCTIONS:
            body.append(each)
            continue
        name, operands = "device_" + each.detail.removesuffix("f"), cast(list[Reg], each.args)
        assert name in FUNCTIONS, name
        with code.inside(body, sealed=True):
            bits = code.call(name, Type(INT64), *(code.cast(x, FLOAT64) for x in operands))
            gpu.define(each.result, code.cast(code.bitcast(bits, FLOAT64), operands[0].dtype))
