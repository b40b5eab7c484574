import numpy as np
from arch import univariate
from arch.univariate import recursions_python as recursions
from arch.utility import cov

from corpus.entries import entry, near, normal, series, uniform

variances = uniform(0.5, 2, None)


def bounds(residuals):
    return np.tile(np.array([1e-6, 1e6]), (len(residuals), 1))


@entry("garch_recursion", near(0.1, 0.1, 0.8), series, grad=True)
def _(parameters, e):
    sigma2 = np.zeros(len(e))
    return recursions.garch_recursion(
        parameters, e**2, np.sign(e), sigma2, 1, 0, 1, len(e), 1.0, bounds(e)
    )


@entry("arch_recursion", near(0.1, 0.4, 0.3), series)
def _(parameters, e):
    return recursions.arch_recursion(parameters, e, np.zeros(len(e)), 2, len(e), 1.0, bounds(e))


@entry("egarch_recursion", near(0.01, 0.1, -0.1, 0.9), series, grad=True)
def _(parameters, e):
    n = len(e)
    work = np.zeros(n), np.zeros(n), np.zeros(n)
    return recursions.egarch_recursion(
        parameters, e, np.zeros(n), 1, 1, 1, n, 0.0, bounds(e), *work
    )


@entry("GARCH.backcast", series)
def _(e):
    return univariate.GARCH().backcast(e)


@entry("GARCH.compute_variance", near(0.1, 0.1, 0.8), series)
def _(parameters, e):
    return univariate.GARCH().compute_variance(parameters, e, np.zeros(len(e)), 1.0, bounds(e))


@entry("Normal.loglikelihood", variances, series, grad=True)
def _(sigma2, e):
    return univariate.Normal().loglikelihood([], e, sigma2)


@entry("StudentsT.loglikelihood", near(8.0), series, variances, grad=True)
def _(parameters, e, sigma2):
    return univariate.StudentsT().loglikelihood(parameters, e, sigma2)


@entry("SkewStudent.loglikelihood", near(8.0, 0.2), series, variances, grad=True)
def _(parameters, e, sigma2):
    return univariate.SkewStudent().loglikelihood(parameters, e, sigma2)


@entry("cov_nw", normal(None, 3))
def _(y):
    return cov.cov_nw(y, lags=4)
