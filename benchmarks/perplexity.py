"""SmolLM2-135M-Instruct's perplexity with quantized weights, beside plain NumPy in float32.

    python benchmarks/perplexity.py [--bits 8 4] [--text FILE]

The default text was written for this script by a model. It needs what the example needs.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import serve_smollm as example

TEXT = """The ferry to the island leaves twice a day in winter, and only when the wind allows. \
Marta had missed the morning boat by four minutes, so she sat in the harbour cafe with a pot of \
tea and read the notes that her uncle had left. He had kept bees for thirty years, and wrote down \
everything: the weight of each hive in autumn, the day that the first willow flowered, the price \
of sugar. Between the figures were remarks about the neighbours, most of them unkind and all of \
them funny.

A colony survives the cold by gathering into a ball around its queen. The bees on the outside \
press together to keep the heat in, while those in the middle shiver their flight muscles to make \
more of it. They take turns, and they eat as they go, so a hive that is too light in October will \
be silent by March. Damp is a greater danger than frost. Water from the bees' own breath collects \
under the lid and drips back on them, which is why a careful keeper leaves a small gap at the top.

When the afternoon boat came, the sea had turned the colour of slate. There were six passengers, \
a crate of oranges and a new boiler for the school. The skipper, who remembered her as a child, \
asked whether she meant to sell the house. She said that she had not decided. It would depend on \
the roof, on what the bank said, and on whether anything was still alive in the nine white boxes \
at the bottom of the garden.

The path from the pier climbs past a chapel and a field of sheep. By the time she reached the gate \
it was nearly dark, and she had to find the key by feeling along the ledge above the door. She did \
not go in at once. Instead she walked down through the wet grass, knelt beside the first hive, put \
her ear against the wood and knocked. For a moment there was nothing. Then came a low, steady hum, \
like an engine a long way off."""


def log_chances(forward, empty_cache, tokens):
    """For each token but the last, the logarithm of every next token's chance."""
    places = np.arange(len(tokens) - 1)
    return log_softmax(forward(empty_cache(1), tokens[:-1], 0 * places, places, places), axis=-1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bits", type=int, nargs="+", default=[8, 4], choices=[16, 8, 4])
    parser.add_argument("--text", type=Path)
    args = parser.parse_args()
    weights, config, tokenizer = example.download()
    tokens = np.array(tokenizer.encode(args.text.read_text() if args.text else TEXT).ids[:2048])

    def perplexity(logs):
        return np.exp(-logs[np.arange(len(logs)), tokens[1:]].mean())

    weights = {name: w.astype(np.float32) for name, w in weights.items()}
    forward, empty_cache = example.llama(weights, config, len(tokens))
    wanted = log_chances(forward.__wrapped__, empty_cache, tokens)
    print(f"{len(tokens)} tokens; float32: {perplexity(wanted):.3f}", flush=True)
    for bits in args.bits:
        got = log_chances(*example.llama(example.download(bits)[0], config, len(tokens)), tokens)
        change = perplexity(got) / perplexity(wanted) - 1
        agreement = (got.argmax(-1) == wanted.argmax(-1)).mean()
        print(f"{bits} bits: {perplexity(got):.3f} ({change:+.2%}),", end=" ")
        print(f"with the same likeliest token at {agreement:.1%} of positions", flush=True)


if __name__ == "__main__":
    main()
