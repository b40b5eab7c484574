"""Serving compiled and saved functions."""

import numpy as np
import pytest
from serving.helpers import eventually, infer, outputs, refusal, tensor
from starlette.testclient import TestClient

import treadle as td
from treadle.serving import Serving, http

W = np.arange(6, dtype=np.float32).reshape(3, 2)


def test_hooks_in_a_compiled_loop_reach_their_callers():
    @td.jit(dynamic=True)
    def halve(x):
        td.check(x >= 0, "negative")
        return td.fori_loop(0, 2, lambda _, x: td.hook("step", x / 2), x)

    with Serving(halve, batch_size=3, batch_timeout=600, hooks=["step"]) as serving:
        first, bad, last = (serving.stream([x]) for x in (8.0, -1.0, 4.0))
        assert [event.value.tolist() for event in first] == [[4], [2], [2]]
        assert [event.name for event in last] == ["step", "step", "batch"]
        with pytest.raises(td.CheckError, match="negative"):
            next(bad)


def test_a_saved_file_describes_itself_and_is_compiled_before_it_is_ready(tmp_path):
    def project(batch, mode, scale=2.0):
        return {"y": (batch["x"] @ W) * scale, "ids": batch["ids"]}

    example = {"x": np.ones((1, 3), "f4"), "ids": np.arange(1)}
    td.save(tmp_path / "model.safetensors", project, example, "fast")
    loaded = td.load(tmp_path / "model.safetensors")
    x, ids = (
        tensor("batch.x", [1, 0, 0, 0, 0, 1], [2, 3]),
        tensor("batch.ids", [7, 8], [2], "INT64"),
    )
    with TestClient(http.app(loaded)) as client:
        eventually(lambda: client.get("/v2/health/ready").is_success)
        assert loaded.compile_count == 1
        described = client.get("/v2/models/model").json()
        assert [tuple(entry.values()) for entry in described["inputs"] + described["outputs"]] == [
            ("batch.x", "FP32", [-1, 3]),
            ("batch.ids", "INT64", [-1]),
            ("scale", "FP64", []),
            ("y", "FP32", [-1, 2]),
            ("ids", "INT64", [-1]),
        ]
        assert outputs(infer(client, ids, x)) == {"y": [0, 2, 8, 10], "ids": [7, 8]}
        assert outputs(infer(client, x, ids, tensor("scale", [1], [], "FP64")))["y"] == [0, 1, 4, 5]
        assert "'batch.ids' is missing" in refusal(infer(client, x))
        assert "shape [-1, 3]" in refusal(infer(client, x | {"shape": [3, 2]}, ids))
    assert loaded.compile_count == 1


def test_a_file_saved_for_a_fixed_batch_takes_any_rows(tmp_path):
    path = tmp_path / "model.safetensors"
    td.save(path, td.jit(lambda x: x * 2, shapes={"x": "2"}), np.ones(2, "f4"))
    with TestClient(http.app(path)) as client:
        assert outputs(infer(client, tensor("x", [1, 2, 3]))) == {"output_0": [2, 4, 6]}


def test_requests_cannot_cause_compiles_without_bound():
    double = td.jit(lambda x: x * 2, dynamic=True)
    with TestClient(http.app(double, max_compiles=2)) as client:
        responses = [infer(client, tensor("x", [1], [1] * rank)) for rank in range(1, 6)]
        assert [response.status_code for response in responses] == [200, 200, 400, 400, 400]
        assert "past the limit of 2" in refusal(responses[-1])
        assert outputs(infer(client, tensor("x", [1, 2, 3]))) == {"output_0": [2, 4, 6]}
    assert double.compile_count == 2
    assert double(np.ones((1, 1, 1))).item() == 2  # the limit is the server's alone
