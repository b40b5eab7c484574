"""A Mamba block, written with PyTorch's `scan`, as one native call for any batch and length.

It needs PyTorch: `pip install ".[torch]"`.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import scan
from torch.export import Dim

import treadle.torch


def python_scan(step, state, xs):
    """What `scan` means, as a plain loop."""
    ys = []
    for x in zip(*xs):
        state, y = step(state, x)
        ys.append(y)
    return state, torch.stack(ys)


class Mamba(nn.Module):
    def __init__(self, width=64, states=16, rank=4, taps=4):
        super().__init__()
        inner, self.sizes = 2 * width, [rank, states, states]
        self.norm = nn.RMSNorm(width)
        self.expand = nn.Linear(width, 2 * inner, bias=False)
        self.conv = nn.Conv1d(inner, inner, taps, groups=inner)
        self.select = nn.Linear(inner, sum(self.sizes), bias=False)
        self.step_size = nn.Linear(rank, inner)
        self.log_decay = nn.Parameter(torch.arange(1.0, states + 1).log().repeat(inner, 1))
        self.skip = nn.Parameter(torch.ones(inner))
        self.contract = nn.Linear(inner, width, bias=False)

    def forward(self, x, scan=scan):
        """From `[batch, time, width]` to the same."""
        u, gate = self.expand(self.norm(x)).chunk(2, -1)
        u = F.silu(self.conv(F.pad(u.mT, (self.conv.kernel_size[0] - 1, 0))).mT)
        low_rank, write, read = self.select(u).split(self.sizes, -1)
        delta, decay = F.softplus(self.step_size(low_rank)), -self.log_decay.exp()

        def step(state, inputs):
            delta, u, write, read = inputs
            state = (delta[..., None] * decay).exp() * state
            state = state + (delta * u)[..., None] * write[:, None]
            return state, (state * read[:, None]).sum(-1)

        by_time = [part.transpose(0, 1).clone() for part in (delta, u, write, read)]
        _, ys = scan(step, x.new_zeros(x.shape[0], *decay.shape), by_time)
        return x + self.contract((ys.transpose(0, 1) + u * self.skip) * F.silu(gate))


@torch.no_grad()
def main():
    torch.manual_seed(0)
    model, shapes = Mamba().eval(), ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    block = treadle.torch.compile(model, (torch.randn(2, 16, 64),), dynamic_shapes=shapes)
    for batch, length in ((2, 16), (1, 1), (4, 1000)):
        x = torch.randn(batch, length, 64)
        error = (block(x) - model(x, python_scan)).abs().max()
        assert error < 1e-4
        print(f"batch {batch}, length {length}: within {error:.0e} of a plain loop")
    print(f"{block.report}, {block.compile_count} compile")


if __name__ == "__main__":
    main()
