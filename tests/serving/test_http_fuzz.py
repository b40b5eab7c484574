"""Damaged request bodies give the right answer or a clear refusal, and never a server error.

TREADLE_FUZZ_CASES sets how many are tried.
"""

import asyncio
import copy
import json
import math
import os
import random

import numpy as np
from serving.helpers import places, tensor

from treadle.serving import http

CASES = int(os.environ.get("TREADLE_FUZZ_CASES", "6000"))
DTYPES = {"BOOL": "?", "UINT8": "u1", "INT32": "i4", "INT64": "i8", "FP16": "f2", "FP64": "f8"}
ODD = [
    *(None, True, False, 0, 1, 2, -1, 4, 2**31, 2**63, 2**64, 10**400, 0.5, -0.0, 1e308),
    *(math.nan, math.inf, "", "x", "\ud800", "BF16", "BYTES", "FP32", *DTYPES),
    *([], [[]], [0], [2, 2], [2**40, 2**40], ["a", "b"], [[1], [2]], {}, {"name": "x"}),
    *({"binary_data_size": 4}, {"binary_data": True}, {"timeout": -1}, {"key": []}),
]


def valid_request(chance):
    datatype, shape = chance.choice(list(DTYPES)), chance.choice([[2], [2, 2], [1, 0], [3, 1, 2]])
    x = np.arange(math.prod(shape)).reshape(shape).astype(DTYPES[datatype])
    entry, tail = tensor("x", chance.choice([x, x.ravel()]).tolist(), shape, datatype), b""
    if chance.random() < 0.3:
        tail = x.tobytes()
        if chance.random() < 0.3:
            entry["datatype"], tail = "BYTES", b"\2\0\0\0ab" * x.size
        entry |= {"data": None, "parameters": {"binary_data_size": len(tail)}}
    outputs = [{"name": "output_0", "parameters": {"binary_data": False}}]
    parameters = {"key": "a", "binary_data_output": False}
    return {"inputs": [entry], "outputs": outputs, "id": "1", "parameters": parameters}, tail


def damaged_request(chance):
    message, tail = valid_request(chance)
    for _ in range(chance.choice([0, 1, 1, 2])):
        owner, key = chance.choice(list(places(message)))
        if chance.random() < 0.2:
            del owner[key]
        else:
            owner[key] = copy.deepcopy(chance.choice(ODD))
    head = json.dumps(message).encode()
    body, length = bytearray(head + tail), b"%d" % len(head)
    if chance.random() < 0.3:
        at = chance.randrange(len(body))
        body[at : at + chance.choice([0, 1, 1, 99])] = chance.randbytes(chance.randrange(3))
    if chance.random() < 0.05:
        length = chance.choice([b"", b"0", b"-1", b"1e3", b"9" * 5000, b"\xb2", b"99999"])
    headers = [(b"inference-header-content-length", length)] if tail else []
    if chance.random() < 0.02:
        headers.append((b"content-encoding", chance.choice([b"gzip", b"br", b"\xff"])))
    return bytes(body), headers


async def post(app, body, headers):
    incoming, sent = asyncio.Queue(), []
    incoming.put_nowait({"type": "http.request", "body": body})

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": "/v2/models/model/infer", "headers": headers}
    await app(scope, incoming.get, send)
    start, content = sent
    json_length = dict(start["headers"]).get(b"inference-header-content-length")
    return start["status"], json.loads(content["body"][: json_length and int(json_length)])


def check_echo(body, answer):
    """An accepted JSON tensor must come back as it was sent, but for rounding."""
    sent, got = json.loads(body)["inputs"][0], answer["outputs"][0]
    assert (got["shape"], got["datatype"]) == (sent["shape"], sent["datatype"])
    if "data" in got and sent.get("data") is not None and got["datatype"] != "BYTES":
        wanted = np.array(sent["data"], float).ravel()
        np.testing.assert_allclose(np.array(got["data"], float), wanted, rtol=2**-8, atol=1e-7)


def test_damaged_bodies():
    app, statuses = http.app(lambda x: x), []

    async def main():
        for seed in range(CASES):
            body, headers = damaged_request(random.Random(seed))
            status, answer = await post(app, body, headers)
            statuses.append(status)
            if status != 200:
                # A message that starts with an exception's name is one that we did not foresee.
                foreseen = "Error: " not in answer["error"] or "ShapeError" in answer["error"]
                assert status in (400, 413, 415) and foreseen, (seed, body, answer)
                assert len(answer["error"]) < 400
            elif not headers:
                check_echo(body, answer)

    with app.serving:
        asyncio.run(main())
    assert 0.1 < statuses.count(200) / CASES < 0.9
