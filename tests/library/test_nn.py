"""`td.nn` against PyTorch and SciPy."""

import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F
from support import assert_same, normal

import treadle as td
from treadle import nn
from treadle.library.registry import compiled

INF = np.inf


def by_torch(function, *args, **options):
    def tensor(x):
        return torch.from_numpy(x) if isinstance(x, np.ndarray) else x

    return function(*map(tensor, args), **{k: tensor(x) for k, x in options.items()}).numpy()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_activations(dtype):
    x = np.r_[4 * normal(21), -1000, 1000, 0, np.nan].astype(dtype)
    pairs = [
        (nn.relu, F.relu),
        (nn.sigmoid, torch.sigmoid),
        (nn.silu, F.silu),
        (nn.softplus, lambda x: F.softplus(x, threshold=50)),
        (lambda x: nn.softplus(x, 2.5), lambda x: F.softplus(x, 2.5, threshold=50)),
        (nn.gelu, lambda x: F.gelu(x, approximate="tanh")),
        (lambda x: nn.gelu(x, False), F.gelu),
    ]
    results = td.jit(lambda x: [ours(x) for ours, _ in pairs])(x)
    for got, (_, theirs) in zip(results, pairs):
        eps = np.finfo(dtype).eps
        np.testing.assert_allclose(got, by_torch(theirs, x), 20 * eps, 4 * eps, strict=True)


def test_gated_units_and_the_feed_forward_block():
    x, w_in, w_gate, w_out = normal(3, 8), normal(8, 6), normal(8, 6, seed=1), normal(6, 8)
    assert_same(nn.swiglu(x), by_torch(F.silu, x[:, :4]) * x[:, 4:])
    assert_same(nn.geglu(x, x[0], approximate="none"), by_torch(F.gelu, x) * x[0])
    got = nn.ffn(x, w_in, w_out, activation="relu", b_in=w_in[0], b_out=x[0])
    assert_same(got, np.maximum(x @ w_in + w_in[0], 0) @ w_out + x[0])
    gated = (by_torch(F.silu, x @ w_gate) * (x @ w_in)) @ w_out
    assert_same(nn.ffn(x, w_in, w_out, w_gate=w_gate), gated)
    with pytest.raises(td.ShapeError, match="must be even, not 3"):
        nn.swiglu(x, axis=0)


@pytest.mark.parametrize("axis", [-1, 0, (0, 2), None])
def test_softmax_and_its_kin(axis):
    x = 30 * normal(3, 4, 5)
    names = ["softmax", "log_softmax", "logsumexp"]
    got = td.jit(lambda x: [getattr(nn, name)(x, axis) for name in names])(x)
    assert_same(got, [getattr(scipy.special, name)(x, axis) for name in names])


def test_softmax_at_the_edges():
    x = np.array([[-INF, -INF, -INF, -INF], [-INF, -INF, 0, 0], [INF, 0, 0, 0]])
    assert_same(nn.softmax(x)[:2], np.array([[np.nan] * 4, [0, 0, 0.5, 0.5]]))
    assert_same(nn.logsumexp(x, 1), np.array([-INF, np.log(2), INF]))
    assert_same(nn.softmax(np.ones(3), where=np.array([True, False, True])), np.r_[0.5, 0, 0.5])
    assert nn.logsumexp(np.zeros(0)) == -INF
    options = {"b": normal(2, 3, seed=1), "keepdims": True, "return_sign": True}
    want = scipy.special.logsumexp(normal(2, 3), 1, **options)
    assert_same(nn.logsumexp(normal(2, 3), 1, **options), want)


def test_norms():
    x, w, b = 100 + normal(2, 3, 5), normal(3, 5, seed=1), normal(3, 5, seed=2)
    assert_same(nn.layer_norm(x, (3, 5), w, b), by_torch(F.layer_norm, x, (3, 5), w, b), 1e-11)
    want = by_torch(F.layer_norm, x, (5,), w[0], b[0], 0.1)
    assert_same(nn.layer_norm(x, w[0], b[0], 0.1), want, 1e-11)
    assert_same(nn.layer_norm(x.mT, weight=w[0], bias=b[0], eps=0.1, axis=1), want.mT, 1e-11)
    assert_same(nn.rms_norm(x, w[0], 0.1), by_torch(F.rms_norm, x, (5,), w[0], 0.1))
    half = (100 * x).astype(np.float16)  # Its squares overflow.
    assert_same(nn.rms_norm(half), by_torch(F.rms_norm, half, (5,)), 2e-3)
    with pytest.raises(td.ShapeError, match="normalized_shape must match"):
        nn.layer_norm(x, (4,))


HIDING_A_ROW = (normal(2, 1, 5, 7) > -0.5) & (np.arange(5) != 2)[:, None]


@pytest.mark.parametrize(
    ("heads", "options"),
    [
        (6, {}),
        (1, {"is_causal": True, "scale": 0.7}),
        (2, {"attn_mask": HIDING_A_ROW}),
        (3, {"attn_mask": normal(6, 5, 7)}),
    ],
)
def test_attention(heads, options):
    q, k, v = normal(2, 6, 5, 4), normal(2, heads, 7, 4, seed=1), normal(2, heads, 7, 3, seed=2)
    want = by_torch(F.scaled_dot_product_attention, q, k, v, enable_gqa=True, **options)
    assert_same(nn.attention(q, k, v, **options), want)


def test_attention_at_any_length_from_one_compile():
    causal = td.jit(lambda q, k: nn.attention(q, k, k, is_causal=True), dynamic=True)
    for length in (5, 2, 19):
        q, k = normal(4, length, 8), normal(2, length, 8, seed=1)
        want = by_torch(F.scaled_dot_product_attention, q, k, k, is_causal=True, enable_gqa=True)
        assert_same(causal(q, k), want)
    assert causal.compile_count == 1


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((2, 3, 11), (4, 3, 3), {"stride": 2, "padding": 1}),
        ((3, 11), (4, 3, 4), {"padding": "same"}),
        ((2, 4, 9, 8), (6, 2, 3, 2), {"stride": (2, 1), "dilation": (1, 2), "groups": 2}),
        ((2, 4, 5, 6), (3, 4, 1, 1), {}),
        ((1, 4, 5, 6), (3, 4, 1, 1), {"stride": 2}),
        ((2, 4, 7, 6), (4, 1, 3, 3), {"padding": (1, 2), "groups": 4}),
        ((2, 4, 3, 2), (4, 1, 1, 1), {"groups": 4}),
        ((1, 2, 4, 5, 4), (4, 1, 2, 3, 2), {"groups": 2}),
        ((0, 3, 5), (2, 3, 2), {}),
    ],
)
def test_conv(x, w, options):
    x, w, b = normal(*x), normal(*w, seed=1), normal(w[0], seed=2)
    want = by_torch(getattr(F, f"conv{w.ndim - 2}d"), x, w, b, **options)
    assert_same(nn.conv(x, w, b, **options), want)


def test_conv_transpose():
    x, w, b = normal(2, 4, 5, 3), normal(4, 3, 3, 2, seed=1), normal(6)
    options = {"stride": (2, 3), "padding": (1, 0), "output_padding": 1, "groups": 2, "dilation": 2}
    want = by_torch(F.conv_transpose2d, x, w, b, **options)
    assert_same(nn.conv_transpose(x, w, b, **options), want)


def test_windows_at_any_size_from_one_compile():
    w = normal(3, 2, 3, 3)

    def net(x, conv=nn.conv, pool=nn.max_pool):
        return pool(conv(x, w, None, 2, 1), 3, 2, 1, ceil_mode=True)

    any_size = td.jit(net, dynamic=True)
    for shape in [(2, 2, 9, 12), (1, 2, 1, 7), (3, 2, 16, 4)]:
        x = normal(*shape)
        want = by_torch(
            net, x, lambda x, w, *rest: F.conv2d(x, torch.tensor(w), *rest), F.max_pool2d
        )
        assert_same(any_size(x), want)
    assert any_size.compile_count == 1


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_pooling(ceil_mode):
    x = normal(2, 3, 8, 9) - 3
    options = {"kernel_size": (3, 2), "stride": 2, "padding": 1, "ceil_mode": ceil_mode}
    want = by_torch(F.max_pool2d, x, dilation=2, **options)
    assert_same(nn.max_pool(x, dilation=2, **options), want)
    for counted in (True, False):
        want = by_torch(F.avg_pool2d, x, count_include_pad=counted, **options)
        assert_same(nn.avg_pool(x, count_include_pad=counted, **options), want)
    assert_same(
        nn.avg_pool(x[0], 2, ceil_mode=ceil_mode), by_torch(F.avg_pool1d, x[0], 2, 2, 0, ceil_mode)
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.conv(normal(1, 3, 8), normal(2, 4, 3)), "channels"),
        (lambda: nn.conv(normal(1, 3, 2), normal(2, 3, 3)), "covers 3 elements"),
        (lambda: nn.conv(normal(1, 4, 8), normal(3, 2, 3), groups=2), "into 2 groups"),
        (lambda: nn.conv(normal(1, 3, 8), normal(2, 3, 3), stride=0), "stride must be"),
        (lambda: nn.conv(normal(1, 3, 8), normal(2, 3, 3), padding="full"), "padding must be"),
        (lambda: nn.attention(normal(4, 2, 3), normal(3, 2, 3), normal(3, 2, 3)), "shared among"),
        (lambda: nn.attention(normal(2, 3), normal(2, 4), normal(2, 3)), "one depth"),
        (lambda: nn.gru(normal(5, 3), None, normal(12, 3), normal(8, 4)), "w_hh must have"),
    ],
)
def test_bad_arguments_name_their_cause_and_line(call, message):
    with pytest.raises(ValueError, match=f"(?s){message}.*test_nn.py"):
        call()


@pytest.mark.parametrize("name", ["gru", "lstm"])
@torch.no_grad()
def test_recurrent_layers(name):
    torch.manual_seed(0)
    module = getattr(torch.nn, name.upper())(3, 4, batch_first=True, bidirectional=True).double()
    weights = [p.detach().numpy() for p in module.parameters()]
    layer, x = getattr(nn, name), normal(2, 7, 3)
    want, last = module(torch.tensor(x))
    outputs, state = layer(x, None, *weights[:4], batch_first=True)
    assert_same(outputs, want[..., :4].numpy())
    last = torch.stack(last)[:, 0] if name == "lstm" else last[0]
    assert_same(np.array(state), last.numpy())
    assert_same(layer(x[0], None, *weights[4:], reverse=True)[0], want[0, :, 4:].numpy())
    resumed, _ = layer(
        x[:, 3:],
        layer(x[:, :3], None, *weights[:4], batch_first=True)[1],
        *weights[:4],
        batch_first=True,
    )
    assert_same(resumed, outputs[:, 3:])


def test_these_still_run_when_compiling_is_disabled(monkeypatch):
    monkeypatch.setenv("TREADLE_DISABLE", "1")
    first_call = compiled(nn.relu.__wrapped__)
    assert_same(first_call(np.array([-1, 2])), np.array([0, 2]))
