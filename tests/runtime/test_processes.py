"""Threads, child processes, signals, exit and memory."""

import gc
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import THREADED, equal, output_of, raises_at, run_script, start_script

import treadle as td
from treadle.backends.executable import Executable

on_posix = pytest.mark.skipif(os.name != "posix", reason="signals or limits another process")


def test_sixteen_threads_call_and_compile_at_once():
    total = td.jit(lambda x: x.sum())
    take = td.jit(lambda x, index: x[x > 0][index])
    barrier = threading.Barrier(16)

    def work(k):
        own = td.jit(lambda x: x * k)
        x = np.full(THREADED, k, ["f8", "i8"][k % 2])
        barrier.wait()
        for _ in range(10):
            assert total(x) == k * THREADED
            equal(own(x[:5]), [k * k] * 5)
            equal(take(x[:99], np.arange(k)), [k] * k)
            with pytest.raises(IndexError, match=f"index {1000 + k} "):
                take(x[:99], np.array([0, 1000 + k]))

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(1, 17)))
    assert total.compile_count == 2


def test_a_call_releases_the_gil():
    """The loop's second half is reached only after this thread has run Python."""
    started, order = threading.Event(), []

    @td.jit(hooks={"start": lambda _: started.set(), "end": lambda _: order.append("end")})
    def spin(x):
        x = td.fori_loop(0, 30_000_000, lambda _, x: x * 0.999 + 1, td.hook("start", x))
        return td.hook("end", x)

    thread = threading.Thread(target=spin, args=(1.0,))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # So the other thread only ever gives way of its own accord.
    try:
        thread.start()
        started.wait()
        order.append("python")
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert order == ["python", "end"]


def test_fork_and_spawn_after_threads_started(tmp_path):
    script = """
        import multiprocessing, sys, threading, warnings

        @td.jit
        def total(x):
            return x.sum()

        def fresh(k):
            return td.jit(lambda x: (x * k).sum())(np.ones(10**6))

        def keep_busy():
            for k in range(10**9):
                if done.is_set():
                    return
                total(x), fresh(k)

        if __name__ == "__main__":
            warnings.simplefilter("ignore", DeprecationWarning)
            x, done = np.ones(10**6), threading.Event()
            print(total(x))
            busy = threading.Thread(target=keep_busy)  # A fork may find it anywhere.
            busy.start()
            try:
                for method in sys.argv[1:]:
                    if method == "spawn":
                        done.set()
                    with multiprocessing.get_context(method).Pool(1) as pool:
                        print(pool.apply_async(total, [x]).get(60))
                        print(pool.apply_async(fresh, [1.0]).get(60))
            finally:
                done.set()
            print(total(x))
    """
    methods = ["fork"] * 6 * hasattr(os, "fork") + ["spawn"]
    assert run_script(tmp_path, script, *methods) == ["1000000.0"] * (2 + 2 * len(methods))


@on_posix
def test_ctrl_c_stops_endless_loops_and_the_functions_still_work(tmp_path):
    script = """
        import signal

        def flip(x):
            return td.while_loop(lambda x: abs(x).max() >= 0.5, lambda x: -x, x)

        def count(x):
            return td.fori_loop(0, (x * 2**60).astype(int), lambda _, y: np.sin(y) + 1, x)

        def series(x):  # Its trips are independent, so it runs in vectors.
            return td.fori_loop(0, (x * 2**60).astype(int), lambda i, y: y + np.sin(i % 9), x)

        def rows(x):  # Only the last row is endless, and a worker has it.
            return td.map(flip, x)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        last = np.zeros((4000, 100))
        last[-1] = 1
        one, many = np.array(1.0), np.ones(10**6)
        for function, x in [(flip, one), (flip, many), (count, one), (series, one), (rows, last)]:
            compiled = td.jit(function)
            compiled(x * 0)
            try:
                print("running", flush=True)
                compiled(x)
            except KeyboardInterrupt:
                assert not compiled(x * 0).any()
        print("done")
    """
    process = start_script(tmp_path, script)
    watchdog = threading.Timer(120, process.kill)
    watchdog.start()
    try:
        for _ in range(5):
            assert process.stdout.readline() == "running\n"
            threading.Event().wait(0.2)
            process.send_signal(signal.SIGINT)
    finally:
        words = output_of(process)
        watchdog.cancel()
    assert words == ["done"]


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_kernels_that_would_run_for_hours(tmp_path, threads):
    script = """
        import signal, sys, threading

        def spread(x, rank):
            return np.broadcast_to(x, (len(x),) * rank)

        def pairs(x):
            total = 0.0
            for i in range(len(x)):
                for j in range(len(x)):
                    total = abs(total - x[i] * x[j])
            return total

        signal.signal(signal.SIGINT, signal.default_int_handler)
        td.set_num_threads(int(sys.argv[1]))
        for function in [
            lambda x: np.sin(x[:, None] * x).sum(),
            lambda x: np.sin(x[:, None] * x).max(axis=0),
            lambda x: np.sin(x[:, None] + x).prod(),
            lambda x: np.sin(np.arange(len(x) ** 2) * x[0]).sum(),
            lambda x: spread(x, 2) @ spread(x, 2)[:, :16],
            pairs,
        ]:
            compiled = td.jit(function, dynamic=True)
            want = compiled(np.ones(20))
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            try:
                compiled(np.ones(10**6))
            except KeyboardInterrupt:
                print(np.array_equal(compiled(np.ones(20)), want))
    """
    assert run_script(tmp_path, script, str(threads)) == ["True"] * 6


def test_exit_while_workers_and_other_callers_are_running(tmp_path):
    script = """
        import threading, time

        flip = td.jit(lambda x: td.while_loop(lambda x: abs(x).max() >= 0.5, lambda x: -x, x))
        total = td.jit(lambda x: np.exp(x).sum())

        def repeat():
            while True:
                total(np.ones(10**6))

        flip(np.zeros(10**6)), total(np.ones(10**6))
        threading.Thread(target=flip, args=[np.ones(10**6)], daemon=True).start()
        threading.Thread(target=repeat, daemon=True).start()
        time.sleep(0.1)
        print("leaving")
    """
    assert run_script(tmp_path, script) == ["leaving"]


@on_posix
def test_an_allocation_that_cannot_be_met(tmp_path):
    """The larger sizes overflow 64 bits when multiplied. The limit protects the machine."""
    script = """
        import resource

        def square(n):
            return (td.arange(n.item())[:, None] + td.arange(n.item())).cumsum(1)[::-1].cumsum(0)

        for function in (square, lambda n: square(n)[n.item() // 2].sum()):
            compiled = td.jit(function)
            want = compiled(np.array([2]))
            resource.setrlimit(resource.RLIMIT_AS, (6 << 30, 6 << 30))
            for n in (2**16, 2**22, 2**31, 2**32, 2**62):
                try:
                    compiled(np.array([n]))
                except MemoryError:
                    print(np.array_equal(compiled(np.array([2])), want))
    """
    assert run_script(tmp_path, script, OPENBLAS_NUM_THREADS=1) == ["True"] * 10


def test_a_negative_size_is_an_error():
    with raises_at(ValueError, "td.zeros", match="negative"):
        td.jit(lambda n: td.zeros(n.item()))(np.array([-1]))


MEASURE = """
        import ctypes, gc

        def megabytes(field="VmRSS"):
            gc.collect()
            getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
            with open("/proc/self/status") as file:
                return int(file.read().split(field + ":")[1].split()[0]) / 1024
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@on_linux
def test_a_thread_can_give_back_the_end_of_its_heap(tmp_path):
    script = """
        import threading
        from treadle import system

        def work():
            before = megabytes()
            np.ones(30 << 20, np.uint8)  # From now on, glibc keeps twice as much for the thread.
            blocks = [np.ones(50_000, np.uint8) for _ in range(600)]
            del blocks
            system.trim_heap(32 << 20)
            print(megabytes() - before)

        threading.Thread(target=work).start()
    """
    (grown,) = run_script(tmp_path, MEASURE + script)
    assert float(grown) < 5


@on_linux
def test_memory_is_flat_over_many_calls(tmp_path):
    script = """
        @td.jit(hooks={"h": lambda x: None})
        def function(x, i):
            kept = x[x > 0]
            return td.hook("h", kept.cumsum()[i]), kept

        def calls(count):
            x = np.arange(50.0)
            for k in range(count):
                try:
                    function(x, 1000 if k % 10 == 0 else 3)
                except IndexError:
                    pass
            return megabytes()

        print(-calls(1000) + calls(100_000))
    """
    (grown,) = run_script(tmp_path, MEASURE + script)
    assert float(grown) < 1


@on_linux
def test_memory_returns_when_functions_are_dropped(tmp_path):
    script = """
        def churn(count):
            for k in range(count):
                table = np.full(20_000, k, float)
                assert td.jit(lambda i: table[i] + k % 20)(5) == k + k % 20
            return megabytes()

        print(-churn(50) + churn(1000))
        hungry = td.jit(lambda n: td.ones(n).cumsum()[::-1].cumsum()[n // 2])
        hungry(4)
        before = megabytes()
        hungry(34_000_000)  # More than is kept for the next call.
        print(megabytes() - before)
    """
    assert [float(grown) < 2 for grown in run_script(tmp_path, MEASURE + script)] == [True, True]


@on_linux
def test_a_long_scan_needs_memory_for_its_inputs_and_outputs_alone(tmp_path):
    script = """
        @td.jit
        def run(xs):
            def step(h, x):
                h = np.tanh(h * 0.5 + td.arange(64) * x)
                return h, h.sum()

            return td.scan(step, td.zeros(64), xs)[1]

        run(np.ones(10))
        before = megabytes()
        assert run(np.zeros(2_000_000))[-1] == 0
        print(megabytes("VmHWM") - before)
    """
    (grown,) = run_script(tmp_path, MEASURE + script)
    assert float(grown) < 60  # A row for each step would be 1,000.


def test_a_graph_of_ten_thousand_operations():
    """Written out in full, since a Python loop would stay a loop."""
    steps = [f"(x + {k}) ^ (x >> 3)" if k % 50 else "x[::-1] - x.min()" for k in range(3340)]
    scope = {}
    exec("def chain(x):" + "".join(f"\n  x = {step}" for step in steps) + "\n  return x", scope)
    x = np.arange(100, dtype=np.int32)
    equal(td.jit(scope["chain"])(x), scope["chain"](x))


def test_a_compile_leaves_the_garbage_collector_as_it_was():
    before = gc.get_threshold()
    td.jit(lambda x: x + 1)(np.ones(3))
    with pytest.raises(td.ShapeError):
        td.jit(lambda x: x + x[1:])(np.ones(3))
    assert gc.get_threshold() == before


def test_a_slow_compile_holds_up_no_other_function(monkeypatch):
    entered, release, original = threading.Event(), threading.Event(), Executable._artifact

    def slow(self, backend):
        if threading.current_thread().name == "slow":
            entered.set()
            release.wait(60)
        return original(self, backend)

    monkeypatch.setattr(Executable, "_artifact", slow)
    thread = threading.Thread(target=td.jit(lambda x: x + 1), args=(1.0,), name="slow")
    thread.start()
    try:
        assert entered.wait(60)
        assert td.jit(lambda x: x * 2)(4.0) == 8
        assert thread.is_alive()
    finally:
        release.set()
        thread.join()
