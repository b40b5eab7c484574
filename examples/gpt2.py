"""GPT-2 in NumPy, with a key/value cache. The whole generation is one native call.

    python examples/gpt2.py "The loom was" --tokens 40 [--compare]

It needs `huggingface_hub` and `tokenizers<1`, and for `--compare`, `transformers` and PyTorch.
"""

import argparse
import json
import time

import numpy as np
from safetensors.numpy import load_file

import treadle as td

MODEL = "distilbert/distilgpt2"


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))


class GPT2:
    def __init__(self, weights, config):
        self.weights = {name.removeprefix("transformer."): w for name, w in weights.items()}
        self.layers, self.heads = config["n_layer"], config["n_head"]
        self.depth = config["n_embd"] // self.heads
        self.end_token = config["eos_token_id"]

    @classmethod
    def from_hub(cls, name=MODEL):
        from huggingface_hub import hf_hub_download

        with open(hf_hub_download(name, "config.json")) as file:
            return cls(load_file(hf_hub_download(name, "model.safetensors")), json.load(file))

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def norm(self, name, x):
        x = x - x.mean(axis=-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-5)
        return x * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def attend(self, name, x, start, cache):
        count, stop = len(x), start + len(x)
        qkv = self.linear(f"{name}.c_attn", x).reshape(count, 3, self.heads, self.depth)
        qkv = qkv.transpose(1, 2, 0, 3)
        cache[:, :, start:stop] = qkv[1:]
        scores = qkv[0] @ cache[0, :, :stop].mT * self.depth**-0.5
        visible = np.arange(stop) <= np.arange(start, stop)[:, None]
        mixed = softmax(np.where(visible, scores, -np.inf)) @ cache[1, :, :stop]
        return self.linear(f"{name}.c_proj", mixed.transpose(1, 0, 2).reshape(x.shape))

    def next_token(self, tokens, start, cache):
        """The likeliest token after these, which stand from position `start` on."""
        embeddings = self.weights["wte.weight"]
        x = embeddings[tokens] + self.weights["wpe.weight"][start + np.arange(len(tokens))]
        for k in range(self.layers):
            x = x + self.attend(f"h.{k}.attn", self.norm(f"h.{k}.ln_1", x), start, cache[k])
            hidden = gelu(self.linear(f"h.{k}.mlp.c_fc", self.norm(f"h.{k}.ln_2", x)))
            x = x + self.linear(f"h.{k}.mlp.c_proj", hidden)
        return np.argmax(embeddings @ self.norm("ln_f", x[-1]))

    @td.jit(dynamic=True)
    def generate(self, prompt, most):
        """Up to `most` greedy tokens. Each also goes to the hook "token" as soon as it is known."""
        shape = (self.layers, 2, self.heads, len(prompt) + most, self.depth)
        cache, tokens = np.empty(shape, np.float32), np.empty(most, np.int64)
        token, count = self.next_token(prompt, 0, cache), 0
        for t in range(most):
            tokens[t], count = td.hook("token", token), t + 1
            if token == self.end_token or count == most:
                break
            token = self.next_token(token[None], len(prompt) + t, cache)
        return tokens[:count]


def per_token(generate):
    """The tokens, and the least time for each in milliseconds over a few runs."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        tokens = generate()
        times.append((time.perf_counter() - start) * 1e3 / len(tokens))
    return list(map(int, tokens)), min(times)


def compare(model, prompt, most):
    import torch
    from transformers import AutoModelForCausalLM

    ours, our_time = per_token(lambda: model.generate(prompt, most))
    peer, ids = AutoModelForCausalLM.from_pretrained(MODEL), torch.from_numpy(prompt)[None]
    options = {"attention_mask": torch.ones_like(ids), "pad_token_id": model.end_token}
    theirs, their_time = per_token(
        lambda: peer.generate(ids, max_new_tokens=most, do_sample=False, **options)[
            0, len(prompt) :
        ]
    )
    print(f"same tokens as transformers: {ours == theirs}")
    print(f"for each token: Treadle {our_time:.1f} ms, transformers {their_time:.1f} ms")


def main():
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The oldest loom in the mill was")
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--compare", action="store_true", help="check and time transformers too")
    args = parser.parse_args()
    model, tokenizer = GPT2.from_hub(), Tokenizer.from_pretrained(MODEL)
    prompt = np.array(tokenizer.encode(args.prompt).ids)
    print(args.prompt, end="", flush=True)
    with td.hooks({"token": lambda t: print(tokenizer.decode([t]), end="", flush=True)}):
        model.generate(prompt, args.tokens)
    print()
    if args.compare:
        compare(model, prompt, args.tokens)


if __name__ == "__main__":
    main()
