"""Train a character-level GRU, and let it write.

The model is written for one sequence, as a loop. `vmap` gives it a batch and `value_and_grad` its
gradient, and a whole training step, with Adam's update, is one native call.

    python examples/char_gru.py [TEXT_FILE]

Without a file it learns the source of Python's `argparse`.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import treadle as td


def initial_weights(letters, hidden, rng):
    def normal(*shape):
        return (rng.standard_normal(shape) / shape[0] ** 0.5).astype(np.float32)

    return {
        "embedding": normal(letters, 3 * hidden),
        "recurrent": normal(hidden, 3 * hidden),
        "output": normal(hidden, letters),
        "bias": np.zeros(letters, np.float32),
    }


def advance(weights, state, letter):
    """The next state, and the scores of the letter to come."""
    x_reset, x_keep, x_new = np.split(weights["embedding"][letter], 3)
    h_reset, h_keep, h_new = np.split(state @ weights["recurrent"], 3)
    reset, keep = td.nn.sigmoid(x_reset + h_reset), td.nn.sigmoid(x_keep + h_keep)
    state = keep * state + (1 - keep) * np.tanh(x_new + reset * h_new)
    return state, state @ weights["output"] + weights["bias"]


def surprise(weights, text):
    """The mean negative log-likelihood of each letter, given those before it."""
    state, total = np.zeros_like(weights["output"][:, 0]), 0.0
    for t in range(len(text) - 1):
        state, scores = advance(weights, state, text[t])
        total -= td.nn.log_softmax(scores)[text[t + 1]]
    return total / (len(text) - 1)


@td.jit
def train_step(weights, means, squares, batch, step, rate=5e-3):
    """One step of Adam, in place. Returns the loss."""
    loss, gradient = td.value_and_grad(lambda w: td.vmap(surprise, (None, 0))(w, batch).mean())(
        weights
    )
    rate *= (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
    for name, slope in gradient.items():
        means[name] += 0.1 * (slope - means[name])
        squares[name] += 0.001 * (slope * slope - squares[name])
        weights[name] -= rate * means[name] / (np.sqrt(squares[name]) + 1e-8)
    return loss


@td.jit
def write(weights, letter, noise):
    """One letter for each row of Gumbel noise, which turns the best score into a sample."""
    state, letters = np.zeros_like(weights["output"][:, 0]), []
    for row in noise:
        state, scores = advance(weights, state, letter)
        letter = np.argmax(scores + 0.5 * row)
        letters.append(letter)
    return np.array(letters)


def train(text, steps, hidden=128, batch=32, length=64):
    """The loss at each step, and a sample of the trained model's writing."""
    alphabet, codes = np.unique(list(text), return_inverse=True)
    rng = np.random.default_rng(0)
    weights = initial_weights(len(alphabet), hidden, rng)
    means, squares = ({name: np.zeros_like(w) for name, w in weights.items()} for _ in range(2))
    losses = []
    for step in range(1, steps + 1):
        starts = rng.integers(len(codes) - length, size=(batch, 1))
        losses.append(train_step(weights, means, squares, codes[starts + np.arange(length)], step))
        if step == 1 or step % 100 == 0:
            print(f"step {step:4}: {np.mean(losses[-20:]):.3f} nats a letter")
    letters = write(weights, codes[0], rng.gumbel(size=(400, len(alphabet))))
    return losses, "".join(alphabet[letters])


if __name__ == "__main__":
    file = Path(sys.argv[1] if len(sys.argv) > 1 else argparse.__file__)
    print(train(file.read_text(encoding="utf-8"), steps=1000)[1])
