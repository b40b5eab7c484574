import numpy as np
from statsmodels.robust import norms, scale
from statsmodels.stats import moment_helpers, multitest, stattools
from statsmodels.tools import eval_measures, numdiff
from statsmodels.tsa import stattools as tsa
from statsmodels.tsa import tsatools
from statsmodels.tsa.statespace import tools

from corpus.entries import covariance, entry, series, uniform, walk


@entry("acovf", series, grad=True)
def _(x):
    return tsa.acovf(x, fft=False)


@entry("acf", series, grad=True)
def _(x):
    return tsa.acf(x, nlags=10)


@entry("levinson_durbin", series)
def _(x):
    return tuple(tsa.levinson_durbin(x, nlags=10))


@entry("pacf_burg", series)
def _(x):
    return tuple(tsa.pacf_burg(x, nlags=10))


@entry("lagmat", series)
def _(x):
    return tsatools.lagmat(x, maxlag=3, trim="both")


@entry("detrend", walk)
def _(x):
    return tsatools.detrend(x, order=1)


@entry("constrain_stationary_univariate", series, sizes=(3, 12), grad=True)
def _(x):
    return tools.constrain_stationary_univariate(x)


@entry("durbin_watson", series, grad=True)
def _(residuals):
    return stattools.durbin_watson(residuals)


@entry("fdrcorrection", uniform(0, 0.1, None))
def _(p):
    return multitest.fdrcorrection(p, alpha=0.05)


@entry("cov2corr", covariance(), sizes=(3, 30))
def _(cov):
    return moment_helpers.cov2corr(cov)


@entry("mad", series)
def _(x):
    return scale.mad(x)


@entry("HuberT.rho", series, grad=True)
def _(z):
    return norms.HuberT().rho(z)


@entry("rmse", series, series, grad=True)
def _(a, b):
    return eval_measures.rmse(a, b)


@entry("approx_fprime", series, sizes=(3, 30), tolerance=1e-5)
def _(x):
    return numdiff.approx_fprime(x, lambda p: np.sum(np.sin(p) ** 2), centered=True)
