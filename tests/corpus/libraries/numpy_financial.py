import numpy as np
import numpy_financial as npf

from corpus.entries import entry, size, uniform

rates = uniform(0.002, 0.01, None)


def flows(rng, n):
    return np.concatenate([[-100.0], rng.uniform(5, 40, n)])


@entry("fv", rates, grad=True)
def _(rate):
    return npf.fv(rate, 120, -100, -100)


@entry("pmt", rates, grad=True)
def _(rate):
    return npf.pmt(rate, 180, 200000)


@entry("pv", rates)
def _(rate):
    return npf.pv(rate, 120, -100, 15692.93)


@entry("nper", rates)
def _(rate):
    return npf.nper(rate, -150, 8000)


@entry("ipmt", uniform(0.002, 0.01), size)
def _(rate, n):
    return npf.ipmt(rate, np.arange(n) + 1, n, 2500.0)


@entry("rate", uniform(8000, 12000, None))
def _(future):
    return npf.rate(10, 0, -3500, future)


@entry("npv", flows)
def _(values):
    return npf.npv(0.08, values)


@entry("mirr", flows)
def _(values):
    return npf.mirr(values, 0.1, 0.12)
