"""Files that were edited, and given a new checksum, stay inside their arrays.

These run between guard pages, so an access that gets past the checks kills the process.
"""

import io
import json
import os
import random
import subprocess
import sys

import numpy as np
import pytest
from serving.helpers import places

import treadle as td
from treadle.graph.ir import PRIMITIVES
from treadle.library.linalg.primitives import Composite
from treadle.saving import container
from treadle.saving.operands import TRUSTED

EDITS = int(os.environ.get("TREADLE_FUZZ_CASES", "600")) // 60
X, PICKS = np.arange(12.0).reshape(4, 3), np.array([3, 0, -1])
F64 = {"dtype": "float64"}


@pytest.fixture(autouse=True)
def _guard_pages(monkeypatch):
    monkeypatch.setenv("TREADLE_GUARD_PAGES", os.environ.get("TREADLE_GUARD_PAGES", "end"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "edited.safetensors"


def size(*terms):
    return {"sum": list(terms)}


def node(op, inputs, out, **params):
    return {
        "op": op,
        "in": inputs,
        "out": out if isinstance(out, list) else [out],
        "params": params,
    }


def window(shape, starts, steps):
    return {"window": [shape, starts, steps]}


def scalar(bounds=(None, None)):
    return {"name": None, "dtype": "int64", "shape": [], "bounds": list(bounds)}


def loop(count, inputs, nodes, results, init=(), out=()):
    body = {"block": {"inputs": inputs, "nodes": nodes, "results": results}}
    options = {"reverse": False, "exits": False, "hints": {"hints": {}}}
    return node("loop", list(init), list(out), count=count, body=body, **options)


# The values are: 0 and 1, the lengths of `x` and `picks`; 2, `x`; 3, `picks`; 4, the int `k`.
N, M, K = ([1, number] for number in (0, 1, 4))


def forged(path, nodes, change=lambda graph: None):
    """A function of `(x, picks, k)` that returns the last output of these nodes."""
    td.save(path, lambda x, picks, k: -x, np.ones(2), np.zeros(3, int), 0)
    function, tensors, _ = container.parse(container.read(io.BytesIO(path.read_bytes()), ""), "")
    function["graph"] |= {"nodes": nodes, "results": nodes[-1]["out"][-1:]}
    change(function["graph"])
    container.write(path, function, tensors)
    return td.load(path)


def element(position, out):
    return node("view", [2], out, window=window([], [position], []))


def spread(value, length, out):
    return node("view", [value], out, window=window([length], [], [[]]))


STEPPED = node("view", [2], 5, window=window([5], [0], [[size(K)]]))
# Nodes, a `k` for which they are in range and the result then, and `k`s for which they are not.
GRAPHS = {
    "element": ([element(size(K), 5)], 7, 7, [8, -1, 2**62]),
    "slice": ([node("view", [2], 5, window=window([2], [size(K)], [[1]]))], 6, [6, 7], [7, -1]),
    "backwards": ([node("view", [2], 5, window=window([size(K)], [1], [[-1]]))], 2, [1, 0], [3]),
    "a span that wraps around": ([STEPPED], 1, range(5), [2, -1, 2**62, -(2**62)]),
    "a clamp that wraps around": (  # max(2 * k, 0) - 2 * k is never negative, if sizes are exact.
        [element(size([1, {"max0": size([2, 4], [1])}], [-2, 4]), 5)],
        -3,
        6,
        [-4, 2**62 + 5],
    ),
    "repeated no times": (
        [
            node("view", [2], 5, window=window([size(M, [-3])], [size(K)], [[0]])),
            node("reduce", [5], 6, how="add", axes=[0]),
        ],
        0,
        0,
        [8],
    ),
    "update": (
        [
            element(7, 5),
            node("update", [2, 5], 6, window=window([], [size(K)], []), how="set"),
        ],
        0,
        [7, *range(1, 8)],
        [8, -1],
    ),
    "gather": (
        [spread(4, size(M), 5), node("add", [3, 5], 6), node("gather", [2, 6], 7)],
        1,
        [4, 1, 0],
        [0, 5],
    ),
    "gather by an iota": (
        [node("iota", [], 5, length=size(K)), node("gather", [2, 5], 6)],
        2,
        [0, 1],
        [9, -1],
    ),
    "scatter": (
        [
            spread(4, size(M), 5),
            node("add", [3, 5], 6),
            node("cast", [3], 7, dtype=F64),
            node("scatter", [2, 7, 6], 8, how="add"),
        ],
        1,
        [-1, 1, 2, 3, 7, 5, 6, 7],
        [0, 5],
    ),
    "a negative piece": (
        [element(1, 5), spread(5, size(K), 6), node("concat", [2, 6], 7, axis=0)],
        1,
        [*range(8), 1],
        [-5],
    ),
    "a reshape to negative sizes": (
        [
            node("iota", [], 5, length=size([1, 4, 4])),
            node("reshape", [5], 6, shape=[size(K), size(K)]),
            node("reduce", [6], 7, how="add", axes=[0, 1]),
        ],
        2,
        6,
        [-2, 2**32],
    ),
    "a loop's index with false bounds": (
        [loop(size(K), [scalar([0, size(N, [-1])])], [element(size([1, 5]), 6)], [6], out=[7])],
        3,
        [0, 1, 2],
        [9, -1],
    ),
    "a carry with false bounds": (
        [
            loop(
                2,
                [scalar([0, 1]), scalar([0, size(N, [-1])])],
                [element(size([1, 6]), 7), node("size", [], 8, size=size([1, 6], [1]))],
                [8, 7],
                init=[4],
                out=[9, 10],
            )
        ],
        6,
        [6, 7],
        [7, -1],
    ),
}


@pytest.mark.parametrize(("nodes", "good", "want", "bad"), GRAPHS.values(), ids=GRAPHS)
def test_an_access_that_nothing_checks_gets_a_check(path, nodes, good, want, bad):
    loaded, x = forged(path, nodes), np.arange(8.0)
    np.testing.assert_array_equal(loaded(x, PICKS, good), want)
    for k in bad:
        with pytest.raises(td.FormatError, match="saved function"):
            loaded(x, PICKS, k)


def test_false_bounds_on_an_argument_are_ignored(path):
    def lie(graph):
        graph["inputs"][4]["bounds"] = [0, size(N, [-1])]

    with pytest.raises(td.FormatError, match="outside an array"):
        forged(path, [element(size(K), 5)], lie)(np.ones(8), PICKS, 8)


def test_an_empty_array_shows_nothing_of_earlier_calls(path):
    nodes = [
        node("empty", [], 5, shape=[size(N)], dtype=F64, tag=0),
        element(7, 6),
        node("update", [5, 6], 7, window=window([], [0], []), how="set"),
    ]
    assert forged(path, nodes)(np.ones(8), PICKS, 0).tolist() == [1] + [0] * 7


def matrix(rows, columns, out):
    return node("view", [2], out, window=window([rows, columns], [0], [[0], [0]]))


MALFORMED = {
    "lapack": [node("lapack", [4, 2, 4, 2, 4], 5, routine="dcopy", writes=[3])],
    "a longer right side": [
        matrix(40, 40, 5),
        matrix(90, 1, 6),
        node("solve", [5, 6], 7, checked=True),
    ],
    "not square": [matrix(90, 40, 5), node("cholesky", [5], 6)],
    "mixed dtypes": [
        matrix(40, 40, 5),
        node("cast", [5], 6, dtype={"dtype": "float32"}),
        node("solve_triangular", [6, 5], 7, lower=True, unit=False),
    ],
    "a wider bitcast": [
        node("cast", [2], 5, dtype={"dtype": "int8"}),
        node("bitcast", [5], 6, dtype=F64),
    ],
    "no such axis": [node("concat", [2, 2], 5, axis=1)],
    "a larger reshape": [node("reshape", [2], 5, shape=[size(N, [1])])],
    "unequal operands": [node("cast", [3], 5, dtype=F64), node("add", [2, 5], 6)],
    "too many elements": [matrix(2**32, 2**32, 5)],
    "a rule for another shape": [
        node(
            "custom_vjp",
            [2],
            7,
            **{
                name: {"block": {"inputs": [x], "nodes": [], "results": [number]}}
                for name, number in [("primal", 5), ("rule", 6)]
                for x in [scalar() | {"dtype": "float64", "shape": [1000]}]
            },
        )
    ],
    "a message that reads attributes": [
        node("lt", [4, 0], 5),
        node("check", [5, 4], 6, failure={"failure": ["ValueError", "{0:{0.data}}", False]}),
    ],
}


@pytest.mark.parametrize("nodes", MALFORMED.values(), ids=MALFORMED)
def test_operands_that_do_not_suit_their_primitive_are_refused(path, nodes):
    with pytest.raises(td.FormatError, match="damaged"):
        forged(path, nodes)


def test_the_rules_hold_when_python_drops_its_asserts(path):
    with pytest.raises(td.FormatError):
        forged(path, MALFORMED["a larger reshape"])
    command = [sys.executable, "-O", "-c", "import sys, treadle; treadle.load(sys.argv[1])", path]
    assert "FormatError" in subprocess.run(command, capture_output=True, text=True).stderr


def test_every_factorisation_says_what_its_operands_must_be():
    assert {name for name, op in PRIMITIVES.items() if isinstance(op, Composite)} <= set(TRUSTED)


def walk(x, picks):
    total = np.zeros(3)
    for i in range(len(picks)):
        total[i % 3] += x[picks[i], i] + x[i + 1, 2 - i]
    return total


def slices(x, picks):
    y = np.concatenate([x[1:], x[::-2], x[picks]])
    y[picks, 1] = x[1:, 0]
    return y.reshape(-1)[2:]


def grows(x, picks):
    found = x[0]
    for row in x:
        found = np.concatenate([found, row[row > 4]])
    return found[picks], np.linalg.solve(x[:3] + np.eye(3), x[1])


def slope(x, picks):
    return td.grad(lambda x: (walk(x, picks) ** 2).sum())(x)


def own_checks(loaded):
    failures = [n.params["failure"] for n in loaded._replay.graph.walk() if "failure" in n.params]
    return [x.message for x in failures if x.error is td.FormatError and "64 bits" not in x.message]


@pytest.mark.parametrize("f", [walk, slices])
def test_ordinary_indexing_is_proved_and_not_checked_twice(path, f):
    td.save(path, f, X, PICKS)
    loaded = td.load(path)
    assert own_checks(loaded) == []
    np.testing.assert_allclose(loaded(X, PICKS), f(X, PICKS))
    with pytest.raises(IndexError):
        loaded(X, PICKS + 1)


def test_a_remainder_is_in_range_even_if_its_operand_wraps_around(path):
    position = size([2**40, 4], [-8, {"floordiv": [size([2**40 + 1, 4]), 8]}], [1, 4])
    assert forged(path, [element(position, 5)])(np.arange(8.0), PICKS, 2**50 + 3) == 3


@pytest.mark.parametrize("f", [walk, slices, grows, slope])
def test_random_edits_to_the_numbers_in_a_graph(path, monkeypatch, f):
    td.save(path, f, X, PICKS)
    function, tensors, _ = container.parse(container.read(io.BytesIO(path.read_bytes()), ""), "")
    text, outcomes = json.dumps(function), set()
    chance = random.Random(f.__name__ + os.environ["TREADLE_GUARD_PAGES"])
    for _ in range(EDITS):
        edited = json.loads(text)
        numbers = [(owner, key) for owner, key in places(edited["graph"]) if key != "out"]
        wanted = chance.choice(["window", "window", "size", "count", "bounds", "in"])
        owner, key = chance.choice([x for x in numbers if x[1] == wanted] or numbers)
        inner = places(owner[key]) if isinstance(owner[key], dict | list) else ()
        owner, key = chance.choice(
            [(a, b) for a, b in inner if type(a[b]) is int] or [(owner, key)]
        )
        old = owner[key] if type(owner[key]) is int else 0
        owner[key] = chance.choice([old + 1, old - 1, old + 2, -old, 1000, -1000])
        monkeypatch.setattr(container, "parse", lambda *_, x=edited: (x, tensors, None))
        try:
            td.load(path)(X, PICKS + chance.choice([0, 0, 1, -4]))
        except (td.TreadleError, IndexError, ValueError, MemoryError) as error:
            outcomes.add(type(error))
    assert td.FormatError in outcomes
