import array
import asyncio
import concurrent.futures
import gc
import multiprocessing
import threading
import weakref

import numpy as np
import pytest
from serving.helpers import eventually

import treadle as td
from treadle.serving import Closed, Overloaded, Serving


def answers(futures):
    return [future.result(60).tolist() for future in futures]


def test_waiting_requests_share_a_batch(model):
    with Serving(model) as serving:
        model.occupy(serving)
        futures = [serving.submit(x) for x in ([1], [2, 3], [4])]
        model.open.set()
        assert answers(futures) == [[2], [4, 6], [8]]
    assert model.sizes() == [1, 4]
    counts = {name: count for name, count in serving.stats().items() if count}
    assert counts == {"requests": 4, "completed": 4, "batches": 2, "rows": 5}


def test_a_batch_waits_until_it_is_full_or_its_time_is_up(model):
    with Serving(model, batch_size=3, batch_timeout=600) as serving:
        assert answers([serving.submit([k]) for k in (1, 2, 3)]) == [[2], [4], [6]]
    assert model.sizes() == [3]
    with Serving(model, batch_size=3, batch_timeout=0.01) as serving:
        assert serving.run([1]).tolist() == [2]


def test_only_like_requests_share_a_batch(model):
    inputs = [np.ones((1, 2)), np.ones((1, 3)), np.ones((1, 2), "f4"), np.ones((2, 2))]
    with Serving(model, batch_timeout=600) as serving:
        futures = [serving.submit(x) for x in inputs] + [serving.submit(inputs[0], key="other")]
    for x, future in zip(inputs, futures):
        np.testing.assert_array_equal(future.result(), x * 2, strict=True)
    assert sorted(model.sizes()) == [1, 1, 1, 3]


def test_arguments_without_rows_must_be_equal_to_share_a_batch():
    with Serving(lambda x, by: 1 / (x * by), batch_timeout=600) as serving:
        futures = [serving.submit([1.0], by=by) for by in (2, 2, 4, np.inf, -np.inf, np.array(5))]
    assert str(answers(futures)) == "[[0.5], [0.5], [0.25], [0.0], [-0.0], [0.2]]"
    assert serving.stats()["batches"] == 5


def test_pytrees_go_in_and_come_out():
    def split(pair, extra):
        return {"sum": pair[0] + pair[1], "rest": (extra["w"] * 2, None)}

    with Serving(split, batch_size=2) as serving:
        got = serving.run((np.arange(3), np.arange(3)), {"w": np.ones((3, 2))})
    assert got["sum"].tolist() == [0, 2, 4]
    assert got["rest"][0].tolist() == [[2, 2]] * 3 and got["rest"][1] is None


def test_texts_of_different_lengths_share_a_batch():
    with Serving(lambda texts: [text.upper() for text in texts], batch_timeout=600) as serving:
        futures = [serving.submit(["a", "bcd"]), serving.submit(["efghi"])]
    assert answers(futures) == [["A", "BCD"], ["EFGHI"]]
    assert serving.stats()["batches"] == 1


def test_torch_tensors_stay_tensors():
    import torch

    layer, x = torch.nn.Linear(3, 2), torch.randn(5, 3)
    with Serving(layer, batch_size=2, pad=True) as serving:
        torch.testing.assert_close(serving.run(x), layer(x))


def test_a_dict_has_a_model_for_each_key():
    with Serving({"default": np.negative, "square": np.square}, batch_size=2) as serving:
        assert serving.run([1, 2, 3], key="square").tolist() == [1, 4, 9]
        assert serving.run([1]).tolist() == [-1]
        with pytest.raises(KeyError, match=r"'cube'.*'square'"):
            serving.run([1], key="cube")


def test_pieces_rejoin_in_order_when_they_finish_out_of_order():
    second_done = threading.Event()

    def first_is_slow(x):
        if x[0] == 0:
            assert second_done.wait(60)
        if x[0] == 4:
            second_done.set()
        return x * 2

    with Serving(first_is_slow, batch_size=2, partitions=2) as serving:
        assert serving.run(np.arange(9)).tolist() == list(range(0, 18, 2))


def test_pieces_that_do_not_fit_together_are_an_error():
    with Serving(lambda x: np.ones((len(x), x[0])), batch_size=1) as serving:
        with pytest.raises(td.ShapeError, match="pieces differ"):
            serving.run([1, 2])


def test_a_model_may_reuse_its_result():
    out = np.zeros(1)
    with Serving(lambda x: np.negative(x, out=out), batch_size=1) as serving:
        futures = [serving.submit([k]) for k in (1.0, 2.0)]
    assert answers(futures) == [[-1], [-2]]


def test_a_large_request_takes_turns_with_small_ones(model):
    with Serving(model, batch_size=1) as serving:
        model.occupy(serving)
        serving.submit(np.full(50, 7))
        small = serving.submit([1])
        model.open.set()
        small.result(60)
    assert [batch[0] for batch in model.batches].index(1) == 3


def test_padding_fills_with_a_real_row_and_is_not_returned(model):
    with Serving(model, batch_size=4, pad=True) as serving:
        assert serving.run([1, 2, 3, 4, 5]).tolist() == [2, 4, 6, 8, 10]
    assert model.batches[1].tolist() == [5, 5, 5, 5]
    assert serving.stats()["rows"] == 5


def test_no_rows_give_what_the_model_gives_for_none(model):
    with Serving(model, pad=True) as serving:
        assert serving.run(np.ones((0, 3))).shape == (0, 3)


def test_buffers_are_never_shared(model):
    with Serving(model) as serving:
        model.occupy(serving)
        x = np.array([1, 2])
        futures = [serving.submit(x), serving.submit(x)]
        x[:] = 9
        model.open.set()
    assert answers(futures) == [[2, 4], [2, 4]]
    assert futures[0].result().base is None


def test_processing_runs_in_the_caller(model):
    threads = []

    def noting(function):
        return lambda x: threads.append(threading.current_thread()) or function(x)

    steps = {"preprocess": noting(lambda n: np.arange(n)), "postprocess": noting(sum)}
    with Serving(model, batch_size=2, **steps) as serving:
        future = serving.submit(4)
        assert [future.result(), future.result(), serving.run(3)] == [12, 12, 6]
        assert asyncio.run(serving.arun(2)) == 2
    assert threads == [threading.current_thread()] * 6


def test_a_failure_in_postprocessing_is_the_futures_exception(model):
    async def wrapped(serving):
        return await asyncio.wrap_future(serving.submit([1]))

    with Serving(model, postprocess=lambda y: y[5]) as serving:
        assert isinstance(serving.submit([1]).exception(), IndexError)
        with pytest.raises(IndexError):
            asyncio.run(wrapped(serving))


@pytest.mark.parametrize("when", ["queued", "running"])
def test_cancelling_one_request_leaves_the_others(model, when):
    with Serving(model, batch_size=3, batch_timeout=600 * (when == "running")) as serving:
        if when == "queued":
            model.occupy(serving)
        model.open.clear()
        first, second, third = [serving.submit([k]) for k in (1, 2, 3)]
        if when == "running":
            assert model.entered.acquire(timeout=60)
        assert second.cancel()
        assert concurrent.futures.wait([second], timeout=60).done == {second}
        model.open.set()
        assert answers([first, third]) == [[2], [6]]
        later = serving.submit([4])
    assert answers([later]) == [[8]]
    assert any(2 in batch for batch in model.batches) == (when == "running")
    assert serving.stats()["cancelled"] == 1


def test_cancelling_a_task_cancels_its_request(model):
    async def main(serving):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(serving.arun([5]), 0.01)
        model.open.set()
        return await asyncio.gather(serving.arun([1]), serving.arun([2]))

    with Serving(model) as serving:
        model.occupy(serving)
        assert [y.tolist() for y in asyncio.run(main(serving))] == [[2], [4]]
    assert not any(5 in batch for batch in model.batches)


def test_a_bad_request_gets_its_own_error(model):
    with Serving(model) as serving:
        model.occupy(serving)
        futures = [serving.submit([k]) for k in (1, 13, 3, 4, 5)]
        model.open.set()
        with pytest.raises(ValueError, match=r"^unlucky$"):
            futures.pop(1).result(60)
        assert answers(futures) == [[2], [6], [8], [10]]
        assert serving.run([6]).tolist() == [12]


def test_a_model_that_writes_to_its_input_does_not_spoil_a_second_try():
    def in_place(x):
        x *= 2
        if 26 in x:
            raise SystemExit
        return x

    with Serving(in_place, batch_timeout=600) as serving:
        good, bad = serving.submit([1]), serving.submit([13])
    assert answers([good]) == [[2]]
    assert isinstance(bad.exception(), SystemExit)


@pytest.mark.parametrize(
    "malformed", [(), ("text",), (3.0,), (None,), ([1], [1, 2]), ([[1], [1, 2]],)], ids=repr
)
def test_a_malformed_request_is_refused_in_the_caller(model, malformed):
    with Serving(model) as serving:
        with pytest.raises(ValueError):
            serving.submit(*malformed)
        assert serving.run([3]).tolist() == [6]


def test_a_split_request_keeps_its_key():
    wide, narrow = np.arange(8).reshape(1, 8), np.arange(12).reshape(3, 4)
    models = dict.fromkeys([4, 8], lambda x: x * 2)
    with Serving(models, batch_size=2, batch_timeout=600) as serving:
        futures = [serving.submit(x, key=x.shape[1]) for x in (narrow, wide)]
    assert answers(futures) == [(narrow * 2).tolist(), (wide * 2).tolist()]


@pytest.mark.parametrize("wrong", [lambda x: x[:0], lambda x: (x, x.sum())])
def test_a_result_without_a_row_for_each_row_is_an_error(wrong):
    with Serving(wrong, batch_size=3, batch_timeout=600) as serving:
        for future in [serving.submit([k]) for k in range(3)]:
            with pytest.raises(td.ShapeError, match="for a batch of 1 rows"):
                future.result(60)


@pytest.mark.parametrize("model", [lambda x: x[x > 0], lambda x: np.repeat(x, 1 + (x < 0))])
def test_a_wrong_row_count_fails_only_the_request_at_fault(model):
    with Serving(model, batch_size=5, batch_timeout=600) as serving:
        first, wrong, last = [serving.submit(rows) for rows in ([1], [2, -3], [4, 5])]
        assert answers([first, last]) == [[1], [4, 5]]
        assert isinstance(wrong.exception(60), td.ShapeError)


class Metres(np.ndarray):
    def __array_ufunc__(self, *args, **kwargs):
        return NotImplemented


class Labelled:
    """As pandas' objects are: no ndarray, but with NumPy's protocols."""

    __array_ufunc__ = Metres.__array_ufunc__

    def __array__(self, dtype=None, copy=None):
        return np.ones((1, 2))


MASKED = np.ma.masked_equal([[1.0, -999]], -999)


@pytest.mark.parametrize(
    "rows",
    [
        MASKED,
        {"inner": [MASKED]},
        [[1.0, np.ma.masked]],
        [[1.0, 2.0], MASKED[0]],
        np.ones((1, 2)).view(np.matrix),
        np.ones((1, 2)).view(Metres),
        Labelled(),
    ],
)
def test_arrays_with_a_meaning_of_their_own_are_refused_both_ways(rows):
    with Serving(lambda x: rows) as serving:
        with pytest.raises(td.UnsupportedError, match=r"differently(.|\n)*test_batching.py"):
            serving.submit(rows)
        with pytest.raises(td.UnsupportedError, match="computes differently"):
            serving.run([1.0])


def test_a_subclass_that_computes_as_an_array_is_served(tmp_path):
    class Tagged(np.ndarray):
        tag = "raw"

    mapped = np.memmap(tmp_path / "rows", float, "w+", shape=2)
    with Serving(lambda x: x + 1) as serving:
        for rows in (mapped, np.zeros(2).view(Tagged)):
            assert serving.run(rows).tolist() == [1, 1]


@pytest.mark.parametrize("buffer", [bytearray([1, 2]), array.array("i", [1, 2])])
def test_a_buffer_reaches_the_model_as_it_was_sent(buffer):
    with Serving(lambda x, extra: x + sum(extra * 2), batch_timeout=600) as serving:
        future = serving.submit([10], buffer)
        buffer[0] = 100
    assert answers([future]) == [[16]]


def test_the_limit_counts_rows(model):
    with Serving(model, batch_size=4, batch_timeout=600) as serving:
        futures = [serving.submit([1, 2, 3]), serving.submit([4, 5, 6])]
    assert answers(futures) == [[2, 4, 6], [8, 10, 12]]
    assert max(model.sizes()) <= 4


def test_deadlines_pass_while_the_model_is_busy(model):
    with Serving(model) as serving:
        model.open.clear()
        running = serving.submit([1], timeout=0.2)
        patient = serving.submit([2.0], timeout=1e30)
        for timeout in (0.01, 0, -1):
            with pytest.raises(TimeoutError, match="deadline"):
                serving.run([[3]], timeout=timeout)
        assert isinstance(running.exception(60), TimeoutError)
        model.open.set()
    assert answers([patient]) == [[4]]
    assert serving.stats()["timed_out"] == 4


def test_a_full_queue_refuses_at_once_and_recovers(model):
    with Serving(model, max_queue=2) as serving:
        model.occupy(serving)
        futures = [serving.submit([1]), serving.submit([2])]
        with pytest.raises(Overloaded):
            serving.submit([3])
        futures.pop().cancel()
        futures.append(serving.submit([4]))
        model.open.set()
    assert answers(futures) == [[2], [8]]
    assert serving.stats()["rejected"] == 1


def test_closing_drains_and_ends_the_threads(model):
    before = set(threading.enumerate())
    serving = Serving(model, batch_size=2, batch_timeout=600, partitions=3)
    future = serving.submit(np.zeros(41))
    serving.close()
    assert future.result(0).shape == (41,)
    assert set(threading.enumerate()) <= before
    with pytest.raises(Closed):
        serving.run([1])
    serving.close()


def test_closing_with_a_timeout_fails_what_is_left(model):
    serving = Serving(model)
    futures = [model.occupy(serving), serving.submit([1])]
    serving.close(timeout=0.01)
    assert [type(future.exception(0)) for future in futures] == [Closed, Closed]


def test_nothing_of_a_request_is_kept_once_it_has_ended():
    class Setting:
        pass

    with Serving(lambda x, setting: x) as serving:
        setting = Setting()
        serving.submit([1], setting, timeout=600).result()
        gone = weakref.ref(setting)
        del setting
        eventually(lambda: gc.collect(1) >= 0 and gone() is None)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_instead_of_hanging(model):
    def child():
        with pytest.raises(Closed, match="fork"):
            serving.run([1])

    with Serving(model) as serving:
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(60)
    assert process.exitcode == 0


@pytest.mark.parametrize(
    "option", [{"batch_size": 0}, {"partitions": 1.5}, {"batch_timeout": -1}, {"max_queue": 0}]
)
def test_bad_options_are_named(model, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Serving(model, **option)


def test_a_callback_that_exits_leaves_the_others_their_answers(model):
    def leave(_):
        raise SystemExit

    with Serving(model) as serving:
        model.occupy(serving)
        first, second = serving.submit([1]), serving.submit([2])
        first.add_done_callback(leave)
        model.open.set()
        assert answers([first, second, serving.submit([3])]) == [[2], [4], [6]]


def test_requests_from_consecutive_turns_of_a_loop_share_a_batch(model, monkeypatch):
    monkeypatch.setattr("treadle.serving._service._GATHER_SECONDS", 60)

    async def after(turns, serving):
        for _ in range(turns):
            await asyncio.sleep(0)
        return await serving.arun([turns])

    async def main(serving):
        return await asyncio.gather(*(after(turns, serving) for turns in range(5)))

    model.open.set()
    with Serving(model) as serving:
        eventually(lambda: serving._queue._idle)
        assert [y.tolist() for y in asyncio.run(main(serving))] == [[0], [2], [4], [6], [8]]
    assert model.sizes() == [5]


def test_several_event_loops_share_a_serving():
    async def ask(serving):
        return [(await serving.arun([k])).item() for k in range(200)]

    with Serving(lambda x: 2 * x) as serving, concurrent.futures.ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(asyncio.run, ask(serving)) for _ in range(4)]
        assert [future.result(60) for future in futures] == [list(range(0, 400, 2))] * 4


@pytest.mark.parametrize(("max_queue", "timeout"), [(4096, 600), (1, None)])
def test_an_urgent_request_runs_while_its_loop_is_blocked(max_queue, timeout):
    async def main(serving):
        task = asyncio.create_task(serving.arun([1], timeout=timeout))
        await asyncio.sleep(0)
        eventually(lambda: serving.stats()["completed"])
        return await task

    with Serving(lambda x: 2 * x, max_queue=max_queue) as serving:
        assert asyncio.run(main(serving)) == 2
