import numba
import numpy as np
import quantecon as qe

from corpus.entries import covariance, entry, normal, size, stable, uniform

wealth = uniform(1, 100, None)


@numba.njit
def cubic(x, a):
    return x**3 - a


@numba.njit
def slope(x, a):
    return 3 * x**2


@numba.njit
def hill(x, a):
    return -((x - a) ** 2) + np.sin(x)


@entry("gini_coefficient", wealth, grad=True)
def _(y):
    return qe.gini_coefficient(y)


@entry("lorenz_curve", wealth)
def _(y):
    return qe.lorenz_curve(y)


@entry("solve_discrete_lyapunov", stable, covariance(), sizes=(3, 10), grad=True)
def _(A, B):
    return qe.solve_discrete_lyapunov(A, B)


@entry("solve_discrete_riccati", stable, normal(None, 2), covariance(), sizes=(3, 10))
def _(A, B, Q):
    return qe.solve_discrete_riccati(A, B, Q, np.eye(2))


@entry("LQ.update_values", stable, normal(None, 1), covariance(), sizes=(3, 10))
def _(A, B, R):
    lq = qe.LQ(1.0, R, A, B, beta=0.95, T=20, Rf=R)
    for _ in range(20):
        lq.update_values()
    return lq.P, lq.F, lq.d


@entry("Kalman.update", normal(None))
def _(ys):
    f = qe.Kalman(qe.LinearStateSpace(0.9, 0.5, 1.0, 1.0), 8.0, 1.0)
    for y in ys:
        f.update(y)
    return f.x_hat, f.Sigma


@entry("gth_solve", lambda rng, n: rng.dirichlet(np.ones(n), n), sizes=(4, 30))
def _(P):
    return qe.gth_solve(P)


@entry("periodogram", normal(None))
def _(x):
    return qe.periodogram(x)


@entry("optimize.newton", uniform(1, 9, None))
def _(targets):
    return np.array([qe.optimize.newton(cubic, 2.0, slope, args=(a,)).root for a in targets])


@entry("optimize.brentq", uniform(1, 9, None))
def _(targets):
    return np.array([qe.optimize.brentq(cubic, 0.0, 3.0, args=(a,)).root for a in targets])


@entry("optimize.brent_max", uniform(-1, 1, None), tolerance=1e-5)
def _(peaks):
    return np.array([qe.optimize.brent_max(hill, -3.0, 3.0, args=(a,))[0] for a in peaks])


@entry("quad.qnwlege", size, uniform(1, 2), sizes=(5, 30))
def _(n, b):
    return qe.quad.qnwlege(n, 0.0, b)
