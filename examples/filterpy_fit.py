"""Fit the noise of filterpy's `KalmanFilter` by gradient, through its own `predict` and `update`.

Nothing in filterpy knows about Treadle. Its classes are compiled from their installed source.

    pip install filterpy
    python examples/filterpy_fit.py
"""

import numpy as np
from filterpy.common import Q_discrete_white_noise
from filterpy.kalman import KalmanFilter
from scipy.optimize import minimize

import treadle as td

TRUE_NOISE = np.array([0.1, 2.0])  # The spread of the acceleration, and of a measurement.


def simulate(steps, seed=0):
    """Noisy measurements of a point on a line, whose velocity drifts."""
    rng = np.random.default_rng(seed)
    kicks = rng.normal(0, TRUE_NOISE[0], steps)
    return np.cumsum(np.cumsum(kicks) - kicks / 2) + rng.normal(0, TRUE_NOISE[1], steps)


def surprise(log_noise, measured):
    """The negative log-likelihood of a measurement, on average."""
    kf = KalmanFilter(dim_x=2, dim_z=1)
    kf.F = np.array([[1.0, 1.0], [0.0, 1.0]])
    kf.H = np.array([[1.0, 0.0]])
    kf.Q = Q_discrete_white_noise(dim=2, dt=1.0, var=np.exp(2 * log_noise[0]))
    kf.R *= np.exp(2 * log_noise[1])
    total = 0.0
    for z in measured:
        kf.predict()
        kf.update(z)
        total -= kf.log_likelihood
    return total / len(measured)


def main():
    fit = minimize(td.value_and_grad(surprise), np.zeros(2), (simulate(5000),), jac=True)
    for name, found, true in zip(["acceleration", "measurement"], np.exp(fit.x), TRUE_NOISE):
        print(f"{name} noise: fitted {found:.3f}, true {true}")
    return np.exp(fit.x)


if __name__ == "__main__":
    main()
