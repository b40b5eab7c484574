"""Cancellations, deadlines, poisoned requests and overload, all at once, round after round.

TREADLE_STRESS_ROUNDS makes it longer.
"""

import gc
import os
import random
import sys
import tracemalloc
from collections import Counter
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
from serving.helpers import eventually

from treadle.serving import Overloaded, Stepper

CALLERS, REQUESTS, SLOTS, LONGEST = 6, 40, 4, 12
ROUNDS = int(os.environ.get("TREADLE_STRESS_ROUNDS", "4"))
ENDINGS = {CancelledError: "cancelled", TimeoutError: "timed_out", ValueError: "failed"}


def recurrence():
    """Each output depends on all those before it, which are kept in the request's slot."""
    history = np.zeros((SLOTS, LONGEST + 1), np.int64)

    def start(seed, steps, poison, ballast, *, slot):
        if poison == 0:
            raise ValueError(seed)
        history[slot] = 0
        history[slot, 0] = seed
        return {"slot": slot, "t": 0, "steps": steps, "poison": poison, "ballast": ballast}

    def step(state):
        state["t"] += 1
        slots, t = state["slot"], state["t"]
        before = np.where(np.arange(LONGEST + 1) < t[:, None], history[slots], 0)
        history[slots, t] = output = before.sum(axis=1) * 31 % 1_000_003 + t
        for slot in slots[t == state["poison"]]:
            raise ValueError(history[slot, 0])
        return state, output, t == state["steps"]

    return start, step


def alone(seed, steps):
    history = [seed]
    for t in range(1, steps + 1):
        history.append(sum(history) * 31 % 1_000_003 + t)
    return history[1:]


def caller(stepper, number):
    chance, pending, endings, outcomes = random.Random(number), [], Counter(), Counter()

    def settle(seed, steps, poison, read):
        got = []
        try:
            read(got)
        except tuple(ENDINGS) as error:
            outcomes[ENDINGS[type(error)]] += 1
            assert not isinstance(error, ValueError) or (error.args == (seed,) and poison >= 0)
        else:
            outcomes["completed"] += 1
            assert len(got) == steps and poison < 0
        assert got == alone(seed, len(got))

    futures = 0
    for index in range(REQUESTS):
        seed, steps = number * REQUESTS + index, chance.randint(1, LONGEST)
        poison = chance.randint(0, steps) if chance.random() < 0.15 else -1
        arguments = seed, steps, poison, np.zeros(1024)
        timeout = chance.choice([None, None, None, None, 0, 0.001, 0.005])
        try:
            if chance.random() < 0.3:
                events = stepper.stream(*arguments, timeout=timeout)

                def read(got, events=events):
                    for event in events:
                        got.append(event.value.item())
            else:
                future, futures = stepper.submit(*arguments, timeout=timeout), futures + 1
                future.add_done_callback(lambda _, index=index: endings.update([index]))
                if chance.random() < 0.25:
                    pending.append(future.cancel)

                def read(got, future=future):
                    got.extend(future.result(60).tolist())

            pending.append(lambda job=(seed, steps, poison, read): settle(*job))
        except Overloaded:
            outcomes["rejected"] += 1
        while len(pending) > (4 if index + 1 < REQUESTS else 0):
            pending.pop(chance.randrange(len(pending)))()
    return outcomes, endings, futures


def test_each_request_ends_once_with_its_own_outputs_and_memory_stays_flat():
    seen, held = Counter(), []
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    tracemalloc.start()
    try:
        with Stepper(*recurrence(), slots=SLOTS, max_queue=10) as stepper:
            for first in range(0, ROUNDS * CALLERS, CALLERS):
                with ThreadPoolExecutor(CALLERS) as pool:
                    numbers = range(first, first + CALLERS)
                    results = list(pool.map(caller, [stepper] * CALLERS, numbers))
                for outcomes, endings, futures in results:
                    eventually(lambda endings=endings, n=futures: len(endings) == n)
                    assert set(endings.values()) <= {1}
                    seen += outcomes
                gc.collect()
                held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
        sys.setswitchinterval(interval)
    stats = stepper.stats()
    assert len(seen) == 5 and {outcome: stats[outcome] for outcome in seen} == seen
    assert stats["requests"] + stats["rejected"] == ROUNDS * CALLERS * REQUESTS
    assert stats["retries"] > 0 and stats["waiting"] == stats["running"] == 0
    # Each request holds 8 kB, so keeping one in fifty of them would show.
    assert max(held) - held[0] < 100_000, held
