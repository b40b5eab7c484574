"""The ASGI application, called in this process."""

import asyncio
import gzip
import json
import math
import sys
import zlib

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from serving import models
from serving.helpers import INFER, events_of, eventually, infer, outputs, refusal, tensor
from starlette.applications import Starlette
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.routing import Mount
from starlette.testclient import TestClient

import treadle as td
from treadle.serving import Serving, http
from treadle.serving._signature import Signature


@pytest.fixture(scope="module")
def echo():
    with TestClient(http.app(models.echo, max_body=100_000, max_elements=1000)) as client:
        yield client


@pytest.mark.parametrize("data", [[1, 2, 3, 4.5], [[1, 2], [3, 4.5]]])
def test_flat_and_nested_data(echo, data):
    assert infer(echo, tensor("x", data, [2, 2]), id="a").json() == {
        "model_name": "model",
        "id": "a",
        "outputs": [tensor("output_0", [1, 2, 3, 4.5], [2, 2])],
    }


@pytest.mark.parametrize(
    ("datatype", "data"),
    [
        ("BOOL", [True, False]),
        ("INT8", [-128, 127]),
        ("INT32", [3.0, 1e3]),
        ("INT64", [-(2**63), 2**63 - 1]),
        ("UINT64", [0, 2**64 - 1]),
        ("FP16", [0.5, 65504]),
        ("BF16", [0.5, -3]),
        ("FP32", [math.inf, -math.inf]),
        ("FP64", [0.1, 5e-324, 1.7976931348623157e308]),
        ("BYTES", ["", "null", "größe"]),
        ("FP32", []),
    ],
)
def test_values_come_back_exactly(echo, datatype, data):
    (entry,) = infer(echo, tensor("x", data, datatype=datatype)).json()["outputs"]
    assert (entry["datatype"], entry["data"]) == (datatype, data)


def test_whole_numbers_may_have_a_point(echo):
    assert outputs(infer(echo, tensor("x", [1.0, 2.0], [2.0], "INT8"))) == {"output_0": [1, 2]}


def test_nan_and_negative_zero_survive(echo):
    assert str(outputs(infer(echo, tensor("x", [math.nan, -0.0])))["output_0"]) == "[nan, -0.0]"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_bodies_as_windows_saves_them(echo, encoding):
    text = json.dumps(
        {"inputs": [tensor("x", ["é"], datatype="BYTES")]}, indent=1, ensure_ascii=False
    )
    body = text.replace("\n", "\r\n").encode(encoding)
    assert outputs(echo.post(INFER, content=body)) == {"output_0": ["é"]}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (tensor("x", [1, 2], [3]), "holds 3 values"),
        (tensor("x", [[1, 2, 3], [4]], [2, 2]), "does not follow shape [2, 2] on axis 1"),
        (tensor("x", [[1, 2, 3], [4, 5, 6]], [3, 2]), "on axis 0"),
        (tensor("x", [[[1]]], [1, 1]), "nested more deeply"),
        (tensor("x", [1, "2"]), "Value 1 must be a number"),
        (tensor("x", [None]), "must be a number"),
        (tensor("x", [True]), "must be a number"),
        (tensor("x", [2], datatype="BOOL"), "true or false"),
        (tensor("x", [1.5], datatype="INT32"), "1.5 is not an integer"),
        (tensor("x", [2**64], datatype="UINT64"), "in range"),
        (tensor("x", [1, 256], datatype="UINT8"), "256 is out of range"),
        (tensor("x", [1e39]), "out of range for FP32"),
        (tensor("x", [1], datatype="float32"), "must be one of"),
        (tensor("x", [1], [-1]), "from 0 up"),
        (tensor("x", [1], [1] * 33), "at most 32"),
        (tensor("x", None, [1]), 'either "data"'),
        (tensor("x", None, [1]) | {"parameters": {"binary_data_size": 4}}, "0 bytes are left"),
        (tensor("y", [1]), "The inputs are ['x']"),
    ],
)
def test_errors_name_the_input(echo, entry, message):
    error = refusal(infer(echo, entry))
    assert message in error and repr(entry["name"]) in error


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"inputs": [1]}', b"\xff", b"[1e999]"])
def test_bodies_that_are_no_request(echo, body):
    assert refusal(echo.post(INFER, content=body))


def test_limits(echo):
    assert "100000 bytes" in refusal(echo.post(INFER, content=b" " * 100_001), 413)
    assert "100000 bytes" in refusal(echo.post(INFER, content=iter([b" " * 60_000] * 2)), 413)
    assert "1000 elements" in refusal(infer(echo, tensor("x", [0] * 1001)), 413)
    assert "1000 elements" in refusal(infer(echo, tensor("x", [], [10**15, 0])), 413)
    assert "1000 elements" in refusal(echo.post(INFER, content=b"[" + b"[]," * 9000), 413)
    assert "JSON" in refusal(echo.post(INFER, content=b"[" * 3000))  # Too deep for Python 3.11.
    packed = {"content": gzip.compress(b" " * 10**6), "headers": {"content-encoding": "gzip"}}
    assert "expands past" in refusal(echo.post(INFER, **packed), 413)


@pytest.mark.parametrize(
    ("accept", "events"),
    [
        ("Text/Event-Stream", True),
        ("application/json, text/event-stream", True),
        ("*/*;q=0.1, text/event-stream; q=0.5", True),
        ("text/event-stream;q=0", False),
        ("text/event-stream;q=0.000, */*;q=0", False),
        ("text/event-stream;q=0.5, application/json", False),
        ("*/*", False),
    ],
)
def test_the_weights_of_an_accept_header(echo, accept, events):
    response = echo.post(INFER, json={"inputs": [tensor("x", [1])]}, headers={"accept": accept})
    assert response.headers["content-type"] == ["application/json", "text/event-stream"][events]


def test_metadata_gives_an_untyped_input_a_datatype_that_it_takes(echo):
    (entry,) = echo.get("/v2/models/model").json()["inputs"]
    assert entry["parameters"] == {"any_type": True}
    assert outputs(infer(echo, tensor(entry["name"], [1], datatype=entry["datatype"])))


@pytest.mark.parametrize(("name", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_compressed_bodies(echo, name, pack):
    body = pack(json.dumps({"inputs": [tensor("x", [1])]}).encode())
    headers = {"content-encoding": name}
    assert outputs(echo.post(INFER, content=body, headers=headers)) == {"output_0": [1]}
    assert name in refusal(echo.post(INFER, content=body[:-3], headers=headers))


def test_inputs_and_outputs_go_by_name():
    x, shift = tensor("x", [[1, 2]], [1, 2]), tensor("shift", [10], [])
    with TestClient(http.app(models.affine)) as client:
        assert outputs(infer(client, shift, x)) == {"y": [12, 14], "total": [3]}
        only_y = infer(client, x, shift, tensor("scale", 3, []), outputs=[{"name": "y"}])
        assert outputs(only_y) == {"y": [13, 16]}
        assert "'shift' is missing" in refusal(infer(client, x))
        assert "given twice" in refusal(infer(client, x, x))
        assert "{'x': 1, 'shift': 2}" in refusal(infer(client, x, tensor("shift", [1, 2])))
        assert "no output 'z'" in refusal(infer(client, x, shift, outputs=[{"name": "z"}]))
        names = [entry["name"] for entry in client.get("/v2/models/model").json()["inputs"]]
        assert names == ["x", "shift"]


def test_a_model_without_parameter_names_takes_numbered_inputs():
    with TestClient(http.app(lambda *xs: (xs[0] - xs[1], xs[1]))) as client:
        response = infer(client, tensor("input_1", [1]), tensor("input_0", [5]))
        assert outputs(response) == {"output_0": [4], "output_1": [1]}


def test_a_pytorch_module_gets_tensors():
    import torch

    module = torch.nn.PReLU(init=0.5)
    for model in (module, {"default": module}):
        with TestClient(http.app(model)) as client:
            assert outputs(infer(client, tensor("input", [-2, 3]))) == {"output_0": [-1, 3]}
    assert Signature(module).by_position([1]) == {"input": 1}  # As `--example` names it.


def test_each_key_has_its_own_parameters():
    with TestClient(http.app({None: lambda a, b: a - b, "k": lambda b, a: a - b})) as client:
        for parameters in ({}, {"key": "k"}):
            response = infer(client, tensor("a", [5]), tensor("b", [3]), parameters=parameters)
            assert outputs(response) == {"output_0": [2]}


def test_a_model_that_exits_fails_only_its_request():
    with TestClient(http.app(lambda x: x if x[0] else sys.exit("no"))) as client:
        x = tensor("x", [0])
        assert refusal(infer(client, x), 500) == "SystemExit: no"
        assert events_of(infer(client, x, path=INFER + "_stream").text)[-1][1]["status"] == 500
        assert outputs(infer(client, tensor("x", [1]))) == {"output_0": [1]}


def test_the_key_picks_the_model():
    with TestClient(http.app(models.mixed)) as client:
        x = tensor("x", [1])
        assert outputs(infer(client, x, parameters={"key": "echo"})) == {"output_0": [1]}
        assert "['default', 'echo']" in refusal(infer(client, x, parameters={"key": "other"}))


def test_a_serving_brings_its_processing():
    serving = Serving(
        np.negative, preprocess=lambda text: [len(each) for each in text], postprocess=np.cumsum
    )
    with TestClient(http.app(serving)) as client:
        response = infer(client, tensor("text", ["a", "bcd"], datatype="BYTES"))
        assert outputs(response) == {"output_0": [-1, -4]}
    with pytest.raises(ValueError, match="batch_size"):
        http.app(serving, batch_size=2)


def test_a_models_errors_show_no_source():
    def failing(x):
        raise td.CheckError(td.errors.located("too low")) if x[0] else RuntimeError("broken")

    with TestClient(http.app(failing)) as client:
        assert refusal(infer(client, tensor("x", [1]))) == "CheckError: too low"
        assert refusal(infer(client, tensor("x", [0])), 500) == "RuntimeError: broken"


def test_ready_only_after_the_warm_up(model):
    model.open.clear()
    with TestClient(http.app(model, example=np.ones((1, 3), "f4"), batch_size=4)) as client:
        assert client.get("/v2/health/live").status_code == 200
        assert client.get("/v2/health/ready").status_code == 503
        model.open.set()
        eventually(lambda: client.get("/v2/models/model/ready").status_code == 200)
        assert model.sizes() == [1, 2, 4]
        described = client.get("/v2/models/model/versions/1").json()
        assert described["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, -1]}]
        assert described["outputs"][0]["name"] == "output_0"
        wide = tensor("x", [1], [1, 1], "FP64")
        assert refusal(infer(client, wide)) == "Input 'x' must have datatype FP32, not FP64."
        assert "shape [-1, -1]" in refusal(infer(client, tensor("x", [1])))


def test_a_missed_deadline_and_a_full_queue(model):
    with TestClient(http.app(model, max_queue=1)) as client:
        model.occupy(client.app.serving)
        assert refusal(infer(client, tensor("x", [1]), parameters={"timeout": 1000}), 504)
        client.app.serving.submit([1])
        response = infer(client, tensor("x", [1]))
        assert "queue is full" in refusal(response, 503) and "retry-after" in response.headers
        model.open.set()


def test_concurrent_requests_are_batched_and_kept_apart(model):
    app = http.app(model, batch_size=8, batch_timeout=600)

    async def main():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://a") as c:
            return await asyncio.gather(*[infer(c, tensor("x", [k])) for k in range(8, 16)])

    with app.serving:
        responses = asyncio.run(main())
    assert refusal(responses.pop(5)) == "ValueError: unlucky"
    assert [outputs(r)["output_0"][0] for r in responses] == [16, 18, 20, 22, 24, 28, 30]
    assert model.sizes()[0] == 8


def test_the_token_guards_all_but_the_health_checks():
    with TestClient(http.app(models.echo, token="sesame")) as client:
        for header in ("", "Bearer", "Bearer sesam", "Basic sesame"):
            client.headers["authorization"] = header
            assert refusal(infer(client, tensor("x", [1])), 401)
            assert {client.get(path).status_code for path in ("/v2", "/metrics")} == {401}
        assert client.get("/v2/health/live").status_code == 200
        client.headers["authorization"] = "Bearer sesame"
        assert outputs(infer(client, tensor("x", [1]))) == {"output_0": [1]}


def test_unknown_routes_answer_in_json(echo):
    assert INFER in refusal(infer(echo, path="/v2/models/other/infer"), 404)
    assert INFER in refusal(echo.get(INFER), 405)


def test_it_can_be_mounted_and_takes_middleware():
    app = http.app(models.echo)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["testserver"])
    with app.serving, TestClient(Starlette(routes=[Mount("/ml", app)])) as client:
        assert outputs(infer(client, tensor("x", [1]), path="/ml" + INFER)) == {"output_0": [1]}
        assert infer(TestClient(app, "http://other"), tensor("x", [1])).status_code == 400


def test_pieces_and_errors_as_server_sent_events(model):
    with TestClient(http.app(model, batch_size=2)) as client:
        response = infer(client, tensor("x", [1, 2, 3, 4, 13]), path=INFER + "_stream")
    assert response.headers["content-type"] == "text/event-stream"
    *pieces, last = events_of(response.text)
    assert [(name, data["outputs"][0]["data"]) for name, data in pieces] == [
        ("batch", [2, 4]),
        ("batch", [6, 8]),
    ]
    assert last == ("error", {"error": "ValueError: unlucky", "status": 400})


def test_hooks_as_server_sent_events():
    with TestClient(http.app(lambda x: td.hook("half", x / 2) + 1, hooks=["half"])) as client:
        client.headers["accept"] = "text/event-stream"
        events = events_of(infer(client, tensor("x", [3])).text)
    assert [(name, data["outputs"][0]["data"]) for name, data in events] == [
        ("half", [1.5]),
        ("batch", [2.5]),
    ]


def test_metrics(model):
    with TestClient(http.app(model)) as client:
        for data in ([1, 2], [3], [13]):
            infer(client, tensor("x", data))
        families = text_string_to_metric_families(client.get("/metrics").text)
    values = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    assert values["treadle_responses_total", "model", "200"] == 2
    assert values["treadle_responses_total", "model", "400"] == 1
    assert values["treadle_requests_total", "model", "failed"] == 1
    assert values["treadle_rows_total", "model"] == 4
    assert values["treadle_request_seconds_count", "model"] == 3


def test_requests_of_the_same_types_get_their_own_arguments():
    keyed = {"a": lambda x, y, scale=1: scale * (x - y), "b": lambda y, x: x / y}
    with TestClient(http.app(keyed)) as client:
        for value in (2, 4):  # the second time round, each request is like an earlier one
            x, y, scale = tensor("x", [8]), tensor("y", [value]), tensor("scale", value, [])
            for key, inputs, expected in [
                ("a", (x, y), 8 - value),
                ("a", (y, x), 8 - value),
                ("b", (x, y), 8 / value),
                ("a", (x, y, scale), value * (8 - value)),
            ]:
                response = infer(client, *inputs, parameters={"key": key})
                assert outputs(response) == {"output_0": [expected]}
