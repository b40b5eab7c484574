"""Each way of dividing work among threads, and each reason for the host to take part."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import scipy.special
from gpus import BACKEND, HAS_GPU, agrees, launches, spilled_bytes
from helpers import raises_at
from support import assert_same, normal

import treadle as td
from treadle.backends.cuda import barriers, counting
from treadle.backends.cuda.host import calls
from treadle.graph import ops


@pytest.fixture
def services(monkeypatch):
    """A list that gets "launch" for each launch, and "wait" whenever the host needs the device."""
    log, launch, check = [], calls._Call._launch, calls._Call._raise_failure
    monkeypatch.setattr(calls._Call, "_launch", lambda *a: log.append("launch") or launch(*a))
    monkeypatch.setattr(calls._Call, "_raise_failure", lambda *a: log.append("wait") or check(*a))
    return log


@pytest.mark.parametrize("shape", [(3, 5), (2, 9001), (9001, 3), (70, 130)])
def test_reductions_along_each_axis(shape):
    def reductions(x):
        return x.sum(0), x.max(1), (x > 0).sum(), x.argmin(1), (1 + x / 100).prod(1)

    agrees(reductions, normal(*shape, dtype=np.float32), tolerance=1e-4)


def test_a_long_float32_sum_is_accurate_at_any_length():
    total = td.jit(lambda x: x.sum(), dynamic=True, backend=BACKEND)
    for n in (2, 0, 300_007):
        assert total(np.full(n, 0.1, np.float32)) == pytest.approx(0.1 * n, rel=2e-7)


def test_products_in_tiles_with_ragged_edges():
    compiled = agrees(lambda a, b: np.tanh(a @ b.mT) + 1, normal(2, 37, 45), normal(2, 70, 45))
    assert [k.kind for k in compiled.explain(normal(2, 37, 45), normal(2, 70, 45)).kernels] == [
        "matmul"
    ]


def test_large_products_go_to_cublas_in_any_layout():
    def products(a, b):
        return a[:, 1:] @ b[1:], np.maximum(a.T @ a, 0), a @ b[::-1]

    compiled = agrees(products, a := normal(70, 90), b := normal(90, 50), dynamic=True)
    kinds = [kernel.kind for kernel in compiled.explain(a, b).kernels]
    assert sorted(kinds) == ["cuBLAS", "cuBLAS", "matmul", "matmul"]
    for m, k, n in [(0, 3, 4), (3, 1, 2), (5, 7, 0)]:
        assert_same(compiled(a := normal(m, k), b := normal(k, n)), products(a, b))


def test_the_host_takes_a_branch_on_what_it_knows(services):
    def either(x, n):
        return x * 2 if n > 3 else x / x.max()

    compiled = agrees(either, x := normal(5000), 4)
    assert "cond" not in [kernel.kind for kernel in compiled.explain(x, 4).kernels]
    assert services == ["launch", "wait"]
    assert_same(compiled(x, 1), either(x, 1))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.complex64, np.int8])
def test_other_dtypes(dtype):
    x = np.arange(-6, 6).reshape(3, 4).astype(dtype)
    got = td.jit(lambda x: (x * x - x).sum(0, dtype=dtype), backend=BACKEND)(x)
    assert got.dtype == dtype and (got == (x * x - x).sum(0, dtype=dtype)).all()


def test_writes_that_meet_keep_their_order_or_are_added():
    def scatters(at, rows):
        last, totals = np.zeros((7, 40)), np.zeros((7, 40))
        last[at] = rows
        np.add.at(totals, at, rows)
        return last, totals, rows[at[::-1], at]

    agrees(scatters, np.random.default_rng(0).integers(-7, 7, 90), normal(90, 40))


def test_random_numbers_are_the_processors():
    def draw(key):
        return td.random.normal(key, (300,))

    key = td.random.key(3)
    assert_same(td.jit(draw, backend=BACKEND)(key), td.jit(draw)(key), 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_what_a_processor_leaves_to_the_c_library(dtype, tmp_path):
    rng, top = np.random.default_rng(0), np.finfo(dtype).maxexp
    x = np.ldexp(rng.uniform(-1, 1, 2000), rng.integers(10, top, 2000)).astype(dtype)
    y = np.ldexp(rng.uniform(-1, 1, 2000), rng.integers(-top - 20, top, 2000)).astype(dtype)
    x[:3], y[2:6] = (np.inf, np.nan, -0.0), (1, 0, np.inf, np.nan)
    compiled = td.jit(
        lambda x, y: (np.sin(x), np.cos(x), np.tan(x), np.fmod(x, y)), backend=BACKEND
    )
    *angles, rest = compiled(x, y)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(rest, np.fmod(x, y))
        for got, function in zip(angles, (np.sin, np.cos, np.tan)):
            np.testing.assert_array_max_ulp(got[2:], function(x[2:].astype(float)).astype(dtype), 4)
            assert np.isnan(got[:2]).all()
    spilled_bytes(compiled.explain(x, y).ptx, tmp_path)


def test_the_device_rounds_a_product_before_adding_unless_told():
    x = normal(9, dtype=np.float32)
    plain, fast = (td.jit(lambda x: x * x + x, fast_math=k).explain(x).ptx for k in (False, True))
    assert "mul.rn.f32" in plain and "fma" not in plain and "fma.rn.f32" in fast


def test_blocks_fence_before_they_wait_and_tiny_terms_are_not_flushed(tmp_path):
    def spread(x, at):
        for _ in range(len(at)):
            x = x / x.max()
        np.add.at(x, at, np.float32(1e-42))
        return x

    x, at = np.arange(70_000, dtype=np.float32), np.zeros(3, int)
    compiled = td.jit(spread, backend=BACKEND)
    assert compiled(x, at)[0] == spread(x, at)[0] > 0
    ptx = compiled.explain(x, at).ptx
    assert ptx.count("fence.sc.gpu") == ptx.count("ld.acquire.gpu") > 0 and ".cas.b32" in ptx
    spilled_bytes(ptx, tmp_path)


def smooth(xs):
    h, out = np.zeros_like(xs[0]), np.empty_like(xs)
    for t in range(len(xs)):
        out[t] = h = np.tanh(0.9 * h + xs[t])
    return out


def diffuse(xs):
    h = np.zeros_like(xs[0])
    for x in xs:
        h = (np.roll(h, 1) + x) / (1 + np.abs(h).max())
    return h


@pytest.mark.parametrize(
    ("function", "width", "threads", "cooperative"),
    [(smooth, 200, 64, False), (diffuse, 3, 1, False), (diffuse, 40, 32, False),
     (diffuse, 700, 256, False), (diffuse, 70_000, 256, True)],
)  # fmt: skip
def test_the_launches_of_a_recurrence_do_not_depend_on_its_length(
    function, width, threads, cooperative, services, tmp_path
):
    compiled = agrees(function, normal(2, width))
    short, services[:] = list(services), []
    assert_same(compiled(xs := normal(9, width)), function(xs))
    report = compiled.explain(xs)
    assert services == short == ["launch"] * len(report.kernels) + ["wait"]
    (loop,) = (x for x, k in zip(launches(compiled, xs), report.kernels) if k.kind == "loop")
    assert (loop.block_threads, loop.is_cooperative) == (threads, cooperative)
    assert spilled_bytes(report.ptx, tmp_path) == 0


def test_sequences_are_parted_only_if_they_then_run_at_once():
    def wide(xs, w):
        return td.scan(lambda h, x: (td.tanh(h @ w + x), None), xs[0], xs)[0]

    def teams(function, *args):
        report = td.jit(function, backend=BACKEND).explain(*(np.ones(x) for x in args))
        return [k.shape for k in report.kernels if k.kind == "loop"]

    assert teams(wide, (9, 32, 64), (64, 64)) == ["[32]"]
    assert teams(wide, (9, 32, 512), (512, 512)) == ["[xs.0]"]
    assert teams(smooth, (9, 4, 500)) == ["[500]"]


def test_branches_whiles_and_items_need_no_trip_to_the_host(services):
    def settle(x):
        if x.sum().item() > 0:
            x = -x
        while np.abs(x).max() > 1:
            x = x / 2
        return x * x[0].item()

    compiled = agrees(settle, 9 + normal(3000))
    assert services.index("wait") == len(services) - 1
    assert_same(compiled(x := normal(3000) - 9), settle(x))


def test_a_slice_whose_length_comes_from_data_stays_in_the_kernel(services):
    def pooled(x, lengths):
        return np.array([np.exp(x[: lengths[b]]).sum() for b in range(len(lengths))])

    agrees(pooled, normal(50), np.array([3, 0, 99, -4]), dynamic=True)
    assert services.count("wait") == 1


def halve(x):
    found = []
    while x.sum() > 1:
        x = np.sin(x) / 4 + x / 2
        found.append(x * x)
    return np.array(found), x


def test_a_while_that_keeps_something_from_each_trip_is_counted_first(services):
    def total(x):
        return halve(x)[0].sum()

    compiled, slope = agrees(halve, np.ones(50)), td.grad(td.jit(total, backend=BACKEND))
    for function, plain in (
        (compiled, halve),
        (slope, td.grad(td.jit(total, backend="reference"))),
    ):
        counts = []
        for x in (np.full(50, 0.1), np.full(50, 1e6)):
            services.clear()
            assert_same(function(x), plain(x))
            counts.append(len(services))
        assert counts[0] == counts[1]
    assert "runs twice" in str(compiled.explain(x))


@pytest.mark.parametrize("start", [0.2, 50.0])
def test_the_host_takes_over_if_the_second_run_ends_elsewhere(start, monkeypatch, tmp_path):
    def loop(count, init, step, exits=False, **options):
        init = [ops.full(x.shape, start, x.dtype) if exits and x.shape else x for x in init]
        return ops.loop(count, init, step, exits=exits, **options)

    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(counting, "ops", SimpleNamespace(**vars(ops) | {"loop": loop}))
    agrees(halve, np.ones(9))


def test_the_host_controls_a_loop_that_calls_python_or_grows_an_array():
    def collect(x):
        found = []
        while x.sum() > 1:
            x = x / 2
            td.hook("seen", x[0])
            found.append(x[x > 0.1].sum())
        return np.array(found)

    seen = []
    compiled = agrees(collect, x := np.linspace(1, 3, 50), hooks={"seen": seen.append})
    assert seen == [2.0**-k for k in range(1, 8)]
    assert "the host controls the loop" in str(compiled.explain(x))


def test_what_has_no_device_code_runs_on_the_host_and_is_noted():
    def logs(a):
        return scipy.special.gammaln(np.linalg.eigvalsh(a @ a.T))

    notes = str(agrees(logs, a := normal(8, 8), tolerance=1e-9).explain(a))
    assert "LAPACK's dsyevd at" in notes and "lgamma at" in notes


def test_numpys_generators_draw_on_the_host():
    def walk(rng, x):
        for _ in range(len(x)):
            x = x + rng.normal(size=x.shape) * np.exp(rng.random())
        return x

    ours, theirs, x = np.random.default_rng(1), np.random.default_rng(1), np.zeros(3)
    assert_same(td.jit(walk, backend=BACKEND)(ours, x), walk(theirs, x))
    assert ours.random() == theirs.random()


def test_small_weights():
    x, w = normal(3, 64, dtype=np.float32), normal(300, 64, dtype=np.float32)
    q, half = td.quantize(w, 4), w.astype(np.float16)
    got = td.jit(lambda x: (x @ q.T, x @ half.T), freeze=True, backend=BACKEND)(x)
    assert_same(got, (x @ np.asarray(q).T, x @ half.T))


def test_a_nearly_singular_matrix_starts_the_call_again(services):
    def solve_in_place(matrices, x):
        for a in matrices:
            x[:] = np.linalg.solve(a, x + 1)

    matrices = normal(4, 2, 2)
    compiled = agrees(solve_in_place, matrices, np.ones(2))
    assert services.count("wait") == 1
    matrices[3] = [[1, 1], [1, 1 + 2**-50]]
    compiled(matrices, got := np.ones(2))
    solve_in_place(matrices, want := np.ones(2))
    assert_same(got, want, 1e-9)
    matrices[3] = 1
    with pytest.raises(np.linalg.LinAlgError, match="Singular matrix"):
        compiled(matrices, got)


def test_the_earliest_of_the_trips_that_fail_at_once_is_reported():
    def look_up(table, at):
        out = np.empty((len(at), 40))
        for i in range(len(at)):
            out[i] = table[at[i]] * 2
        return out[at[-1]] + 1, out

    at = np.arange(200) % 5
    compiled = agrees(look_up, table := normal(5, 40), at)
    at[[60, 61, 150, 199]] = 77, 88, -99, 10**9
    with raises_at(IndexError, "table[at[i]]", "index 77 is out of bounds"):
        compiled(table, at)


def test_a_failure_on_the_device_comes_before_a_later_one_on_the_host():
    def checked(x, n):
        assert x[0] > 0, f"{x[0]} is not positive"
        assert n > 0, "nor is n"
        return x * n

    compiled = agrees(checked, np.ones(3, np.float32), 2)
    with pytest.raises(AssertionError, match=r"-1\.5 is not positive"):
        compiled(np.full(3, -1.5, np.float32), -1)
    with pytest.raises(AssertionError, match="nor is n"):
        compiled(np.ones(3, np.float32), -1)


@pytest.mark.skipif(HAS_GPU, reason="it is about the simulator")
def test_the_simulator_exposes_a_missing_barrier(monkeypatch, tmp_path):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(barriers._Accesses, "meets", lambda *_: False)
    with pytest.raises(RuntimeError, match="depends on the order of its threads"):
        td.jit(lambda x: np.roll(np.roll(x * 2, 1) * x, 1) / x.max(), backend=BACKEND)(normal(90))


def test_a_saved_function_runs_and_kernels_are_timed(tmp_path):
    td.save(tmp_path / "smooth", td.jit(smooth), xs := normal(4, 20))
    assert_same(td.load(tmp_path / "smooth", backend=BACKEND)(xs), smooth(xs))
    report = td.jit(smooth, backend=BACKEND).explain(xs)
    assert len(report.profile()) == len(report.kernels) and ".entry kernel0" in report.ptx
