"""Sizes, keys, cancellations, deadlines and poisoned requests, all at once across partitions."""

import random
import time
from collections import Counter
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pytest

from treadle.serving import Serving

FACTORS = {"double": 2, "triple": 3}
CALLERS, REQUESTS, BATCH_SIZE = 6, 120, 8


def scaling(factor):
    def model(x):
        assert len(x) <= BATCH_SIZE
        time.sleep(x[0, 0] % 3 / 5000)  # so that pieces overtake each other
        if (x < 0).any():
            raise ValueError(x.min())
        return x * factor

    return model


def caller(serving, seed, number):
    """Sends requests whose every element is unique, and returns how they ended."""
    chance, pending, endings, outcomes = random.Random(f"{seed} {number}"), [], Counter(), Counter()
    for index in range(REQUESTS):
        rows, width = chance.choice([1, 1, 2, 3, 8, 9, 30]), chance.choice([1, 2])
        x = (number * REQUESTS + index + 1) * 100 + np.arange(rows * width).reshape(rows, width)
        key, fate = chance.choice(list(FACTORS)), chance.random()
        if fate < 0.1:
            x[chance.randrange(rows), 0] *= -1
        if fate > 0.9:
            pieces = [event.value for event in serving.stream(x, key=key)]
            np.testing.assert_array_equal(np.concatenate(pieces), x * FACTORS[key])
            outcomes["completed"] += 1
            continue
        timeout = chance.choice([None, None, None, 0.0005, 0.005])
        future = serving.submit(x, key=key, timeout=timeout)
        future.add_done_callback(lambda _, index=index: endings.update([index]))
        pending.append((future, x, key, timeout))
        if chance.random() < 0.2:
            chance.choice(pending[-4:])[0].cancel()
    for future, x, key, timeout in pending:
        try:
            answer = future.result(60)
        except CancelledError:
            outcomes["cancelled"] += 1
        except TimeoutError:
            assert timeout is not None and future.done()
            outcomes["timed_out"] += 1
        except ValueError as error:
            assert error.args == (x.min(),) and x.min() < 0
            outcomes["failed"] += 1
        else:
            np.testing.assert_array_equal(answer, x * FACTORS[key])
            assert x.min() > 0
            outcomes["completed"] += 1
    return outcomes, endings, len(pending)


@pytest.mark.parametrize("seed", range(4))
def test_each_request_ends_once_with_its_own_rows_in_order(seed):
    models = {key: scaling(factor) for key, factor in FACTORS.items()}
    options = {"partitions": 3, "pad": seed % 2 == 1, "batch_timeout": seed // 2 / 1000}
    with Serving(models, batch_size=BATCH_SIZE, **options) as serving:
        with ThreadPoolExecutor(CALLERS) as pool:
            results = list(pool.map(lambda k: caller(serving, seed, k), range(CALLERS)))
    for _, endings, count in results:
        assert list(endings.values()) == [1] * count
    seen, stats = sum((outcomes for outcomes, _, _ in results), Counter()), serving.stats()
    assert len(seen) == 4 and stats["retries"] > 0
    assert seen.total() == sum(stats[outcome] for outcome in seen) == CALLERS * REQUESTS
    assert stats["waiting"] == stats["running"] == 0
