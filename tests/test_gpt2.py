"""The GPT-2 example against `transformers`, on a small model with random weights."""

import runpy
from pathlib import Path

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import treadle as td

GPT2 = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "gpt2.py"))["GPT2"]


def test_greedy_tokens_stream_from_one_program():
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 32, "vocab_size": 20, "n_positions": 64}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.4)
    peer = GPT2LMHeadModel(config).eval()
    # Ending on a token that the model is known to give makes sure that the early stop is reached.
    end = int(peer.generate(torch.arange(1, 6)[None], max_new_tokens=4, do_sample=False)[0, -1])
    config.eos_token_id = end
    model = GPT2({k: w.numpy() for k, w in peer.state_dict().items()}, config.to_dict())
    lengths = []
    for length in (5, 1, 2, 17, 30):
        prompt = np.arange(length) % 19 + 1
        streamed = []
        with td.hooks({"token": streamed.append}):
            tokens = model.generate(prompt, 20).tolist()
        ids = torch.from_numpy(prompt)[None]
        want = peer.generate(
            ids, max_new_tokens=20, do_sample=False, eos_token_id=end, pad_token_id=0
        )
        assert tokens == streamed == want[0, length:].tolist()
        lengths.append(len(tokens))
    assert lengths[0] <= 4 < max(lengths)
    assert model.generate.compile_count == 1
