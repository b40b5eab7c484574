"""Derive the polynomials of `treadle.loops.math`, and write them to its `coefficients.py`.

Each is the best of its degree under a weight that turns its error into the relative error of the
finished function. To change a degree, edit `FITS`, run this, and then run `make ulps`.
"""

import subprocess
import sys
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import mpmath as mp
import numpy as np

mp.mp.dps = 60
OUTPUT = Path(__file__).parents[1] / "src/treadle/loops/math/coefficients.py"
POINTS = 300


class Fit(NamedTuple):
    """`problem(x)` gives the polynomial's variable, the value it should have, and the weight."""

    meaning: str
    problem: Callable
    interval: tuple
    terms: int


def remez(rows, terms):
    """The polynomial with the least weighted error over `rows`, by Remez's exchange."""
    chosen = [round((k + 0.4) * len(rows) / (terms + 1)) for k in range(terms + 1)]
    while True:
        matrix = [
            [*(rows[i][0] ** power for power in range(terms)), (-1) ** k / rows[i][2]]
            for k, i in enumerate(chosen)
        ]
        *found, level = mp.lu_solve(matrix, [rows[i][1] for i in chosen])
        errors = [w * (mp.polyval(found[::-1], v) - y) for v, y, w in rows]
        if max(map(abs, errors)) < abs(level) * 1.01:
            return found
        runs = groupby(enumerate(errors), lambda pair: pair[1] > 0)
        peaks = [max((abs(error), i) for i, error in run) for _, run in runs]
        while len(peaks) > terms + 1:  # Drop the lowest, in such a way that signs still alternate.
            k = peaks.index(min(peaks))
            if len(peaks) == terms + 2 or k in (0, len(peaks) - 1):
                del peaks[0 if peaks[0] < peaks[-1] else -1]
            else:
                peaks[k - 1 : k + 2] = [max(peaks[k - 1], peaks[k + 1])]
        chosen = [i for _, i in peaks]


def solve(fit, dtype):
    """Round the coefficients one at a time, so that later ones make up for earlier ones."""
    low, high = map(mp.mpf, fit.interval)
    spread = ((1 - mp.cospi(mp.mpf(k + 0.5) / POINTS)) / 2 for k in range(POINTS))
    rows = [fit.problem(low + (high - low) * at) for at in spread]
    rounded = []
    for power in range(fit.terms):
        rounded.append(float(dtype(float(remez(rows, fit.terms - power)[0]))))
        error = max(abs(w * (y - rounded[-1])) for _, y, w in rows)
        rows = [(v, (y - rounded[-1]) / v, abs(w * v)) for v, y, w in rows]
    return rounded, float(error / np.finfo(dtype).eps)


def binade(y):
    """The power of two below `y`. Dividing by it, not by `y`, counts an error in ulps."""
    return mp.mpf(2) ** mp.floor(mp.log(abs(y), 2))


def exp(r):
    return r, mp.expm1(r) / r, abs(r) / binade(mp.exp(r))


def exp2(r):
    return r, (2**r - 1) / r, abs(r) / binade(2**r)


def expm1(r):
    return r, (mp.expm1(r) - r) / r**2, r**2 / abs(mp.expm1(r))


def odd(function):
    return lambda r: (r**2, (function(r) - r) / r**3, r**3 / function(r))


def even(function):
    return lambda r: (r**2, (function(r) - 1) / r**2, r**2 / function(r))


def log(s):
    return s**2, (2 * mp.atanh(s) - 2 * s) / s**3, s**3 / (2 * mp.atanh(s))


def log_tail(s):
    return s**2, (mp.atanh(s) - s - s**3 / 3) / s**5, s**5 / mp.atanh(s)


def erf(dtype):
    k = mp.mpf(float(dtype(np.pi / 4)))

    def problem(x):
        slack = mp.erfc(x) * (1 + mp.erf(x))
        u = mp.erf(x) * mp.sqrt(k / slack)
        return x**2, (u - x) / x**3, x**3 * slack / u

    return problem


def erfc(x):
    t, scaled = x / (x + 3), mp.erfc(x) * mp.exp(x**2) * (1 + 2 * x)
    return t - 0.5, (scaled - 1) / t, t / scaled


def fits(dtype):
    def pick(single, double):
        return single if dtype is np.float32 else double

    half = 0.3467  # A little over ln(2) / 2.
    log_range = (0, 0.1716)  # (sqrt(2) - 1) / (sqrt(2) + 1).
    eighth = (0, pick(0.792, 0.786))  # pi / 4, and what a rounded 2 / pi adds to it.
    return {
        "exp": Fit("exp(r) = 1 + r P(r)", exp, (-half, half), pick(5, 11)),
        "exp2": Fit("2^r = 1 + r P(r)", exp2, (-0.5, 0.5), pick(5, 11)),
        "expm1": Fit("exp(r) = 1 + r + r^2 P(r)", expm1, (-half, half), pick(5, 10)),
        "sinh": Fit("sinh(r) = r + r^3 P(r^2)", odd(mp.sinh), (0, half), pick(2, 5)),
        "cosh": Fit("cosh(r) = 1 + r^2 P(r^2)", even(mp.cosh), (0, half), pick(3, 5)),
        "coth": Fit(
            "r coth(r) = 1 + r^2 P(r^2)", even(lambda r: r * mp.coth(r)), (0, half / 2), pick(2, 5)
        ),
        "log": Fit("2 atanh(s) = 2 s + s^3 P(s^2)", log, log_range, pick(2, 6)),
        "log1p": Fit("The same, more closely", log, log_range, pick(3, 7)),
        "log_tail": Fit("atanh(s) = s + s^3 / 3 + s^5 P(s^2)", log_tail, log_range, pick(3, 7)),
        "sin": Fit("sin(r) = r + r^3 P(r^2)", odd(mp.sin), eighth, pick(3, 6)),
        "cos": Fit("cos(r) = 1 + r^2 P(r^2)", even(mp.cos), eighth, pick(3, 6)),
        "atan": Fit("atan(q) = q + q^3 P(q^2)", odd(mp.atan), (0, 0.5), pick(5, 12)),
        "asin": Fit("asin(s) = s + s^3 P(s^2)", odd(mp.asin), (0, 0.5), pick(5, 12)),
        "erf": Fit(
            "erf(x) = u / sqrt(pi / 4 + u^2), with u = x + x^3 P(x^2)",
            erf(dtype),
            (0, pick(3.9, 5.9)),
            pick(8, 27),
        ),
        "erfc": Fit(
            "erfc(x) = exp(-x^2) (1 + t P(t - 1/2)) / (1 + 2 x), with t = x / (x + 3)",
            erfc,
            (0, pick(10.1, 27.3)),
            pick(9, 22),
        ),
    }


def main():
    lines = [
        '"""Polynomials, lowest power first. Written by tools/fit_polynomials.py: do not edit."""',
        "",
    ]
    for dtype in (np.float32, np.float64):
        lines.append(f"{dtype.__name__.upper()}: dict[str, tuple[float, ...]] = {{")
        for name, fit in fits(dtype).items():
            coefficients, error = solve(fit, dtype)
            print(f"{dtype.__name__} {name}: {fit.terms} terms, off by {error:.2g} eps", flush=True)
            numbers = ", ".join(str(dtype(c)) for c in coefficients)
            lines += [f"    # {fit.meaning}.", f'    "{name}": ({numbers}),']
        lines += ["}", ""]
    formatter = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(OUTPUT)]
    OUTPUT.write_text(subprocess.check_output(formatter, input="\n".join(lines), text=True))


if __name__ == "__main__":
    main()
