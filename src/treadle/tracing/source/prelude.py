"""Python's functions that are loops, written as loops. They are converted like a user's code."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

_MISSING: Any = ...


def sum(items: Any, /, start: Any = 0) -> Any:
    total = start
    for item in items:
        total = total + item
    return total


def fsum(items: Any, /) -> float:
    """Shewchuk's exact sum: `parts` holds floats that grow in size and share no binary place."""
    parts, count = np.empty(2100), 1  # A float64 has no more places than that.
    parts[0] = special = infinite = 0.0
    for item in items:
        x = float(item)
        if not math.isfinite(x):
            special, infinite = special + x, infinite + (x if math.isinf(x) else 0.0)
            parts[0], count, x = 0.0, 1, 0.0
        kept = 0
        for k in range(count):
            x, lost = _two_sum(x, float(parts[k]))
            parts[kept] = lost
            kept += lost != 0
        if not math.isfinite(x):
            raise OverflowError("intermediate overflow in fsum")
        parts[kept], count = x, kept + 1
    if math.isnan(infinite):
        raise ValueError("-inf + inf in fsum")
    total = lost = 0.0
    while count > 0 and lost == 0:
        count -= 1
        total, lost = _two_sum(total, float(parts[count]))
    # What is left breaks a tie that the last addition rounded to even.
    if count > 0 and (lost < 0) == (parts[count - 1] < 0) and total + 2 * lost - total == 2 * lost:
        total += 2 * lost
    return total + special


def _two_sum(a: float, b: float) -> tuple[float, float]:
    """The rounded sum, and what the rounding lost."""
    big, small = (a, b) if abs(a) >= abs(b) else (b, a)
    return big + small, small - (big + small - big)


def prod(items: Any, /, *, start: Any = 1) -> Any:
    total = start
    for item in items:
        total = total * item
    return total


def any(items: Any, /) -> bool:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


def all(items: Any, /) -> bool:
    for item in items:  # noqa: SIM110
        if not item:
            return False
    return True


def first(items: Any, default: Any = _MISSING, /) -> Any:
    for item in items:
        return item
    if default is _MISSING:
        raise StopIteration
    return default


def extreme(name: str, items: Any, key: Any = None, default: Any = _MISSING) -> Any:
    """`min` or `max`. The first of equal items wins, and so does a NaN that comes first."""
    best = _MISSING
    for item in items:
        score = item if key is None else key(item)
        if best is _MISSING or (score < best[0] if name == "min" else score > best[0]):
            best = (score, item)
    if best is not _MISSING:
        return best[1]
    if default is _MISSING:
        raise ValueError(f"{name}() arg is an empty sequence")
    return default


def reduce(function: Any, items: Any, total: Any = _MISSING, /) -> Any:
    for item in items:
        total = item if total is _MISSING else function(total, item)
    if total is _MISSING:
        raise TypeError("reduce() of empty iterable with no initial value")
    return total


def numbered(items: Any, number: Any) -> Any:
    for item in items:
        yield number, item
        number += 1


def zip_beside(items: Any, place: int, *others: Any) -> Any:
    for k, item in enumerate(items):
        for other in others:
            if k >= len(other):
                return
        row = tuple([other[k] for other in others])
        yield (*row[:place], item, *row[place:])


def map(function: Any, rows: Any) -> Any:
    for row in rows:
        yield function(*row)


def islice(items: Any, which: slice) -> Any:
    start = 0 if which.start is None else which.start
    step = 1 if which.step is None else which.step
    if start < 0 or step < 1 or (which.stop is not None and which.stop < 0):
        raise ValueError("the bounds of islice() must not be negative, and its step not zero")
    if which.stop is None or which.stop > 0:
        for k, item in enumerate(items):
            if k >= start and (k - start) % step == 0:
                yield item
            if which.stop is not None and k + 1 >= which.stop:
                return


def accumulate(items: Any, func: Any = None, *, initial: Any = None) -> Any:
    total = _MISSING
    if initial is not None:
        total = initial
        yield total
    for item in items:
        total = item if total is _MISSING else total + item if func is None else func(total, item)
        yield total


def pairwise(items: Any, /) -> Any:
    last = _MISSING
    for item in items:
        if last is not _MISSING:
            yield last, item
        last = item


def takewhile(test: Any, items: Any, /) -> Any:
    for item in items:
        if not test(item):
            return
        yield item


def contains(items: Any, wanted: Any) -> bool:
    for item in items:  # noqa: SIM110
        if item == wanted:
            return True
    return False


def get(mapping: Any, key: Any, default: Any = None, /) -> Any:
    return mapping[key] if key in mapping else default  # noqa: SIM401


def add_pairs(mapping: Any, pairs: Any) -> None:
    for key, value in pairs.items() if isinstance(pairs, dict) else pairs:
        mapping[key] = value


def add_keys(mapping: Any, keys: Any, value: Any) -> None:
    for key in keys:
        mapping[key] = value


def add_counts(counter: Any, keys: Any) -> None:
    for key in keys:
        counter[key] += 1


def add_members(members: Any, keys: Any) -> None:
    for key in keys:
        members.add(key)


def add_items(queue: Any, items: Any) -> None:
    for item in items:
        queue.append(item)


def checked_length(maxlen: Any) -> Any:
    if maxlen < 0:
        raise ValueError("maxlen must be non-negative")
    return int(maxlen)


def index(items: Any, wanted: Any) -> Any:
    for k, item in enumerate(items):
        if item == wanted:
            return k
    raise ValueError(f"{wanted} is not in list")


def count(items: Any, wanted: Any) -> Any:
    found = 0
    for item in items:
        if item == wanted:
            found += 1
    return found


def remove(items: Any, wanted: Any) -> None:
    items.pop(items.index(wanted))


def order(a: Any, b: Any) -> Any:
    """Zero if two sequences are equal, and else negative if `a` comes first."""
    for x, y in zip(a, b):
        if x != y:
            return -1 if x < y else 1
    return len(a) - len(b)


def equal(a: Any, b: Any) -> Any:
    if len(a) != len(b):
        return False
    for x, y in zip(a, b):  # noqa: SIM110
        if x != y:
            return False
    return True


def bisect_left(a: Any, x: Any, lo: Any = 0, hi: Any = None) -> Any:
    hi = len(a) if hi is None else hi
    while lo < hi:
        middle = (lo + hi) // 2
        lo, hi = (middle + 1, hi) if a[middle] < x else (lo, middle)
    return lo


def bisect_right(a: Any, x: Any, lo: Any = 0, hi: Any = None) -> Any:
    hi = len(a) if hi is None else hi
    while lo < hi:
        middle = (lo + hi) // 2
        lo, hi = (lo, middle) if x < a[middle] else (middle + 1, hi)
    return lo


def factorial(n: Any, /) -> Any:
    if n < 0:
        raise ValueError("factorial() not defined for negative values")
    return perm(n)


def perm(n: Any, k: Any = None, /) -> Any:
    k = n if k is None else k
    if n < 0 or k < 0:
        raise ValueError("n and k must be non-negative integers")
    total = 1 if k <= n else 0
    for j in range(k if k <= n else 0):
        total *= n - j
    return total


def comb(n: Any, k: Any, /) -> Any:
    if n < 0 or k < 0:
        raise ValueError("n and k must be non-negative integers")
    total = 1 if k <= n else 0
    for j in range(min(k, n - k)):
        total = total * (n - j) // (j + 1)
    return total


def gcd(*integers: Any) -> Any:
    a = 0
    for integer in integers:
        b = abs(integer)
        while b:
            a, b = b, a % b
    return a


def lcm(*integers: Any) -> Any:
    total = 1
    for integer in integers:
        total = total // max(gcd(total, integer), 1) * abs(integer)
    return total


def isqrt(n: Any, /) -> Any:
    if n < 0:
        raise ValueError("isqrt() argument must be nonnegative")
    root = int(float(n) ** 0.5)
    if root >= 2**52:  # One step of Newton's method restores the digits that a float lacks.
        root = (root + n // root) // 2
    root -= root * root > n
    return root + ((root + 1) * (root + 1) <= n)


def round_int(n: Any, digits: Any) -> Any:
    if digits >= 0:
        return n
    unit = 10 ** max(-digits, 0)
    count, rest = n // unit, n % unit
    return (count + (2 * rest + count % 2 > unit)) * unit


def modular_power(base: Any, exponent: Any, modulus: Any) -> Any:
    if modulus == 0:
        raise ValueError("pow() 3rd argument cannot be 0")
    base %= modulus
    if exponent < 0:
        base = _inverse(base, abs(modulus))
    total, exponent = 1 % modulus, abs(exponent)
    while exponent:
        total = total * base % modulus if exponent & 1 else total
        base, exponent = base * base % modulus, exponent >> 1
    return total


def _inverse(number: Any, modulus: Any) -> Any:
    """Euclid's algorithm, keeping for each remainder the multiple of `number` that gives it."""
    a, b, of_a, of_b = modulus, number % modulus, 0, 1
    while b:
        a, b, of_a, of_b = b, a % b, of_b, (of_a - a // b * of_b) % modulus
    if a != 1:
        raise ValueError("base is not invertible for the given modulus")
    return of_a


def joins_to_something(separator: Any, pieces: Any) -> Any:
    found = len(pieces) > 1 and separator != ""
    for piece in pieces:
        if piece:
            found = True
    return found
