"""Compile other people's PyTorch loops unchanged, and compare results and gradients with eager.

Each program runs at three lengths. It fails the run if it is wrong or compiles more than twice,
or if it is refused and is not listed in `REFUSED`.
"""

import argparse
import copy
import sys
import traceback
import warnings

import torch
from torch import nn
from torch.nn.utils import rnn
from torch_support import close, gradients

import treadle as td

BATCH, WIDTH = 4, 16
PROGRAMS = {}
REFUSED = {"spikingjelly"}  # Its loop is inside an operator of its own.


def program(make):
    """`make()` gives a module, and a function from a length to its arguments."""
    PROGRAMS[make.__name__] = make
    return make


class Calling(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *args):
        return self.function(*self.parts, *args)


def time_first(n):
    return (torch.randn(n, BATCH, WIDTH),)


def batch_first(n):
    return (torch.randn(BATCH, n, WIDTH),)


def tagged(n):
    mask = torch.arange(n)[:, None] < torch.tensor([n, n - 1, 2, n // 2 + 1])
    return torch.randn(n, BATCH, 5), torch.randint(5, (n, BATCH)), mask


@program
def lstm_cell():
    def run(cell, xs):
        h = c = xs.new_zeros(xs.size(1), WIDTH)
        outputs = []
        for t in range(xs.size(0)):
            h, c = cell(xs[t], (h, c))
            outputs.append(h)
        return torch.stack(outputs)

    return Calling(run, nn.LSTMCell(WIDTH, WIDTH)), time_first


@program
def sinkhorn():
    def run(cost):
        kernel, u, error = torch.exp(-cost), torch.ones(len(cost)), 1.0
        while error > 1e-3:
            v = 1 / (kernel.t() @ u)
            u, before = WIDTH / len(cost) / (kernel @ v), u
            error = (u / before - 1).abs().max().item()
        return u[:, None] * kernel * v

    return Calling(run), lambda n: (torch.rand(n, WIDTH) * 8,)


@program
def packed_lstm():
    def run(lstm, xs, lengths):
        output, state = lstm(rnn.pack_padded_sequence(xs, lengths, enforce_sorted=False))
        return rnn.pad_packed_sequence(output)[0], state

    return Calling(run, nn.LSTM(WIDTH, WIDTH)), lambda n: (*time_first(n), tagged(n)[2].sum(0))


@program
def crf_likelihood():
    from torchcrf import CRF

    return CRF(5), tagged


@program
def crf_decode():
    from torchcrf import CRF

    return Calling(lambda crf, x, _, mask: crf.decode(x, mask), CRF(5)), tagged


@program
def snntorch():
    import snntorch as snn

    def run(first, lif1, second, lif2, xs):
        mem1, mem2, spikes, levels = lif1.init_leaky(), lif2.init_leaky(), [], []
        for step in range(len(xs)):
            spike, mem1 = lif1(first(xs[step]), mem1)
            spike, mem2 = lif2(second(spike), mem2)
            spikes.append(spike)
            levels.append(mem2)
        return torch.stack(spikes), torch.stack(levels)

    layers = nn.Linear(WIDTH, 32), snn.Leaky(0.9), nn.Linear(32, 8), snn.Leaky(0.9)
    return Calling(run, *layers), time_first


def _ode(method):
    from torchdiffeq import odeint

    class Field(nn.Sequential):
        def forward(self, t, y):
            return super().forward(y)

    def run(field, y, t):
        return odeint(field, y, t.detach(), method=method, rtol=1e-5, atol=1e-6)

    field = Field(nn.Linear(2, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 2)).double()
    return Calling(run, field), lambda n: (
        torch.randn(BATCH, 2).double(),
        torch.linspace(0, 2, n).double(),
    )


@program
def torchdiffeq_rk4():
    return _ode("rk4")


@program
def torchdiffeq_dopri5():
    return _ode("dopri5")


@program
def transformers_mamba():
    from transformers import MambaConfig, MambaModel

    config = MambaConfig(vocab_size=50, hidden_size=WIDTH, state_size=4, num_hidden_layers=2)
    run = Calling(lambda model, ids: model(ids, use_cache=False)[0], MambaModel(config))
    return run, lambda n: (torch.randint(50, (BATCH, n)),)


# These were chosen before any of them was tried.


@program
def ncps_cfc():
    from ncps.torch import CfC

    return CfC(WIDTH, 8), batch_first


@program
def ncps_ltc():
    from ncps.torch import LTC

    return LTC(WIDTH, 8), batch_first


@program
def mambapy():
    from mambapy.mamba import Mamba, MambaConfig

    return Mamba(MambaConfig(WIDTH, 1, pscan=False)), batch_first


@program
def entmax():
    from entmax import entmax_bisect

    return Calling(lambda x: entmax_bisect(x, 1.5)), lambda n: (torch.randn(BATCH, n),)


@program
def another_crf():
    from TorchCRF import CRF

    return CRF(5, use_gpu=False), lambda n: [x.transpose(0, 1).contiguous() for x in tagged(n)]


@program
def spikingjelly():
    from spikingjelly.activation_based import neuron

    def run(node, xs):
        node.reset()
        return node(xs * 2)

    return Calling(run, neuron.LIFNode(step_mode="m")), time_first


@program
def torchrecurrent():
    from torchrecurrent import MGU

    return MGU(WIDTH, 8), time_first


@program
def geomloss():
    from geomloss import SamplesLoss

    loss = SamplesLoss("sinkhorn", blur=0.2, diameter=4.0, backend="tensorized")
    return loss, lambda n: (torch.rand(n, 2), torch.rand(n + 1, 2))


@program
def min_gru():
    from minGRU_pytorch import minGRU

    def run(cell, xs):
        state, outputs = None, []
        for x in xs.split(1, dim=1):
            output, state = cell(x, state, return_next_prev_hidden=True)
            outputs.append(output)
        return torch.cat(outputs, 1)

    return Calling(run, minGRU(WIDTH)), batch_first


def judge(name, lengths):
    torch.manual_seed(0)
    module, make = PROGRAMS[name]()
    twin, compiled = copy.deepcopy(module), td.jit(module)
    for n in lengths:
        args = make(n)
        close(step(compiled, module, args, name), step(twin, twin, args, name), 2e-4)
    assert compiled.compile_count <= 2, f"{compiled.compile_count} compiles"
    return f"matches, {compiled.compile_count} compiles"


def step(function, module, args, name):
    if name == "crf_decode":
        return function(*args)
    return gradients(function, args, list(module.parameters()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PROGRAMS), help="by default all")
    parser.add_argument("--lengths", type=int, nargs="+", default=[20, 7, 33])
    parser.add_argument("--verbose", action="store_true", help="show tracebacks")
    args, failed = parser.parse_args(), False
    torch.set_num_threads(1)
    td.set_num_threads(1)
    warnings.simplefilter("ignore")
    for name in args.names:
        try:
            verdict = judge(name, args.lengths)
        except Exception as error:
            verdict = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
            failed |= name not in REFUSED or not isinstance(error, td.TreadleError)
            if args.verbose:
                traceback.print_exc(-6)
        print(f"{name}: {verdict}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
