"""Exported functions, linked into real C and C++ programs and compared with NumPy."""

import ctypes
import importlib
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import normal

import treadle as td

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")


@pytest.fixture
def run(tmp_path):
    """Build the body of `main` with every export in the folder, and give the lines it prints."""

    def build_and_run(body, before="", compiler="cc"):
        headers = "".join(f'#include "{path.name}"\n' for path in tmp_path.glob("*.h"))
        usual = "".join(f"#include <{name}.h>\n" for name in ("math", "stdio", "stdlib", "pthread"))
        source = tmp_path / ("main.c" if compiler == "cc" else "main.cpp")
        source.write_text(f"{usual}{headers}{before}\nint main(void) {{\n{body}\nreturn 0; }}\n")
        strict, objects = ["-Wall", "-Wextra", "-Werror"], sorted(tmp_path.glob("*.o"))
        command = [compiler, *strict, source, *objects, "-o", tmp_path / "main", "-lm", "-lpthread"]
        built = subprocess.run(command, capture_output=True, text=True)
        assert (built.returncode, built.stderr) == (0, "")
        done = subprocess.run([tmp_path / "main"], capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return build_and_run


def test_the_examples_kalman_filter_and_its_gradient(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example = importlib.import_module("kalman_in_c")
    program, log_noise = example.build(tmp_path), np.log([0.1, 1.2])
    for steps in (7, 200):
        measured = example.simulate(steps)[1]
        surprise, gradient, positions = example.run(program, log_noise, measured)
        wanted, (track, _) = example.kalman_filter(log_noise, measured)
        ups, downs = (
            np.array([example.kalman_filter(log_noise + d, measured)[0] for d in step * np.eye(2)])
            for step in (1e-5, -1e-5)
        )
        np.testing.assert_allclose(surprise, wanted, rtol=1e-11)
        np.testing.assert_allclose(positions, track, rtol=1e-9, atol=1e-11)
        np.testing.assert_allclose(gradient, (ups - downs) / 2e-5, rtol=1e-6)


@pytest.mark.parametrize("compiler", ["cc", "c++"])
def test_every_kind_of_argument_and_result(tmp_path, run, compiler):
    if not shutil.which(compiler):
        pytest.skip("there is no C++ compiler")

    def step(state, x, new, double, count, flag, mode):
        state += x * new * double
        total = count + (1 if flag else 0) if mode == "add" else 0
        return {"kept": x[x > 0], "total": total, "z": x.astype(np.complex128).sum() * 1j}

    args = np.zeros(3), np.ones(3), np.float32(1), 1.0, np.int16(1), np.True_, "add"
    td.export(tmp_path / "task0", step, *args)
    assert "mode='add'" in (tmp_path / "task0.h").read_text()
    assert run(
        """
        double state[4] = {1, 1, 1, 1}, x[4] = {1, -2, 3, -4}, *kept, z[2];
        int64_t length; int16_t total;
        int status = task0(4, state, x, 0.5f, 4.0, -300, true, &kept, &length, &total, z, NULL);
        printf("%d %g %g %d %g %g %d %g\\n",
               status, state[0], state[3], (int)length, kept[0], kept[1], total, z[1]);
        free(kept);
        """,
        compiler=compiler,
    ) == ["0 3 -7 2 1 3 -299 -2"]


def test_a_failure_is_a_status_with_a_message(tmp_path, run):
    def look(x, k):
        if x[0] < 0:
            raise ValueError(f"{x[0]:.2f} is 100% negative")
        return x[k] + np.linalg.solve(np.diag(x[:2]), np.ones(2))[0]

    td.export(tmp_path / "look", td.jit(look, shapes={"x": "3"}), np.ones(3), 1)
    td.export(tmp_path / "huge", lambda n: np.cumsum(np.arange(n) ** 0.5)[::3].max(), 5)
    td.export(tmp_path / "second", lambda x: x[-1], np.ones(5))
    lines = run("""
        char m[LOOK_MESSAGE_SIZE]; double y, x[3] = {2, 1, 5}, low[3] = {-1.5, 1, 1}, flat[3] = {0};
        printf("%d ", look(x, -1, &y, m)); printf("%g [%s]\\n", y, m);
        printf("%d ", look(x, 7, &y, m)); puts(m);
        printf("%d ", look(low, 0, &y, m)); puts(m);
        printf("%d ", look(flat, 0, &y, m)); puts(m);
        printf("%d ", huge(1LL << 50, &y, m)); puts(m);
        printf("%d ", second(-1, x, &y, m)); puts(m);
        printf("%d\\n", look(x, 7, &y, NULL));
    """)
    assert lines[0] == "0 5.5 []"
    assert lines[1].startswith("1 IndexError: index 7 is out of bounds")
    assert lines[2].startswith("1 ValueError: -1.50 is 100% negative (test_export.py:")
    assert lines[3].startswith("1 LinAlgError: the matrix is singular")
    assert lines[4].startswith("2 MemoryError")
    assert lines[5].startswith("3 second was exported for arguments where x_0 >= 0")
    assert lines[6] == "1"


def test_weights_are_inside_and_calls_are_reentrant_on_threads(tmp_path, run):
    w = normal(96, 200) / 10

    def layer(x):
        return np.tanh(x @ w).sum(0).sum()

    td.save(tmp_path / "saved", layer, np.ones((2, 96)))
    td.export(tmp_path / "layer", td.load(tmp_path / "saved"), cpu="native")
    lines = run(
        """
        pthread_t threads[4]; double totals[4] = {1, 50, 700, 3000};
        for (int k = 0; k < 3000 * 96; k++) x[k] = sin(k);
        layer_set_threads(3);
        for (int k = 0; k < 4; k++) pthread_create(&threads[k], NULL, work, &totals[k]);
        for (int k = 0; k < 4; k++) { pthread_join(threads[k], NULL);
            printf("%.17g\\n", totals[k]); }
        """,
        before="""
        static double x[3000 * 96];
        static void *work(void *place) {
            int64_t rows = *(double *)place;
            for (int k = 0; k < 5; k++) if (layer(rows, x, place, NULL)) abort();
            return NULL;
        }""",
    )
    x = np.sin(np.arange(3000 * 96)).reshape(-1, 96)
    wanted = [layer(x[:rows]) for rows in (1, 50, 700, 3000)]
    np.testing.assert_allclose(np.array(lines, float), wanted, atol=1e-9)


def test_a_stack_of_small_systems_needs_no_lapack(tmp_path, run):
    a = np.array([[[2.0, 1], [1, 3]], [[0, 1], [4, 0]]])
    f = td.jit(lambda a: td.hook("seen", np.linalg.inv(a).sum()), shapes={"a": "n 2 2"})
    td.export(tmp_path / "inverses", lambda a: (f(a), np.linalg.det(a[:, :2, :2]).sum())[1], a)
    body = 'double a[] = {2, 1, 1, 3, 0, 1, 4, 0}, y; inverses(2, a, &y, 0); printf("%g", y);'
    assert run(body) == ["1"]


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: np.linalg.eigh(x)[0], r"LAPACK's dsyev\w*, for eigh"),
        (lambda x: np.linalg.solve(x, x), "LAPACK's dge.*shapes="),
        (lambda x: td.callback(np.sort, x, x), "td.callback"),
    ],
)
def test_what_needs_lapack_or_python_is_refused_by_name(tmp_path, function, named):
    with pytest.raises(td.UnsupportedError, match=f"{named}(.|\n)*test_export.py"):
        td.export(tmp_path / "f", function, np.eye(3))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["exp", "class", "2fast", "a b", "main"])
def test_a_name_that_would_not_link_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="name="):
        td.export(tmp_path / "f", np.tanh, np.ones(3), name=name)


@pytest.mark.parametrize(("cpu", "machine"), [("x86-64", 62), ("x86-64-v4", 62), ("aarch64", 183)])
def test_another_processor(tmp_path, monkeypatch, cpu, machine):
    monkeypatch.setenv("PATH", "")  # No compiler or assembler is needed.
    td.export(tmp_path / "f", lambda x: np.exp(x).sum(), np.ones(3), cpu=cpu)
    made = (tmp_path / "f.o").read_bytes()
    assert made[:4] != b"\x7fELF" or made[18] == machine
    assert len(made) > 1000


def test_sorts_and_transforms_need_no_library(tmp_path, run):
    def summary(x):
        return np.sort(x)[100], np.median(x), np.fft.rfft(x[:64])[3].imag

    x = np.sin(np.arange(40_000.0))
    td.export(tmp_path / "summary", summary, x)
    (line,) = run(
        """
        static double x[40000], a, b, c;
        for (int i = 0; i < 40000; i++) x[i] = sin(i);
        if (!summary(40000, x, &a, &b, &c, NULL)) printf("%.17g %.17g %.17g\\n", a, b, c);
        """
    )
    np.testing.assert_allclose([float(word) for word in line.split()], summary(x), atol=1e-12)


def test_a_name_that_only_a_loaded_library_has_is_free(tmp_path):
    assert hasattr(ctypes.pythonapi, "Py_Initialize")
    td.export(tmp_path / "f", np.tanh, np.ones(3), name="Py_Initialize")
    assert "Py_Initialize(" in (tmp_path / "f.h").read_text()
