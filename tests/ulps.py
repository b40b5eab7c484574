"""Measuring the math functions' errors. As a program it is the long sweep: `make ulps`."""

import argparse
import functools

import mpmath
import numpy as np
import scipy.special
from harness import mapped

from treadle.loops.math import FUNCTIONS, evaluate
from treadle.loops.math.floats import fusing

BINARY = ("atan2", "power", "hypot", "fmod")
NAMES = [name for name in FUNCTIONS if name not in ("lgamma", "fmod")]
_OTHER_NAMES = {
    "exp_nonpositive": np.exp,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": scipy.special.erf,
    "erfc": scipy.special.erfc,
    "lgamma": scipy.special.gammaln,
}


@functools.cache
def native(name, dtype, lanes=None, has_fma=True):
    with fusing(has_fma):
        return mapped(functools.partial(evaluate, name), dtype, 1 + (name in BINARY), lanes)


def plain(name, *args):
    """What NumPy or SciPy gives."""
    with np.errstate(all="ignore"):
        return (_OTHER_NAMES.get(name) or getattr(np, name))(*args)


def truth(name, *args):
    """The same in a wider type."""
    if args[0].dtype == np.float32:
        return plain(name, *(x.astype(np.float64) for x in args))
    if name not in ("erf", "erfc"):
        return plain(name, *(x.astype(np.longdouble) for x in args))
    with mpmath.workdps(25):
        return np.array([str(getattr(mpmath, name)(x)) for x in args[0].clip(-30, 30)], "g")


def errors(name, *args, has_fma=True):
    """Each result's distance from the truth, in ulps. Infinity counts as the next float."""
    info = np.finfo(args[0].dtype)
    with np.errstate(all="ignore"):
        got, wanted = native(name, info.dtype, None, has_fma)(*args), truth(name, *args)
        if name == "sigmoid":
            wanted[np.isinf(np.exp(-args[0]))] = 0
        edge = np.ldexp(wanted.dtype.type(1), info.maxexp)
        got, wanted = (x.astype(wanted.dtype).clip(-edge, edge) for x in (got, wanted))
        _, exponent = np.frexp(np.abs(wanted).clip(info.tiny, info.max))
        found = np.ldexp(np.abs(got - wanted), info.nmant + 1 - exponent).astype(np.float64)
    is_same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))  # Windows has no wider type.
    return np.where(is_same, 0, np.where(np.isnan(found), np.inf, found))


def _numbers(dtype, count, random):
    """Of every size and both signs, and crowded where the functions change their method."""
    info, each = np.finfo(dtype), count // 8
    step = random.uniform(-1, 1, each) * 2.0 ** random.uniform(-info.nmant, 0, each)
    groups = [
        np.nan_to_num(np.frombuffer(random.bytes(each * info.bits // 8), dtype)),
        np.ldexp(random.random(each), random.integers(info.minexp - info.nmant, 0, each)),
        2.0 ** random.uniform(-30, 45, each),
        1 + step,
        np.rint(2.0 ** random.uniform(0, 42, each)) * (np.pi / 2),
        *(random.uniform(0, top, each) for top in (1, 7, 1.2 * info.maxexp)),
    ]
    numbers = np.concatenate([group.astype(dtype) for group in groups])
    return numbers * random.choice(np.array([-1, 1], dtype), len(numbers))


def arguments(name, dtype, count, seed=0):
    random = np.random.default_rng(seed)
    if name in ("erf", "erfc") and dtype == np.float64:
        count //= 40  # Their truth is slow.
    x = _numbers(dtype, count, random)
    if name not in BINARY:
        return [-abs(x) if name == "exp_nonpositive" else x]
    with np.errstate(all="ignore"):
        spread = random.uniform(-1.2, 1.2, len(x))
        related = (
            spread * np.finfo(dtype).maxexp / np.log2(abs(x)) if name == "power" else x / spread
        )
        y = np.where(random.random(len(x)) < 0.7, related, random.permutation(x))
        return [x, y.astype(dtype)]


def _batches(name, dtype, options):
    size = 2**17
    if dtype == np.float32 and name not in BINARY:
        for start in range(0, 2**32, size * options.stride):
            stop = min(start + size * options.stride, 2**32)
            x = np.arange(start, stop, options.stride, np.uint32).view(dtype)
            if name != "exp_nonpositive" or start >= 2**31:
                yield [x]
    for seed in range(options.samples // size):
        yield arguments(name, dtype, size, seed)


def main():
    parser = argparse.ArgumentParser(description="Print each function's worst error, in ulps.")
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--stride", type=int, default=1, help="try every n-th float32")
    parser.add_argument("--samples", type=int, default=2**24, help="random arguments to try")
    parser.add_argument("--no-fma", action="store_true", help="as on an old x86 processor")
    options, overall = parser.parse_args(), 0
    for name in options.names:
        print(f"{name:16}", end="")
        for dtype in (np.float32, np.float64):
            worst, where = 0, ""
            for args in _batches(name, dtype, options):
                found = errors(name, *args, has_fma=not options.no_fma)
                if found.max() > worst:
                    worst, where = found.max(), " ".join(str(x[found.argmax()]) for x in args)
            print(f"{dtype.__name__} {worst:5.2f} at {where:30}", end="", flush=True)
            overall = max(overall, worst)
        print()
    raise SystemExit(int(overall > 4))


if __name__ == "__main__":
    main()
