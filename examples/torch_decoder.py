"""Greedy decoding, written with `torch.while_loop` and `.item()`, as one native call.

The loop, its key-value cache and its test for the end token all run without Python. The weights are
random, so the tokens mean nothing; they are checked against a plain loop that has no cache.

It needs PyTorch: `pip install ".[torch]"`.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import treadle.torch

VOCABULARY, WIDTH, HEADS, LAYERS, CONTEXT = 200, 64, 4, 2, 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        layers = nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        self.feed = nn.Sequential(nn.LayerNorm(WIDTH), *layers)

    def project(self, x):
        """Queries, keys and values `[heads, time, depth]` for `x[time, width]`."""
        return self.attend(x).unflatten(1, (3, HEADS, -1)).permute(1, 2, 0, 3).unbind()

    def finish(self, x, attended):
        x = x + self.mix(attended.transpose(0, 1).flatten(1))
        return x + self.feed(x)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, prompt, end):
        """The prompt and its continuation, up to the `end` token or the end of the context."""
        given = prompt.shape[0]

        def more(t, tokens, *caches):
            return (t < CONTEXT - 1) & ((t < given) | (tokens[t[None]][0] != end))

        def step(t, tokens, *caches):
            here, seen = t[None], t.item() + 1
            torch._check(seen >= 1)
            torch._check(seen <= CONTEXT)
            x, updated = self.words(tokens[here]) + self.places(here), []
            for block, keys, values in zip(self.blocks, caches[::2], caches[1::2]):
                query, key, value = block.project(x)
                keys, values = keys.index_copy(1, here, key), values.index_copy(1, here, value)
                weights = (query @ keys[:, :seen].mT * query.shape[-1] ** -0.5).softmax(-1)
                x = block.finish(x, weights @ values[:, :seen])
                updated += [keys, values]
            chosen = torch.where(t + 1 < given, tokens[here + 1], self.head(x).argmax(-1))
            return t + 1, tokens.index_copy(0, here + 1, chosen), *updated

        tokens = F.pad(prompt, (0, CONTEXT - given))
        caches = [torch.zeros(HEADS, CONTEXT, WIDTH // HEADS) for _ in range(2 * LAYERS)]
        t, tokens, *_ = torch.while_loop(more, step, (torch.tensor(0), tokens, *caches))
        return tokens[: t.item() + 1]

    def plainly(self, prompt, end):
        """The same tokens, from the whole sequence at each step."""
        tokens = prompt
        while len(tokens) < CONTEXT and (tokens is prompt or tokens[-1] != end):
            x = self.words(tokens) + self.places(torch.arange(len(tokens)))
            for block in self.blocks:
                attended = F.scaled_dot_product_attention(*block.project(x), is_causal=True)
                x = block.finish(x, attended)
            tokens = torch.cat([tokens, self.head(x[-1:]).argmax(-1)])
        return tokens


@torch.no_grad()
def main():
    torch.manual_seed(0)
    model, never = Decoder().eval(), torch.tensor(-1)
    shapes = ({0: Dim("prompt", max=CONTEXT - 1)}, None)
    generate = treadle.torch.compile(
        model, (torch.tensor([1, 2, 3]), never), dynamic_shapes=shapes, freeze=True
    )
    for prompt in (torch.tensor([1, 2, 3]), torch.tensor([7]), torch.arange(10)):
        end = generate(prompt, never)[len(prompt) + 8]  # A token that is sure to come up.
        tokens = generate(prompt, end)
        assert torch.equal(tokens, model.plainly(prompt, end))
        print(prompt.tolist(), "->", tokens[len(prompt) :].tolist())
    print(f"{generate.report}, {generate.compile_count} compile")


if __name__ == "__main__":
    main()
