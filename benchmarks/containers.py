"""Dijkstra's algorithm with `heapq`, and counting in a dict, beside Numba and plain Python."""

import heapq
import time

import numba
import numpy as np

import treadle as td


def dijkstra(starts, targets, lengths, source):
    distance = np.full(len(starts) - 1, np.inf)
    distance[source] = 0.0
    heap = [(0.0, source)]
    while heap:
        far, node = heapq.heappop(heap)
        if far > distance[node]:
            continue
        for edge in range(starts[node], starts[node + 1]):
            other, farther = targets[edge], far + lengths[edge]
            if farther < distance[other]:
                distance[other] = farther
                heapq.heappush(heap, (farther, other))
    return distance


def count(keys):
    counts = {}
    for key in keys:
        if key in counts:
            counts[key] += 1
        else:
            counts[key] = 1
    return len(counts), max(counts.values())


def graph(n, rng):
    return np.arange(n + 1) * 8, rng.integers(0, n, 8 * n), rng.random(8 * n), 0


def keys(n, rng):
    return (rng.integers(0, n, 10 * n) * 7919,)


def milliseconds(function, args, repeats):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        function(*args)
        times.append(time.process_time() - start)
    return min(times) * 1e3


def main():
    print("| Program | n | Treadle, ms | Numba, ms | Python, ms |\n|---|---:|---:|---:|---:|")
    for function, inputs in ((dijkstra, graph), (count, keys)):
        ours, theirs = td.jit(function, dynamic=True), numba.njit(function)
        for n in (10_000, 100_000):
            args = inputs(n, np.random.default_rng(0))
            first = [milliseconds(f, args, 1) for f in (ours, theirs)]
            np.testing.assert_array_equal(ours(*args), theirs(*args))
            turns = [[milliseconds(f, args, 1) for f in (ours, theirs)] for _ in range(7)]
            times = np.min(turns, axis=0).tolist()
            times.append(milliseconds(function, args, 1))
            print(
                f"| `{function.__name__}` | {n:,} | " + " | ".join(f"{t:.1f}" for t in times) + " |"
            )
            if n == 10_000:
                print(f"| its first call | | {first[0]:.0f} | {first[1]:.0f} | |")


if __name__ == "__main__":
    main()
