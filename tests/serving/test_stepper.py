"""`Stepper` in one process."""

import asyncio
import threading
from concurrent.futures import CancelledError
from itertools import islice

import numpy as np
import pytest
import scipy.signal
from serving.helpers import eventually

import treadle as td
from treadle.serving import Closed, Overloaded, Stepper


class Counter:
    """Counts from `first`, `steps` times. It refuses 13 after it has counted, and can be held."""

    def __init__(self):
        self.batches, self.slots = [], []
        self.entered, self.turns = threading.Semaphore(0), None

    def start(self, first, steps=10**9, *, slot):
        if first < 0:
            raise KeyError(first)
        self.slots.append(slot)
        return {"n": first, "left": steps}

    def step(self, state):
        self.batches.append(state["n"].tolist())
        self.entered.release()
        assert self.turns is None or self.turns.acquire(timeout=60)
        output = state["n"].copy()
        state["n"] += 1
        state["left"] -= 1
        if 13 in output:
            raise ValueError("unlucky")
        return state, output, state["left"] == 0

    def stepper(self, **options):
        return Stepper(self.start, self.step, **options)

    def hold(self, stepper, first=1000, steps=1):
        """Keeps the worker inside a step until `release`, so that later requests join together."""
        self.turns = threading.Semaphore(0)
        future = stepper.submit(first, steps)
        assert self.entered.acquire(timeout=60)
        return future

    def release(self):
        turns, self.turns = self.turns, None
        if turns:
            turns.release()


@pytest.fixture
def counter():
    counter = Counter()
    yield counter
    counter.release()


def values(stream):
    return [event.value.item() for event in stream]


def running_sum():
    return Stepper(lambda: 0.0, lambda total, x: (total + x, total + x, False))


def test_every_way_to_ask(counter):
    async def ask(stepper):
        return await stepper.arun(5, 2), [event async for event in stepper.astream(7, steps=1)]

    with counter.stepper() as stepper:
        assert stepper.run(100, 200).tolist() == list(range(100, 300))
        assert stepper.submit(3, steps=1).result().tolist() == [3]
        assert values(stepper.stream(1, 3)) == [1, 2, 3]
        answer, [event] = asyncio.run(ask(stepper))
    assert (answer.tolist(), event.name, event.value.tolist()) == ([5, 6], "step", [7])
    assert stepper.stats()["completed"] == 5


def test_requests_join_and_leave_between_steps(counter):
    with counter.stepper(slots=2) as stepper:
        long = counter.hold(stepper, 100, 5)
        short, last = stepper.submit(200, 2), stepper.submit(300, 3)
        assert (stepper.stats()["running"], stepper.stats()["waiting"]) == (1, 2)
        counter.release()
    assert counter.batches == [[100], [101, 200], [102, 201], [103, 300], [104, 301], [302]]
    assert counter.slots == [0, 1, 1]
    assert [len(future.result()) for future in (long, short, last)] == [5, 2, 3]


def test_a_step_that_fails_halfway_advances_nobody_twice(counter):
    with counter.stepper() as stepper:
        counter.hold(stepper)
        streams = {first: stepper.stream(first, 4) for first in (100, 11, 200, 300, -1)}
        counter.release()
    with pytest.raises(KeyError):
        next(streams.pop(-1))
    poisoned = streams.pop(11)
    assert values(islice(poisoned, 2)) == [11, 12]
    with pytest.raises(ValueError, match="unlucky"):
        next(poisoned)
    for first, stream in streams.items():
        assert values(stream) == list(range(first, first + 4))
    assert (stepper.stats()["failed"], stepper.stats()["retries"]) == (2, 4)


def test_a_slot_is_not_given_away_while_a_step_may_write_there(counter):
    with counter.stepper(slots=1) as stepper:
        future = counter.hold(stepper, steps=5)
        later = stepper.submit(1, 1)
        assert future.cancel()
        assert (stepper.stats()["waiting"], counter.slots) == (1, [0])
        counter.release()
        assert later.result().tolist() == [1]
    assert counter.batches == [[1000], [1]]


def test_deadlines_and_overload_while_a_step_is_busy(counter):
    with counter.stepper(slots=1, max_queue=2) as stepper:
        counter.hold(stepper)
        for timeout in (0, 0.01):
            with pytest.raises(TimeoutError):
                stepper.run(1, timeout=timeout)
        waiting = [stepper.submit(1, 1), stepper.submit(2, 1)]
        with pytest.raises(Overloaded):
            stepper.submit(3, 1)
        counter.release()
        assert [future.result().item() for future in waiting] == [1, 2]
        with pytest.raises(TimeoutError):
            stepper.run(100, timeout=0.05)
    assert (stepper.stats()["timed_out"], stepper.stats()["rejected"]) == (3, 1)


def test_closing_or_dropping_a_stream_frees_its_slot(counter):
    with counter.stepper(slots=1) as stepper:
        with stepper.stream(100) as stream:
            next(stream)
        assert list(stream) == []
        next(stepper.stream(100))
        assert stepper.run(1, 1).tolist() == [1]
    assert stepper.stats()["cancelled"] == 2


def test_a_stream_waits_for_its_reader_until_its_slot_is_wanted(counter):
    with counter.stepper(slots=2, max_buffer=2000) as stepper:
        slow = stepper.stream(100)
        assert values(islice(slow, 50)) == list(range(100, 150))
        assert len(stepper.run(1000, 100)) == 100
        assert max(n for batch in counter.batches for n in batch if n < 1000) < 160
        fed = stepper.stream(1, feed=iter([]))
        eventually(lambda: stepper.stats()["running"] == 2)
        assert stepper.run(1, 1).tolist() == [1]
        with pytest.raises(Overloaded, match="behind"):
            list(slow)
        assert list(fed) == []


def test_an_answer_that_never_ends_is_bounded(counter):
    with counter.stepper(max_buffer=2000) as stepper, pytest.raises(Overloaded, match="Stream it"):
        stepper.run(100)


def test_close_waits_for_requests_but_not_for_readers(counter):
    stepper = counter.stepper(slots=3, max_buffer=2000)
    unread, unfed = stepper.stream(100), stepper.stream(1, feed=iter([1]))
    futures = [stepper.submit(100, 50) for _ in range(3)]
    stepper.close()
    assert [len(future.result(0)) for future in futures] == [50] * 3
    for stream, error in [(unread, Overloaded), (unfed, Closed)]:
        with pytest.raises(error):
            list(stream)
    with pytest.raises(Closed):
        stepper.submit(1)


def test_close_with_a_timeout_fails_what_is_left(counter):
    stepper = counter.stepper()
    future = counter.hold(stepper)
    stepper.close(0)
    assert isinstance(future.exception(0), Closed)


def test_cancelling_a_task_cancels_its_request(counter):
    async def give_up(stepper):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(stepper.arun(100), 0.02)

    with counter.stepper() as stepper:
        asyncio.run(give_up(stepper))
    assert stepper.stats()["cancelled"] == 1


def test_compiled_filters_of_different_lengths_match_scipy():
    @td.jit(dynamic=True)
    def step(state, x):
        state["level"] += state["alpha"][:, None] * (x - state["level"])
        return state, state["level"], False

    chance = np.random.default_rng(0)
    jobs = [(chance.random(), chance.normal(size=(n, 2))) for n in (1, 70, 5, 200, 31)]
    with Stepper(lambda alpha: {"alpha": alpha, "level": np.zeros(2)}, step, slots=3) as stepper:
        futures = [stepper.submit(alpha, feed=xs) for alpha, xs in jobs]
    for (alpha, xs), future in zip(jobs, futures):
        wanted = scipy.signal.lfilter([alpha], [1, alpha - 1], xs, axis=0)
        np.testing.assert_allclose(future.result(), wanted, atol=1e-12)
    assert step.compile_count == 1 and stepper.stats()["batches"] < stepper.stats()["rows"]


@pytest.mark.parametrize(
    "feed", [[1.0, 2.0, 3.0], range(1, 4), np.arange(1, 4), list(map(np.array, [1, 2.0, 3]))]
)
def test_kinds_of_feed(feed):
    with running_sum() as stepper:
        assert stepper.run(feed=feed).tolist() == [1, 3, 6]
        assert stepper.run(feed=iter(feed)).tolist() == [1, 3, 6]
        assert values(stepper.stream(feed=feed)) == [1, 3, 6]
        assert values(stepper.stream(feed=iter(feed))) == [1, 3, 6]
    assert stepper.stats()["completed"] == 4


def test_an_iterator_is_asked_only_after_the_last_output_has_been_read():
    seen = []

    def doubling():
        yield 1.0
        while True:
            yield seen[-1]

    async def arriving():
        for x in (1.0, 2.0):
            await asyncio.sleep(0)
            yield x

    async def read(stepper):
        return [event.value.item() async for event in stepper.astream(feed=arriving())]

    with running_sum() as stepper:
        with stepper.stream(feed=doubling()) as stream:
            for event in islice(stream, 4):
                seen.append(event.value.item())
                assert stepper.run(feed=[5.0]).tolist() == [5]
        assert asyncio.run(read(stepper)) == [1, 3]
    assert seen == [1, 2, 4, 8]


def test_a_request_that_is_done_takes_no_more_of_its_feed():
    feed = iter([1.0, 2.0, 3.0, 4.0])
    with Stepper(lambda: 0.0, lambda s, x: (s + x, s + x, s + x > 2)) as stepper:
        assert values(stepper.stream(feed=feed)) == [1, 3]
    assert list(feed) == [3, 4]


def test_a_feed_that_fails_cancels_its_request():
    with running_sum() as stepper, pytest.raises(ZeroDivisionError):
        list(stepper.stream(feed=(1 / x for x in (1, 0))))
    assert stepper.stats()["cancelled"] == 1


@pytest.mark.parametrize("feed", [[], iter([]), 3.0, (np.ones(2), np.ones(3)), "ab"])
def test_bad_feeds(feed):
    with running_sum() as stepper, pytest.raises(td.ShapeError, match="feed"):
        stepper.run(feed=feed)


def test_only_like_states_and_keys_share_a_step():
    shapes, go = [], threading.Event()

    def step(state):
        assert go.wait(60)
        shapes.append(state.shape)
        return state, state.sum(axis=1), True

    with Stepper(np.ones, step) as stepper:
        stepper.submit(1)
        eventually(lambda: stepper.stats()["running"])
        futures = [stepper.submit(n, key=key) for n, key in [(2, 0), (3, 0), (2, 0), (2, "b")]]
        go.set()
    assert [future.result().item() for future in futures] == [2, 3, 2, 2]
    assert shapes == [(1, 1), (2, 2), (1, 3), (1, 2)]


def test_callers_and_the_model_may_reuse_their_buffers():
    go, out = threading.Event(), np.zeros((1, 2))

    def start(x):
        assert go.wait(60)
        return x

    def step(state, x):
        out[:] = state + x
        return out, out, False

    first, feed = np.ones(2), np.ones((2, 2))
    with Stepper(start, step) as stepper:
        future = stepper.submit(first, feed=feed)
        first[:] = feed[:] = 50
        go.set()
    assert future.result().tolist() == [[2, 2], [3, 3]]


def test_processing_steps_run_on_answers_and_on_events(counter):
    options = {"preprocess": int, "postprocess": lambda rows: "".join(map(str, rows))}
    with Stepper(lambda n: counter.start(n, 3, slot=0), counter.step, **options) as stepper:
        assert stepper.run("4") == "456"
        assert [event.value for event in stepper.stream("4")] == ["4", "5", "6"]


def test_texts_of_different_lengths_are_stacked():
    with Stepper(lambda: 9, lambda n: (n + 1, np.array([str(k) for k in n]), n == 10)) as stepper:
        assert stepper.run().tolist() == ["9", "10"]


@pytest.mark.parametrize(
    ("start", "step", "error", "message"),
    [
        (lambda: 0, lambda s: s, TypeError, "must return .state, output, done., not ndarray"),
        (lambda: 0, lambda s: (s, True, s), TypeError, "done, must be a bool"),
        (lambda: 0, lambda s: (s, 1, True), td.ShapeError, "output has no axis 0"),
        (lambda: 0, lambda s: (s / 2, s, True), td.ShapeError, r"int64\[1\] before.*float64\[1\]"),
        (lambda: {"h": 0}, lambda s: ({"h": 1}, None, True), td.ShapeError, r"state\['h'\]"),
        (lambda: (0, 0), lambda s: (s[0], s[0], True), TypeError, "returned one like"),
        (lambda: {"r": object()}, print, TypeError, r"state\['r'\] must be a number"),
        (lambda: np.ma.ones(2), print, td.UnsupportedError, "MaskedArray"),
        (lambda: 1, lambda s: (s + 1, np.ones((1, s[0])), False), td.ShapeError, "stacked"),
        (lambda: 0, lambda s: exit(3), SystemExit, "3"),
    ],
)
def test_a_model_that_breaks_the_rules_is_told_which(start, step, error, message):
    with Stepper(start, step) as stepper:
        for _ in range(2):
            with pytest.raises(error, match=message):
                stepper.run()


def test_bad_arguments(counter):
    with pytest.raises(ValueError, match="slots"):
        counter.stepper(slots=0)
    with pytest.raises(TypeError, match="keyword-only"):
        Stepper(lambda slot: 0, print)
    with pytest.raises(TypeError, match="callables"):
        Stepper(print, None)
    with counter.stepper() as stepper, pytest.raises(TypeError, match="cannot choose its slot"):
        stepper.run(1, slot=3)


def test_a_cancelled_future_says_so(counter):
    with counter.stepper() as stepper:
        future = stepper.submit(100)
        assert future.cancel()
    with pytest.raises(CancelledError):
        future.result()


def test_a_pytorch_cell_gives_what_it_gives_alone():
    import torch

    torch.manual_seed(0)
    cell = torch.nn.GRUCell(3, 4)
    feeds = [torch.randn(n, 3) for n in (4, 9, 2)]

    def step(h, x):
        h = cell(x, h)
        return h, h, False

    with Stepper(lambda: torch.zeros(4), step) as stepper:
        futures = [stepper.submit(feed=xs) for xs in feeds]
    for xs, future in zip(feeds, futures):
        h = torch.zeros(4)
        torch.testing.assert_close(future.result(), torch.stack([h := cell(x, h) for x in xs]))
