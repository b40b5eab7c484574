"""Operations whose result is a view in some cases and a copy in others, and a write afterwards."""

import numpy as np
import pytest
from support import assert_same, normal

import treadle as td

INDICES = [
    lambda k: k,
    np.asarray,
    lambda k: np.where(k > 0, k, 0),
    np.squeeze,
    np.transpose,
    np.flip,
    lambda k: k.reshape(()),
]


@pytest.mark.parametrize("index", INDICES)
def test_an_index_that_is_an_array_copies_even_with_no_axes(index):
    def swap(x, order):
        row = x[k := index(order[0])]
        x[k] = x[0]
        x[0] = row
        x[k, :][0] = 9
        return x

    x, order = normal(3, 3), np.array([2, 1])
    assert_same(td.jit(swap, backend="reference")(x.copy(), order), swap(x, order))


@pytest.mark.parametrize(
    "spelling",
    [
        lambda torch, x: x[torch.tensor(0)],
        lambda torch, x: x.unbind()[0],
        lambda torch, x: x.split(1, 1)[0],
        lambda torch, x: torch.einsum("ii->i", x),
        lambda torch, x: torch.einsum("ji", x),
        lambda torch, x: torch.einsum("ij->i", x),
        lambda torch, x: torch.nn.functional.dropout(x, 0.5, training=False),
        lambda torch, x: torch.nn.functional.dropout(x, 0.0),
    ],
)
def test_a_tensor_sees_a_later_write_as_in_pytorch(spelling):
    torch = pytest.importorskip("torch")

    def function(x):
        part = spelling(torch, x := x + 1)
        x[0, 0] = 9
        return part * 1

    x = torch.from_numpy(normal(4, 4))
    torch.testing.assert_close(td.jit(function, backend="reference")(x), function(x))


def test_a_write_to_what_a_series_shares_is_refused():
    pd = pytest.importorskip("pandas")

    def function(x):
        series = pd.Series(x := x + 1, copy=False)
        x[0] = 9
        return series.sum()

    with pytest.raises(td.TraceError, match="shared with pandas"):
        td.jit(function)(normal(4))
