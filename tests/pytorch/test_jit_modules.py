"""`td.jit` of modules and of PyTorch's loops, against eager."""

import copy
import ctypes
import shutil
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn
from torch_support import Reversed, close, gradients

import treadle as td
from treadle.serving import Serving

LENGTHS = (3, 6, 11)


def trains_alike(module, make, compiles=1, **options):
    """Results and gradients at three lengths, and whatever the module keeps."""
    twin = copy.deepcopy(module)
    compiled = td.jit(module, **{"backend": "reference"} | options)
    own, theirs = (list(x.parameters()) if isinstance(x, nn.Module) else [] for x in (module, twin))
    for n in LENGTHS:
        args = make(n)
        torch.manual_seed(n)
        got = gradients(compiled, args, own)
        torch.manual_seed(n)
        close(got, gradients(twin, args, theirs), 1e-4)
        if own:
            close(module.state_dict(), twin.state_dict())
    assert compiled.compile_count <= compiles
    return compiled


def sequence(n):
    return (torch.randn(n, 2, 4),)


class Cell(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.cell, self.drop, self.out = nn.LSTMCell(4, 5), nn.Dropout(dropout), nn.Linear(5, 3)

    def forward(self, xs):
        state, outputs = None, []
        for x in xs:
            state = self.cell(x, state)
            outputs.append(self.out(self.drop(state[0])))
        return torch.stack(outputs, 1)


def test_a_loop_over_a_cell_stays_a_loop():
    trains_alike(Cell(), sequence, backend="cpu")


def test_dropout_in_a_loop_follows_the_seed_and_keeps_its_mask():
    trains_alike(Cell(0.4), sequence, backend="cpu")


def test_sinkhorn_with_while_and_item():
    def sinkhorn(cost):
        kernel, u, error = torch.exp(-cost.abs()), torch.ones(cost.shape[0]), 1.0
        while error > 1e-4:
            v = 1 / (kernel.t() @ u) / 4
            u, before = 1 / (kernel @ v) / cost.size(0), u
            error = (u - before).abs().max().item()
        return u[:, None] * kernel * v

    trains_alike(sinkhorn, lambda n: (torch.randn(n, 4),), compiles=2)


LAYERS = {
    "convolution": lambda: nn.Sequential(
        nn.Conv1d(2, 4, 3, padding=1), nn.BatchNorm1d(4), nn.ReLU(True), nn.MaxPool1d(2)
    ),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0),
    "lstm": lambda: nn.LSTM(4, 3, 2, bidirectional=True, dropout=0.3),
    "gru": lambda: nn.GRU(4, 3, batch_first=True),
    "norms": lambda: nn.Sequential(nn.LayerNorm(4), nn.GroupNorm(1, 2), nn.PReLU(), nn.Flatten()),
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_pytorchs_own_layers(name):
    trains_alike(LAYERS[name](), sequence, compiles=2)


class Packed(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer(4, 3, 2, bidirectional=True)

    def forward(self, xs, lengths):
        output, state = self.layer(rnn.pack_padded_sequence(xs, lengths, enforce_sorted=False))
        return rnn.pad_packed_sequence(output, batch_first=True), state


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_packed_sequences(layer):
    def batch(n):
        return torch.randn(n, 3, 4), torch.tensor([1, n - n % 2, 2])

    trains_alike(Packed(layer), batch)


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.heads = nn.ModuleDict({"a": nn.Tanh(), "b": nn.Identity()})
        self.scales = nn.ParameterList([torch.randn(4), torch.randn(4)])
        self.register_buffer("seen", torch.zeros(4))
        self.calls, self.gain = 0, 1.0

    def forward(self, x):
        for k, layer in enumerate(self.layers[:2]):
            x = layer(x) * self.scales[k]
        for k in range(1, len(self.layers)):
            x = self.layers[k](x).to(next(self.parameters()).dtype)
        self.seen = self.seen + x.detach().mean((0, 1))
        self.calls += self.training
        return [nn.Softmax(-1)(head(x)) * self.gain for head in self.heads.values()]


def test_containers_and_what_forward_assigns():
    module = Containers()
    trains_alike(module, sequence, compiles=3)
    assert module.calls == 3 and "seen" in dict(module.named_buffers())


def test_a_module_stays_live():
    module, (x,) = Containers().eval(), sequence(3)
    compiled = td.jit(module, backend="reference")
    compiled(x)[0].sum().backward()
    torch.optim.SGD(module.parameters(), lr=0.5).step()
    module.gain, module.layers[1] = 2.0, nn.Linear(4, 4)
    close(compiled(x), module(x))
    assert compiled.compile_count == 1
    seen = []
    module.layers[0].register_forward_pre_hook(lambda _, args: args[0] * 2)
    hook = module.layers[2].register_forward_hook(lambda _, args, y: seen.append(y) or -y)
    close(compiled(x), module(x))
    close(*seen)
    hook.remove()
    close(compiled(x), module(x))


def test_no_grad_and_detach():
    @torch.no_grad()
    def scale(x):
        return x.abs().max()

    def function(x):
        with torch.no_grad():
            shift, row = x.mean(), x[0]
            with torch.enable_grad():
                kept = x * 3
        y = x * 1
        y.data.mul_(2)
        return (x - shift) / scale(x) + kept * x.detach() + y + (row + 0).detach()

    trains_alike(function, sequence, compiles=2)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.save_for_backward(x)
        ctx.slope = slope
        return (x > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient / (1 + ctx.slope * x.abs()) ** 2, None


def test_a_custom_function_uses_its_own_backward():
    def neuron(xs):
        level, total = torch.zeros_like(xs[0]), 0
        for x in xs.unbind(0):
            spike = Spike.apply(level + x, 3.0)
            level, total = 0.9 * level + x - spike, total + Reversed.apply(spike * x)
        return total

    trains_alike(neuron, sequence)


def test_a_parameter_that_the_loss_does_not_reach_gets_no_gradient():
    student, teacher, spare = (nn.Linear(4, 3) for _ in range(3))

    def forward(x):
        with torch.no_grad():
            teacher.weight.data.lerp_(student.weight, 0.1)
        return student(x) - teacher(x).detach(), spare(x)

    td.jit(forward, backend="reference")(*sequence(3))[0].sum().backward()
    assert [x.weight.grad is None for x in (student, teacher, spare)] == [False, True, True]


def test_activations_have_eagers_gradients_at_their_kinks():
    names = "softplus elu celu leaky_relu logsigmoid hardsigmoid hardswish mish"
    functions = [torch.sign, *(getattr(nn.functional, name) for name in names.split())]

    def each(x):
        return [function(row) for function, row in zip(functions, x)]

    x = torch.tensor([0.0, 3, -3, 20, 100, -100]).repeat(len(functions), 1)
    close(gradients(td.jit(each, backend="reference"), [x]), gradients(each, [x]))


def test_a_distribution_is_sampled_in_a_loop():
    def scores(xs):
        found = []
        for x in xs:
            policy = torch.distributions.Categorical(logits=x)
            found.append(policy.log_prob(policy.sample()))
        return torch.stack(found)

    trains_alike(scores, sequence)


def test_draws_follow_the_seed():
    generator = torch.Generator()

    def draws(x):
        noise = [
            torch.randn_like(row) + torch.rand(4) * torch.bernoulli(row.sigmoid()) for row in x
        ]
        return x * torch.stack(noise), torch.randperm(len(x)), torch.multinomial(x[0].abs(), 2)

    trains_alike(draws, sequence)
    own = td.jit(lambda: torch.randn(3, generator=generator))
    generator.manual_seed(1)
    close((own(), own()), tuple(torch.randn(2, 3, generator=generator.manual_seed(1))))


def test_an_operator_without_a_converter():
    def wave(xs):
        total = 0
        for x in xs:
            total = total + torch.special.zeta(2.5, x.abs() + 1) * torch.special.airy_ai(x.detach())
        return total

    with pytest.raises(td.UnsupportedError, match=r"(?s)special_zeta.*fallback=True.*total \+"):
        td.jit(wave)(*sequence(3))
    trains_alike(wave, sequence, fallback=True)


def test_transformations_and_saving_take_a_module(tmp_path):
    module, (x,) = Cell().eval(), sequence(5)
    compiled = td.jit(module, backend="reference")
    with torch.no_grad():
        gradient = td.grad(lambda x: compiled(x).square().sum())(x)
        close(td.vmap(compiled)(torch.stack([x, -x])), torch.stack([module(x), module(-x)]))
    close(gradient, torch.func.grad(lambda x: module(x).square().sum())(x))
    td.save(tmp_path / "cell", compiled, x)
    (longer,) = sequence(9)
    close(torch.from_numpy(td.load(tmp_path / "cell")(longer.numpy())), module(longer).detach())


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_a_module_is_exported_to_c(tmp_path):
    module, (x,), result = Cell().eval(), sequence(9), torch.empty(2, 9, 3)
    td.export(tmp_path / "cell", td.jit(module), *sequence(5))
    command = ["cc", "-shared", "cell.o", "-o", "cell.so", "-lm", "-lpthread"]
    subprocess.run(command, cwd=tmp_path, check=True)
    words = map(ctypes.c_int64, (9, 2, x.data_ptr(), result.data_ptr(), 0))
    assert ctypes.CDLL(str(tmp_path / "cell.so")).cell(*words) == 0
    close(result, module(x).detach())


def test_it_needs_neither_dynamo_nor_sympy():
    program = """
import sys, treadle as td
assert "torch" not in sys.modules
import torch
td.jit(torch.nn.LSTMCell(2, 3))(torch.ones(4, 2))[0].sum().backward()
layers = torch.nn.Sequential(torch.nn.Softplus(), torch.nn.LeakyReLU(), torch.nn.ELU())
loss = lambda x, y: torch.nn.functional.cross_entropy(layers(x), y)
td.jit(loss, backend="reference")(torch.ones(4, 2), torch.ones(4).long())
assert not {"torch._dynamo", "sympy"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_gradient_mode_can_be_set_by_a_statement():
    def function(x):
        torch.set_grad_enabled(False)
        scale = x.std()
        torch.set_grad_enabled(True)
        return x / scale

    trains_alike(function, sequence, compiles=2)
    with torch.enable_grad():
        td.jit(stop, backend="reference")(torch.ones(2))
        assert not torch.is_grad_enabled()


def stop(x):
    torch.set_grad_enabled(False)
    return x + 1


def test_lists_of_unequal_lengths_can_be_returned():
    def paths(x, lengths):
        return [[row[t].argmax().item() for t in range(n)] for row, n in zip(x, lengths)]

    x, lengths = torch.randn(3, 6, 4), torch.tensor([6, 2, 4])
    assert td.jit(paths, backend="reference")(x, lengths) == paths(x, lengths)


def test_a_module_can_be_served():
    module = nn.Sequential(nn.Linear(4, 3), nn.Softmax(-1)).requires_grad_(False)
    x = torch.randn(2, 4)
    with Serving(td.jit(module, backend="reference")) as serving:
        close(serving.submit(x).result(), module(x))


def test_generate_compiles_once_for_prompts_and_once_for_steps():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=2, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval()
    prompts = [torch.randint(1, 50, (1, n)) for n in (5, 9, 3)]

    def answers():
        return [model.generate(x, max_new_tokens=4, do_sample=False).tolist() for x in prompts]

    want = answers()
    model.forward = td.jit(model.forward, backend="reference")
    assert answers() == want and model.forward.compile_count == 2


def test_torch_compile_says_once_that_it_has_unrolled_a_loop():
    def total(xs):
        h = xs[0]
        for x in xs:
            h = h + x
        return h

    options = {"backend": "treadle", "options": {"backend": "reference"}, "dynamic": False}
    with pytest.warns(UserWarning, match="td.jit would keep it a loop") as seen:
        for n in (25, 26):
            torch.compile(total, **options)(torch.ones(n, 2))
    assert sum("td.jit" in str(x.message) for x in seen) == 1


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.low, self.high, self.deep, self.after = (nn.Linear(4, 4) for _ in range(5))

    def forward(self, xs, levels, limit):
        total = self.first(xs[0])
        for x, level in zip(xs, levels):
            if level > 0:
                total = total + self.high(x)
                if level > 5:
                    total = self.deep(total).tanh()
            else:
                total = total * self.low(x)
        while limit > 0:
            total, limit = self.after(total), limit - 1
        return total


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_parameters_of_skipped_code_get_no_gradient(backend):
    module = Experts()
    compiled, own = td.jit(module, backend=backend), list(module.parameters())
    for levels, limit in [([0, 0, 0], 0), ([1, 1, 1], 2), ([0, 7, 0], 0), ([7, 1, 7], 1)]:
        args = *sequence(3), torch.tensor(levels), torch.tensor(limit)
        close(gradients(compiled, args, own), gradients(module, args, own))
    assert compiled.compile_count == 1


def test_rounding_gives_zeros_and_detaching_gives_none():
    def run(a, b, c):
        return a.round(), b.detach() * c.floor()

    args = torch.randn(3, 2).unbind()
    close(gradients(td.jit(run, backend="reference"), args), gradients(run, args))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_a_parameter_is_followed_wherever_its_data_goes(dtype):
    layer, x = nn.Linear(3, 3).to(dtype), torch.eye(3, dtype=dtype)
    compiled, data = td.jit(layer), layer.weight.data
    for new in (data, data, data.t(), data._neg_view(), data * 2, data, data[:1].expand(3, 3)):
        layer.weight.data = new
        close(compiled(x), layer(x), 0.02)
    layer.weight.data = data.clone()
    storage = weakref.ref(layer.weight.untyped_storage())
    compiled(x), compiled(x)
    layer.weight.data = data
    assert storage() is None


def test_a_custom_function_may_fail_inside_a_try():
    class Pick(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, k):
            return x * x[k]

        @staticmethod
        def backward(ctx, gradient):
            return 3 * gradient, None

    def run(x, k):
        try:
            return Pick.apply(x, k)
        except IndexError:
            return -x

    compiled = td.jit(run, backend="reference")
    for k in (1, 7):
        args = torch.randn(3), torch.tensor(k)
        close(gradients(compiled, args), gradients(run, args))


def test_the_statistics_of_a_norm_have_no_gradient():
    def run(x):
        by_row = torch.native_layer_norm(x, (3,), None, None, 1e-5)
        return by_row, torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)

    args = (torch.randn(5, 3),)
    close(gradients(td.jit(run, backend="reference"), args), gradients(run, args), 1e-4)
