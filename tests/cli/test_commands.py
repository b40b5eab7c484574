import importlib
import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import treadle as td
from treadle.cli.commands import main

MODEL = """
import numpy as np

def affine(x, shift, scale=2):
    return {"y": x * scale + shift, "total": x.sum()}

def third(x):
    return x[2]

LIMIT = 3
"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture
def treadle(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder with a model and inputs. Gives its status and its text."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "layers", raising=False)
    (tmp_path / "layers.py").write_text(MODEL)
    np.save("x.npy", X)
    td.save("double.safetensors", lambda rows: td.hook("seen", rows) * 2, X)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["treadle", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        return stop.value.code, printed.out + printed.err

    return run


@pytest.mark.parametrize(
    "line",
    [
        "layers.py:affine x.npy -1",
        "SHOUTED.PY:affine x.npy -1",
        "layers:affine shift=-1 x.npy",
        "layers:affine named.npz",
        "layers:affine unnamed.npz",
        "layers:affine x=other.safetensors [-1,-1,-1] 2",
    ],
)
def test_run_takes_inputs_by_position_and_by_name(treadle, line):
    Path("SHOUTED.PY").write_text(MODEL)
    np.savez("named.npz", shift=-1, x=X)
    np.savez("unnamed.npz", X, -1)
    safetensors.numpy.save_file({"whatever": X}, "other.safetensors")
    assert treadle(f"run {line} -o out.npz")[0] == 0
    with np.load("out.npz") as out:
        assert out["y"].tolist() == (X * 2 - 1).tolist() and out["total"] == 15


def test_run_prints_or_writes_the_results_of_a_saved_file(treadle):
    assert treadle("run double.safetensors x.npy") == (
        0,
        "output_0: float32[2, 3]\n[[ 0.,  2.,  4.],\n [ 6.,  8., 10.]]\n",
    )
    treadle("run double.safetensors x.npy -o y.npy")
    treadle("run double.safetensors rows=y.npy -o z.safetensors")
    np.testing.assert_array_equal(safetensors.numpy.load_file("z.safetensors")["output_0"], X * 4)


def test_export_writes_an_object_and_a_header(treadle):
    assert treadle("export double.safetensors -o twice --name doubled --cpu x86-64") == (0, "")
    assert "int doubled(" in Path("twice.h").read_text()
    assert b"doubled_set_threads" in Path("twice.o").read_bytes()
    assert treadle("export layers:affine x.npy -1 -o affine")[0] == 0
    assert "float *result_y" in Path("affine.h").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run missing.safetensors", "There is no file missing.safetensors"),
        ("run layers.py", "as in layers.py:model"),
        ("run layers.py:nothing", "has no attribute 'nothing'"),
        ("run no_such_module:f", "No module named 'no_such_module'"),
        ("run layers:LIMIT", "not a function"),
        ("run x.npy", "not a file that td.save wrote"),
        ("run layers:affine x.npy", "'shift' is missing"),
        ("run layers:affine x.npy 1 2 3", "4 unnamed inputs"),
        ("run layers:affine x.npy shfit=1", "no input 'shfit'"),
        ("run layers:affine x.npy 1 --outptu", "no option --outptu"),
        ("run layers:affine x.csv", "'x.csv' is neither"),
        ("run layers:affine y.npy", "There is no file y.npy"),
        ("run layers:affine objects.npy", "Cannot read objects.npy"),
        ("run layers:affine x.npy 1 -o out.npy", "Use .npz"),
        ("run layers:affine x.npy 1 -o out.txt", "must end in"),
        ("run layers:third x.npy", "layers.py:8: return x[2]"),
        ("run double.safetensors [[1.0]]", "dtype float32, not float64"),
        ("export double.safetensors -o f --cpu z80", "cpu must be one of"),
        ("export double.safetensors -o nowhere/f", "No such file or directory: 'nowhere"),
        ("serve layers:LIMIT", "must be a callable"),
        ("info layers.py", "not a file that td.save wrote"),
    ],
)
def test_errors_take_one_line(treadle, line, message):
    if line.startswith("serve"):
        importlib.import_module(
            "treadle.serving.http"
        )  # Where the extra is missing, this skips the test.
    np.save("objects.npy", np.array([{}]))
    status, text = treadle(line)
    assert status == 1 and text.startswith("treadle: ") and text.count("\n") == 1
    assert message in text


def test_explain(treadle, tmp_path):
    status, text = treadle("explain layers:affine x.npy 1 --show llvm --html report.html")
    assert status == 0 and "define " in text
    assert "<html" in (tmp_path / "report.html").read_text()
    assert "mul" in treadle("explain double.safetensors --show graph")[1]


def test_bench(treadle):
    status, text = treadle("bench double.safetensors x.npy --seconds 0.01")
    assert status == 0
    assert [line.split()[0] for line in text.splitlines()][:2] == ["first", "median"]


def test_info(treadle):
    assert f"numpy      {np.__version__}" in treadle("info")[1]
    rows = [line.split("  ", 1) for line in treadle("info double.safetensors")[1].splitlines()]
    table = {name: value.strip() for name, value in rows}
    assert table["input rows"] == table["output output_0"] == "f32[rows.0, rows.1]"
    assert table["hooks"] == "seen"


def test_version(treadle):
    assert treadle("--version") == (0, f"treadle {importlib.metadata.version('treadle')}\n")


@pytest.mark.parametrize("command", ["", "run", "explain", "bench", "serve", "cache", "info"])
def test_help(treadle, command):
    status, text = treadle(f"{command} --help")
    assert status == 0 and text.startswith(f"Usage: treadle {command}")


def test_a_second_process_runs_from_the_cache_until_it_is_cleared(treadle, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))

    def run(prelude=""):
        script = f"{prelude}\nfrom treadle.cli.commands import main\nmain()"
        command = [sys.executable, "-c", script, "run", "double.safetensors", "x.npy"]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    no_generator = "from treadle.backends.llvm import codegen\ncodegen.optimized = None"
    first, second = run(), run(no_generator)
    assert "10." in first.stdout and second.stdout == first.stdout, second.stderr
    assert "entries  0" not in treadle("cache")[1]
    assert "entries  0" in treadle("cache clear")[1] and not os.listdir("cache")
    assert "'NoneType' object is not callable" in run(no_generator).stderr
