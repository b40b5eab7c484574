"""Requests of different lengths in one batch."""

from typing import NamedTuple

import numpy as np
import pytest
from serving.helpers import infer, outputs, tensor
from starlette.testclient import TestClient

import treadle as td
from treadle.serving import Serving, http

SAME = {"x": "batch time", "return": "batch time"}


def together(model, calls, **options):
    """The futures of calls that all wait for the service to close, and how many batches ran."""
    with Serving(model, batch_timeout=600, **{"pad_axis": "time"} | options) as serving:
        futures = [serving.submit(*x) if type(x) is tuple else serving.submit(**x) for x in calls]
    return futures, serving.stats()["batches"]


@pytest.mark.parametrize("pad", [False, True])
def test_four_widths_make_one_batch(pad):
    xs = [np.arange(rows * n).reshape(rows, n) for rows, n in [(1, 3), (2, 7), (1, 0), (3, 5)]]
    model = td.jit(lambda x: x.cumsum(axis=1))
    futures, batches = together(model, [(x,) for x in xs], shapes=SAME, pad=pad)
    assert batches == 1
    for x, future in zip(xs, futures):
        np.testing.assert_array_equal(future.result(), x.cumsum(axis=1), strict=True)


class Attention(NamedTuple):
    weights: np.ndarray
    best: np.ndarray


def test_several_arguments_fills_axes_and_results():
    def model(query, memory, scale=1):
        scores = scale * query @ memory["keys"].mT + memory["bias"][:, None]
        weights = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
        return Attention(weights, memory["bias"].max(-1))

    shapes = {"query": "batch n d", "memory": "batch m d", "memory.bias": "... m"}
    shapes |= {"return.weights": "batch n m", "return.best": "batch"}
    normal = np.random.default_rng(0).normal
    calls = [
        {
            "query": normal(size=(2, n, 4)),
            "memory": {"keys": normal(size=(2, m, 4)), "bias": normal(size=(2, m)) - 9},
            "scale": 0.5,
        }
        for n, m in [(1, 5), (4, 2), (3, 3)]
    ]
    options = {"pad_axis": ["n", "m"], "pad_value": {"memory.bias": -np.inf}, "shapes": shapes}
    futures, batches = together(model, calls, **options)
    assert batches == 1
    for call, future in zip(calls, futures):
        for got, wanted in zip(future.result(), model(**call)):
            np.testing.assert_allclose(got, wanted, strict=True)


def test_other_axes_must_still_agree_and_large_requests_are_still_split():
    xs = [np.ones((5, 2, 3)), np.ones((1, 4, 3)), np.ones((1, 4, 6))]
    shapes = {"x": "batch time ...", "return": "batch time ..."}
    futures, batches = together(lambda x: -x, [(x,) for x in xs], shapes=shapes, batch_size=8)
    assert ([future.result().shape for future in futures], batches) == ([x.shape for x in xs], 2)
    futures, _ = together(lambda x: -x, [(x,) for x in xs], shapes=shapes, batch_size=2)
    assert [future.result().shape for future in futures] == [x.shape for x in xs]


def test_one_very_long_request_is_not_multiplied():
    sizes = []

    def model(x):
        sizes.append(x.size)
        return x

    calls = [(np.ones((1, n)),) for n in [5] * 10 + [100_000] + [5] * 20]
    futures, _ = together(model, calls, shapes=SAME)
    assert [future.result().size for future in futures] == [x.size for (x,) in calls]
    assert max(sizes) <= 400_000


def test_a_poisoned_request_fails_alone_and_hooks_are_trimmed():
    def model(x):
        assert (td.hook("seen", x) >= 0).all()
        return x.sum(axis=1)

    shapes = {"x": "batch time", "seen": "batch time", "return": "batch"}
    with Serving(model, batch_timeout=600, hooks=["seen"], pad_axis="time", shapes=shapes) as s:
        short, long, poisoned = s.stream([[1]]), s.stream([[1, 2, 3]]), s.submit([[-1, 1]])
    assert [event.value.tolist() for event in short] == [[[1]], [1]]
    assert [event.value.tolist() for event in long] == [[[1, 2, 3]], [6]]
    assert isinstance(poisoned.exception(), AssertionError)


def test_tensors():
    import torch

    xs = [torch.ones(1, 2), torch.ones(2, 4)]
    futures, batches = together(lambda x: x.cumsum(1), [(x,) for x in xs], shapes=SAME)
    assert batches == 1 and all(f.result().equal(x.cumsum(1)) for f, x in zip(futures, xs))


def test_over_http():
    with TestClient(http.app(lambda x: x + 1, pad_axis="time", shapes=SAME)) as client:
        for _ in range(2):
            assert outputs(infer(client, tensor("x", [1, 2], [1, 2]))) == {"output_0": [2, 3]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"x": "batch time"}}, "needs an entry for 'return'"),
        ({"shapes": SAME, "hooks": ["h"]}, "needs an entry for 'h'"),
        ({"shapes": SAME, "pad_axis": ()}, "needs pad_axis"),
        ({"shapes": SAME, "pad_axis": "tmie"}, "no argument in shapes has that axis"),
        ({"shapes": SAME | {"y": "batch time"}}, "no parameter 'y'"),
        ({"shapes": SAME | {"x": "time batch"}}, "with the rows first"),
        ({"shapes": SAME, "pad_value": {"y": 1}}, "not in shapes"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        Serving(lambda x: x, **{"pad_axis": "time"} | options)


@pytest.mark.parametrize(
    ("model", "x", "message"),
    [
        (lambda x: x, np.ones(3), "x has 1 axes"),
        (lambda x: x, (np.ones((1, 2)), np.ones((1, 3))), "time is 3 in x.1, but 2"),
        (lambda x: {"y": x[:, 1:]}, np.ones((1, 3)), "3 in the arguments, but 2 in return.y"),
        (lambda x: {"y": x, "z": x}, np.ones((1, 3)), "needs an entry for return.z"),
    ],
)
def test_shapes_that_do_not_fit(model, x, message):
    shapes = {"x": "batch time", "return.y": "batch time"}
    with Serving(model, pad_axis="time", shapes=shapes) as serving:
        with pytest.raises(td.ShapeError, match=message):
            serving.run(x)
