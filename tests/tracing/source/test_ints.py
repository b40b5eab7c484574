"""Python ints are exact, or raise OverflowError. Plain Python is the reference."""

import itertools
import math
import operator
import random

import numpy as np
import pytest
from fuzz import integers

import treadle as td
from treadle.graph import ops
from treadle.passes.bounds import hoist_checks
from treadle.passes.hoist import hoist

MASK = 2**64 - 1
BYTES = np.frombuffer(b"the quick brown fox jumps over the lazy dog", np.uint8)
EDGES = [0, 1, -1, 7, -10, 2**31, 2**53 + 1, -(2**53) - 1, 2**62 + 3, 2**63 - 1, -(2**63)]
LARGE = np.array([3, 2**53 + 1, 2**63, 2**63 + 1025, 2**64 - 59, 2**64 - 1], np.uint64)


def plain(x):
    if isinstance(x, tuple | list):
        return [plain(part) for part in x]
    return x.tolist() if isinstance(x, np.ndarray | np.generic) else x


def assert_exact(function, *calls, **options):
    compiled = td.jit(function, **options)
    for arguments in calls:
        assert repr(plain(compiled(*arguments))) == repr(plain(function(*arguments))), arguments
    return compiled


def congruential(xs, state):
    for _ in xs:
        state = (state * 6364136223846793005 + 1442695040888963407) % 2**64
    return state


def fnv(xs, _):
    h = 0xCBF29CE484222325
    for x in xs:
        h ^= int(x)
        h *= 0x100000001B3
        h &= MASK
    return h


def xorshift(xs, x):
    out = np.empty(len(xs), np.uint64)
    for i in range(len(xs)):
        x ^= x << 13
        x &= MASK
        x ^= x >> 7
        x ^= (x << 17) & MASK
        out[i] = x
    return out, x


def splitmix(xs, state):
    draws = []
    for _ in xs:
        state = (state + 0x9E3779B97F4A7C15) & MASK
        z = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & MASK
        z = (z ^ z >> 27) * 0x94D049BB133111EB & MASK
        draws.append((z ^ z >> 31) / 2**64)
    return draws


def rolling(xs, h):
    for x in xs:
        h = (h * 1_000_000_000_039 + int(x)) % (2**61 - 1)
    return h


def masked_at_the_end(xs, h):
    for x in xs:
        h = (h << 5) + h + int(x)
    return h & 0xFFFFFFFF, (h >> 8) % 2**64


def cyclic_check(xs, crc):
    for x in xs:
        crc ^= int(x) << 56
        for _ in range(8):
            if crc & 1 << 63:
                crc = crc << 1 ^ 0x42F0E1EBA9EA3693
            else:
                crc <<= 1
    return crc & MASK


def made_signed(xs, seed):
    h = congruential(xs, seed) & MASK
    if h >= 2**63:
        h -= 2**64
    return h


def folded_product(xs, seed):
    h = seed & MASK
    for x in xs:
        product = (h ^ int(x)) * 0xE7037ED1A0B428DB
        h = (product >> 64) ^ (product & MASK)
    return h


def seeded_by_data(xs, seed):
    state = int(np.full(1, seed)[0] - xs.sum(dtype=np.int64) % 2)
    for _ in xs:
        state = (state * 6364136223846793005 + 1) & MASK
    return state


def listed(xs, seed):
    states = [seed & 255]
    for _ in xs:
        states.append((states[-1] * 6364136223846793005 + 1) & MASK)
    return np.array(states, np.uint64), states, max(states), sum(states) % (2**64 - 59)


def scanned(xs, seed):
    def step(h, x):
        return (h * 0x100000001B3 ^ int(x)) & MASK, None

    return td.scan(step, seed & 255, xs)[0]


GENERATORS = [congruential, fnv, xorshift, splitmix, rolling, masked_at_the_end, cyclic_check]
GENERATORS += [made_signed, folded_product, seeded_by_data, listed]


@pytest.mark.parametrize("function", GENERATORS)
def test_hashes_and_generators_work_as_written(function):
    assert_exact(function, (BYTES, 42), (BYTES[:9], 2**63 - 1), (BYTES[:5], -7), (BYTES[:0], -7))


def test_a_scan_carries_an_unsigned_word():
    expected = 42
    for x in BYTES.tolist():
        expected = (expected * 0x100000001B3 ^ x) & MASK
    assert td.jit(scanned)(BYTES, 42) == expected


def test_the_reference_back_end_agrees():
    assert_exact(rolling, (BYTES, 2**63 - 1), backend="reference")


def test_moduli_and_multipliers_may_be_arguments():
    def generate(steps, state, factor, modulus, bits):
        other = state
        for _ in range(steps):
            state = (state * factor + 1) % modulus
            other = (other * factor + 1) & (1 << bits) - 1
        return state, other

    moduli = [10**9 + 7, 2**32, 2**61 - 1, 2**63 - 25, -(2**62) - 1, 2**64 - 59, 2**64]
    pairs = zip(moduli, [5, 32, 62, 63, 64, 64, 64])
    assert_exact(generate, *((20, 42, 6364136223846793005, m, bits) for m, bits in pairs))


def test_a_negative_remainder_or_quotient_keeps_its_sign():
    def function(x):
        rest, quotient = 10**20 % int(x[0]), int(x[0]) * 1000 // (2**64 - 59)
        return rest % 1009, rest >> 70, quotient % 1009, quotient >> 70

    assert_exact(function, (np.array([-(2**31) + 1]),), (np.array([2**62]),))


def test_large_terms_that_cancel_need_not_fit():
    assert_exact(lambda p, q: ((p + q) - (q - 2**62)) % 97, (-(2**63), -(2**62)))


def test_new_seeds_cost_no_compile():
    def mix(key):
        return (key * 6364136223846793005 + 1) % (2**61 - 1), key * key & MASK

    assert assert_exact(mix, *((key,) for key in range(2**40, 2**40 + 5))).compile_count == 1


OPERATIONS = {
    **{f.__name__: f for f in (operator.add, operator.sub, operator.mul, operator.truediv)},
    **{f.__name__: f for f in (operator.floordiv, operator.mod, operator.lt, divmod)},
    "neg": lambda a, b: -a,
    "abs": lambda a, b: abs(a),
    "shift": lambda a, b: a << (b & 127),
    "power": lambda a, b: a ** (b % 70),
    "power_of_three": lambda a, b: (-3) ** (b % 70),
    "min": lambda a, b: min(a, b),
    "round": lambda a, b: round(a, -(b % 19)),
    "lcm": lambda a, b: math.lcm(a, b),
    "isqrt": lambda a, b: math.isqrt(abs(a * b) >> 2),
    "products": lambda a, b: (a * b > a * 3, float(a * b), a * b // (b | 1), (a * b).bit_length()),
    "floats": lambda a, b: (a == float(b), a < float(b), float(b) <= a, float(b) > 2**53 + 1),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_is_exact_if_its_result_fits(name):
    operation = OPERATIONS[name]

    def function(x):
        return operation(int(x[0]), int(x[1]))

    compiled = td.jit(function)
    for pair in map(np.array, itertools.product(EDGES, repeat=2)):
        try:
            want = function(pair)
        except ZeroDivisionError:
            with pytest.raises(ZeroDivisionError):
                compiled(pair)
            continue
        try:
            assert plain(compiled(pair)) == plain(want), pair
        except OverflowError:
            parts = want if isinstance(want, tuple) else [want]
            assert -(2**63) in pair or not all(-(2**63) <= x < 2**63 for x in parts), pair


def test_long_division_and_its_rounding():
    def divided(xs):
        out, ratios = np.empty((len(xs), 2), np.uint64), np.empty((len(xs), 3))
        for i in range(len(xs)):
            a, b, c = int(xs[i, 0]), int(xs[i, 1]), int(xs[i, 2])
            out[i, 0], out[i, 1] = a * b % c, -a * b // c & MASK
            ratios[i, 0], ratios[i, 1] = a * b / c, float(a * b - c)
            ratios[i, 2] = (a * c - b) / (b * c + a)
        return out, ratios

    rng = random.Random(0)

    def number():  # Long runs of ones and zeros reach the rare corrections.
        ends = sorted(rng.randrange(65) for _ in range(rng.choice([1, 2, 4, 40])))
        return sum((-1) ** k << end for k, end in enumerate(ends[::-1])) % 2**64 or 1

    rows = [[number() for _ in range(3)] for _ in range(5000)]
    assert_exact(divided, (np.array(rows, np.uint64),))


def test_unsigned_words_become_ints():
    def function(xs):
        a, b = int(xs[0]), xs[1].item()
        return (
            a,
            a > b,
            a - b > 0,
            a // 3,
            a % 1000,
            a / b,
            a == float(b),
            max(a, b),
            -(a >> 1) % MASK,
        )

    assert_exact(function, *((pair,) for pair in map(np.array, itertools.product(LARGE, LARGE))))


def test_large_floats_become_ints():
    def function(x):
        return int(x[0]) % 1_000_003, round(x[0]) & MASK, float(math.floor(x[0]))

    assert_exact(function, *((np.array([x]),) for x in (-2.5, -0.25, 2.0**63, -1e19, 1e300)))
    assert_exact(lambda x: int(x), (1e30,))
    with pytest.raises(OverflowError, match="infinity"):
        td.jit(function)(np.array([np.inf]))


def test_modular_powers():
    def function(x):
        return pow(int(x[0]), int(x[1]), int(x[2]))

    rows = [[3, 2**63 + 5, m] for m in (1, 10**9 + 7, 2**61 - 1, 2**64 - 59)]
    assert_exact(function, *((np.array(row, np.uint64),) for row in rows))
    assert_exact(function, *((np.array(row),) for row in ([-3, -5, 2**61 - 1], [7, 9, -1000])))
    assert_exact(lambda a, k: (pow(a, k, 2**64), a**k % (2**61 - 1)), (3, 1000))
    with pytest.raises(ValueError, match="invertible"):
        td.jit(function)(np.array([2, -1, 8]))


def test_a_negative_exponent_gives_a_float():
    def function(ks):
        total = 0
        for k in ks:
            total += 2 ** int(k)
        return total, 10 ** int(ks[0])

    assert_exact(function, (np.array([3, 60, 0]),), (np.array([-2, 3, -1]),))


def test_arguments_that_overflow_are_fixed_and_python_computes():
    def function(x, n):
        return x / 10**n, n**n, math.factorial(n), math.comb(3 * n, n), math.prod([n] * 20) > 1e30

    assert_exact(function, *((np.ones(2), n) for n in (3, 4, 25, 30)))
    assert_exact(lambda a, b: (a + b, a // b, abs(a), -a), (7, 2), (-(2**63), -1))


def test_constants_beyond_64_bits_stay_ints():
    def function(x):
        a = int(x[0])
        return (
            (a + 10**30) % 1009,
            a < 10**30,
            a * 2**70 >> 70,
            10**30 % a,
            x < 2**70,
            x * 1.0 / 10**30,
        )

    assert_exact(function, (np.array([12345, 2**62]),))
    with pytest.raises(OverflowError):
        td.jit(lambda x: x + 2**70)(np.arange(3))


def test_a_large_constant_may_start_a_minimum():
    def function(x):
        least, most, lowest = 10**20, -(2**63), 10**20
        for v in x:
            least, most, lowest = min(least, int(v)), max(most, int(v)), min(lowest, v / 2)
        return least, most, lowest, int(x[1]) // 10**20, int(x[0]) % 10**20

    assert_exact(function, (np.array([5, -3, 2**62, 7]),))


def test_a_series_with_a_large_factorial():
    def exp(x, terms):
        total, factorial = 1.0, 1
        for k in range(1, terms):
            factorial *= k
            total += x**k / factorial
        return total

    compiled = td.jit(exp)
    assert compiled(10.0, 40) == pytest.approx(exp(10.0, 40), rel=1e-14)
    with pytest.raises(OverflowError, match=r"factorial \*= k"):
        compiled(10.0, 60)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sum(int(v) for v in x),
        lambda x: math.prod(int(v) for v in x),
        lambda x: math.factorial(int(x[0]) % 7 + 21),
        lambda x: math.comb(int(x[0]), 3),
        lambda x: x[int(x[0]) * 4],
        lambda x: len(range(-int(x[0]), int(x[0]) + 5)),
        lambda x: [k for k, _ in enumerate(x, 2**63 - 2)],
        lambda x: [k + k for k in range(int(x[0]), int(x[0]) + 2)],
        lambda x: td.fori_loop(0, len(x), lambda i, t: t + int(x[i]), 0),
    ],
)
def test_overflow_names_the_line(function):
    with pytest.raises(OverflowError, match=r"test_ints\.py"):
        td.jit(function)(np.full(4, 2**62))


def test_a_counter_that_starts_near_the_end_overflows():
    def function(xs, count):
        for x in xs:
            if x > 100:
                count += 1
        return count

    compiled = assert_exact(function, (BYTES, 0), (BYTES, 2**62))
    with pytest.raises(OverflowError):
        compiled(BYTES, 2**63 - 3)


@pytest.mark.parametrize("seed", range(8))
def test_a_random_program_is_exact_or_overflows(seed):
    assert integers.check(seed) == 3 or seed % 2


def test_a_wide_product_of_a_quotient_needs_no_wide_division():
    assert integers.check(3064054) == 3


def test_an_operand_that_overflows_names_the_line_of_its_expression():
    assert integers.check(3052039) == 0  # Every call overflows, and `check` looks for the line.


def test_an_unsigned_bound_does_not_count_from_the_end():
    assert_exact(lambda x, ends: x[: ends[0]], (np.arange(4), LARGE[-1:]))


def test_counters_and_indices_are_not_checked():
    def function(x, n, count):
        y, k = np.zeros_like(x), 0
        for i in range(n):
            for j in range(n):
                y[i * n + j] = x[2 * j + 1] + i / n
                if x[j] > 0:
                    count += 1
        low, high = 0, len(x)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if x[middle] < 3 else (low, middle)
            k += 1
        return y, count, k, td.while_loop(lambda i: i < n, lambda i: i + 1, 0)

    compiled = assert_exact(function, (np.arange(100.0), 10, 0), (np.arange(100.0), 7, 5))
    assert compiled.compile_count == 1
    assert "_fits" not in (graph := compiled.explain(np.arange(100.0), 10, 0).graph)
    assert "u64" not in graph


def test_checks_of_a_stride_leave_the_loop():
    def function(x, starts):
        total = 0.0
        for k in range(starts[0], starts[1]):
            total += x[2 * k + 1]
        return total

    arguments = np.arange(100.0), np.array([3, 40])
    graph = assert_exact(function, arguments)._program_for(*arguments)[0].traced.graph
    loops = [node for node in hoist_checks(hoist(graph)).walk() if node.op is ops.LOOP]
    assert sorted(bool(loop.effect) for loop in loops) == [False, True]


@pytest.mark.parametrize("first", [121, 5])
def test_a_growing_int_is_not_checked_on_a_path_where_it_is_an_array(first):
    def grow(a, k):
        rows = 0
        if a[0] > 100:
            rows = rows + a
        for _ in range(k):
            rows = rows * 100
        return rows

    a = np.array([first, -3, 1])
    np.testing.assert_array_equal(td.jit(grow)(a, 2), grow(a, 2), strict=True)
