"""The public namespace, the Array API, and the page that lists them."""

import ast
import doctest
import inspect
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
from library.numpy_operands import assert_matches, outcome

import treadle as td
from treadle.tracing.dispatch import MEMBERS
from treadle.tracing.tracer import Tracer

LISTING = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "list_functions.py"))

ARRAY_API = """
e inf nan newaxis pi bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64
complex64 complex128 arange asarray empty empty_like eye from_dlpack full full_like linspace
meshgrid ones ones_like tril triu zeros zeros_like astype can_cast finfo iinfo isdtype result_type
abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_invert
bitwise_or bitwise_right_shift bitwise_xor ceil clip conj copysign cos cosh divide equal exp expm1
floor floor_divide greater greater_equal hypot imag isfinite isinf isnan less less_equal
log log1p log2
log10 logaddexp logical_and logical_not logical_or logical_xor maximum minimum multiply negative
nextafter not_equal positive pow real reciprocal remainder round sign signbit sin sinh square sqrt
subtract tan tanh trunc take take_along_axis matmul matrix_transpose tensordot vecdot
broadcast_arrays broadcast_to concat expand_dims flip moveaxis permute_dims repeat reshape roll
squeeze stack tile unstack argmax argmin count_nonzero nonzero searchsorted where unique_all
unique_counts unique_inverse unique_values argsort sort cumulative_prod cumulative_sum max mean min
prod std sum var all any diff linalg fft
"""


def test_the_array_api_is_whole():
    assert [name for name in ARRAY_API.split() if name not in td.__all__] == []
    assert td.__array_api_version__ == "2024.12"
    assert td.__array_namespace_info__().default_dtypes()["real floating"] == td.float64
    assert td.isdtype(td.bfloat16, "real floating") and not td.isdtype(td.int8, (td.bool, "bool"))


def test_code_written_for_the_array_api():
    def standardise(x):
        xp = x.__array_namespace__(api_version="2024.12")
        assert xp.isdtype(x.dtype, "real floating") and xp.finfo(x.dtype).bits == 32
        spread = xp.std(x, axis=0, correction=1, keepdims=True)
        shift = xp.asarray(xp.pi, dtype=x.dtype, device=x.device)
        return xp.permute_dims(xp.clip((x - xp.mean(x, axis=0)) / spread, max=shift), axes=(1, 0))

    x = np.arange(12, dtype=np.float32).reshape(4, 3) ** 2
    np.testing.assert_allclose(td.jit(standardise)(x), standardise(x), 1e-5)


def test_all_lists_exactly_what_is_imported():
    imports = [x for x in ast.walk(ast.parse(inspect.getsource(td))) if type(x) is ast.ImportFrom]
    names = {alias.asname or alias.name for node in imports for alias in node.names}
    public = {x for x in names if x[0] != "_"} - {"TYPE_CHECKING", "library"}
    assert public == {*td.__all__, "bfloat16"}  # Which `import *` would load a library for.


def test_every_numpy_function_that_compiles_is_in_td():
    supported = LISTING["supported"]()
    assert len(supported) >= 320
    assert [name for name in supported if name not in td.__all__] == []


def test_every_keyword_of_numpy_is_taken():
    gone = ("corrcoef.bias", "corrcoef.ddof", "reshape.newshape")  # NumPy 2.3 deprecates these.
    missing = {}
    for name, ours in LISTING["supported"]().items():
        if isinstance(theirs := getattr(np, name), np.ufunc) or not hasattr(theirs, "__wrapped__"):
            continue
        if inspect.isbuiltin(theirs.__wrapped__) and not theirs.__wrapped__.__text_signature__:
            continue  # Before NumPy 2.4, those in C have no signature.
        have, want = (inspect.signature(f).parameters for f in (ours, theirs))
        if not any(p.kind is p.VAR_KEYWORD for p in have.values()):
            named = [
                k for k, p in want.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
            ]
            missing[name] = [k for k in named if k not in have and f"{name}.{k}" not in gone]
    assert {name: keywords for name, keywords in missing.items() if keywords} == {}


def test_a_numpy_function_can_be_compiled_by_itself():
    x, compiled = np.array([[3.0, 1, 2], [6, 4, 5]]), 0
    for name in LISTING["supported"]().keys() - {"empty_like"}:
        function = getattr(np, name)
        if not isinstance(want := outcome(function, [x]), Exception):
            got = td.jit(function, backend="reference", optimize=False)(x)
            assert_matches(got, want)
            compiled += 1
    assert compiled > 150


def test_every_member_of_ndarray_is_there_or_refused():
    gone = {"itemset", "newbyteorder", "ptp", "tostring"}  # Older releases list them, and refuse.
    assert {x for x in dir(np.ndarray) if x[0] != "_"} - gone <= {*MEMBERS, *dir(Tracer)}


def test_outside_jit_the_functions_are_numpy():
    assert type(td.exp(np.zeros(2))) is np.ndarray
    assert td.add.reduce([1, 2]) == 3 and td.r_[1, 2:4].tolist() == [1, 2, 3]
    assert all(pickle.loads(pickle.dumps(f)) is f for f in (td.add, td.sum, td.pad))


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda x: np.roots(x), "numpy.roots"),
        (lambda x: np.real_if_close(x), "numpy.real_if_close"),
        (lambda x: np.asmatrix(x), "numpy.asmatrix"),
        (lambda x: np.isnat(x), "isnat"),
        (lambda x: x.strides, "ndarray.strides"),
        (lambda x: np.pad(x, 1, lambda *_: None), "pad with a function"),
    ],
)
def test_what_is_unsupported_says_so(call, name):
    with pytest.raises(td.UnsupportedError, match=rf"(?s){name}.*td\.callback.*namespace\.py:\d+"):
        td.jit(call)(np.ones(3))


def test_the_page_is_current():
    written = LISTING["PAGE"].read_text()
    if f"NumPy {LISTING['NUMPY']} compile" in written:
        assert written == LISTING["page"](), "run `make docs`"
    else:  # Another NumPy has other functions to list as unsupported.
        assert [name for name in LISTING["supported"]() if f"`{name}`" not in written] == []


def test_the_examples_on_the_page():
    result = doctest.testfile(
        str(LISTING["PAGE"]), module_relative=False, globs={"td": td, "np": np}
    )
    assert result.attempted and not result.failed
