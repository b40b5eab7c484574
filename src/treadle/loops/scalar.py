"""NumPy's elementwise operations in terms of the machine's, on scalars and vectors alike."""

from __future__ import annotations

from collections.abc import Callable

from treadle.graph.dtypes import INT32, INT64, UINT64, DType
from treadle.loops import code, math
from treadle.loops.code import Reg


def floor_divide(a: Reg, b: Reg) -> Reg:
    divisor = b.constant
    if a.dtype.kind != "f" and type(divisor) is int and divisor > 0 and divisor.bit_count() == 1:
        return a >> divisor.bit_length() - 1
    if a.dtype.kind == "i" and type(divisor) is int and divisor > 0:
        sign = a >> 8 * a.dtype.itemsize - 1  # Flipping the bits mirrors the range, and its floors.
        return (a ^ sign) / b ^ sign
    return _divmod(a, b)[0]


def remainder(a: Reg, b: Reg) -> Reg:
    divisor = b.constant
    if a.dtype.kind == "f" or type(divisor) is not int or divisor <= 0:
        return _divmod(a, b)[1]
    return a & divisor - 1 if divisor.bit_count() == 1 else a - floor_divide(a, b) * b


def _divmod(a: Reg, b: Reg) -> tuple[Reg, Reg]:
    if a.dtype.kind == "f":
        return _float_divmod(a, b)
    # The hardware traps on zero, and on the lowest integer over -1.
    zero = b.eq(0)
    if a.dtype.kind == "u":
        safe = code.select(zero, 1, b)
        return code.select(zero, 0, a / safe), a % safe
    safe = code.select(zero | b.eq(-1), 1, b)
    quotient, rest = a / safe, a % safe
    down = rest.ne(0) & ((rest ^ b) < 0)
    quotient = code.select(b.eq(-1), -a, quotient - code.cast(down, a.dtype))
    return code.select(zero, 0, quotient), code.select(down, rest + b, rest)


def _float_divmod(a: Reg, b: Reg) -> tuple[Reg, Reg]:
    """From the exact remainder: flooring the rounded quotient can be one too high."""
    rest = math.evaluate("fmod", a, b)
    down = (rest < 0) & (b > 0) | (rest > 0) & (b < 0)
    whole = (a - rest) / b - code.cast(down, a.dtype)
    quotient = code.apply("floor", whole)
    quotient = code.select(whole - quotient > 0.5, quotient + 1, quotient)
    quotient = code.select(whole.eq(0), code.apply("copysign", 0, a / b), quotient)
    rest = code.select(rest.eq(0), code.apply("copysign", 0, b), code.select(down, rest + b, rest))
    return code.select(b.eq(0), a / b, quotient), rest


def _fmod(a: Reg, b: Reg) -> Reg:
    if a.dtype.kind == "f":
        return math.evaluate("fmod", a, b)
    return a % code.select(b.eq(0) | b.eq(-1) if a.dtype.kind == "i" else b.eq(0), 1, b)


def _power(base: Reg, exponent: Reg) -> Reg:
    if base.dtype.kind == "f":
        return math.evaluate("power", base, exponent)
    lanes = max(base.lanes, exponent.lanes)
    result = code.Variable(code.const(1, base.dtype, lanes))
    square, left = code.Variable(base), code.Variable(code.maximum(exponent, 0))
    with code.forever():
        bits, factor = left.get(), square.get()
        code.break_if(~code.any_lane(bits.ne(0)))
        result.set(result.get() * code.select((bits & 1).ne(0), factor, 1))
        square.set(factor * factor)
        left.set(bits >> 1)
    return result.get()


def _too_far(count: Reg) -> Reg:
    return (count < 0) | (count >= 8 * count.dtype.itemsize)


def _shift_right(a: Reg, count: Reg) -> Reg:
    if a.dtype.kind == "i":
        return a >> code.select(_too_far(count), 8 * a.dtype.itemsize - 1, count)
    return code.select(_too_far(count), 0, a >> count)


def _extreme(pick: Callable[[Reg, Reg], Reg]) -> Callable[[Reg, Reg], Reg]:
    def apply(a: Reg, b: Reg) -> Reg:
        if a.dtype.kind != "f":
            return pick(a, b)
        # The machine's version gives its second operand if either is NaN.
        a, b = (b, a) if b.constant is not None or b.lanes < a.lanes else (a, b)
        return code.select(a.ne(a), a, pick(a, b))

    return apply


def cast(x: Reg, dtype: DType) -> Reg:
    """A float goes to a narrow or unsigned integer through a signed one, as in NumPy's C."""
    if x.dtype.kind != "f" or dtype.kind not in "iu" or dtype in (INT32, INT64):
        return code.cast(x, dtype)
    signed = code.cast(code.cast(x, INT32 if dtype.itemsize < 4 else INT64), dtype)
    if dtype != UINT64:
        return signed
    return code.select(
        x >= 2.0**63, code.cast(code.cast(x - 2.0**63, INT64), dtype) + 2**63, signed
    )


_RULES: dict[str, Callable[..., Reg]] = {
    "floordiv": floor_divide,
    "mod": remainder,
    "fmod": _fmod,
    "power": _power,
    "neg": lambda x: -x,
    "absolute": abs,
    "maximum": _extreme(code.maximum),
    "minimum": _extreme(code.minimum),
    "select": code.select,
    "bit_and": lambda a, b: a & b,
    "bit_or": lambda a, b: a | b,
    "bit_xor": lambda a, b: a ^ b,
    "invert": lambda x: ~x,
    "shift_left": lambda a, count: code.select(_too_far(count), 0, a << count),
    "shift_right": _shift_right,
    "cast": cast,
    "bitcast": code.bitcast,
    "copy": lambda x: x,
    "add_fits": lambda a, b: ~code.overflows("add", a, b),
    "sub_fits": lambda a, b: ~code.overflows("sub", a, b),
    "mul_fits": lambda a, b: ~code.overflows("mul", a, b),
    "mul_high": lambda a, b: code.apply("mul_high", a, b),
}
_DIRECT = ("div", "eq", "ne", "lt", "le", "floor", "ceil", "trunc", "rint", "copysign", "sqrt")


def compute(name: str, *operands: Reg, fuses: bool = False, **params: DType) -> Reg:
    """The elementwise primitive of this name. A product and a sum fuse if both have `fuses`."""
    if name in ("add", "sub", "mul"):
        return code.apply(name, *operands, contract=fuses and operands[0].dtype.kind == "f")
    if name in _DIRECT:
        return code.apply(name, *operands)
    if name in _RULES:
        return _RULES[name](*operands, **params)
    lanes = max(x.lanes for x in operands)
    return math.evaluate(name, *(code.splat(x, lanes) for x in operands))
