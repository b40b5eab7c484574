import numpy as np
from filterpy import common, discrete_bayes, gh, kalman, leastsq, memory, stats

from corpus.entries import covariance, entry, near, normal, series, uniform, walk

F, H = np.array([[1.0, 1.0], [0.0, 1.0]]), np.array([[1.0, 0.0]])
noise = near(0.1, 2.0)


def tracker(noise, kind=kalman.KalmanFilter):
    f = kind(dim_x=2, dim_z=1)
    f.x = np.array([2.0, 0.0])
    f.F, f.H = F, H
    f.P *= 1000.0
    f.R = np.array([[noise[1]]])
    f.Q = common.Q_discrete_white_noise(dim=2, dt=1.0, var=noise[0])
    return f


def track(f, zs):
    xs = []
    for z in zs:
        f.predict()
        f.update(z)
        xs.append(f.x.copy())
    return np.array(xs)


@entry("KalmanFilter.predict, update", noise, walk, grad=True)
def _(noise, zs):
    return track(tracker(noise), zs)


@entry("KalmanFilter.update, on the caller's filter", lambda rng, n: tracker([0.1, 2.0]), walk)
def _(f, zs):
    return track(f, zs)


@entry("KalmanFilter.log_likelihood", noise, walk, grad=True)
def _(noise, zs):
    f, total = tracker(noise), 0.0
    for z in zs:
        f.predict()
        f.update(z)
        total += f.log_likelihood
    return total


@entry("KalmanFilter.batch_filter", noise, walk, grad=True)
def _(noise, zs):
    return tracker(noise).batch_filter(zs)


@entry("KalmanFilter.rts_smoother", noise, walk, grad=True)
def _(noise, zs):
    f = tracker(noise)
    means, covariances, _, _ = f.batch_filter(zs)
    return f.rts_smoother(means, covariances)


@entry("kalman.predict, kalman.update", noise, walk, grad=True)
def _(noise, zs):
    x, P = np.zeros(2), np.eye(2) * 100
    for z in zs:
        x, P = kalman.predict(x, P, F, noise[0] * np.eye(2))
        x, P = kalman.update(x, P, z, noise[1], H)
    return x, P


@entry("ExtendedKalmanFilter.predict, update", noise, uniform(100, 110, None), grad=True)
def _(noise, zs):
    def jacobian(x):
        return np.array([[x[0], 0.0]]) / np.sqrt(x[0] ** 2 + 100.0**2)

    f = kalman.ExtendedKalmanFilter(dim_x=2, dim_z=1)
    f.x, f.F = np.array([30.0, 0.0]), F
    f.Q *= noise[0]
    f.R *= noise[1]
    for z in zs:
        f.predict()
        f.update(np.array([z]), jacobian, lambda x: np.sqrt(x[0] ** 2 + 100.0**2))
    return f.x, f.P


@entry("UnscentedKalmanFilter.predict, update", noise, walk, grad=True, tolerance=1e-6)
def _(noise, zs):
    points = kalman.MerweScaledSigmaPoints(2, alpha=0.1, beta=2.0, kappa=1.0)
    f = kalman.UnscentedKalmanFilter(
        dim_x=2, dim_z=1, dt=1.0, fx=lambda x, dt: F @ x, hx=lambda x: x[:1], points=points
    )
    f.Q *= noise[0]
    f.R *= noise[1]
    return track(f, zs)


@entry("MerweScaledSigmaPoints.sigma_points", series, covariance(), sizes=(3, 12))
def _(x, P):
    return kalman.MerweScaledSigmaPoints(len(x), alpha=0.1, beta=2.0, kappa=0.0).sigma_points(x, P)


@entry("unscented_transform", normal(None, 3), uniform(0, 1, None), grad=True)
def _(sigmas, weights):
    return kalman.unscented_transform(sigmas, weights, weights, np.eye(3))


@entry("FadingKalmanFilter.predict, update", noise, walk)
def _(noise, zs):
    return track(tracker(noise, lambda **k: kalman.FadingKalmanFilter(1.01, **k)), zs)


@entry("GHFilter.batch_filter", walk, grad=True)
def _(zs):
    return gh.GHFilter(x=0.0, dx=0.0, dt=1.0, g=0.6, h=0.02).batch_filter(zs)


@entry("GHKFilter.update", walk)
def _(zs):
    f = gh.GHKFilter(x=0.0, dx=0.0, ddx=0.0, dt=1.0, g=0.5, h=0.1, k=0.01)
    return [f.update(z) for z in zs]


@entry("FadingMemoryFilter.update", walk)
def _(zs):
    f = memory.FadingMemoryFilter(x0=0.0, dt=1.0, order=1, beta=0.6)
    for z in zs:
        f.update(z)
    return f.x


@entry("LeastSquaresFilter.update", walk)
def _(zs):
    f = leastsq.LeastSquaresFilter(dt=0.1, order=1, noise_sigma=2.3)
    return np.array([f.update(z)[0] for z in zs])


@entry("discrete_bayes.update", uniform(0, 1, None), uniform(0, 1, None), grad=True)
def _(likelihood, prior):
    return discrete_bayes.update(likelihood, prior)


@entry("stats.mahalanobis", series, series, covariance(), sizes=(3, 12), grad=True)
def _(x, mean, P):
    return stats.mahalanobis(x, mean, P)


@entry("stats.gaussian", series, uniform(0.5, 2))
def _(x, variance):
    return stats.gaussian(x, 0.3, variance)
