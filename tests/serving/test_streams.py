import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from serving.helpers import eventually

import treadle as td
from treadle.serving import Overloaded, Serving


def listed(events):
    return [(event.name, event.value.tolist()) for event in events]


def count_up(x):
    for step in range(3):
        x = td.hook("step", x + 1)
        if step == 1 and (x == 13).any():
            raise ValueError("unlucky")
    return x


def test_pieces_arrive_as_they_finish():
    read = threading.Event()

    def waits_for_the_reader(x):
        assert x[0] == 0 or read.wait(60)
        return x * 2

    with Serving(waits_for_the_reader, batch_size=2, postprocess=np.negative) as serving:
        events = serving.stream(np.arange(5))
        assert listed([next(events)]) == [("batch", [0, -2])]
        read.set()
        assert listed(events) == [("batch", [-4, -6]), ("batch", [-8])]


def test_an_error_comes_after_the_pieces_before_it(model):
    with Serving(model, batch_size=1) as serving:
        events = serving.stream([1, 13, 2])
        assert next(events).value.tolist() == [2]
        with pytest.raises(ValueError, match="unlucky"):
            next(events)
        assert list(events) == []


def test_concurrent_streams_are_all_answered(model):
    with Serving(model, batch_size=4, batch_timeout=0.01) as serving, ThreadPoolExecutor(2) as pool:
        got = pool.map(lambda k: listed(serving.stream(iter([[k]]))), [1, 2, 3, 4], timeout=60)
        assert list(got) == [[("batch", [k])] for k in (2, 4, 6, 8)]


def test_the_next_input_may_depend_on_the_last_answer(model):
    seen = [np.array([1])]
    with Serving(model) as serving:
        for event in itertools.islice(serving.stream(seen[-1] for _ in itertools.count()), 4):
            seen.append(event.value)
    assert np.concatenate(seen).tolist() == [1, 2, 4, 8, 16]


def test_asynchronous_inputs(model):
    async def inputs():
        yield [1, 2, 3]
        yield [4]

    async def read(events):
        return listed([event async for event in events])

    with Serving(model, batch_size=2) as serving:
        wanted = [("batch", [2, 4]), ("batch", [6]), ("batch", [8])]
        assert asyncio.run(read(serving.astream(inputs()))) == wanted
        assert asyncio.run(read(serving.astream(iter([[1, 2, 3], [4]])))) == wanted


def test_work_waits_for_a_slow_reader_and_others_do_not(model):
    with Serving(model, batch_size=1) as serving:
        events = serving.stream(np.zeros(100))
        for _ in range(10):
            assert serving.run([1]).tolist() == [2]
        assert serving.stats()["rows"] == 10 + 2
    assert len(list(events)) == 100


def test_dropping_a_stream_cancels_it(model):
    with Serving(model, batch_size=1) as serving:
        for _ in serving.stream(np.zeros(100)):
            break
        eventually(lambda: serving.stats()["cancelled"] == 1)
    assert len(model.batches) <= 3


def test_a_models_stop_iteration_is_not_the_end_of_the_stream():
    with Serving(lambda x: next(iter(()))) as serving:
        with pytest.raises(RuntimeError, match="StopIteration"):
            list(serving.stream([1]))


def test_hook_values_go_to_the_caller_whose_rows_they_are():
    with Serving(count_up, batch_size=5, batch_timeout=600, pad=True, hooks=["step"]) as serving:
        first, plain, last = serving.stream([0]), serving.submit([50]), serving.stream([20, 30])
    assert listed(first) == [("step", [1]), ("step", [2]), ("step", [3]), ("batch", [3])]
    assert listed(last)[1:] == [("step", [22, 32]), ("step", [23, 33]), ("batch", [23, 33])]
    assert plain.result().tolist() == [53]
    assert serving.stats()["batches"] == 1


def test_a_second_try_repeats_no_event():
    with Serving(count_up, batch_size=2, batch_timeout=600, hooks=["step"]) as serving:
        good, bad = serving.stream([0]), serving.stream([11])
        assert listed(good) == [("step", [1]), ("step", [2]), ("step", [3]), ("batch", [3])]
        assert listed(itertools.islice(bad, 2)) == [("step", [12]), ("step", [13])]
        with pytest.raises(ValueError, match="unlucky"):
            next(bad)


def test_with_hooks_an_oversized_request_is_refused():
    with Serving(count_up, batch_size=2, hooks=["step"]) as serving:
        with pytest.raises(td.ShapeError, match="never split"):
            serving.stream([1, 2, 3])


def test_a_reader_that_falls_too_far_behind_is_dropped_alone():
    def chatty(x):
        for _ in range(100):
            td.hook("step", x)
        return x

    options = {"batch_size": 2, "batch_timeout": 600, "max_buffer": 100_000}
    with Serving(chatty, hooks=["step"], **options) as serving:
        events, other = serving.stream(np.zeros((1, 1000))), serving.submit(np.ones((1, 1000)))
        assert other.result(60).sum() == 1000
    unread = []
    with pytest.raises(Overloaded, match="behind"):
        unread.extend(events)
    assert 0 < len(unread) <= 13


def test_the_model_stops_when_its_last_caller_leaves():
    def endless(x):
        while True:
            td.hook("step", {"x": x, "shared": 7})

    with Serving(endless, hooks=["step"]) as serving, serving.stream([1]) as events:
        assert next(events).value == {"x": [1], "shared": 7}
    assert serving.stats()["cancelled"] == 1
