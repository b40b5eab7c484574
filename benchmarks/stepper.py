"""Eight clients of SmolLM2-135M-Instruct through a `Stepper`, beside one request at a time.

    python benchmarks/stepper.py [--clients 8] [--requests 16] [--rounds 3] [--bits 16]

Prompts and answers are of mixed lengths, and the time includes reading the prompts. Each client's
greedy tokens are compared with those that it got alone. It needs what the example needs.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter

import numpy as np

import treadle as td
from treadle.serving import Stepper

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import serve_smollm as example

TOPICS = ["looms", "bread", "the moon", "a lighthouse", "rivers", "chess", "bees", "glass"]
NEVER = -1  # As the end token, so that each answer is as long as was asked.


def workload(tokenizer, count):
    chance = np.random.default_rng(0)
    for k in range(count):
        text = f"Tell me about {TOPICS[k % len(TOPICS)]}." + " Go into detail." * (k % 5)
        prompt = np.array(tokenizer.encode(example.CHAT.format(text)).ids)
        yield prompt, int(chance.integers(16, 97)), 0, 0


def measure(start, step, slots, clients, requests):
    """Tokens a second, the median seconds to a first token, and each request's tokens."""

    def client(request):
        began, events = perf_counter(), stepper.stream(request)
        first = next(events)
        return perf_counter() - began, [event.value.item() for event in [first, *events]]

    with Stepper(start, step, slots=slots) as stepper, ThreadPoolExecutor(clients) as pool:
        began = perf_counter()
        waits, answers = zip(*pool.map(client, requests))
        return sum(map(len, answers)) / (perf_counter() - began), np.median(waits), answers


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"clients": 8, "requests": 16, "rounds": 3, "bits": 16}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    weights, config, tokenizer = example.download(args.bits)
    forward, empty_cache = example.llama(weights, config, 256)
    start, step = example.decoder(forward, empty_cache(args.clients), NEVER)
    requests = list(workload(tokenizer, args.requests))
    measure(start, step, 1, 1, requests[:1])
    print(f"{args.clients} clients, {args.requests} requests, {td.get_num_threads()} threads")
    for _ in range(args.rounds):
        alone = measure(start, step, 1, args.clients, requests)
        together = measure(start, step, args.clients, args.clients, requests)
        for name, (rate, wait, _) in {"one at a time": alone, "together": together}.items():
            print(f"{name:>14}: {rate:5.0f} tokens/s, first token after {wait:.2f} s")
        same = sum(a == b for a, b in zip(alone[2], together[2]))
        print(f"{together[0] / alone[0]:.2f}x; {same} of {len(requests)} answers are the same")


if __name__ == "__main__":
    main()
