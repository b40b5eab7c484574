"""Treadle against itself: how time and memory move with size, shape, threads and neighbours."""

import ctypes
import os
import re
import subprocess
import sys
import time
import timeit
from pathlib import Path

import engines
import numpy as np
from run import steady
from workloads import WORKLOADS, normal, softmax_of

import treadle as td
from treadle.backends.cpu.host import outputs


def built(name):
    workload = WORKLOADS[name]
    _, make_inputs, size = workload(engines.python_loops(np, np.asarray))
    return engines.treadle(workload)[0], make_inputs, size


def peak_kilobytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_growth(call, inputs):
    """Megabytes by which one call raises the peak memory of a process forked for it."""
    read, write = os.pipe()
    if (child := os.fork()) == 0:
        ctypes.CDLL(None).malloc_trim(0)
        outputs._spare.clear()
        Path("/proc/self/clear_refs").write_text("5")
        before = peak_kilobytes()
        call(*inputs)
        os.write(write, b"%d" % (peak_kilobytes() - before))
        os._exit(0)
    os.waitpid(child, 0)
    return int(os.read(read, 32)) / 1024


def overheads():
    tiny, x = td.jit(lambda x: x + 1), np.ones(4)
    tiny(x)
    print(
        f"a warm call: {min(timeit.repeat(lambda: tiny(x), number=10**4, repeat=30)) * 100:.2f} us"
    )
    script = (
        "import numpy, time; start = time.perf_counter(); "
        "import treadle; print(time.perf_counter() - start)"
    )
    runs = [float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5)]
    print(f"import, after NumPy's: {min(runs):.3f} s")


def long_scans():
    run = td.jit(
        lambda xs: td.scan(lambda c, x: ((c + x * np.ones(4)) / 2, c.sum()), np.zeros(4), xs)
    )
    for steps in (500_000, 1_000_000, 2_000_000):
        xs = np.ones(steps)
        time_taken, memory = steady(run, [xs], 0.2), peak_growth(run, [xs])
        print(f"{steps} steps: {time_taken:.2f} ms, {memory:.0f} MB for {xs.nbytes >> 20} MB out")

    @td.jit
    def write_rows(table, steps):
        def step(t, table):
            table[t % 100] = table[(t + 1) % 100] + 1
            return table

        return td.fori_loop(0, steps, step, table)[0]

    for rows in (100, 10_000, 100_000):
        table = np.zeros((rows, 64))
        each = steady(write_rows, [table, 4_000_000], 0.2) - steady(write_rows, [table, 0], 0.2)
        print(f"one row of a carry of {rows} rows: {each / 4:.1f} ns")


def ten_times():
    print("| at 10x the size | time | peak memory, MB |\n|---|---|---|")
    for name in WORKLOADS:
        call, make_inputs, size = built(name)
        cases = [make_inputs(n) for n in (size, 10 * size)]
        times = [(call(*x), steady(call, x, 0.3))[1] for x in cases]
        small, large = (peak_growth(call, x) for x in cases)
        print(f"| {name} | {times[1] / times[0]:.1f}x | {small:.0f} to {large:.0f} |")
    for megabytes in (0.5, 6):  # What leaving a cache costs, whatever the work.
        cases = [np.ones((2, int(n * megabytes * 2**17))) for n in (1, 10)]
        small, large = (steady(np.copyto, pair, 0.3) for pair in cases)
        print(f"| NumPy's copy of {megabytes} MB | {large / small:.1f}x | |")


def odd_sizes():
    def linear(x, w):
        return np.tanh(x @ w)

    def softmax(x, w):
        return softmax_of(np, x)

    for function in (linear, softmax):
        costs = []
        for rows, columns in ((1024, 64), (1001, 67), (1024, 1024), (1001, 1027), (1, 1024)):
            inputs = normal(0, rows, columns), normal(1, columns, columns)
            fixed, symbolic = (
                steady(td.jit(function, dynamic=d), inputs, 0.2) for d in (False, True)
            )
            costs.append(f"{rows}x{columns} {fixed * 1e3:.0f}/{symbolic * 1e3:.0f}")
        print(f"{function.__name__}, us with fixed/symbolic sizes: " + ", ".join(costs))


def threads():
    print("| one thread / two | alone | with a busy neighbour |\n|---|---|---|")

    def gain(call, inputs):
        times = {1: [], 2: []}
        for count in (1, 2) * 3:
            td.set_num_threads(count)
            times[count].append(steady(call, inputs, 0.1))
        return min(times[1]) / min(times[2])

    for name in WORKLOADS:
        call, make_inputs, size = built(name)
        alone = gain(call, inputs := make_inputs(size))
        spin = "import time\nend = time.time() + 30\nwhile time.time() < end: pass"
        with subprocess.Popen([sys.executable, "-c", spin]) as neighbour:
            crowded = gain(call, inputs)
            neighbour.kill()
        print(f"| {name} | {alone:.2f} | {crowded:.2f} |")
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(1)
    print(f"CPU used in an idle second: {(time.process_time() - before) * 1e3:.1f} ms")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (overheads, long_scans, ten_times, odd_sizes, threads)}
    for name in sys.argv[1:] or parts:
        parts[name]()
        print()
