"""Fit the rates of a predator-prey model through an adaptive ODE solver.

The solver is plain Python: a `while` loop that chooses its own steps and rejects the bad ones. The
gradient goes back through the steps that it took, however many those were.

    python examples/ode_fit.py
"""

import numpy as np
from scipy.integrate import solve_ivp
from scipy.optimize import minimize

import treadle as td

NAMES = ["prey birth", "predation", "predator death", "predator growth"]
TRUE_RATES = np.array([1.5, 1.0, 3.0, 1.0])
START = np.array([1.0, 1.0])


def slope(y, rates):
    prey, predators = y
    birth, predation, death, growth = rates
    return np.array([prey * (birth - predation * predators), predators * (growth * prey - death)])


def solve(rates, times, tolerance=1e-7):
    """The populations at `times`, by the Bogacki-Shampine pair of orders 3 and 2."""
    path = np.empty((len(times), 2))
    y, t, step = START, 0.0, 0.01
    for k in range(len(times)):
        while t < times[k]:
            h = min(step, times[k] - t)
            k1 = slope(y, rates)
            k2 = slope(y + 0.5 * h * k1, rates)
            k3 = slope(y + 0.75 * h * k2, rates)
            new = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
            error = h * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * slope(new, rates)) / 72
            # The choice of step is no part of the solution, so it gets no gradient.
            ratio = td.stop_gradient(np.max(abs(error) / (1 + abs(y))) / tolerance)
            if ratio <= 1:
                y, t = new, t + h
            step = h * np.clip(0.9 * ratio ** (-1 / 3), 0.2, 5.0)
        path[k] = y
    return path


@td.value_and_grad
def misfit(log_rates, times, counts):
    return np.mean((np.log(solve(np.exp(log_rates), times)) - np.log(counts)) ** 2)


def observe(times, noise=0.05):
    """Noisy counts from another solver."""
    exact = solve_ivp(
        lambda _, y: slope(y, TRUE_RATES), (0, times[-1]), START, t_eval=times, rtol=1e-9
    )
    return exact.y.T * np.exp(np.random.default_rng(0).normal(0, noise, (len(times), 2)))


def main():
    times = np.linspace(0.1, 10, 100)
    counts, guess = observe(times), np.log([1.0, 0.5, 2.0, 0.5])
    # A long record has a false minimum for each missed cycle, so the fit starts on a short one.
    for n in (15, 40, 100):
        fit = minimize(
            misfit, guess, (times[:n], counts[:n]), "L-BFGS-B", jac=True, bounds=[(-3, 3)] * 4
        )
        print(f"{n:3} observations: loss {fit.fun:.5f} after {fit.nfev} gradients")
        guess = fit.x
    for name, found, true in zip(NAMES, np.exp(guess), TRUE_RATES):
        print(f"{name:16} fitted {found:.3f}, true {true}")
    return np.exp(guess)


if __name__ == "__main__":
    main()
