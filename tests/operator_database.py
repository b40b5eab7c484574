"""Run PyTorch's operator database through either route into Treadle, and compare with eager.

An entry matches if all of its samples do. Any other outcome but a refusal fails the run.
"""

import argparse
import collections
import copy
import logging
import random
import sys
import types
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import treadle as td
import treadle.torch
from treadle.torch._export import Export

VERDICTS = ("wrong", "error", "refused", "not exportable", "matches")  # Worst first.
ENTRIES = {op.full_name: op for op in op_db if torch.float32 in op.supported_dtypes("cpu")}
UNINITIALISED = ("empty", "new_empty", "resize")


def up_to_sign(result):
    """Singular vectors and eigenvectors are defined only so far."""
    return [x.abs() for x in result]


def thin_factors(result):
    if isinstance(result, torch.Tensor):
        return result
    u, s, v = result
    return s, u[..., : s.shape[-1]].abs(), v[..., : s.shape[-1], : s.shape[-1]].abs()


# For results that are not unique: the part that is.
CANONICAL = {
    "linalg.eigh": up_to_sign,
    "linalg.svd": thin_factors,
    "svd": thin_factors,
    "svd_lowrank": thin_factors,
    "pca_lowrank": thin_factors,
    "mode": lambda result: result[0],
}


class Sample(torch.nn.Module):
    """An operator and one sample, as a function of the tensors in it."""

    def __init__(self, op, sample):
        super().__init__()
        leaves, self.structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.op = op
        self.others = [None if isinstance(x, torch.Tensor) else [x] for x in leaves]
        self.examples = lambda: copy.deepcopy(tuple(filter(torch.is_tensor, leaves)))

    def forward(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if other is None else other[0] for other in self.others]
        args, kwargs = self.structure.unflatten(leaves)
        return self.op(*args, **kwargs)


def tracked(tensors, gradients):
    return [x.requires_grad_() for x in tensors if gradients and x.is_floating_point()]


def outcome(function, tensors, name, gradients):
    """What is compared: the result, the arguments afterwards, and perhaps their gradients."""
    inputs = tracked(tensors, gradients)
    torch.manual_seed(42)  # The seed that the database gives its random operators.
    result = pytree.tree_leaves(CANONICAL.get(name, lambda x: x)(function(*tensors)))
    if name.startswith(UNINITIALISED):
        return [torch.zeros_like(x) for x in result]
    outputs = [x for x in result if torch.is_tensor(x) and x.requires_grad]
    loss = sum((x.real * torch.arange(x.numel()).reshape(x.shape).cos()).sum() for x in outputs)
    found = torch.autograd.grad(loss, inputs, materialize_grads=True) if outputs else []
    return [*result, *tensors, *(x.to_dense() for x in found)]


def runs_in_torch(program, module):
    """Export sometimes records an assertion that the very example fails."""
    try:
        program.module()(*module.examples())
    except RuntimeError:
        return False
    return True


def through_jit(name, module, backend, gradients):
    """The database wraps some operators in Python of its own, which is converted too."""
    leaves = [other and other[0] for other in module.others]
    function = module.op.op

    def apply(args, kwargs):
        return function(*args, **kwargs)

    def call(*tensors):
        given = iter(tensors)
        mixed = [next(given) if other is None else x for other, x in zip(module.others, leaves)]
        return compiled(*module.structure.unflatten(mixed))

    if "wrapper_set_seed" in getattr(getattr(function, "__code__", None), "co_names", ()):
        space = function.__globals__ | {"wrapper_set_seed": _unseeded}
        parts = function.__name__, function.__defaults__, function.__closure__
        function = types.FunctionType(function.__code__, space, *parts)
    compiled = td.jit(apply, backend=backend)
    return outcome(call, module.examples(), name, gradients)


def _unseeded(op, *args, **kwargs):
    return op(*args, **kwargs)


def judge_sample(name, sample, backend, gradients, jit):
    module = Sample(ENTRIES[name], sample)
    try:
        want = outcome(module, module.examples(), name, gradients)
        examples = module.examples()
        tracked(examples, gradients)
        program = None if jit else Export(module, examples, None, None).program
    except Exception as error:
        return "not exportable", repr(error)
    try:
        if jit:
            got = through_jit(name, module, backend, gradients)
        else:
            compiled = treadle.torch.compile(program, backend=backend)
            got = outcome(compiled, module.examples(), name, gradients)
    except td.UnsupportedError as error:
        return "refused", (str(error) + "\n").split("\n")[not jit]
    except Exception as error:
        return "error" if jit or runs_in_torch(program, module) else "not exportable", repr(error)
    try:
        assert len(got) == len(want), f"{len(got)} results instead of {len(want)}"
        for a, b in zip(got, want):
            inexact = torch.is_tensor(b) and (b.is_floating_point() or b.is_complex())
            scale = float(b.abs().nan_to_num(0, 0, 0).max()) if inexact and b.numel() else 0.0
            tolerance = {"rtol": 1e-4, "atol": 1e-5 * max(min(scale, 1e3), 1)} if inexact else {}
            torch.testing.assert_close(a, b, equal_nan=True, **tolerance)
    except (AssertionError, TypeError) as error:
        return "wrong", str(error)
    return "matches", ""


def judge(name, samples, backend="cpu", gradients=False, jit=False):
    """The worst verdict over at most this many of an entry's samples, and the reason for it."""
    torch.manual_seed(0)
    found = list(enumerate(ENTRIES[name].sample_inputs("cpu", torch.float32)))
    chosen = random.Random(0).sample(found, min(samples, len(found)))
    verdicts = [("not exportable", "it has no samples")] * (not chosen)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for number, sample in chosen:
            verdict, reason = judge_sample(name, sample, backend, gradients, jit)
            verdicts.append((verdict, f"sample {number}: {' '.join(reason.split())[:240]}"))
    return min(verdicts, key=lambda pair: VERDICTS.index(pair[0]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ENTRIES), help="entries; by default all")
    parser.add_argument("--samples", type=int, default=2, help="the most to run of each entry")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--gradients", action="store_true", help="compare gradients too")
    parser.add_argument("--jit", action="store_true", help="go through td.jit")
    args = parser.parse_args()
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    counts = collections.Counter()
    for name in args.names:
        verdict, reason = judge(name, args.samples, args.backend, args.gradients, args.jit)
        counts[verdict] += 1
        if verdict != "matches":
            print(f"{verdict}: {name}, {reason}", flush=True)
    print(f"{len(args.names)} entries:", ", ".join(f"{counts[v]} {v}" for v in VERDICTS[::-1]))
    too_few = len(args.names) == len(ENTRIES) and counts["matches"] < 400
    return int(bool(counts["wrong"] or counts["error"] or too_few))


if __name__ == "__main__":
    sys.exit(main())
