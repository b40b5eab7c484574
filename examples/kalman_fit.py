"""Fit a Kalman filter's noise levels by gradient, on measurements with gaps, and plot the fit.

The filter is an ordinary loop that skips its update where the measurement is missing. Its
likelihood is differentiated through that branch, and through a solve at every step.

    pip install matplotlib
    python examples/kalman_fit.py [PLOT.png]
"""

import sys

import numpy as np
from scipy.optimize import minimize

import treadle as td

# A point in the plane whose velocity drifts. The state is (x, y, vx, vy); we measure (x, y).
MOVE = np.eye(4) + np.eye(4, k=2)
OBSERVE = np.eye(2, 4)
KICK = np.vstack([0.5 * np.eye(2), np.eye(2)])  # What one step's acceleration does to the state.
TRUE_NOISE = np.array([0.05, 1.5])  # The spread of the acceleration, and of a measurement.


def simulate(steps, seed=3):
    """The true positions, and noisy measurements of them with NaN in the gaps."""
    rng = np.random.default_rng(seed)
    state, positions = np.zeros(4), []
    for _ in range(steps):
        state = MOVE @ state + KICK @ rng.normal(0, TRUE_NOISE[0], 2)
        positions.append(state[:2])
    measured = positions + rng.normal(0, TRUE_NOISE[1], (steps, 2))
    measured[rng.random(steps) < 0.1] = np.nan
    for start in range(60, steps, 110):
        measured[start : start + 25] = np.nan
    return np.array(positions), measured


def kalman_filter(log_noise, measured):
    """The negative log-likelihood, and each step's estimated position with its variance."""
    process = np.exp(2 * log_noise[0]) * KICK @ KICK.T
    sensor = np.exp(2 * log_noise[1]) * np.eye(2)
    state, cov, surprise = np.zeros(4), np.eye(4), 0.0
    positions, variances = np.empty_like(measured), np.empty_like(measured)
    for t in range(len(measured)):
        state, cov = MOVE @ state, MOVE @ cov @ MOVE.T + process
        if not np.isnan(measured[t, 0]):
            miss = measured[t] - OBSERVE @ state
            spread = OBSERVE @ cov @ OBSERVE.T + sensor
            gain = np.linalg.solve(spread, OBSERVE @ cov).T
            state, cov = state + gain @ miss, cov - gain @ OBSERVE @ cov
            volume = np.linalg.slogdet(2 * np.pi * spread).logabsdet
            surprise += 0.5 * (miss @ np.linalg.solve(spread, miss) + volume)
        positions[t], variances[t] = state[:2], np.diag(cov)[:2]
    return surprise, (positions, variances)


loss_and_gradient = td.value_and_grad(lambda log_noise, data: kalman_filter(log_noise, data)[0])


def fit(measured):
    """The noise levels at each iteration of L-BFGS, from a guess that is far off."""
    path = [np.log([1.0, 0.2])]
    minimize(loss_and_gradient, path[0], (measured,), "L-BFGS-B", jac=True, callback=path.append)
    return np.exp(path)


def plot(file, truth, measured, path):
    from matplotlib.figure import Figure

    _, (positions, variances) = td.jit(kalman_filter)(np.log(path[-1]), measured)
    figure = Figure(figsize=(11, 6), layout="constrained")
    axes = figure.subplot_mosaic([["track", "noise"], ["error", "noise"]], width_ratios=[5, 2])
    steps, error, band = (
        np.arange(len(truth)),
        (positions - truth)[:, 0],
        2 * variances[:, 0] ** 0.5,
    )

    axes["track"].plot(measured[:, 0], ".", color="0.6", markersize=3, label="measured")
    axes["track"].plot(truth[:, 0], "k", linewidth=1, label="true")
    axes["track"].plot(positions[:, 0], label="filtered, with the fitted noise")
    axes["track"].set(ylabel="x", title="A track with gaps")
    axes["error"].fill_between(steps, -band, band, alpha=0.25, label="two standard deviations")
    axes["error"].plot(error, label="error")
    axes["error"].set(xlabel="step", ylabel="filtered x - true x")
    for k, name in enumerate(["acceleration", "measurement"]):
        axes["noise"].semilogy(path[:, k], f"C{k + 1}o-", label=name)
        axes["noise"].axhline(TRUE_NOISE[k], color=f"C{k + 1}", linestyle=":")
    axes["noise"].set(xlabel="iteration", title="Noise levels (dotted: true)")
    for panel in axes.values():
        panel.legend()
    figure.savefig(file, dpi=110)


def main(file="kalman_fit.png"):
    truth, measured = simulate(600)
    path = fit(measured)
    print(f"{np.isnan(measured[:, 0]).mean():.0%} of {len(measured)} measurements are missing")
    for name, found, true in zip(["acceleration", "measurement"], path[-1], TRUE_NOISE):
        print(f"{name} noise: fitted {found:.3f}, true {true}")
    plot(file, truth, measured, path)
    print(f"{len(path) - 1} iterations; the plot is in {file}")
    return path[-1]


if __name__ == "__main__":
    main(*sys.argv[1:])
