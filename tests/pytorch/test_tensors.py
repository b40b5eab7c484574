"""Inside `td.jit`, a tensor means what it means in PyTorch."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch_support import close

import treadle as td


def same(function, *calls, compiles=None, backend="reference"):
    """Compare results, their kinds and the writes to arguments with eager's."""
    compiled = td.jit(function, backend=backend)
    for args in calls:
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        close(compiled(*ours), function(*theirs))
        close(ours, theirs)
    assert compiles is None or compiled.compile_count <= compiles
    return compiled


def matrices():
    return [(torch.randn(n, 4),) for n in (3, 5, 7)]


MEANINGS = {
    "transpose": lambda x: x.transpose(0, 1),
    "std": lambda x: (x.std(), x.var(0), x.std(1, unbiased=False)),
    "max": lambda x: (x.max(0), x.max(), x.min(dim=1, keepdim=True).values, x.max(x * 2)),
    "size": lambda x: x * x.size(0) + x.size()[1] + x.numel() + x.dim() + x.shape.numel(),
    "promotion": lambda x: (x.long() / 2, x.long() * 0.5, x.int() + x, x.half() * x.sum()),
    "scalars": lambda x: (np.float64(2) * x, x.double().sum() + x, 2 - x, 2**x, (x > 0) + 1),
    "integers": lambda x: (x.long().exp(), x.int().sum(), x.to(torch.uint8).cumsum(0) // 3),
    "repeat": lambda x: x.repeat(2, 1),
    "view": lambda x: (
        x.view(-1, 2),
        x.view(torch.int32),
        x.flatten(),
        x.reshape(len(x), 2, 2),
    ),
    "sort": lambda x: (*x.sort(0), x.argsort(), x.topk(2).indices),
    "nonzero": lambda x: (x > 0).nonzero(),
    "squeeze": lambda x: (x[:, :1].squeeze(), x.squeeze(1), x.unsqueeze(0)),
    "diagonal": lambda x: (x.diagonal(), x.take(torch.tensor([0, 5])), x.round(decimals=1)),
    "index": lambda x: (x.view(-1, 2, 2)[0, :, [1, 0]], x[x > 0], x[None, 1:, ::2], x[x[:, 0] > 0]),
    "tensor index": lambda x: (x[x[:, 0].argmax()], x[:, torch.tensor([2, 1])], x[..., -1]),
    "split": lambda x: (x.chunk(2, 1), x.split(3, 1), x.unbind(1), torch.cat(x.split(1), 1)),
    "made": lambda x: torch.zeros(x.shape[0], 4) + torch.arange(len(x))[:, None] + x.new_ones(4),
    "data": lambda x: torch.tensor([x[0, 0], 2.0, x.shape[0]]) + x.new_tensor([1, 2, 3]),
    "functional": lambda x: (F.softplus(x), F.elu(x), F.normalize(x), F.pad(x, (1, 2))),
    "losses": lambda x: (F.cross_entropy(x, x.argmax(1)), F.mse_loss(x, x.sin())),
    "numbers": lambda x: (x[0, 0].item() * x, x[0].tolist(), float(x.sum()), int(x.argmax())),
    "kinds": lambda x: (
        isinstance(x, torch.Tensor),
        isinstance(x, np.ndarray),
        torch.is_tensor(x),
        type(x) is torch.Tensor,
        x.dtype == torch.float32,
        x.device.type == "cpu",
        hasattr(x, "astype"),
        isinstance(x.shape, torch.Size),
    ),
    "ufunc": lambda x: np.tanh(x).std(),
}


@pytest.mark.filterwarnings("ignore:__array_wrap__")
@pytest.mark.parametrize("name", MEANINGS)
def test_a_tensor_means_what_it_means_in_pytorch(name):
    same(MEANINGS[name], *matrices(), compiles=2)


@pytest.mark.parametrize("name", ["transpose", "std", "max", "promotion", "made", "scalars"])
def test_it_does_so_in_a_function_without_source(name):
    code = MEANINGS[name].__code__.replace(co_filename="<nowhere>")
    same(type(same)(code, globals()), *matrices())


def test_writes_reach_the_views_that_they_reach_in_eager():
    def writes(x):
        row, flat, other = x[0], x.view(-1), x.t().reshape(-1)
        row += 1
        flat[-1] = 7
        other.mul_(3)
        x[x < -1] = 0
        x[1, [0, 2]] = 5.0
        x[:, 1].clamp_(max=0.5)
        x.data[2] -= 2
        torch.add(x[0], x[1], out=x[2])
        y = x + 1
        y.unsqueeze_(0)
        y.masked_fill_(y > 2, -1)
        return row, other, y

    same(writes, *matrices(), compiles=2, backend="cpu")


def test_numpys_functions_and_methods_still_take_tensors():
    def mixed(x):
        out = np.zeros(x.shape, x.dtype)
        out[0] = x.astype(np.float64).copy()[1]
        return out + np.concatenate([x[:1], np.tanh(x[1:])]), np.sum(x, axis=0), np.std(x)

    x = torch.randn(3, 4)
    close(td.jit(mixed)(x), [torch.as_tensor(y) for y in mixed(x.numpy())])


def test_the_bodies_of_treadles_own_control_flow_get_tensors():
    x = torch.randn(5, 4)
    total, ys = td.scan(lambda total, row: (total + row.std(), row.var()), 0.0, x)
    close((total, ys), (x.std(1).sum(), x.var(1)))
    close(td.vmap(lambda row: row.std())(x), x.std(1))
    close(td.grad(lambda x: x.std())(x), torch.func.grad(lambda x: x.std())(x))
    close(td.jit(lambda x: td.cond(x.sum() > 0, torch.sin, torch.sin, x).std())(x), x.sin().std())
    close(td.while_loop(lambda x: x.std() < 9, lambda x: x * 16, x), x * 16)
    close(td.associative_scan(lambda a, b: a.max(b), x), x.cummax(0).values)


def test_what_is_stored_or_returned_keeps_its_kind():
    class Holder:
        pass

    holder, weight = Holder(), torch.ones(3, requires_grad=True)

    def stores(x):
        holder.tensor, holder.array = x * weight, np.arange(3.0) * len(x)
        return x.numpy() * 2, torch.from_numpy(holder.array)

    array, tensor = td.jit(stores)(torch.ones(3))
    assert type(array) is np.ndarray and type(holder.array) is np.ndarray
    assert type(tensor) is torch.Tensor and holder.tensor.requires_grad
    assert type(td.jit(lambda x: torch.from_numpy(x).std())(np.arange(3.0))) is torch.Tensor


def test_an_array_and_a_tensor_do_not_share_a_program():
    spread, x = td.jit(lambda x: x.std()), torch.arange(4.0)
    close(spread(x), x.std())
    assert spread(x.numpy()) == pytest.approx(x.numpy().std())


def test_an_error_is_pytorchs_and_names_the_line():
    with pytest.raises(RuntimeError, match=r"(?s)must match.*x \+ x\.t\(\)"):
        td.jit(lambda x: x + x.t())(torch.ones(2, 3))


def test_the_default_dtype_and_autocast_are_followed():
    def made(x):
        return torch.ones(4, 4) @ x.to(torch.get_default_dtype()), x.long() / 2

    compiled, x = td.jit(made, backend="reference"), torch.randn(4, 4)
    close(compiled(x), made(x))
    with torch.autocast("cpu"):
        close(compiled(x), made(x), 2e-2)
    torch.set_default_dtype(torch.float64)
    try:
        close(compiled(x), made(x))
    finally:
        torch.set_default_dtype(torch.float32)
