import collections
import copy
import dataclasses
import enum
import functools
import io
import json
import operator
import os
import pickle
import random
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from serving.helpers import places

import treadle as td
from treadle.saving import container

FIXTURE = Path(__file__).with_name("version_1.safetensors")
CASES = int(os.environ.get("TREADLE_FUZZ_CASES", "600"))
W = np.arange(12, dtype=np.float32).reshape(4, 3) / 8 - 0.5
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class State:
    h: np.ndarray
    steps: int


def sample(xs, picks, rate=0.5):
    """The function in the fixture. It uses most of what the format can hold."""

    def step(h, x):
        h = td.cond(x.sum() > 0, lambda: np.tanh(rate * h + x @ W), lambda: -h)
        return h, td.hook("state", {"h": h})["h"].max()

    td.check(xs < 100, "the input is too large")
    h, peaks = td.scan(step, np.zeros(3, np.float32), xs)
    doubled = td.while_loop(lambda n: n < xs.shape[0], lambda n: 2 * n, 1)
    joined = np.concatenate([peaks[1::2], peaks[picks]])
    joined[:1] = -0.0
    return {"h": h, "range": Pair(peaks[peaks > 0], joined), "size": doubled}


def sample_in_numpy(xs, picks, rate=0.5):
    h, peaks = np.zeros(3, np.float32), []
    for x in xs:
        h = np.tanh(rate * h + x @ W) if x.sum() > 0 else -h
        peaks.append(h.max())
    peaks = np.array(peaks)
    joined = np.concatenate([peaks[1::2], peaks[picks]])
    joined[:1] = -0.0
    return h, peaks[peaks > 0], joined, 1 << (len(xs) - 1).bit_length()


def rows(count, width=4):
    return np.random.default_rng(count).normal(size=(count, width)).astype(np.float32)


def check_sample(loaded):
    for args in [(rows(9), np.array([0, -1, 3])), (rows(1), np.array([0]), 2)]:
        got = loaded(*args)
        for have, want in zip([got["h"], *got["range"], got["size"]], sample_in_numpy(*args)):
            np.testing.assert_allclose(have, want, atol=1e-5, strict=True)
    seen = []
    with td.hooks({"state": seen.append}):
        last = loaded(rows(3), picks=np.array([1]))["h"]
    assert len(seen) == 3 and (seen[-1]["h"] == last).all()
    with pytest.raises(td.CheckError, match=r"too large\n  at <test_saving.py>:\d+$"):
        loaded(rows(2) + 200, np.array([0]))
    with pytest.raises(IndexError, match="index 2 is out of bounds"):
        loaded(rows(2), np.array([2]))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def reloaded(path):
    def save_and_load(f, *args, **kwargs):
        td.save(path, f, *args, **kwargs)
        return td.load(path)

    return save_and_load


def test_a_saved_function_takes_other_sizes_and_keeps_its_effects(reloaded):
    check_sample(reloaded(td.jit(sample), rows(5), np.array([0, 1])))


def test_a_file_of_version_1_still_opens():
    """The fixture is `sample`, saved by the first release. It must never be written again."""
    check_sample(td.load(FIXTURE))


def test_one_compile_serves_every_size(reloaded):
    loaded = reloaded(lambda x: np.maximum(x @ W, 0), rows(1))
    for count in (7, 0, 1, 33):
        np.testing.assert_allclose(loaded(rows(count)), np.maximum(rows(count) @ W, 0), atol=1e-5)
    assert loaded.compile_count == 1


@pytest.mark.parametrize("dtype", [bool, "u1", "i8", "f2", ml_dtypes.bfloat16, "c8", "c16"])
def test_weights_keep_their_bits(path, dtype):
    weight = (np.arange(300).reshape(5, 6, 10) % 7).astype(dtype).transpose(2, 0, 1)[::-2]
    weight = weight * 1j if weight.dtype.kind == "c" else weight
    td.save(path, lambda: (td.asarray(weight), td.asarray(weight[0, 0, 1])))
    whole, element = td.load(path, backend="reference")()
    np.testing.assert_array_equal(whole, weight, strict=True)
    assert element == weight[0, 0, 1]


def test_weights_are_stored_once(path, reloaded):
    table = rows(300, 100)
    loaded = reloaded(lambda x: x @ table @ table.T, rows(2, 300))
    assert path.stat().st_size < 1.1 * table.nbytes
    stored = max(safetensors.numpy.load_file(path).values(), key=np.size)
    np.testing.assert_array_equal(stored, table)
    used = max((x.data for x in loaded._replay.graph.captures()), key=np.size)
    assert any(np.shares_memory(used, piece) for piece in loaded._file.arrays())
    td.save(path, lambda x: x, 1.0)  # the old weights stay good under a new file
    x = rows(3, 300)
    np.testing.assert_allclose(loaded(x), x @ table @ table.T, atol=1e-2)


@pytest.mark.parametrize("change", ["copy", "truncate", "remove"])
def test_a_loaded_function_and_its_pickle_need_the_file_no_more(path, change):
    old, new = np.random.default_rng(0).normal(size=(2, 1000, 256))
    ids, other = np.array([900, 3]), path.with_name("other")
    td.save(path, lambda i: old[i], ids)
    td.save(other, lambda i: new[i], ids)
    warm, cold = td.load(path), td.load(path)
    warm(ids)
    pickled = pickle.dumps(warm)
    {
        "copy": lambda: shutil.copyfile(other, path),
        "truncate": lambda: path.write_bytes(b""),
        "remove": path.unlink,
    }[change]()
    for loaded in (warm, cold, pickle.loads(pickled)):
        np.testing.assert_array_equal(loaded(ids), old[ids])


class Config:
    def __init__(self, k):
        self.k, self.itself = k, self

    def scale(self, x):
        return self.k * x


class Slotted:
    __slots__ = ("k",)

    def __init__(self, k):
        self.k = k

    def __repr__(self):
        return "Slotted()"


class Forgetful(Config):
    def __getstate__(self):
        return {}


def local_class(k):
    class Local:
        factor = property(lambda self: k)

    return Local


Mode = enum.Enum("Mode", "A B")
STATIC_VALUES = {
    "attribute": Config,
    "slot": Slotted,
    "state that pickle would miss": Forgetful,
    "array": lambda k: Config(np.eye(100) + (np.arange(10_000) == 5000 + k).reshape(100, 100)),
    "nested": lambda k: Config({"a": [Slotted({"x", "y", k})]}),
    "zero": lambda k: Config([0.0, -0.0][k]),
    "type of number": lambda k: Config([1, 1.0][k]),
    "closure": lambda k: lambda x: k * x,
    "lambda": lambda k: [lambda x: x + 1, lambda x: x - 1][k],
    "default": lambda k: lambda x, k=k: x,
    "partial": lambda k: functools.partial(np.sum, axis=k),
    "method": lambda k: Config(k).scale,
    "compiled": lambda k: td.jit(lambda x: k * x),
    "namesake": lambda k: [np.sum, sum][k],
    "ufunc": lambda k: [np.sin, np.cos][k],
    "class": lambda k: local_class(k)(),
    "enum": lambda k: list(Mode)[k],
    "dtype": lambda k: np.dtype("<>"[k] + "f4"),
    "scalar type": lambda k: [np.float32, np.float64][k],
    "pattern": lambda k: re.compile("a" * 300 + str(k)),
    "slice": slice,
    "nothing": lambda k: [None, ()][k],
    "large int": lambda k: 2**70 + k,
}


@pytest.mark.parametrize("make", STATIC_VALUES.values(), ids=STATIC_VALUES)
def test_a_static_argument_must_be_the_same_value(path, make):
    td.save(path, lambda x, static: x + 1, 1.0, make(0))
    loaded = td.load(path, backend="reference")
    assert loaded(1.0, make(0)) == loaded(1.0, static=make(0)) == loaded(1.0) == 2
    with pytest.raises(td.TraceError, match=r"saved for static\b(.|\n)*test_saving.py"):
        loaded(1.0, make(1))


def test_an_object_that_changes_between_calls_is_refused(reloaded):
    config = Config(np.array([2.0]))
    loaded = reloaded(lambda x, given: given["config"].scale(x), 1.0, {"config": config})
    assert loaded(3.0, {"config": config}) == 6
    config.k[0] = 5
    with pytest.raises(td.TraceError, match="cannot be shown to be the same"):
        loaded(3.0, {"config": config})


def test_an_object_that_cannot_be_read_can_only_be_left_out(reloaded):
    config = Config(2.0)
    config.lock = threading.Lock()
    loaded = reloaded(lambda x, config: config.scale(x), 1.0, config)
    assert loaded(3.0) == 6
    with pytest.raises(td.TraceError, match="Leave it out"):
        loaded(3.0, config)


def test_a_static_object_is_known_in_another_process(path):
    script = """
import sys, numpy as np, treadle as td
class Config:
    def __init__(self):
        self.k, self.names, self.act = np.ones(1), set("abcdef"), lambda x: 2 * x
if sys.argv[2] == "1":
    td.save(sys.argv[1], lambda x, config: config.act(x), 1.0, Config())
else:
    assert td.load(sys.argv[1], backend="reference")(3.0, Config()) == 6
"""
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "-c", script, path, seed], check=True, env=environment)


def test_a_file_without_digests_takes_only_what_a_name_settles(path):
    statics = ["clip", True, np.tanh, np.float32, Config(2)]
    td.save(path, lambda x, statics: x + 1, 1.0, statics)
    function, tensors, _ = container.parse(container.read(io.BytesIO(path.read_bytes()), ""), "")
    for leaf in function["leaves"]:
        leaf.pop("digest", None)
    container.write(path, function, tensors)
    loaded = td.load(path, backend="reference")
    assert loaded(1.0) == 2
    with pytest.raises(td.TraceError, match=r"statics\[4\]=a Config, not one that cannot"):
        loaded(1.0, statics)


def test_an_order_that_decided_what_a_write_reaches_is_kept(reloaded):
    def clear_first(x):
        x.reshape(-1)[0] = 0

    loaded, x = reloaded(clear_first, np.ones((2, 3))), np.ones((2, 2))
    loaded(x)
    assert x.tolist() == [[0, 1], [1, 1]]
    loaded.explain(**loaded._example())  # as a server's warm-up does
    with pytest.raises(td.TraceError, match="laid out as its example was"):
        loaded(np.ones((2, 3), order="F"))  # NumPy's reshape would copy this one


def test_pytrees_and_parameters_of_every_kind(reloaded):
    def f(state, mode, *extra, bounds=(0.0, 1.0), mask=None, **named):
        h = state.h + extra[0] + named["shift"]["a"] * named["shift"]["b"]
        return State(np.clip(h, *bounds) if mode == "clip" else h, state.steps + 1), [None, "ok"]

    x = np.array([-1.0, 0.25, 3.0])
    loaded = reloaded(f, State(x, 0), "clip", x, shift={"a": x, "b": 1.0})
    state, rest = loaded(State(x, 4), "clip", x, shift={"b": 0, "a": x})
    assert (state.h.tolist(), state.steps, rest) == ([0, 0.5, 1], 5, [None, "ok"])
    again, _ = loaded(state, "clip", x, bounds=(0.0, 3.5), shift={"a": x, "b": 0.0})
    assert again.h.tolist() == [0, 0.75, 3.5]
    with pytest.raises(td.TraceError, match="saved for mode='clip', not 'wrap'"):
        loaded(state, "wrap", x, shift={"a": x, "b": 0.0})
    with pytest.raises(td.TraceError, match="saved for shift holding"):
        loaded(state, "clip", x, shift={"a": x})


def test_a_write_reaches_the_callers_array(reloaded):
    def accumulate(total, x):
        total += x

    total = np.ones(3)
    assert reloaded(accumulate, np.zeros(2), np.zeros(2))(total, np.arange(3.0)) is None
    assert total.tolist() == [1, 2, 3]


def test_arguments_that_the_trace_did_not_cover_are_refused(reloaded):
    loaded = reloaded(lambda x, axis: (x @ W).sum(axis), rows(2), 1)
    for args, error, message in [
        ((rows(2).astype(float), 1), td.TraceError, "x of dtype float32, not float64"),
        ((rows(2), 1.0), td.TraceError, "axis of dtype int64"),
        ((rows(2)[0], 1), td.ShapeError, "x with 2 axes"),
        ((rows(2, 5), 1), td.ShapeError, r"x of shape \(x.0, 4\)"),
        ((rows(2), 0), td.ShapeError, "axis == 1"),
    ]:
        with pytest.raises(error, match=message) as caught:
            loaded(*args)
        assert "test_saving.py" in str(caught.value)


def test_guards_and_declared_shapes_are_kept(reloaded):
    loaded = reloaded(lambda x: [x, -x][operator.truth(x.shape[0] > 2)], rows(3))
    np.testing.assert_array_equal(loaded(rows(8)), -rows(8))
    with pytest.raises(td.ShapeError, match=r"x.0 - 3 >= 0"):
        loaded(rows(2))
    loaded = reloaded(td.jit(lambda x, y: x, shapes={"x": "n 4", "y": "n 4"}), rows(2), rows(2))
    with pytest.raises(td.ShapeError, match=r"y of shape \(n, 4\)"):
        loaded(rows(3), rows(2))


def test_a_loaded_function_nests_pickles_and_saves_again(path, reloaded):
    loaded, x = reloaded(lambda x: x @ W, rows(2)), rows(6)
    outer = td.jit(lambda x: loaded(x[x[:, 0] > 0]).sum())
    np.testing.assert_allclose(outer(x), (x[x[:, 0] > 0] @ W).sum(), atol=1e-5)
    for other in (pickle.loads(pickle.dumps(loaded)), reloaded(loaded, x)):
        np.testing.assert_allclose(other(x), x @ W, atol=1e-5)


def test_composites_load_in_a_new_process_without_torch(path):
    def f(a):
        noise = td.random.uniform(td.random.key(0), (2,))
        return np.sort(np.linalg.solve(a, a[::-1, 0])) + abs(np.fft.fft(a[0])) + noise

    a = [[3.0, 1.0], [1.0, 2.0]]
    td.save(path, td.jit(f, shapes={"a": "2 2"}), np.eye(2))
    script = f"""
import sys, numpy, treadle
print(treadle.load(sys.argv[1], backend="reference")(numpy.array({a})).tolist())
assert "torch" not in sys.modules
"""
    printed = subprocess.check_output([sys.executable, "-c", script, path])
    np.testing.assert_allclose(json.loads(printed), f(np.array(a)))


def test_an_associative_scan_is_saved(reloaded):
    loaded = reloaded(lambda x: td.associative_scan(np.add, x), np.ones(9))
    assert loaded(np.ones(3)).tolist() == [1, 2, 3]


def test_gradients_are_saved_and_can_be_taken(reloaded):
    x = np.array([1.0, 2.0, 3.0])
    gradient = reloaded(td.grad(lambda x: (x**3).sum()), np.ones(2))
    np.testing.assert_allclose(gradient(x), 3 * x**2)
    loaded = reloaded(lambda x: (x * td.stop_gradient(x)).sum(), np.ones(2))
    np.testing.assert_allclose(td.grad(loaded)(x), x)


class TooHigh(ArithmeticError):
    def __init__(self, limit):
        super().__init__(f"past {{{limit}}}")


def test_pythons_own_statements_and_errors_are_kept(reloaded):
    def total(xs):
        found = 0.0
        for x in xs:
            if x < 0:
                raise ValueError(f"{x:.1f} is negative")
            if x > 9:
                raise TooHigh(9)
            found += x
        return found

    loaded = reloaded(total, np.ones(2))
    assert loaded(np.arange(5.0)) == 10
    with pytest.raises(ValueError, match=r"^-2.0 is negative"):
        loaded(np.array([1.0, -2.0]))
    with pytest.raises(ArithmeticError, match=r"^TooHigh: past \{9\}"):
        loaded(np.array([10.0]))


def test_python_at_run_time_cannot_be_saved_and_the_old_file_stays(path):
    td.save(path, lambda x: -x, rows(1))
    before = path.read_bytes()
    with pytest.raises(td.UnsupportedError, match=r"holds no Python(.|\n)*td.callback\(np"):
        td.save(path, lambda x: td.callback(np.sort, x, x), rows(1))
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_result_whose_structure_depends_on_data_is_refused(path):
    def positive(xs):
        return [x for x in xs if x > 0]

    with pytest.raises(td.UnsupportedError, match=r"np.array\(items\)"):
        td.save(path, positive, np.ones(2))


def test_a_newer_file_says_so(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", container.VERSION + 1)
        td.save(path, lambda x: -x, rows(1))
    with pytest.raises(td.FormatError, match="newer release"):
        td.load(path)


def test_other_files_are_told_apart(path):
    with pytest.raises(FileNotFoundError):
        td.load(path)
    safetensors.numpy.save_file({"w": W}, path)
    with pytest.raises(td.FormatError, match="holds tensors, but no function"):
        td.load(path)
    path.write_bytes(pickle.dumps(W))
    with pytest.raises(td.FormatError, match="not a file that"):
        td.load(path)


def test_any_change_to_the_bytes_is_noticed(path):
    good, chance = FIXTURE.read_bytes(), random.Random(0)
    for case in range(CASES):
        data, at = bytearray(good), case if case < 200 else chance.randrange(len(good))
        if case % 3 == 0:
            del data[at : chance.choice([at + 1, None])]
        elif case % 3 == 1:
            data[at] ^= 1 << chance.randrange(8)
        else:
            data.insert(chance.choice([at, len(data)]), chance.choice(b" 0\0"))
        path.write_bytes(data)
        with pytest.raises(td.FormatError):
            td.load(path)


def test_a_malformed_graph_under_a_good_checksum_loads_or_is_refused(monkeypatch):
    function, tensors, _ = container.parse(container.read(io.BytesIO(FIXTURE.read_bytes()), ""), "")
    text, refused = json.dumps(function), 0
    odd = [None, True, -1, 0, 1, 2, 2**70, 0.5, "", "x", "c0", "add", "a; b", [], [0], {}]
    for seed in range(CASES // 2):
        chance, damaged = random.Random(seed), json.loads(text)
        everywhere = list(places(damaged))
        (owner, key), (donor, other) = chance.sample(everywhere, 2)
        if seed % 3:
            owner[key] = copy.deepcopy(donor[other] if seed % 3 == 1 else chance.choice(odd))
        else:
            del owner[key]
        monkeypatch.setattr(
            container, "parse", lambda *_, damaged=damaged: (damaged, tensors, None)
        )
        try:
            loaded = td.load(FIXTURE, backend="reference")
        except td.FormatError:
            refused += 1
            continue
        try:  # It compiles, but is not run: its loops may never end.
            loaded._program_for(**loaded._example())
        except td.TreadleError:
            refused += 1
    assert 0.5 < refused / (CASES // 2) < 1


def test_load_refuses_an_unknown_backend(tmp_path):
    td.save(path := tmp_path / "double", lambda x: 2 * x, 1.0)
    with pytest.raises(ValueError, match="backend must be"):
        td.load(path, backend="gpu")


@pytest.mark.parametrize("lengths", [(10, 70_000), (70_000, 10)])
def test_a_hash_that_wraps_around_does_not_limit_the_sizes(tmp_path, lengths):
    def weighted(x):
        total = 0.0
        for i in range(len(x)):
            total += x[i] * (i * i * 2654435761 % 1024)
        return total

    example, other = map(np.ones, lengths)
    td.save(tmp_path / "f.td", weighted, example)
    assert td.load(tmp_path / "f.td")(other) == weighted(other)
