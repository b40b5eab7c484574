"""`treadle serve` as a process on loopback, with real clients."""

import contextlib
import http.client
import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest
import tritonclient.http as triton
from serving.helpers import eventually, server, tensor
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

MODELS = Path(__file__).with_name("models.py")


@pytest.fixture(scope="module")
def address():
    with server(f"{MODELS}:mixed", "--name", "m", "--batch-size", 4) as (_, address):
        yield address


@pytest.fixture
def client(address):
    with triton.InferenceServerClient(address) as client:
        yield client


def triton_input(name, array, binary):
    entry = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return entry.set_data_from_numpy(array, binary_data=binary)


def metric(address, start):
    lines = httpx.get(f"http://{address}/metrics", trust_env=False).text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(start))


@pytest.mark.parametrize("chunked", [False, True])
def test_a_client_that_sends_too_much_gets_its_413(address, chunked):
    """This client reads nothing until it has sent the whole body."""
    body = b" " * (64 << 20)
    with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        connection.request("POST", "/v2/models/m/infer", iter([body]) if chunked else body)
        response = connection.getresponse()
        assert response.status == 413 and b"larger than the limit" in response.read()


def raw_post(address, path, value):
    """Sends a request and leaves the connection open, unread."""
    body = json.dumps({"inputs": [tensor("x", [value], [1, 1])]})
    host, port = address.split(":")
    connection = socket.create_connection((host, int(port)), timeout=60)
    head = f"POST {path} HTTP/1.1\r\nHost: {host}\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall((head + body).encode())
    return connection


def test_triton_client_reads_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("m") and client.is_model_ready("m", "1")
    assert not client.is_model_ready("other")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata("m")["name"] == "m"


@pytest.mark.parametrize("binary_in", [False, True])
@pytest.mark.parametrize("binary_out", [False, True])
def test_triton_client_infers(client, binary_in, binary_out):
    x = np.random.default_rng(0).normal(size=(9, 3)).astype("f4")
    x[0, :2] = np.nan, np.inf
    inputs = [triton_input("x", x, binary_in), triton_input("shift", x[::-1], not binary_in)]
    wanted = [triton.InferRequestedOutput("y", binary_out), triton.InferRequestedOutput("total")]
    result = client.infer("m", inputs, outputs=wanted, request_id="7", timeout=60_000_000)
    np.testing.assert_array_equal(result.as_numpy("y"), x * 2 + x[::-1], strict=True)
    np.testing.assert_array_equal(result.as_numpy("total"), x.sum(1), strict=True)
    assert result.get_response()["id"] == "7"


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "i4", "u8", "f2", "f8", "O"])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_triton_client_round_trips_binary_data(client, dtype, compression):
    x = np.array([[b"", b"text", b"\xff\0"]] if dtype == "O" else [[0, 1, 100]], dtype)
    options = {"parameters": {"key": "echo"}, "request_compression_algorithm": compression}
    result = client.infer("m", [triton_input("x", x, True)], **options)
    np.testing.assert_array_equal(result.as_numpy("output_0"), x, strict=True)


def test_triton_client_sees_errors(client):
    x = np.full((1, 1), 13.0)
    with pytest.raises(InferenceServerException, match="unlucky"):
        client.infer("m", [triton_input("x", x, True), triton_input("shift", x, True)])


def test_a_port_in_use_is_an_error(address):
    command = ["serve", f"{MODELS}:echo", "--port", address.split(":")[1]]
    done = subprocess.run(
        [sys.executable, "-m", "treadle.cli", *command], capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 1 and done.stderr.startswith(f"treadle: Cannot listen on {address}")


def test_clients_that_leave_are_cancelled_and_sigterm_drains_the_rest(tmp_path):
    path, cancelled = "/v2/models/gated/infer", 'treadle_requests_total{model="gated",outcome="can'

    def post(value):
        message = {"inputs": [tensor("x", [value], [1, 1])]}
        return httpx.post(f"http://{address}{path}", json=message, timeout=60, trust_env=False)

    def ready():
        return httpx.get(f"http://{address}/v2/health/ready", trust_env=False).is_success

    with (
        ThreadPoolExecutor() as pool,
        server(f"{MODELS}:gated", cwd=tmp_path) as (process, address),
    ):
        running = pool.submit(post, 1)
        eventually(lambda: metric(address, "treadle_running") == 1)
        with raw_post(address, path, 2), raw_post(address, path + "_stream", 3):
            eventually(lambda: metric(address, "treadle_waiting") == 2)
        eventually(lambda: metric(address, cancelled) == 2)
        large = pool.submit(post, 7)
        eventually(lambda: metric(address, "treadle_waiting") == 1)
        process.send_signal(signal.SIGTERM)
        eventually(lambda: not ready())
        assert post(4).status_code == 503
        (tmp_path / "open").touch()
        assert running.result().json()["outputs"][0]["data"] == [2]
        assert large.result().json()["outputs"][0]["data"] == [14] * 2_000_001
        assert process.wait(60) == 0


def test_a_client_that_stops_reading_is_dropped_and_cannot_hold_up_the_shutdown():
    failed = 'treadle_requests_total{model="chatty",outcome="failed"'
    with server(f"{MODELS}:chatty", "--drain-timeout", 0) as (process, address):
        with raw_post(address, "/v2/models/chatty/infer_stream", 1):
            eventually(lambda: metric(address, failed) == 1)
            process.terminate()
            assert process.wait(60) == 0
