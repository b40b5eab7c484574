"""Serves SmolLM2-135M-Instruct with continuous batching: clients join and leave between tokens.

    python examples/serve_smollm.py
    curl -N http://127.0.0.1:8000/v2/models/smollm/generate_stream \\
        -d '{"text_input": "What is a loom?", "parameters": {"max_tokens": 60}}'

It needs `huggingface_hub`, `tokenizers<1` and Treadle's `serve` extra, and downloads 270 MB.
"""

import argparse
import json
import logging
import secrets
from pathlib import Path

import ml_dtypes  # noqa: F401 (it lets NumPy read the file's bfloat16)
import numpy as np
from safetensors.numpy import load_file

import treadle as td
from treadle.serving import Stepper

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = (
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)


def llama(weights, config, context):
    """A Llama's forward pass over rows of single tokens, each with its own slot and position.

    So a prompt is many rows of one slot, and a step is one row of each slot.
    """
    heads, groups = config["num_attention_heads"], config["num_key_value_heads"]
    width = config["hidden_size"] // heads
    speeds = config["rope_theta"] ** -(np.arange(0, width, 2) / width)
    angles = np.arange(context)[:, None, None] * speeds
    cos, sin = np.float32(np.cos(angles)), np.float32(np.sin(angles))

    def linear(name, x):
        return x @ weights[f"model.{name}.weight"].T

    def norm(name, x):
        size = np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"])
        return x / size * weights[f"model.{name}.weight"]

    def turn(x, positions):
        x = x.reshape(len(x), x.shape[1] // width, width)
        a, b, c, s = x[..., : width // 2], x[..., width // 2 :], cos[positions], sin[positions]
        return np.concatenate([a * c - b * s, a * s + b * c], -1)

    def attend(name, x, keys, values, slots, positions):
        new_keys = turn(linear(f"{name}.k_proj", x), positions)
        new_values = linear(f"{name}.v_proj", x).reshape(new_keys.shape)
        queries = turn(linear(f"{name}.q_proj", x), positions) * width**-0.5
        queries = queries.reshape(len(x), groups, heads // groups, width)
        mixed = np.empty_like(queries)
        for row in range(len(x)):
            slot, at = slots[row], positions[row]
            keys[slot, :, at], values[slot, :, at] = new_keys[row], new_values[row]
            scores = queries[row] @ keys[slot, :, : at + 1].mT
            p = np.exp(scores - scores.max(-1, keepdims=True))
            mixed[row] = (p / p.sum(-1, keepdims=True)) @ values[slot, :, : at + 1]
        return linear(f"{name}.o_proj", mixed.reshape(x.shape))

    @td.jit(freeze=True, shapes={"tokens": "n", "slots": "n", "positions": "n", "wanted": "m"})
    def forward(cache, tokens, slots, positions, wanted):
        """Writes the rows' keys and values into the cache, and gives the `wanted` rows' logits."""
        x = weights["model.embed_tokens.weight"][tokens].astype(np.float32)
        for k, (keys, values) in enumerate(cache):
            h = norm(f"layers.{k}.input_layernorm", x)
            x = x + attend(f"layers.{k}.self_attn", h, keys, values, slots, positions)
            h = norm(f"layers.{k}.post_attention_layernorm", x)
            gate, up = linear(f"layers.{k}.mlp.gate_proj", h), linear(f"layers.{k}.mlp.up_proj", h)
            x = x + linear(f"layers.{k}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
        return linear("embed_tokens", norm("norm", x[wanted]))

    def empty_cache(slots):
        shape = slots, groups, context, width
        layers = range(config["num_hidden_layers"])
        return [(np.zeros(shape, np.float32), np.zeros(shape, np.float32)) for _ in layers]

    return forward, empty_cache


def decoder(forward, cache, end_token):
    """The `start` and `step` of a `Stepper`. The cache stays where it is, indexed by slot."""
    context = cache[0][0].shape[2]

    def start(request, *, slot):
        prompt, most, temperature, seed = request
        if len(prompt) + most > context:
            raise ValueError(f"{len(prompt)} + {most} tokens do not fit the context of {context}.")
        if known := len(prompt) - 1:  # The first step takes the prompt's last token.
            forward(cache, prompt[:-1], np.full(known, slot), np.arange(known), np.arange(0))
        state = {"token": prompt[-1], "position": known, "left": most}
        return state | {"slot": slot, "temperature": float(temperature), "seed": seed}

    def step(state):
        rows = np.arange(len(state["token"]))
        logits = forward(cache, state["token"], state["slot"], state["position"], rows)
        for row in np.flatnonzero(state["temperature"]):
            # The noise depends on the request alone, whatever shares its batch.
            chance = np.random.default_rng([state["seed"][row], state["position"][row]])
            logits[row] += state["temperature"][row] * chance.gumbel(size=logits.shape[1])
        state["token"] = token = logits.argmax(-1)
        state["position"] += 1
        state["left"] -= 1
        return state, token, (token == end_token) | (state["left"] == 0)

    return start, step


def token_bytes(tokenizer, end_token):
    """Each token's bytes, which may be part of a character. The vocabulary spells them as text."""
    plain = [b for b in range(256) if chr(b).isprintable() and b != ord(" ")]
    others = [b for b in range(256) if b not in plain]
    byte_of = {chr(b): b for b in plain} | {chr(256 + k): b for k, b in enumerate(others)}
    table = {k: bytes(map(byte_of.get, text)) for text, k in tokenizer.get_vocab().items()}
    return table | {end_token: b""}


def download(bits=16):
    """The weights, as the file's bfloat16 or quantized; the configuration; and the tokenizer."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    for name, w in weights.items():
        if bits < 16 and w.ndim == 2:
            # The table also makes the logits, and suffers most at 4 bits.
            weights[name] = td.quantize(w, 8 if "embed" in name else bits, activations=8)
    return weights, config, Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))


def chat(slots=8, context=1024, bits=16):
    weights, config, tokenizer = download(bits)
    forward, empty_cache = llama(weights, config, context)
    end_token = config["eos_token_id"]
    spelling = token_bytes(tokenizer, end_token)

    def read(text_input, max_tokens=128, temperature=0, seed=None):
        if not isinstance(text_input, str) or len(text_input) > 16 * context:
            raise ValueError(f"text_input must be a string of at most {16 * context} characters.")
        if type(max_tokens) is not int or max_tokens < 1:
            raise ValueError("max_tokens must be a whole number from 1 up.")
        if type(temperature) not in (int, float) or not 0 <= temperature <= 100:
            raise ValueError("temperature must be from 0 to 100.")
        seed = secrets.randbits(63) if seed is None else seed
        if type(seed) is not int or not 0 <= seed < 2**63:
            raise ValueError("seed must be a whole number from 0 to 2**63 - 1.")
        prompt = np.array(tokenizer.encode(CHAT.format(text_input)).ids)
        return prompt, max_tokens, temperature, seed

    def write(tokens):
        return b"".join(spelling[token] for token in tokens.tolist())

    start, step = decoder(forward, empty_cache(slots), end_token)
    return Stepper(start, step, slots=slots, preprocess=read, postprocess=write)


if __name__ == "__main__":
    from treadle.serving import http

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--slots", type=int, default=8, help="requests that run at once")
    parser.add_argument("--context", type=int, default=1024, help="tokens in a prompt and answer")
    parser.add_argument("--bits", type=int, default=16, choices=[16, 8, 4], help="for each weight")
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("treadle.serving").setLevel(logging.INFO)
    print("Loading and compiling the model...", flush=True)
    example = {"text_input": "Hello", "max_tokens": 2}
    stepper = chat(args.slots, args.context, args.bits)
    http.serve(stepper, name="smollm", port=args.port, example=example)
