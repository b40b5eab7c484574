"""The disk cache saves compiles, and no trouble with it costs more than a compile."""

import ctypes
import os
import sys

import numpy as np
import pytest
from helpers import equal, output_of, raises_at, run_script, start_script

import treadle as td
from treadle.backends import cache, executable, keeping
from treadle.backends.llvm import codegen
from treadle.graph import ops
from treadle.graph.ir import PRIMITIVES, Primitive, Value
from treadle.saving import functions, proved
from treadle.tracing.tracer import wrap


@pytest.fixture
def folder(tmp_path, monkeypatch):
    td.jit(lambda x: x)(1)  # The shared run-time code is loaded now, and so is not in the folder.
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def generated(monkeypatch):
    """One entry for each time that LLVM makes machine code."""
    calls, original = [], codegen.generate
    monkeypatch.setattr(codegen, "generate", lambda *given: calls.append(1) or original(*given))
    return calls


@pytest.fixture
def optimised(monkeypatch):
    """One entry for each time that a graph gets further than being traced."""
    calls, original = [], executable.optimize
    monkeypatch.setattr(executable, "optimize", lambda *given: calls.append(1) or original(*given))
    monkeypatch.setattr(keeping, "own_source", lambda: "0" * 64)
    return calls


def compile_afresh():
    compiled = td.jit(lambda x: x * 3 + 1)
    equal(compiled(np.arange(3.0)), [1, 4, 7])
    assert compiled.compile_count == 1


def let_anybody_write(path):
    if sys.platform != "win32":
        return path.chmod(0o666)
    security, rights = ctypes.WinDLL("advapi32"), ctypes.c_void_p()
    parse = security.ConvertStringSecurityDescriptorToSecurityDescriptorW
    assert parse("D:(A;;FA;;;WD)", 1, ctypes.byref(rights), None)
    assert security.SetFileSecurityW(str(path), 4, rights)


def test_a_second_compile_comes_from_disk(folder, generated):
    compile_afresh()
    compile_afresh()
    assert len(generated) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-100]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"main", b"mane")),
        let_anybody_write,
    ],
    ids=["empty", "cut short", "changed", "writable by others"],
)
def test_a_damaged_entry_is_replaced(folder, generated, damage):
    compile_afresh()
    for path in list(folder.iterdir()):
        damage(path)
    compile_afresh()
    compile_afresh()
    assert len(generated) == 2


def test_an_entry_under_another_name_is_not_used(folder):
    cache.keep("a", b"code")
    (folder / "a.code").rename(folder / "b.code")
    assert cache.fetch("b") is None


def test_a_folder_that_cannot_be_made_or_written(folder, generated, monkeypatch):
    folder.write_text("a file is in the way")
    compile_afresh()
    folder.unlink()
    compile_afresh()
    folder.chmod(0o500)
    try:
        compile_afresh()
        assert len(generated) == 2
        assert td.jit(lambda x: x - 17)(20) == 3
    finally:
        folder.chmod(0o700)


def test_a_write_that_fails_leaves_nothing_behind(folder):
    (folder / "a.code").mkdir(parents=True)
    cache.keep("a", b"code")
    assert [path.name for path in folder.iterdir()] == ["a.code"]


def test_the_least_recently_used_entries_go_first(folder):
    for age, key in enumerate("abc"):
        cache.keep(key, bytes(1000))
        os.utime(folder / f"{key}.code", (age, age))
    (folder / "notes.txt").write_bytes(bytes(5000))
    assert cache.fetch("a") == bytes(1000)
    cache.trim(2100)
    assert sorted(path.name for path in folder.iterdir()) == ["a.code", "c.code", "notes.txt"]


def test_the_folder_stays_near_its_limit_and_is_seldom_listed(folder, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 300_000)
    listed, entries = [], cache.entries
    monkeypatch.setattr(cache, "entries", lambda: listed.append(found := entries()) or found)
    for k in range(1000):
        cache.keep(str(k), bytes(1000))
    assert len(listed) < 150
    assert 290_000 < max(sum(status.st_size for _, status in each) for each in listed) < 400_000


SCRIPT = """
    import sys
    import settings
    from treadle.backends.llvm import codegen

    if "warm" in sys.argv:
        codegen.optimized = None

    @td.jit
    def function(xs, w):
        h, _ = td.scan(lambda h, x: (np.tanh(h @ w + x), None), xs[0], xs)
        return settings.helper(np.ones(10**6) + h.sum()) * settings.GAIN

    print(*set(function(np.zeros((5, 16)), np.eye(16)).tolist()))
"""


def test_processes_share_a_folder_and_nothing_in_it_is_stale(folder, tmp_path):
    settings = tmp_path / "settings.py"
    settings.write_text("GAIN = 1\ndef helper(x):\n    return x + 1\n")
    rivals = [start_script(tmp_path, SCRIPT, PYTHONHASHSEED=seed) for seed in (1, 2)]
    assert [output_of(process) for process in rivals] == [["2.0"]] * 2
    assert run_script(tmp_path, SCRIPT, "warm", TREADLE_NUM_THREADS=5) == ["2.0"]
    settings.write_text("GAIN = 3\ndef helper(x):\n    return x * 10\n")
    assert run_script(tmp_path, SCRIPT) == ["30.0"]


def test_code_from_several_threads_is_whole_when_read_back(folder, generated):
    def layers(x):
        for k in (3, 17, 40, 9):
            x = np.tanh(x @ np.full((x.shape[1], k), 0.1)).T[::-1].copy().T
        return x

    x, before = np.linspace(0, 1, 600).reshape(30, 20), td.get_num_threads()
    try:
        for threads in (4, 1):
            td.set_num_threads(threads)
            np.testing.assert_allclose(td.jit(layers, dynamic=True)(x), layers(x))
    finally:
        td.set_num_threads(before)
    assert len(generated) == 1


def test_a_warm_compile_only_traces_and_weights_are_not_stored(folder, optimised):
    w, x = np.sin(np.arange(300 * 200)).reshape(300, 200), np.ones((40, 300))

    def network(x):
        return np.tanh(x @ w) @ w.T[:, :150] + w[7:47, :150]

    for _ in range(2):
        np.testing.assert_allclose(td.jit(network, freeze=True)(x), network(x), atol=1e-10)
    assert len(optimised) == 1
    assert sum(path.stat().st_size for path in folder.iterdir()) < w.nbytes / 2
    w[299, 0] = 5
    np.testing.assert_allclose(td.jit(network, freeze=True)(x), network(x), atol=1e-10)


def test_a_kept_program_gets_its_own_lines_exceptions_and_callbacks(folder, optimised):
    one, other = (type("OwnError", (Exception,), {}) for _ in range(2))

    def first(x):
        if x[0] < 0:
            raise one("low")
        return td.callback(np.sort, x, x) * 2

    def second(x):
        if x[0] < 0:
            raise other("low")
        return td.callback(np.negative, x, x) * 2

    for function, error, line, wanted in (
        (first, one, "raise one", [2, 6]),
        (second, other, "raise other", [-6, -2]),
    ):
        compiled = td.jit(function)
        equal(compiled(np.array([3.0, 1])), wanted)
        with raises_at(error, line):
            compiled(-np.ones(2))
    assert len(optimised) == 1


def test_options_rules_and_treadles_own_code_are_in_the_key(folder, optimised, monkeypatch):
    def function(x):
        return np.tanh(x) * 2

    x = np.ones((3, 3))
    td.jit(function)(x)
    td.jit(function, fast_math=True)(x)
    monkeypatch.setattr(keeping, "own_source", lambda: "1" * 64)
    td.jit(function)(x)
    assert len(optimised) == 3
    for factor in (1, 5):
        with td.rewrite(lambda x: np.tanh(x))(lambda x, factor=factor: x * factor):
            equal(td.jit(function)(x), x * 2 * factor)
    equal(td.jit(function)(x * 0 + 50), x * 2)


def test_a_warm_file_is_only_read_and_an_altered_one_is_still_refused(
    folder, optimised, tmp_path, monkeypatch
):
    monkeypatch.setattr(proved, "own_source", lambda: "unchanged")
    w, x, path = np.sin(np.arange(800 * 700)).reshape(800, 700), np.ones((9, 800)), tmp_path / "f"

    def network(x):
        return np.cumsum(np.tanh(x @ w), 0)[np.argsort(x[:, 0], kind="stable")]

    td.save(path, network, x)
    np.testing.assert_allclose(td.load(path)(x), network(x), atol=1e-9)
    monkeypatch.setattr(functions, "confined", None)
    np.testing.assert_allclose(td.load(path)(x), network(x), atol=1e-9)
    assert len(optimised) == 1
    data = bytearray(path.read_bytes())
    data[-5000] ^= 1
    path.write_bytes(data)
    with pytest.raises(td.FormatError, match="checksum"):
        td.load(path)


def test_a_primitive_from_elsewhere_is_never_taken_on_trust(folder, optimised):
    for definition, wanted in ((ops.floor, 2), (ops.ceil, 3)):
        op = Primitive("rounding", lambda x: Value(x.dtype), expand=lambda x, f=definition: f(x))
        try:
            assert td.jit(_applying(op))(np.float64(2.5)) == wanted
        finally:
            del PRIMITIVES["rounding"]


def _applying(op):
    return lambda x: wrap(ops.emit(op, x.value)[0])


@pytest.mark.parametrize("times", [(10**9 + 1, 10**9 + 2), (10**9, 10**9)])
def test_an_edit_to_treadles_source_is_seen_whatever_the_file_times(times, tmp_path, monkeypatch):
    monkeypatch.setattr(keeping, "_ROOT", str(tmp_path))
    (file := tmp_path / "inner" / "module.py").parent.mkdir()
    digests = set()
    for text, time in zip(["x = 1", "x = 2"], times):
        file.write_text(text)
        os.utime(file, ns=(time, time))
        digests |= {keeping.own_source.__wrapped__() for _ in range(2)}
    assert len(digests - {None}) == 2
