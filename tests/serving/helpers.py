"""What the tests of the services share."""

import contextlib
import importlib
import json
import re
import subprocess
import sys
import time

INFER = "/v2/models/model/infer"
GENERATE = "/v2/models/model/generate"


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return value


def places(value):
    """The owner and the key of every part of a JSON value, for a fuzzer to change."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def tensor(name, data, shape=None, datatype="FP32"):
    shape = [len(data)] if shape is None else shape
    return {"name": name, "shape": shape, "datatype": datatype, "data": data}


def infer(client, *inputs, path=INFER, **fields):
    return client.post(path, content=json.dumps({"inputs": inputs, **fields}))


def outputs(response):
    assert response.status_code == 200, response.text
    return {entry["name"]: entry["data"] for entry in response.json()["outputs"]}


def refusal(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]


def events_of(text):
    """The name and the parsed data of each server-sent event."""
    return [(name, json.loads(data)) for name, data in re.findall("event: (.*)\ndata: (.*)", text)]


@contextlib.contextmanager
def server(*arguments, **options):
    """Runs `treadle serve` on a free loopback port. Gives the process and its address."""
    importlib.import_module("treadle.serving.http")  # Without the extra, this skips the test.
    command = [sys.executable, "-m", "treadle.cli", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            seen = ""
            while not (found := re.search(r"Serving http://(127\.0\.0\.1:\d+)", seen)):
                line = process.stderr.readline()
                assert line, f"the server stopped:\n{seen}"
                seen += line
            yield process, found[1]
        finally:
            process.kill()
