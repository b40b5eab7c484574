"""Two Ray replicas, of which one is killed under load. `test_ray.py` runs this, in isolation."""

import itertools
import os
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import ray
from ray import serve
from serving.helpers import GENERATE, INFER, events_of, eventually, infer, outputs, tensor
from serving.models import speller

import treadle as td
import treadle.serving.ray

CALLERS = 4


def model(x):
    td.hook("half", x / 2)
    time.sleep(0.2)  # so that the replica dies with requests in it
    return {"y": x * 2, "pid": np.full(len(x), os.getpid())}


def widen(x):
    """A megabyte for each row, as an array or as JSON."""
    return np.repeat(x[:, None].astype(float) + 10_000, 1 << 17, axis=1)


def connect(prefix="ml"):
    return httpx.Client(base_url=f"http://127.0.0.1:8000/{prefix}", timeout=60, trust_env=False)


def read_slowly(handle):
    """The replica waits for a reader that stops, and goes on when the reader does."""
    count = 100

    def stats():
        return handle.stats.remote().result(timeout_s=60)

    def rows_once_idle():
        before = None
        while before != (before := stats()["rows"]):
            time.sleep(1)
        return before

    def pause_then_finish(firsts):
        start = rows_once_idle()
        got = [next(firsts)]
        ahead = rows_once_idle() - start
        print(f"the replica ran {ahead} of {count} rows for a reader that took one")
        assert ahead < count / 3
        assert got + list(firsts) == list(range(10_000, 10_000 + count))

    def by_handle():
        for event in handle.options(stream=True).stream.remote(np.arange(count)):
            yield event.value[0, 0]

    def by_http():
        body = {"inputs": [tensor("x", list(range(count)))]}
        with connect("wide") as client:
            with client.stream("POST", INFER + "_stream", json=body) as response:
                for line in response.iter_lines():
                    if found := re.search(r'"data":\[(\d+)', line):
                        yield int(found[1])

    pause_then_finish(by_handle())
    pause_then_finish(by_http())
    leaving = by_http()
    next(leaving)
    rows_once_idle()
    leaving.close()
    eventually(lambda: stats()["cancelled"] == 1)


def keep_asking(numbers, pids, stop):
    """A request that hangs raises a timeout here, and a wrong answer an assertion."""
    with connect() as client:
        while not stop.is_set():
            number = next(numbers)
            response = infer(client, tensor("x", [number, -number]))
            if response.is_success:
                assert outputs(response)["y"] == [2 * number, -2 * number]
                pids.append(outputs(response)["pid"][0])
            else:
                assert response.status_code in (500, 503), response.text
                pids.append(None)
                time.sleep(0.1)


def survive_a_kill():
    numbers, pids, stop = itertools.count(), [], threading.Event()
    with ThreadPoolExecutor(CALLERS) as pool:
        callers = [pool.submit(keep_asking, numbers, pids, stop) for _ in range(CALLERS)]
        try:
            eventually(lambda: len(set(pids)) == 2)
            first = set(pids)
            assert None not in first
            os.kill(pids[-1], signal.SIGKILL)
            eventually(lambda: set(pids) - first - {None}, 180)  # its replacement answers
            resumed = len(pids)
            eventually(lambda: len(pids) > resumed + 3 * CALLERS)
            assert None not in pids[resumed:]
        finally:
            stop.set()
            for caller in callers:
                caller.result()
    print(f"{len(pids)} requests, of which {pids.count(None)} got an error")


def stream(handle):
    with connect() as client:
        assert client.get("/v2/health/ready").is_success
        events = events_of(infer(client, tensor("x", [3]), path=INFER + "_stream").text)
    got = [(name, data["outputs"][0]["data"]) for name, data in events]
    assert got == [("half", [1.5]), ("batch", [6])], events
    assert handle.run.remote([4]).result(timeout_s=60)["y"].tolist() == [8]
    names = [event.name for event in handle.options(stream=True).stream.remote([4])]
    assert names == ["half", "batch"]


def generate(handle):
    """A `Stepper` in the replica, through its handle and over HTTP."""
    assert handle.run.remote("loom", repeat=2).result(timeout_s=60) == b"loomloom"
    assert [x.value for x in handle.options(stream=True).stream.remote("ab")] == [b"a", b"b"]
    with connect("text") as client:
        answer = client.post(GENERATE, json={"text_input": "größe"})
        assert answer.json()["text_output"] == "größe"
        assert client.post(GENERATE + "_stream", json={"text_input": ""}).status_code == 400
        endless = {"text_input": "ab", "repeat": 10**9}
        with client.stream("POST", GENERATE + "_stream", json=endless) as response:
            assert '"text_output":"a"' in next(response.iter_lines())
    eventually(lambda: handle.stats.remote().result(timeout_s=60)["cancelled"] == 1)


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through test_ray.py"
    ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
    try:
        with speller(max_buffer=1 << 16) as stepper:
            generate(serve.run(treadle.serving.ray.app(stepper), route_prefix="/text"))
        serve.delete("default")
        read_slowly(serve.run(treadle.serving.ray.app(widen, batch_size=1), route_prefix="/wide"))
        serve.delete("default")
        application = treadle.serving.ray.app(
            model,
            num_replicas=2,
            hooks=["half"],
            deployment={"health_check_period_s": 1, "logging_config": {"enable_access_log": False}},
        )
        stream(serve.run(application, route_prefix="/ml"))
        survive_a_kill()
    finally:
        ray.shutdown()
