"""Textbook programs from many fields, as their practitioners write them, each with its inputs."""

import math
from dataclasses import dataclass

import numpy as np
import scipy.special
from support import normal

PROGRAMS = {}


def program(*inputs, tolerance=1e-9):
    def register(function):
        PROGRAMS[function.__name__] = function, inputs, tolerance
        return function

    return register


def uniform(*shape, seed=0):
    return np.random.default_rng(seed).random(shape)


def integers(high, *shape, seed=0):
    return np.random.default_rng(seed).integers(0, high, shape)


def positive_definite(n):
    a = normal(n, n)
    return a @ a.T + n * np.eye(n)


@program(np.array([0.2, 0.3, 0.1]), np.array([1.0, -0.5, 0.25]), normal(50))
def iir_filter(b, a, x):
    y = np.zeros(len(x))
    for n in range(len(x)):
        acc = 0.0
        for k in range(len(b)):
            if n - k >= 0:
                acc += b[k] * x[n - k]
        for k in range(1, len(a)):
            if n - k >= 0:
                acc -= a[k] * y[n - k]
        y[n] = acc / a[0]
    return y


@program(normal(80), normal(80, seed=1), 4, 0.05)
def lms_filter(x, desired, taps, mu):
    w = np.zeros(taps)
    errors = []
    for n in range(taps, len(x)):
        window = x[n - taps : n][::-1]
        e = desired[n] - w @ window
        w += mu * e * window / (1e-6 + window @ window)
        errors.append(e)
    return w, np.array(errors)


@program(np.where(uniform(30, 1) < 0.2, np.nan, normal(30, 1).cumsum(0)), 0.1)
def kalman_smoother(measurements, dt):
    F = np.array([[1, dt], [0, 1]])
    H = np.array([[1.0, 0.0]])
    Q, R = 0.01 * np.eye(2), np.array([[0.5]])
    x, P = np.zeros(2), np.eye(2)
    means, covs = [], []
    for z in measurements:
        x = F @ x
        P = F @ P @ F.T + Q
        if not np.isnan(z).any():
            S = H @ P @ H.T + R
            K = P @ H.T @ np.linalg.inv(S)
            x = x + K @ (z - H @ x)
            P = (np.eye(2) - K @ H) @ P
        means.append(x)
        covs.append(P)
    smoothed = np.array(means)
    for t in reversed(range(len(means) - 1)):
        gain = covs[t] @ F.T @ np.linalg.inv(F @ covs[t] @ F.T + Q)
        smoothed[t] += gain @ (smoothed[t + 1] - F @ means[t])
    return smoothed


@program(integers(5, 25), uniform(3), uniform(3, 3, seed=1), uniform(3, 5, seed=2))
def viterbi(obs, start, trans, emit):
    T, n = len(obs), trans.shape[0]
    score = np.full((T, n), -np.inf)
    back = np.zeros((T, n), dtype=int)
    score[0] = np.log(start) + np.log(emit[:, obs[0]])
    for t in range(1, T):
        for j in range(n):
            candidates = score[t - 1] + np.log(trans[:, j])
            back[t, j] = np.argmax(candidates)
            score[t, j] = candidates[back[t, j]] + np.log(emit[j, obs[t]])
    path = [int(np.argmax(score[-1]))]
    for t in range(T - 1, 0, -1):
        path.append(back[t, path[-1]])
    path.reverse()
    return np.array(path), score[-1].max()


@program(normal(17), normal(23, seed=1))
def dynamic_time_warping(a, b):
    n, m = len(a), len(b)
    D = np.full((n + 1, m + 1), np.inf)
    D[0, 0] = 0
    for i in range(1, n + 1):
        for j in range(1, m + 1):
            D[i, j] = abs(a[i - 1] - b[j - 1]) + min(D[i - 1, j], D[i, j - 1], D[i - 1, j - 1])
    i, j, path = n, m, []
    while (i, j) != (0, 0):
        path.append((i - 1, j - 1))
        move = np.argmin([D[i - 1, j - 1], D[i - 1, j], D[i, j - 1]])
        if move == 0:
            i, j = i - 1, j - 1
        elif move == 1:
            i -= 1
        else:
            j -= 1
    return D[n, m], np.array(path[::-1])


@program(integers(4, 14), integers(4, 11, seed=1))
def edit_distance(s, t):
    previous = list(range(len(t) + 1))
    for i, a in enumerate(s, 1):
        current = [i] + [0] * len(t)
        for j, b in enumerate(t, 1):
            current[j] = min(previous[j] + 1, current[j - 1] + 1, previous[j - 1] + (a != b))
        previous = current
    return previous[-1]


@program(integers(9, 8) + 1, uniform(8), 17)
def knapsack(weights, values, capacity):
    n = len(weights)
    best = np.zeros((n + 1, capacity + 1))
    for i in range(1, n + 1):
        for w in range(capacity + 1):
            best[i][w] = best[i - 1][w]
            if weights[i - 1] <= w:
                best[i][w] = max(best[i][w], best[i - 1][w - weights[i - 1]] + values[i - 1])
    chosen, w = [], capacity
    for i in range(n, 0, -1):
        if best[i][w] != best[i - 1][w]:
            chosen.append(i - 1)
            w -= weights[i - 1]
    return best[n, capacity], chosen


def lorenz(t, state, sigma=10.0, rho=28.0, beta=8 / 3):
    x, y, z = state
    return np.array([sigma * (y - x), x * (rho - z) - y, x * y - beta * z])


@program(np.array([1.0, 1.0, 1.0]), 0.6, 1e-4, tolerance=1e-7)
def adaptive_runge_kutta(y0, t_end, tol):
    t, y, h = 0.0, y0, 0.1
    ts, ys = [t], [y]
    rejected = 0
    while t < t_end:
        h = min(h, t_end - t)
        k1 = lorenz(t, y)
        k2 = lorenz(t + h / 2, y + h / 2 * k1)
        k3 = lorenz(t + 3 * h / 4, y + 3 * h / 4 * k2)
        y_new = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
        k4 = lorenz(t + h, y_new)
        error = np.linalg.norm(h * (-5 * k1 / 72 + k2 / 12 + k3 / 9 - k4 / 8))
        if error <= tol:
            t, y = t + h, y_new
            ts.append(t)
            ys.append(y)
        else:
            rejected += 1
        h *= min(5.0, max(0.2, 0.9 * (tol / error) ** (1 / 3)))
    return np.array(ts), np.vstack(ys), rejected


def rosenbrock(x):
    return (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2


def rosenbrock_gradient(x):
    return np.array([-2 * (1 - x[0]) - 400 * x[0] * (x[1] - x[0] ** 2), 200 * (x[1] - x[0] ** 2)])


def backtrack(f, x, direction, slope):
    step = 1.0
    while f(x + step * direction) > f(x) + 1e-4 * step * slope:
        step *= 0.5
    return step


@program(np.array([-1.2, 1.0]), tolerance=1e-5)
def bfgs(x, tol=1e-6, max_iter=200):
    inverse, g = np.eye(len(x)), rosenbrock_gradient(x)
    for iteration in range(max_iter):  # noqa: B007
        if np.linalg.norm(g) < tol:
            status = "converged"
            break
        p = -inverse @ g
        s = backtrack(rosenbrock, x, p, g @ p) * p
        x = x + s
        y, g = rosenbrock_gradient(x) - g, rosenbrock_gradient(x)
        if (sy := s @ y) > 1e-12:
            left = np.eye(len(x)) - np.outer(s, y) / sy
            inverse = left @ inverse @ left.T + np.outer(s, s) / sy
    else:
        status = "gave up"
    return {"x": x, "iterations": iteration, "status": status}


@program(positive_definite(12), normal(12))
def conjugate_gradient(A, b, x0=None, tol=1e-10):
    x = np.zeros_like(b) if x0 is None else x0.copy()
    r = b - A @ x
    p = r.copy()
    rs = r.dot(r)
    for k in range(10 * len(b)):
        Ap = A @ p
        alpha = rs / p.dot(Ap)
        x += alpha * p
        r -= alpha * Ap
        rs_new = r.dot(r)
        if math.sqrt(rs_new) < tol:
            return x, k + 1
        p = r + rs_new / rs * p
        rs = rs_new
    raise RuntimeError(f"no convergence: the residual is {math.sqrt(rs):.2e}")


@program(uniform(9, 11), 1e-3)
def jacobi(u, tol):
    v = u.copy()
    sweeps = 0
    while True:
        v[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
        sweeps += 1
        if np.max(np.abs(v - u)) < tol:
            break
        u, v = v, u
    return v, sweeps


@program(41, 25, 0.9)
def wave_equation(nx, steps, courant):
    x = np.linspace(0, 1, nx)
    now = np.exp(-200 * (x - 0.5) ** 2)
    before, after = now.copy(), np.zeros(nx)
    for _ in range(steps):
        after[1:-1] = 2 * now[1:-1] - before[1:-1] + courant**2 * np.diff(now, 2)
        after[0] = after[-1] = 0
        before, now, after = now, after, before
    return now


@program(normal(200), uniform(200, seed=1))
def metropolis(steps, draws):
    def log_density(x):
        return -0.5 * x**2 + math.log1p(math.sin(3 * x) ** 2)

    x, accepted, chain = 0.0, 0, []
    for i, (step, u) in enumerate(zip(steps, draws)):
        proposal = x + step
        if math.log(u) < log_density(proposal) - log_density(x):
            x = proposal
            accepted += 1
        if i >= 20 and i % 3 == 0:
            chain.append(x)
    return np.array(chain), accepted / len(steps)


@program(normal(15).cumsum(), normal(15, 40, seed=1), uniform(15))
def particle_filter(observations, noise, offsets):
    n = noise.shape[1]
    particles, weights = np.zeros(n), np.ones(n) / n
    estimates = np.empty(len(observations))
    for t, z in enumerate(observations):
        particles = particles + noise[t]
        weights *= np.exp(-0.5 * (z - particles) ** 2)
        weights /= weights.sum()
        estimates[t] = np.average(particles, weights=weights)
        if 1 / np.sum(weights**2) < n / 2:
            positions = (offsets[t] + np.arange(n)) / n
            particles = particles[np.searchsorted(np.cumsum(weights), positions)]
            weights.fill(1 / n)
    return estimates


@program(np.hstack([uniform(30, 2), uniform(30, 2) + 0.3 + uniform(30, 2, seed=1)]), uniform(30))
def non_maximum_suppression(boxes, scores, threshold=0.4):
    x1, y1, x2, y2 = boxes.T
    areas = (x2 - x1) * (y2 - y1)
    order = scores.argsort()[::-1]
    keep = []
    while order.size > 0:
        i = order[0]
        keep.append(i)
        w = np.maximum(0.0, np.minimum(x2[i], x2[order[1:]]) - np.maximum(x1[i], x1[order[1:]]))
        h = np.maximum(0.0, np.minimum(y2[i], y2[order[1:]]) - np.maximum(y1[i], y1[order[1:]]))
        overlap = w * h / (areas[i] + areas[order[1:]] - w * h)
        order = order[np.where(overlap <= threshold)[0] + 1]
    return boxes[keep], keep


@program(normal(60, 2) + 4 * integers(2, 60, 2), 3)
def k_means(points, k):
    centres = points[:k].copy()
    previous = None
    for _ in range(100):
        distances = np.linalg.norm(points[:, None] - centres[None], axis=2)
        labels = distances.argmin(axis=1)
        if previous is not None and np.array_equal(labels, previous):
            break
        for j in range(k):
            members = points[labels == j]
            if len(members):
                centres[j] = members.mean(axis=0)
        previous = labels
    return centres, labels


@program(10 * uniform(90), 8 * normal(90, seed=1))
def snow_and_soil(rain, temperature):
    store = {"snow": 0.0, "soil": 20.0}
    flow = np.zeros_like(rain)
    for day, (p, temp) in enumerate(zip(rain, temperature)):
        if temp < 0:
            store["snow"] += p
            water = 0.0
        else:
            melt = min(store["snow"], 2.5 * temp)
            store["snow"] -= melt
            water = p + melt
        store["soil"] += water
        flow[day] = 0.1 * store["soil"] if 5 < store["soil"] <= 60 else 0.3 * store["soil"]
        store["soil"] -= flow[day]
    return flow, store


@dataclass
class Account:
    cash: float
    shares: int = 0

    def trade(self, count, price):
        if count * price > self.cash:
            return
        self.shares += count
        self.cash -= count * price


@program(50 + normal(120).cumsum(), 5, 20)
def backtest(prices, fast, slow):
    account = Account(1000.0)
    peak, drawdown, trades = account.cash, 0.0, []
    for t in range(slow, len(prices)):
        rising = prices[t - fast : t].mean() > prices[t - slow : t].mean()
        if rising and not account.shares:
            account.trade(int(account.cash // prices[t]), prices[t])
            trades.append((t, prices[t]))
        elif not rising and account.shares > 0:
            account.trade(-account.shares, prices[t])
            trades.append((t, -prices[t]))
        worth = account.cash + account.shares * prices[t]
        peak = max(peak, worth)
        drawdown = max(drawdown, 1 - worth / peak)
    return worth, drawdown, trades


@program(100.0, 95.0, 0.05, 0.5, 12.0)
def implied_volatility(spot, strike, rate, years, price):
    low, high = 1e-4, 5.0
    while high - low > 1e-10:
        sigma = (low + high) / 2
        d1 = (math.log(spot / strike) + (rate + sigma**2 / 2) * years) / (sigma * math.sqrt(years))
        d2 = d1 - sigma * math.sqrt(years)
        discounted = strike * math.exp(-rate * years)
        if spot * scipy.special.ndtr(d1) - discounted * scipy.special.ndtr(d2) > price:
            high = sigma
        else:
            low = sigma
    return sigma


@program(np.where(uniform(9, 9) < 0.4, uniform(9, 9, seed=1), 0), 0)
def dijkstra(graph, source):
    n = graph.shape[0]
    distance = np.full(n, np.inf)
    distance[source] = 0
    visited = np.zeros(n, dtype=bool)
    for _ in range(n):
        nearest = None
        for v in range(n):
            if not visited[v] and (nearest is None or distance[v] < distance[nearest]):
                nearest = v
        if np.isinf(distance[nearest]):
            break
        visited[nearest] = True
        for v in np.nonzero(graph[nearest])[0]:
            distance[v] = min(distance[v], distance[nearest] + graph[nearest, v])
    return distance


MOVES = [(0, 1), (1, 0), (0, -1), (-1, 0)]


@program(uniform(7, 8, seed=3) < 0.2)
def maze_distances(walls):
    rows, cols = walls.shape
    distance = -np.ones((rows, cols), dtype=np.int32)
    distance[1, 0] = 0
    queue = [(1, 0)]
    while queue:
        r, c = queue.pop(0)
        for dr, dc in MOVES:
            nr, nc = r + dr, c + dc
            if not (0 <= nr < rows and 0 <= nc < cols) or walls[nr, nc]:
                continue
            if distance[nr, nc] < 0:
                distance[nr, nc] = distance[r, c] + 1
                queue.append((nr, nc))
    return distance


@program(normal(6, 6), normal(6, seed=1))
def gaussian_elimination(A, b):
    A, b, n = A.astype(float), b.copy(), len(b)
    assert A.shape == (n, n), f"the matrix must be {n} by {n}, not {A.shape}"
    for k in range(n - 1):
        pivot = k + np.argmax(np.abs(A[k:, k]))
        if A[pivot, k] == 0:
            raise ValueError("the matrix is singular")
        if pivot != k:
            A[[k, pivot]] = A[[pivot, k]]
            b[k], b[pivot] = b[pivot], b[k]
        for i in range(k + 1, n):
            factor = A[i, k] / A[k, k]
            A[i, k:] -= factor * A[k, k:]
            b[i] -= factor * b[k]
    x = np.zeros(n)
    for i in range(n - 1, -1, -1):
        x[i] = (b[i] - sum(A[i, j] * x[j] for j in range(i + 1, n))) / A[i, i]
    return x


@program(9, 12, 30)
def mandelbrot(height, width, limit):
    image = np.zeros((height, width), dtype=np.uint8)
    for i, y in enumerate(np.linspace(-1, 1, height)):
        for j, x in enumerate(np.linspace(-2, 0.6, width)):
            c, z, n = complex(x, y), 0j, 0
            while abs(z) <= 2 and n < limit:
                z = z * z + c
                n += 1
            image[i, j] = n
    return image


@program(normal(25, 2))
def convex_hull(points):
    points = points[np.lexsort((points[:, 1], points[:, 0]))]

    def turn(o, a, b):
        return (a[0] - o[0]) * (b[1] - o[1]) - (a[1] - o[1]) * (b[0] - o[0])

    def half(ordered):
        hull = []
        for p in ordered:
            while len(hull) >= 2 and turn(hull[-2], hull[-1], p) <= 0:
                hull.pop()
            hull.append(p)
        return hull[:-1]

    return np.array(half(points) + half(points[::-1]))


@program(normal(40, 5))
def ctc_greedy_decode(logits, blank=0):
    tokens, last = [], None
    for frame in logits:
        token = int(frame.argmax())
        if token != blank and token != last:
            tokens.append(token)
        last = token
    return tokens


@program(np.sin(np.arange(100) / 4) + 0.1 * normal(100), 0.5, 5)
def find_peaks(x, height, distance):
    peaks = [i for i in range(1, len(x) - 1) if x[i - 1] < x[i] >= x[i + 1] and x[i] > height]
    kept = []
    for i in sorted(peaks, key=lambda i: -x[i]):
        if all(abs(i - j) >= distance for j in kept):
            kept.append(i)
    return np.sort(kept)


@program(uniform(3, 6, 6) / 6, normal(3, 6), 0.9)
def value_iteration(transitions, rewards, gamma):
    actions, states = rewards.shape
    values = np.zeros(states)
    delta = float("inf")
    while delta > 1e-8:
        delta = 0
        for s in range(states):
            old = values[s]
            values[s] = max(
                rewards[a, s] + gamma * transitions[a, s] @ values for a in range(actions)
            )
            delta = max(delta, abs(old - values[s]))
    return values


@program(normal(5, 3), normal(5, 3, seed=1), uniform(5) + 0.5, 0.01, 12)
def n_body(position, velocity, mass, dt, steps):
    def acceleration():
        result = np.zeros_like(position)
        for i in range(len(mass)):
            for j in range(i + 1, len(mass)):
                gap = position[j] - position[i]
                pull = gap / (gap @ gap + 0.01) ** 1.5
                result[i] += mass[j] * pull
                result[j] -= mass[i] * pull
        return result

    a = acceleration()
    for _ in range(steps):
        velocity += 0.5 * dt * a
        position += dt * velocity
        a = acceleration()
        velocity += 0.5 * dt * a
    return 0.5 * np.sum(mass * np.sum(velocity**2, axis=1))


@program(normal(50, 3), (uniform(50) < 0.5) * 1.0)
def train_network(X, y, epochs=30, batch=16):
    params = {"w1": np.linspace(-1, 1, 12).reshape(3, 4), "w2": np.linspace(1, -1, 4)}
    moments = {name: np.zeros_like(value) for name, value in params.items()}
    losses = []
    for epoch in range(epochs):
        for start in range(0, len(X), batch):
            xb, yb = X[start : start + batch], y[start : start + batch]
            hidden = np.tanh(xb @ params["w1"])
            error = (scipy.special.expit(hidden @ params["w2"]) - yb) / len(xb)
            back = np.outer(error, params["w2"]) * (1 - hidden**2)
            for name, gradient in {"w1": xb.T @ back, "w2": hidden.T @ error}.items():
                moments[name] = 0.9 * moments[name] + gradient
                params[name] -= 0.5 * 0.95**epoch * moments[name]
        losses.append(float(np.abs(error).sum()))
    return params, losses


@program(200)
def primes(limit):
    sieve = np.ones(limit + 1, dtype=bool)
    sieve[:2] = False
    for p in range(2, int(limit**0.5) + 1):
        if sieve[p]:
            sieve[p * p :: p] = False
    return np.flatnonzero(sieve)


@program(normal(16) + 1j * normal(16, seed=1))
def recursive_fft(x):
    n = len(x)
    if n == 1:
        return x
    even, odd = recursive_fft(x[::2]), recursive_fft(x[1::2])
    twiddled = np.exp(-2j * np.pi * np.arange(n // 2) / n) * odd
    return np.concatenate([even + twiddled, even - twiddled])
