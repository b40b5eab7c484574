"""The model of the serving benchmark, and its servers: `SERVER=mosec serving_mlp.py PORT`.

The peers get the shortest JSON that can carry a row, batches of 32 and a wait of 1 ms.
"""

import os
import sys

import numpy as np

rng = np.random.default_rng(0)
W1, B1, W2, B2 = (
    rng.normal(0, 0.1, shape).astype(np.float32) for shape in [(64, 256), 256, (256, 64), 64]
)


def mlp(x):
    return np.maximum(x @ W1 + B1, 0) @ W2 + B2


def serve_treadle(port):
    import treadle as td
    from treadle.serving import http

    example = np.zeros((1, 64), np.float32)
    http.serve(td.jit(mlp), name="mlp", port=port, batch_size=32, example=example)


def serve_mosec(port):
    sys.argv[1:] = ["--address", "127.0.0.1", "--port", str(port), "--log-level", "error"]
    server = mosec.Server()
    server.append_worker(MosecWorker, max_batch_size=32, max_wait_time=1)
    server.run()


def serve_litserve(port):
    api = LitServeApi(max_batch_size=32, batch_timeout=0.001)
    server = litserve.LitServer(api, accelerator="cpu")
    server.run(host="127.0.0.1", port=port, log_level="error", generate_client_file=False)


# The peers' worker processes import this file to find these classes.
if os.environ.get("SERVER") == "mosec":
    import mosec

    class MosecWorker(mosec.Worker):
        def forward(self, requests):
            x = np.array([request["x"] for request in requests], np.float32)
            return [{"y": row} for row in mlp(x).tolist()]


if os.environ.get("SERVER") == "litserve":
    import litserve

    class LitServeApi(litserve.LitAPI):
        def decode_request(self, request):
            return np.array(request["x"], np.float32)

        def predict(self, x):
            return mlp(np.asarray(x))

        def encode_response(self, y):
            return {"y": y.tolist()}


if __name__ == "__main__":
    servers = {"treadle": serve_treadle, "mosec": serve_mosec, "litserve": serve_litserve}
    servers[os.environ["SERVER"]](int(sys.argv[1]))
