import numpy as np
from scipy import integrate, linalg, optimize, signal, stats
from scipy.sparse.linalg import bicgstab, cg
from scipy.spatial import distance

from corpus.entries import covariance, entry, near, series, uniform, walk


def lotka_volterra(t, z, a, b, c, d):
    x, y = z
    return [a * x - b * x * y, -c * y + d * x * y]


@entry("integrate.solve_ivp", near(1.5, 1, 3, 1), lambda rng, n: n / 10, tolerance=1e-6)
def _(rates, end):
    solution = integrate.solve_ivp(lotka_volterra, [0, end], [10.0, 5.0], args=tuple(rates))
    return solution.t, solution.y


@entry("integrate.simpson", series, grad=True)
def _(y):
    return integrate.simpson(y, x=np.linspace(0, 1, len(y)))


@entry("integrate.cumulative_trapezoid", series, grad=True)
def _(y):
    return integrate.cumulative_trapezoid(y, dx=0.1, initial=0)


@entry("integrate.fixed_quad", uniform(1, 2, None), grad=True)
def _(rates):
    return np.array([integrate.fixed_quad(lambda x: np.exp(-a * x), 0, 1)[0] for a in rates])  # noqa: B023


@entry("optimize.newton", uniform(1, 9, None), grad=True)
def _(targets):
    def root(a):
        return optimize.newton(lambda x: x**3 - a, 1.5, fprime=lambda x: 3 * x**2)

    return np.array([root(a) for a in targets])


@entry("optimize.newton, by secants", uniform(1, 9, None))
def _(targets):
    return np.array([optimize.newton(lambda x, a: x**3 - a, 1.5, args=(a,)) for a in targets])


@entry("optimize.golden", uniform(1, 2, None), tolerance=1e-6)
def _(centres):
    def f(x, a):
        return (x - a) ** 2

    return np.array([optimize.golden(f, args=(a,), brack=(-1, 0.5, 9)) for a in centres])


@entry("optimize.fminbound", uniform(1, 2, None), tolerance=1e-5)
def _(centres):
    def f(x, a):
        return (x - a) ** 2 + np.sin(x)

    return np.array([optimize.fminbound(f, -4, 4, args=(a,)) for a in centres])


@entry("optimize.fixed_point", uniform(3, 12, None))
def _(c):
    return optimize.fixed_point(lambda x, c: np.sqrt(c / (x + 3)), np.ones(len(c)), args=(c,))


@entry("optimize.rosen", series, grad=True)
def _(x):
    return optimize.rosen(x)


@entry("sparse.linalg.cg", series, covariance(), sizes=(10, 100), tolerance=1e-6)
def _(b, A):
    return cg(A, b)


@entry("sparse.linalg.bicgstab", series, covariance(), sizes=(10, 100), tolerance=1e-6)
def _(b, A):
    return bicgstab(A, b)


@entry("spatial.distance.cosine", series, series, grad=True)
def _(u, v):
    return distance.cosine(u, v)


@entry("spatial.distance.jensenshannon", uniform(0, 1, None), uniform(0, 1, None))
def _(p, q):
    return distance.jensenshannon(p, q)


@entry("linalg.solve_discrete_lyapunov", uniform(-0.1, 0.1, None, None), covariance(), sizes=(3, 8))
def _(a, q):
    return linalg.solve_discrete_lyapunov(a, q)


@entry("signal.detrend", walk)
def _(x):
    return signal.detrend(x)


@entry("stats.zscore", series)
def _(x):
    return stats.zscore(x)
