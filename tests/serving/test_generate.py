"""The generate routes: in this process, and from a server of their own."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import tritonclient.http
from serving import models
from serving.helpers import GENERATE, INFER, eventually, refusal, server
from starlette.testclient import TestClient

import treadle as td
from treadle.serving import Stepper, http

STREAM = GENERATE + "_stream"


@pytest.fixture(scope="module")
def client():
    with TestClient(http.app(models.speller(), max_elements=100, example="hi")) as client:
        yield client


def events(response):
    assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
    *blocks, rest = response.text.split("\n\n")
    assert rest == "" and all(block.startswith("data: ") for block in blocks)
    return [json.loads(block.removeprefix("data: ")) for block in blocks]


@pytest.mark.parametrize("path", [GENERATE, "/v2/models/model/versions/1/generate"])
@pytest.mark.parametrize("more", [{"repeat": 2}, {"parameters": {"repeat": 2, "stream": False}}])
def test_one_answer(client, path, more):
    answer = client.post(path, json={"id": "7", "text_input": "größe", **more}).json()
    wanted = {"id": "7", "model_name": "model", "model_version": "1", "text_output": "größegröße"}
    assert answer == wanted


def test_a_character_comes_with_its_last_byte(client):
    got = events(client.post(STREAM, json={"text_input": "a€\n", "stream": True}))
    assert [event.pop("text_output") for event in got] == ["a", "", "", "€", "\n"]
    assert got == [{"model_name": "model", "model_version": "1"}] * 5


def test_a_character_that_is_cut_short_is_replaced_on_both_routes(client):
    body = rb'{"text_input": "a\udce2"}'
    assert client.post(GENERATE, content=body).json()["text_output"] == "a\ufffd"
    assert "".join(x["text_output"] for x in events(client.post(STREAM, content=body))) == "a\ufffd"


def test_an_error_is_a_status_before_the_first_output_and_an_event_after_it(client):
    assert refusal(client.post(STREAM, json={"text_input": "!"}), 500) == "RuntimeError: Too loud."
    first, last = events(client.post(STREAM, json={"text_input": "a!"}))
    assert first["text_output"] == "a"
    assert last == {"error": "RuntimeError: Too loud.", "status": 500}


@pytest.mark.parametrize("path", [GENERATE, STREAM])
@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ([], 400, "must be a JSON object"),
        ({}, 400, "'text_input' is missing"),
        ({"text_input": ""}, 400, "The text is empty"),
        ({"text_input": "a", "top_k": 3}, 400, "The inputs are ['text_input', 'repeat']"),
        ({"text_input": "a", "slot": 0}, 400, "no input 'slot'"),
        ({"text_input": "a", "parameters": 3}, 400, '"parameters" must be an object'),
        ({"text_input": "a", "repeat": 1, "parameters": {"repeat": 2}}, 400, "given twice"),
        ({"text_input": "a", "id": 3}, 400, '"id" must be a string'),
        ({"text_input": "a", "timeout": -1}, 400, "microseconds"),
        ({"text_input": "a", "repeat": 2**64 - 1, "key": []}, 400, '"key" must be'),
        ({"text_input": "a", "feed": []}, 400, "feed must have"),
        ({"text_input": "a", "feed": [[1], [2, 3]]}, 400, "inhomogeneous"),
        ({"text_input": "a", "feed": [0] * 101}, 413, "at most 100 elements"),
        ({"text_input": json.loads("[" * 40 + "]" * 40)}, 400, "nested too deeply"),
    ],
)
def test_refusals(client, path, body, status, message):
    assert message in refusal(client.post(path, json=body), status)


def test_a_deadline(client):
    endless = {"text_input": "a", "parameters": {"repeat": 10**9, "timeout": 20_000}}
    assert "deadline" in refusal(client.post(GENERATE, json=endless), 504)


def test_the_other_routes(client):
    assert "POST to /v2/models/model/generate" in refusal(client.post(INFER), 404)
    assert client.get("/v2").json()["extensions"] == ["generate"]
    assert (
        'treadle_requests_total{model="model",outcome="completed"}' in client.get("/metrics").text
    )
    with models.speller() as stepper, pytest.raises(ValueError, match="Stepper already"):
        http.app(stepper, batch_size=2)


def test_numbers_in_and_out_with_no_compile_after_the_warm_up():
    @td.jit
    def step(total, x):
        return total + x, {"total": total + x, "large": x[:, 0] > 1}, False

    stepper = Stepper(lambda first=0.0: np.full(2, first), step)
    with TestClient(http.app(stepper, example={"feed": np.ones((50, 2))})) as client:
        eventually(lambda: client.get("/v2/health/ready").is_success)
        body = {"first": 1.0, "feed": [[1.0, 2.0], [3.0, 4.0]]}
        answer, (_, last) = client.post(GENERATE, json=body), events(client.post(STREAM, json=body))
    assert (answer.json()["total"], answer.json()["large"]) == ([[2, 3], [5, 7]], [False, True])
    assert (last["total"], last["large"]) == ([[5, 7]], [True])
    assert step.compile_count == 2


def test_a_real_server(tmp_path):
    (tmp_path / "spell.py").write_text(
        f"import runpy\nmodel = runpy.run_path({models.__file__!r})['speller'](slots=2)\n"
    )
    with server(f"{tmp_path}/spell.py:model") as (_, address):
        with tritonclient.http.InferenceServerClient(address) as triton:
            assert triton.is_model_ready("model")
            assert triton.get_model_metadata("model")["inputs"][0]["name"] == "text_input"
        with httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False) as client:

            def ask(text):
                got = events(client.post(STREAM, json={"text_input": text, "repeat": 20}))
                return "".join(event["text_output"] for event in got)

            texts = ["warp", "wëft", "shed", "a", "treadle"]
            with client.stream("POST", STREAM, json={"text_input": "x", "repeat": 10**9}) as long:
                lines = long.iter_lines()
                assert '"text_output":"x"' in next(lines)
                with ThreadPoolExecutor(len(texts)) as pool:
                    assert list(pool.map(ask, texts)) == [text * 20 for text in texts]
            eventually(lambda: 'treadle_running{model="model"} 0' in client.get("/metrics").text)
