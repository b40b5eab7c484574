"""A Llama written in plain NumPy, beside llama.cpp on the same shapes: tokens a second.

    python benchmarks/llama.py [--peer BIN] [--kinds F32,BF16,Q8_0,Q4_0] [--json FILE]

BIN holds llama-bench, llama-batched-bench and llama-quantize, built for this processor
(`-DGGML_NATIVE=ON`). With it the `gguf` package is needed. The shapes are SmolLM2-135M's, and the
weights are random, since speed does not depend on them. The logits are checked against NumPy.
The engines take turns, so that a drift in the machine's speed falls on both. The best rate counts.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import treadle as td

WIDTH, HIDDEN, HEADS, GROUPS, HEAD, LAYERS, WORDS, EPSILON = 576, 1536, 9, 3, 64, 30, 49152, 1e-5
MATRICES = {
    "attn_q": (WIDTH, WIDTH),
    "attn_k": (GROUPS * HEAD, WIDTH),
    "attn_v": (GROUPS * HEAD, WIDTH),
    "attn_output": (WIDTH, WIDTH),
    "ffn_gate": (HIDDEN, WIDTH),
    "ffn_up": (HIDDEN, WIDTH),
    "ffn_down": (WIDTH, HIDDEN),
}
STORE = {
    "F32": lambda w: w,
    "BF16": lambda w: w.astype(td.bfloat16),
    "Q8_0": lambda w: td.quantize(w, bits=8, activations=8),
    "Q4_0": lambda w: td.quantize(w, bits=4, activations=8),
}
# Sequences at once, the first position, tokens a call, and calls.
JOBS = {"prompt": (1, 0, 128, 1), "decode": (1, 0, 1, 64), "decode_8": (8, 32, 1, 64)}
ROUNDS, REPEATS = 3, 2


def llama(table, layers):
    gain = np.random.default_rng(0).uniform(0.5, 1.5, WIDTH).astype(np.float32)
    angles = np.arange(256)[:, None] * 1e5 ** -(np.arange(0, HEAD, 2) / HEAD)
    cos, sin = np.float32(np.cos(angles)), np.float32(np.sin(angles))

    def norm(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON) * gain

    def forward(cache, tokens, start):
        batch, n = tokens.shape
        end = start + n

        def split(x, count):
            return x.reshape(batch, n, GROUPS, count, HEAD).transpose(0, 2, 3, 1, 4)

        def turn(x):
            a, b, c, s = x[..., : HEAD // 2], x[..., HEAD // 2 :], cos[start:end], sin[start:end]
            return np.concatenate([a * c - b * s, a * s + b * c], -1)

        x = table[tokens].astype(np.float32)
        seen = np.arange(end) <= np.arange(start, end)[:, None]
        for (wq, wk, wv, wo, gate, up, down), (keys, values) in zip(layers, cache):
            h = norm(x)
            keys[..., start:end, :] = turn(split(h @ wk.T, 1))
            values[..., start:end, :] = split(h @ wv.T, 1)
            scores = turn(split(h @ wq.T, HEADS // GROUPS)) @ keys[..., :end, :].mT * HEAD**-0.5
            scores = np.where(seen, scores, -np.inf)
            p = np.exp(scores - scores.max(-1, keepdims=True))
            mixed = (p / p.sum(-1, keepdims=True)) @ values[..., :end, :]
            x = x + mixed.transpose(0, 3, 1, 2, 4).reshape(batch, n, WIDTH) @ wo.T
            h = norm(x)
            g = h @ gate.T
            x = x + (g / (1 + np.exp(-g)) * (h @ up.T)) @ down.T
        return norm(x[:, -1]) @ table.T

    return forward


def empty_cache(batch):
    shape = batch, GROUPS, 1, 256, HEAD
    return [[np.zeros(shape, np.float32) for _ in "kv"] for _ in range(LAYERS)]


def random_weights():
    rng = np.random.default_rng(0)
    table = 0.02 * rng.standard_normal((WORDS, WIDTH), np.float32)
    shapes = [MATRICES.values()] * LAYERS
    return table, [[0.02 * rng.standard_normal(s, np.float32) for s in each] for each in shapes]


def least_time(call, repeats):
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return min(times)


def own_meter(forward, tolerance, batch, start, n, calls):
    """A function that measures the rate of one job."""
    f, cache = td.jit(forward, freeze=True), empty_cache(batch)
    tokens = np.random.default_rng(1).integers(WORDS, size=(batch, n))
    got, wanted = f(cache, tokens, 0), forward(empty_cache(batch), tokens, 0)
    assert np.abs(got - wanted).max() < tolerance * np.abs(wanted).max()
    time.sleep(0.2)  # NumPy's threads go to sleep.

    def job():
        for k in range(calls):
            f(cache, tokens, start + k)

    return lambda: batch * n * calls / least_time(job, REPEATS)


def reading_time(size):
    """The least time in which a compiled maximum streams as many bytes."""
    words, largest = np.ones((size // 4096, 1024), np.int32), td.jit(np.max)
    return least_time(lambda: largest(words), 20)


def write_gguf(path, table, layers):
    import gguf

    out = gguf.GGUFWriter(path, "llama")
    out.add_context_length(4096)
    out.add_embedding_length(WIDTH)
    out.add_block_count(LAYERS)
    out.add_feed_forward_length(HIDDEN)
    out.add_head_count(HEADS)
    out.add_head_count_kv(GROUPS)
    out.add_layer_norm_rms_eps(EPSILON)
    out.add_rope_dimension_count(HEAD)
    out.add_vocab_size(WORDS)
    out.add_tokenizer_model("none")
    gain = np.ones(WIDTH, np.float32)
    out.add_tensor("token_embd.weight", table)
    out.add_tensor("output_norm.weight", gain)
    for k, layer in enumerate(layers):
        for name, w in [*zip(MATRICES, layer), ("attn_norm", gain), ("ffn_norm", gain)]:
            out.add_tensor(f"blk.{k}.{name}.weight", w)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def peer_rates(tools, full, kind):
    def run(tool, *words):
        command = [str(word) for word in (tools / tool, *words)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    if not (model := full.with_stem(kind)).exists():
        run("llama-quantize", full, model, kind)
    common = "-m", model, "-t", td.get_num_threads()
    sizes = "-p", 128, "-n", 64, "-r", REPEATS
    prompt, decode = json.loads(run("llama-bench", *common, *sizes, "-o", "json"))
    sizes = "-c", 2048, "-npp", 32, "-ntg", 64, "-npl", ",".join("8" * REPEATS)
    lines = run("llama-batched-bench", *common, *sizes, "--output-format", "jsonl").splitlines()
    batched = [json.loads(line)["speed_tg"] for line in lines if line.startswith("{")]
    return dict(zip(JOBS, map(max, (prompt["samples_ts"], decode["samples_ts"], batched))))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", type=Path)
    parser.add_argument("--kinds", default=",".join(STORE))
    parser.add_argument("--json", type=Path)
    args, results, ratios = parser.parse_args(), {}, []
    wide_table, wide_layers = random_weights()
    with tempfile.TemporaryDirectory() as folder:
        if args.peer:
            write_gguf(full := Path(folder, "full.gguf"), wide_table, wide_layers)
        for kind in args.kinds.split(","):
            table = STORE[kind](wide_table)
            layers = [list(map(STORE[kind], layer)) for layer in wide_layers]
            size = table.nbytes + sum(w.nbytes for layer in layers for w in layer)
            forward, tolerance = llama(table, layers), 0.05 if kind[0] == "Q" else 1e-3
            meters = {job: own_meter(forward, tolerance, *counts) for job, counts in JOBS.items()}
            ours, theirs, readings = [], [], []
            for _ in range(ROUNDS):
                theirs += [peer_rates(args.peer, full, kind)] if args.peer else []
                ours.append({job: measure() for job, measure in meters.items()})
                readings.append(reading_time(size))
            peer = {job: max(rates[job] for rates in theirs) for job in JOBS if theirs}
            for job, counts in JOBS.items():
                own = max(rates[job] for rates in ours)
                cells = [f"{kind:4} {job:8} Treadle {own:5.0f}"]
                results[f"{kind} {job}"] = row = {"treadle": {"run": 1 / own}}
                if peer:
                    row["llama.cpp"] = {"run": 1 / peer[job]}
                    ratios.append(own / peer[job])
                    cells.append(f"llama.cpp {peer[job]:5.0f}, {ratios[-1]:.2f}x")
                if job != "prompt":
                    cells.append(f"{own / counts[0] * min(readings):.0%} of the memory bound")
                print(*cells, sep=", ", flush=True)
    if ratios:
        print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")
    if args.json:
        args.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
