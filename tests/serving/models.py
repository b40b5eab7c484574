"""Models for the servers that the tests start."""

import time
from pathlib import Path

import numpy as np

import treadle as td
from treadle.serving import Serving, Stepper


def echo(x):
    return x


def affine(x, shift, scale=2):
    if (x == 13).any():
        raise ValueError("unlucky")
    return {"y": x * scale + shift, "total": x.sum(axis=1)}


def gated(x):
    """Doubles `x`, once there is a file called `open` in the working folder."""
    while not Path("open").exists():
        time.sleep(0.005)
    return np.repeat(x * 2, 1 + 2_000_000 * (x[0, 0] == 7), axis=1)


def chatter(x):
    """Never ends while anyone listens."""
    while True:
        td.hook("step", np.repeat(x / 7, 10_000, axis=1))
        time.sleep(0.002)


chatty = Serving(chatter, hooks=["step"], max_buffer=1 << 20)


mixed = {"default": affine, "echo": echo}


def _start_spelling(text_input, repeat=1, *, slot):
    data = text_input.encode(errors="surrogateescape")
    if not data:
        raise ValueError("The text is empty.")
    return {"text": np.resize(bytearray(data), 32), "size": len(data), "t": 0, "repeat": repeat}


def _spell(state):
    t, size = state["t"], state["size"]
    byte = state["text"][np.arange(len(t)), t % size]
    if ord("!") in byte:
        raise RuntimeError("Too loud.")
    return state | {"t": t + 1}, byte, t + 1 == size * state["repeat"]


def speller(**options):
    """Says its text again, a byte at each step, and fails at an exclamation mark."""
    return Stepper(_start_spelling, _spell, postprocess=np.ndarray.tobytes, **options)
