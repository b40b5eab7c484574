"""Streams GPT-2's tokens to concurrent callers, who share each step of one native call.

    python examples/serve_gpt2.py                  # four callers in this process
    python examples/serve_gpt2.py --port 8000      # or over HTTP, as server-sent events:
    curl -N http://127.0.0.1:8000/v2/models/gpt2/infer_stream -d \\
        '{"inputs": [{"name": "text", "datatype": "BYTES", "shape": [1], "data": ["The loom"]}]}'

It needs `huggingface_hub` and `tokenizers<1`, and for HTTP, Treadle's `serve` extra.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from gpt2 import GPT2, MODEL, gelu, softmax

import treadle as td
from treadle.serving import Serving

PADDING = -1
PROMPTS = ["The oldest loom in the mill was", "To bake bread, first", "In 1969,", "My dog likes"]


class BatchedGPT2(GPT2):
    """GPT-2 over rows of prompts. They are padded on the left, so that all end at one position."""

    def attend(self, name, x, start, cache, visible):
        rows, count, _ = x.shape
        qkv = self.linear(f"{name}.c_attn", x).reshape(rows, count, 3, self.heads, self.depth)
        qkv, stop = qkv.transpose(2, 0, 3, 1, 4), start + count
        cache[:, :, :, start:stop] = qkv[1:]
        scores = qkv[0] @ cache[0, :, :, :stop].mT * self.depth**-0.5
        mixed = softmax(np.where(visible[:, None], scores, -np.inf)) @ cache[1, :, :, :stop]
        return self.linear(f"{name}.c_proj", mixed.transpose(0, 2, 1, 3).reshape(x.shape))

    def next_token(self, tokens, start, cache, padding):
        """For each row, the likeliest token after these, which stand from column `start` on."""
        seen = np.arange(start + tokens.shape[1])
        new = seen[start:, None]
        # Padding sees only itself, which keeps its softmax finite, and nothing else sees it.
        visible = (seen == new) | ((seen < new) & (seen >= padding[:, None, None]))
        positions = np.maximum(seen[start:] - padding[:, None], 0)
        embeddings = self.weights["wte.weight"]
        x = embeddings[np.maximum(tokens, 0)] + self.weights["wpe.weight"][positions]
        for k in range(self.layers):
            normed = self.norm(f"h.{k}.ln_1", x)
            x = x + self.attend(f"h.{k}.attn", normed, start, cache[k], visible)
            hidden = gelu(self.linear(f"h.{k}.mlp.c_fc", self.norm(f"h.{k}.ln_2", x)))
            x = x + self.linear(f"h.{k}.mlp.c_proj", hidden)
        return np.argmax(self.norm("ln_f", x[:, -1]) @ embeddings.T, axis=-1)

    @td.jit(dynamic=True)
    def generate(self, prompts, most):
        """`most` greedy tokens for each row. A row that has ended repeats the end token."""
        rows, width = prompts.shape
        padding = (prompts == PADDING).sum(axis=1)
        cache = np.empty((self.layers, 2, rows, self.heads, width + most, self.depth), np.float32)
        tokens = np.full((rows, most), self.end_token)
        token = self.next_token(prompts, 0, cache, padding)
        for t in range(most):
            tokens[:, t] = td.hook("token", token)
            ended = token == self.end_token
            if ended.all() or t + 1 == most:
                break
            token = self.next_token(token[:, None], width + t, cache, padding)
            token = np.where(ended, self.end_token, token)
        return tokens


def padded(prompts):
    """Rows of token ids, padded to a multiple of 16, so that near lengths can share a batch."""
    if not all(prompts):
        raise ValueError("A prompt is empty.")
    width = -(-max(map(len, prompts)) // 16) * 16
    return np.array([[PADDING] * (width - len(ids)) + ids for ids in prompts])


def main():
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--port", type=int, help="serve over HTTP instead")
    args = parser.parse_args()
    model, tokenizer = BatchedGPT2.from_hub(), Tokenizer.from_pretrained(MODEL)
    serving = Serving(
        lambda prompts: model.generate(prompts, args.tokens),
        batch_size=8,
        batch_timeout=0.02,  # A caller who just misses a batch waits for all its tokens.
        hooks=["token"],
        preprocess=lambda text: padded([tokenizer.encode(prompt).ids for prompt in text]),
        postprocess=lambda tokens: {"text": tokenizer.decode_batch(tokens.tolist())},
    )
    if args.port is not None:
        from treadle.serving import http

        http.serve(serving, name="gpt2", port=args.port, example=["Hello"])
        return

    def call(number, prompt):
        for event in serving.stream([prompt]):
            if event.name == "token":
                print(f"[{number}]{tokenizer.decode(event.value)!r} ", end="", flush=True)
        return prompt + event.value["text"][0]

    with serving, ThreadPoolExecutor(len(args.prompts)) as callers:
        texts = list(callers.map(call, range(len(args.prompts)), args.prompts))
    print("\n", *map(repr, texts), sep="\n")
    print(f"\n{len(texts)} callers, {serving.stats()['batches']} native call(s)")


if __name__ == "__main__":
    main()
