"""PyTorch's CUDA tensors, against eager PyTorch. `conftest.py` says when they are real."""

import copy

import numpy as np
import pytest
from gpus import EVERYTHING, HAS_GPU
from support import assert_same, normal

import treadle as td
from treadle.serving import Serving

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("cuda_tensors")
slow = pytest.mark.skipif(not EVERYTHING, reason="`make test-cuda` runs it")


def cuda(*shape, seed=0):
    return torch.from_numpy(normal(*shape, seed=seed, dtype=np.float32)).cuda()


def assert_alike(got, want):
    for a, b in zip(got, want, strict=True):
        assert (type(a), a.device, a.requires_grad) == (type(b), b.device, b.requires_grad)
        assert_same(a.detach().cpu().numpy(), b.detach().cpu().numpy(), 1e-4)


class Smoother(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Linear(4, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, xs):
        self.calls += 1
        h, out = torch.zeros(xs.shape[1:], device=xs.device), []
        for x in xs:
            h = torch.tanh(self.mix(h) + x)
            out.append(h)
        return torch.stack(out)


def trains_alike(compiled, ours, theirs, *shapes):
    for shape in shapes:
        x, y = (cuda(*shape).requires_grad_() for _ in range(2))
        got, want = compiled(x), theirs(y)
        for result in (got, want):
            result.square().sum().backward()
        assert_alike([got, x.grad, *ours.buffers()], [want, y.grad, *theirs.buffers()])
        assert_alike(*([p.grad for p in model.parameters()] for model in (ours, theirs)))


def test_tensors_are_used_in_place_on_their_stream(request):
    def step(state, x, scale):
        state.t().add_(x * scale)
        return state[state > 0], state.sum(0), state[1:, 2], x.sum().item()

    ours, theirs = ((cuda(40, 50).t(), cuda(50, 40, seed=1).t(), cuda()) for _ in range(2))
    library = None if HAS_GPU else request.getfixturevalue("library")
    (*got, number), (*want, total) = td.jit(step)(*ours), step(*theirs)
    assert_alike([*got, *ours], [*want, *theirs])
    assert number == pytest.approx(total, rel=1e-4)
    assert got[2].data_ptr() == ours[0][1:, 2].data_ptr()
    assert HAS_GPU or (set(library.launches) == {(0, 77)} and library.moved < 2000)


def test_a_module_follows_its_parameters_to_the_gpu_and_trains_there(tmp_path):
    theirs = copy.deepcopy(ours := Smoother())
    compiled = td.jit(ours)
    with torch.no_grad():
        assert_alike([compiled(torch.ones(3, 2, 4))], [theirs(torch.ones(3, 2, 4))])
    trains_alike(compiled, ours.cuda(), theirs.cuda(), (5, 2, 4), (3, 2, 4))
    assert compiled.compile_count == 2
    td.save(tmp_path / "mix", ours.mix, x := cuda(3, 4))
    with torch.no_grad():
        got = td.load(tmp_path / "mix")(x), td.jit(ours.mix, freeze=True)(x)
        assert_alike(got, [ours.mix(x)] * 2)


def test_traced_code_sees_and_names_devices():
    def place(x, y):
        assert x.is_cuda and not y.is_cuda and (x + 1).device == torch.device("cuda", 0)
        moved = y.to(x.device)
        moved += torch.ones(3, device="cuda") + torch.tensor([1.0, 2, 3]).cuda()
        return x.cuda() + moved, y.to(x) * x.new_ones(3), y.to("cuda", torch.float64)

    x, y = cuda(3), torch.ones(3)
    assert_alike(td.jit(place)(x, y), place(x, y))
    assert y.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.cpu(), "cannot leave the GPU"),
        (lambda x: x.to("cuda:1"), "cannot be on cuda:1: this call runs on cuda:0"),
        (lambda x: x + torch.rand_like(x), "rand_like.* cannot be compiled for a GPU"),
    ],
)
def test_what_would_differ_from_eager_is_refused(function, message):
    with pytest.raises(td.UnsupportedError, match=message):
        td.jit(function)(cuda(3))


def test_autocast_is_refused_also_after_a_call_without_it():
    compiled = td.jit(lambda x: x @ x)
    compiled(x := cuda(2, 2))
    torch.set_autocast_enabled("cuda", True)
    try:
        with pytest.raises(td.UnsupportedError, match="autocast"):
            compiled(x)
    finally:
        torch.set_autocast_enabled("cuda", False)


def test_second_derivatives_and_a_scalar_on_the_cpu():
    def slopes(function):
        x, scale = cuda(4).requires_grad_(), torch.tensor(2.0, requires_grad=True)
        (first,) = torch.autograd.grad(function(x, scale), x, create_graph=True)
        return first, *torch.autograd.grad(first.sum(), [x, scale])

    def energy(x, scale):
        return (x * scale).sin().sum()

    assert_alike(slopes(td.jit(energy)), slopes(energy))


def test_requests_are_batched_on_the_gpu():
    with Serving(td.jit(lambda x: x * 2), batch_size=4, batch_timeout=0.05, pad=True) as serving:
        requests = cuda(3, 2), torch.ones(1, 2), cuda(6, 2)
        answers = [serving.submit(x) for x in requests]
        assert_alike([answer.result(60) for answer in answers], [2 * x for x in requests])


@slow
@pytest.mark.parametrize(
    "options", [{}, {"min_block_size": 1, "torch_executed_ops": ["aten.tanh"]}]
)
def test_torch_compile(options):
    torch._dynamo.reset()
    theirs = copy.deepcopy(ours := Smoother())
    compiled = torch.compile(
        ours.cuda(), backend="treadle", options={"fallback": bool(options)} | options
    )
    trains_alike(compiled, ours, theirs.cuda(), (3, 2, 4), (3, 5, 4))


@slow
def test_torch_compile_with_tensors_on_both_sides():
    def mixed(x, y):
        z = (x * y.to(x.device)).exp() + torch.arange(3, device=x.device)
        return z, z.sum().cpu() + y, y * 2, torch.ones(2, device="cuda")

    x, y = cuda(3), torch.ones(3, requires_grad=True)
    got, want = torch.compile(mixed, backend="treadle")(x, y), mixed(x, y)
    assert_alike(got, want)
    assert_alike(*(torch.autograd.grad(results[1].sum(), y) for results in (got, want)))


@slow
@pytest.mark.parametrize("freeze", [False, True])
def test_an_exported_module(freeze):
    import treadle.torch

    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.GELU(), torch.nn.LayerNorm(5))
    with torch.no_grad():
        compiled = treadle.torch.compile(model.cuda(), (x := cuda(3, 4),), freeze=freeze)
        assert_alike([compiled(x)], [model(x)])


LAYERS = {
    "lstm": (lambda nn: nn.LSTM(4, 3, 2), (5, 2, 4)),
    "gru": (lambda nn: nn.GRU(4, 3, bidirectional=True), (5, 2, 4)),
    "attention": (
        lambda nn: nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True),
        (2, 5, 8),
    ),
    "image": (
        lambda nn: nn.Sequential(
            nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.MaxPool2d(2)
        ),
        (2, 2, 6, 6),
    ),
}


@slow
@pytest.mark.parametrize("name", LAYERS)
def test_pytorchs_own_layers_train(name):
    def outcome(y, layer):
        y = y[0] if type(y) is tuple else y
        return y, *torch.autograd.grad(y.sin().sum(), list(layer.parameters()))

    make, shape = LAYERS[name]
    theirs = copy.deepcopy(ours := make(torch.nn)).double()
    got = outcome(td.jit(ours.cuda())(x := cuda(*shape)), ours)
    want = outcome(theirs(x.cpu().double()), theirs)
    assert_alike(got, [y.float().cuda() for y in want])
