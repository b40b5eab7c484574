"""Time a training step of other people's PyTorch loops, at 200 steps, beside eager and Inductor.

The programs are those of `make torch-libraries`, which installs them. `first` is the first call,
`first backward` the first backward pass, and `resized` the first step at another length.
Inductor unrolls the loops, so it is stopped after `PATIENCE` seconds. The environment can set that,
and `STEPS`.
"""

import copy
import os
import signal
import sys
import warnings
from pathlib import Path

import run

sys.path.append(str(Path(__file__).parents[1] / "tests"))

STEPS, PATIENCE = int(os.environ.get("STEPS", 200)), int(os.environ.get("PATIENCE", 300))
NAMED = (
    "lstm_cell sinkhorn packed_lstm crf_likelihood snntorch torchdiffeq_rk4 torchdiffeq_dopri5 "
    "transformers_mamba"
)
OTHERS = "ncps_cfc ncps_ltc mambapy entmax another_crf torchrecurrent geomloss min_gru"


def with_treadle(module):
    import treadle as td

    return td.jit(module)


def with_inductor(module):
    import torch

    if hasattr(signal, "alarm"):
        signal.alarm(PATIENCE)
    return torch.compile(module)


ENGINES = {"treadle": with_treadle, "torch": lambda module: module, "inductor": with_inductor}


def measure(name, engine):
    import torch
    from torch_libraries import PROGRAMS

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    module, make = PROGRAMS[name]()
    twin, call = copy.deepcopy(module), engine(module)
    args = make(STEPS)

    def loss(function, *args):
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in args]
        return torch.utils._pytree.tree_leaves(function(*inputs))[0].square().sum()

    def step(*args):
        module.zero_grad()
        loss(call, *args).backward()

    first, got = run.timed(loss, (call, *args))
    backward, _ = run.timed(got.backward, ())
    if not (error := run.error(got.item(), loss(twin, *args).item())) < 1e-3:
        return {"failed": f"wrong result, error {error}"}
    figures = {"first": first, "first backward": backward, "run": run.steady(step, args, 0.5)}
    if engine is not with_inductor:  # It would unroll the loop again.
        figures["resized"], _ = run.timed(step, make(STEPS - 7))
    return figures


if __name__ == "__main__":
    run.main(__file__, {name: name for name in f"{NAMED} {OTHERS}".split()}, ENGINES, measure)
