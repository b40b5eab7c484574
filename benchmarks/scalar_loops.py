"""Loops over single elements, beside Numba, which checks no bounds. The same source serves both.

python benchmarks/scalar_loops.py [--threads N] [WORD ...]
"""

import math

import numba
import numpy as np
from library_kernels import table


def dynamic_time_warping(a, b):
    n, m = len(a), len(b)
    cost = np.full((n + 1, m + 1), np.inf)
    cost[0, 0] = 0.0
    for i in range(1, n + 1):
        for j in range(1, m + 1):
            best = min(cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1])
            cost[i, j] = abs(a[i - 1] - b[j - 1]) + best
    return cost[n, m]


def biquad(x, b, a):
    y = np.zeros(len(x))
    for n in range(2, len(x)):
        y[n] = b[0] * x[n] + b[1] * x[n - 1] + b[2] * x[n - 2] - a[1] * y[n - 1] - a[2] * y[n - 2]
    return y


def tridiagonal(lower, diagonal, upper, rhs):
    n = len(rhs)
    c, x = np.empty(n), np.empty(n)
    c[0], x[0] = upper[0] / diagonal[0], rhs[0] / diagonal[0]
    for i in range(1, n):
        pivot = diagonal[i] - lower[i] * c[i - 1]
        c[i] = upper[i] / pivot
        x[i] = (rhs[i] - lower[i] * x[i - 1]) / pivot
    for i in range(n - 2, -1, -1):
        x[i] -= c[i] * x[i + 1]
    return x


def edit_distance(a, b):
    d = np.zeros((len(a) + 1, len(b) + 1), np.int64)
    d[:, 0], d[0] = np.arange(len(a) + 1), np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            cost = 0 if a[i - 1] == b[j - 1] else 1
            d[i, j] = min(d[i - 1, j] + 1, d[i, j - 1] + 1, d[i - 1, j - 1] + cost)
    return d[-1]


def knapsack(weights, values, capacity):
    best = np.zeros(capacity + 1)
    for i in range(len(weights)):
        for room in range(capacity, weights[i] - 1, -1):
            if best[room - weights[i]] + values[i] > best[room]:
                best[room] = best[room - weights[i]] + values[i]
    return best


def viterbi(emissions, transitions):
    steps, n = emissions.shape
    scores, back = np.zeros((steps, n)), np.zeros((steps, n), np.int64)
    for t in range(1, steps):
        for j in range(n):
            best, origin = -np.inf, 0
            for i in range(n):
                score = scores[t - 1, i] + transitions[i, j]
                if score > best:
                    best, origin = score, i
            scores[t, j], back[t, j] = best + emissions[t, j], origin
    return back


def shortest_paths(graph):
    d, n = graph.copy(), len(graph)
    for k in range(n):
        for i in range(n):
            for j in range(n):
                if d[i, k] + d[k, j] < d[i, j]:
                    d[i, j] = d[i, k] + d[k, j]
    return d


def gauss_seidel(f):
    u = np.zeros_like(f)
    for _ in range(20):
        for i in range(1, f.shape[0] - 1):
            for j in range(1, f.shape[1] - 1):
                u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - f[i, j])
    return u


def any_order_filter(b, a, x):
    y = np.zeros_like(x)
    for n in range(len(x)):
        total = 0.0
        for k in range(len(b)):
            if n - k >= 0:
                total += b[k] * x[n - k]
        for k in range(1, len(a)):
            if n - k >= 0:
                total -= a[k] * y[n - k]
        y[n] = total
    return y


def garch(returns):
    variance, loss = 1.0, 0.0
    for t in range(len(returns)):
        loss += math.log(variance) + returns[t] ** 2 / variance
        variance = 0.05 + 0.1 * returns[t] ** 2 + 0.85 * variance
    return loss


def spiking_neurons(currents):
    steps, n = currents.shape
    voltage, spikes = np.zeros(n), np.zeros(n)
    for t in range(steps):
        for i in range(n):
            voltage[i] += 0.1 * (currents[t, i] - voltage[i])
            if voltage[i] > 0.3:
                voltage[i] = 0.0
                spikes[i] += 1
    return spikes


def sparse_product(starts, columns, values, x):
    y = np.zeros(len(starts) - 1)
    for i in range(len(y)):
        for k in range(starts[i], starts[i + 1]):
            y[i] += values[k] * x[columns[k]]
    return y


def mandelbrot(xs, ys):
    out = np.zeros((len(ys), len(xs)), np.int64)
    for i in range(len(ys)):
        for j in range(len(xs)):
            a, b, n = 0.0, 0.0, 0
            while n < 100 and a * a + b * b < 4:
                a, b, n = a * a - b * b + xs[j], 2 * a * b + ys[i], n + 1
            out[i, j] = n
    return out


def sieve(n):
    prime = np.ones(n, np.bool_)
    for i in range(2, n):
        if prime[i]:
            for j in range(2 * i, n, i):
                prime[j] = False
    return prime.sum()


def congruential_histogram(n):
    state, counts = 1, np.zeros(97, np.int64)
    for _ in range(n):
        state = (state * 1103515245 + 12345) % 2147483648
        counts[state % 97] += 1
    return counts


def insertion_sort(x):
    a = x.copy()
    for i in range(1, len(a)):
        key, j = a[i], i - 1
        while j >= 0 and a[j] > key:
            a[j + 1] = a[j]
            j -= 1
        a[j + 1] = key
    return a


# Branches on data


def checksum(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= np.int64(byte)
        for _ in range(8):
            crc = (crc >> 1) ^ 0xEDB88320 if crc & 1 else crc >> 1
    return crc


def collatz_steps(n):
    steps = np.zeros(n, np.int64)
    for k in range(1, n):
        x = np.int64(k)
        while x != 1:
            if x & 1:
                x = 3 * x + 1
            else:
                x >>= 1
            steps[k] += 1
    return steps


def gains_and_losses(changes):
    gain, loss, ups = 0.0, 0.0, np.zeros(len(changes))
    for t in range(len(changes)):
        if changes[t] > 0:
            gain = 0.9 * gain + changes[t]
            ups[t] = gain - loss
        else:
            loss = 0.9 * loss - changes[t]
    return ups


# Short slices


def neighbour_means(starts, neighbours, values):
    means = np.zeros(len(starts) - 1)
    for k in range(len(means)):
        if starts[k + 1] > starts[k]:
            means[k] = values[neighbours[starts[k] : starts[k + 1]]].mean()
    return means


def rows_by_dot(starts, columns, values, x):
    y = np.empty(len(starts) - 1)
    for i in range(len(y)):
        row = slice(starts[i], starts[i + 1])
        y[i] = np.dot(values[row], x[columns[row]])
    return y


def ranges_of_runs(starts, values):
    spread = np.empty(len(starts) - 1)
    for k in range(len(spread)):
        run = values[starts[k] : starts[k + 1]]
        spread[k] = run.max() - run.min()
    return spread


# Few states


def forward_filter(likelihoods, moves):
    belief, total = np.full(len(moves), 1 / len(moves)), 0.0
    for t in range(len(likelihoods)):
        new = np.empty_like(belief)
        for s in range(len(belief)):
            new[s] = (belief * moves[s]).sum() * likelihoods[t, s]
        total += np.log(new.sum())
        belief = new / new.sum()
    return total


def nearest_centres(points, centres):
    labels, distances = np.empty(len(points), np.int64), np.empty(len(centres))
    for i in range(len(points)):
        for k in range(len(centres)):
            distances[k] = ((points[i] - centres[k]) ** 2).sum()
        labels[i] = np.argmin(distances)
    return labels


def greedy_actions(rewards):
    value, actions = np.zeros(rewards.shape[1]), np.empty(len(rewards), np.int64)
    for t in range(len(rewards)):
        actions[t] = best = np.argmax(value)
        value[best] += 0.5 * (rewards[t, best] - value[best])
    return actions


# Chains through math functions


def ricker(noise):
    sizes, size = np.empty_like(noise), 0.5
    for t in range(len(noise)):
        sizes[t] = size = size * math.exp(1.5 * (1 - size) + 0.1 * noise[t])
    return sizes


def online_logistic(xs, ys):
    weight = 0.0
    for x, y in zip(xs, ys):
        weight += 0.01 * x * (y - 1 / (1 + np.exp(-weight * x)))
    return weight


def phase_lock(phases):
    estimate, out = 0.0, np.empty_like(phases)
    for t in range(len(phases)):
        estimate += 0.2 * math.sin(phases[t] - estimate)
        out[t] = estimate
    return out


def leaky_neuron(drive):
    state, out = 0.0, np.empty_like(drive)
    for t in range(len(drive)):
        out[t] = state = 0.5 * state + 0.3 * math.tanh(state + drive[t])
    return out


# Results whose length comes from data


def without_repeats(xs):
    out, count = np.empty_like(xs), 0
    for x in xs:
        if count == 0 or x != out[count - 1]:
            out[count] = x
            count += 1
    return out[:count]


def peaks(xs):
    found, count = np.empty(len(xs) // 2, np.int64), 0
    for i in range(1, len(xs) - 1):
        if xs[i] > 2 and xs[i - 1] < xs[i] > xs[i + 1]:
            found[count] = i
            count += 1
    return found[:count]


def positive_part(xs):
    kept, count = np.empty_like(xs), 0
    for i in range(len(xs)):
        if xs[i] > 0:
            kept[count] = xs[i]
            count += 1
    return kept[:count]


# Sums with gaps, tables of moves, and elimination


def running_mean(xs):
    out, total, count = np.empty_like(xs), 0.0, 0
    for i in range(len(xs)):
        if not math.isnan(xs[i]):
            total += xs[i]
            count += 1
        out[i] = total / max(count, 1)
    return out


def variance_with_gaps(xs):
    total, squares, count = 0.0, 0.0, 0
    for x in xs:
        if x == x:
            total, squares, count = total + x, squares + x * x, count + 1
    return squares / count - (total / count) ** 2


def fewest_coins(coins, amount):
    fewest = np.full(amount + 1, amount + 1)
    fewest[0] = 0
    for total in range(1, amount + 1):
        for coin in coins:
            if coin <= total and fewest[total - coin] + 1 < fewest[total]:
                fewest[total] = fewest[total - coin] + 1
    return fewest


def cheapest_walk(costs, moves):
    best = costs.copy()
    for i in range(2, costs.shape[0]):
        for j in range(2, costs.shape[1]):
            least = np.inf
            for k in range(len(moves)):
                least = min(least, best[i - moves[k, 0], j - moves[k, 1]])
            best[i, j] += least
    return best


def eliminate(matrices):
    out, n = matrices.copy(), matrices.shape[1]
    for a in out:
        for k in range(n):
            for i in range(k + 1, n):
                a[i, k] /= a[k, k]
                for j in range(k + 1, n):
                    a[i, j] -= a[i, k] * a[k, j]
    return out


def cholesky(a):
    low = np.zeros_like(a)
    for i in range(len(a)):
        for j in range(i + 1):
            rest = a[i, j]
            for k in range(j):
                rest -= low[i, k] * low[j, k]
            low[i, j] = math.sqrt(rest) if i == j else rest / low[j, j]
    return low


def cases():
    rng = np.random.default_rng(0)
    normal, integers = rng.standard_normal, rng.integers
    a, b, c, d = normal((4, 200_000))
    starts = np.concatenate([[0], integers(1, 20, 19_000).cumsum()])
    places, gappy = integers(0, 9000, 200_000), np.where(b > 1.6, np.nan, a)
    moves, square = rng.random((5, 5)), normal((30, 30))
    return {
        dynamic_time_warping: (a[:500], b[:500]),
        biquad: (a, np.array([0.2, 0.3, 0.1]), np.array([1.0, -0.5, 0.25])),
        tridiagonal: (a, np.abs(b) + 10, c, d),
        edit_distance: tuple(integers(0, 4, (2, 600))),
        knapsack: (integers(1, 50, 200), rng.random(200), 4000),
        viterbi: (normal((1000, 24)), normal((24, 24))),
        shortest_paths: (rng.random((100, 100)),),
        gauss_seidel: (normal((128, 128)),),
        any_order_filter: (b[:5], np.array([1, 0.2, 0.1, 0.05, 0.01]), a),
        garch: (a,),
        spiking_neurons: (normal((3000, 100)),),
        sparse_product: (np.arange(0, 200_001, 8), integers(0, 50_000, 200_000), a, b[:50_000]),
        mandelbrot: (np.linspace(-2, 1, 200), np.linspace(-1, 1, 150)),
        sieve: (500_000,),
        congruential_histogram: (500_000,),
        insertion_sort: (a[:2000],),
        checksum: (integers(0, 256, 50_000, np.uint8),),
        collatz_steps: (5000,),
        gains_and_losses: (a,),
        neighbour_means: (starts, places, b[:9000]),
        rows_by_dot: (starts, places.astype(np.int32), a, b[:9000]),
        ranges_of_runs: (starts, a.astype(np.float32)),
        forward_filter: (rng.random((10_000, 5)), moves),
        nearest_centres: (normal((10_000, 3)), normal((12, 3))),
        greedy_actions: (normal((50_000, 4)),),
        ricker: (a[:50_000],),
        online_logistic: (a[:50_000], (b[:50_000] > 0) * 1.0),
        phase_lock: (a[:50_000].cumsum() / 50,),
        leaky_neuron: (a[:50_000],),
        without_repeats: (integers(0, 30, 200_000),),
        peaks: (a,),
        positive_part: (a,),
        running_mean: (gappy,),
        variance_with_gaps: (gappy,),
        fewest_coins: (np.array([1, 7, 23, 59, 101]), 50_000),
        cheapest_walk: (rng.random((300, 300)), np.array([[1, 0], [0, 1], [1, 1], [2, 1], [1, 2]])),
        eliminate: (normal((50, 30, 30)) + 30 * np.eye(30),),
        cholesky: (np.kron(np.eye(3), square @ square.T + np.eye(30)),),
    }


if __name__ == "__main__":
    named = {function.__name__: (function, inputs) for function, inputs in cases().items()}
    table(__doc__, named, lambda name: (name, numba.njit(named[name][0]), named[name][1]))
