from pathlib import Path

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from treadle.serving import Stepper

CONFIG = {
    "vocab_size": 40,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
}


def test_each_client_gets_the_tokens_that_transformers_gives_it_alone(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    from serve_smollm import decoder, llama

    torch.manual_seed(0)
    peer = LlamaForCausalLM(LlamaConfig(**CONFIG, tie_word_embeddings=True, initializer_range=0.3))
    weights = {name: w.numpy() for name, w in peer.state_dict().items()}
    forward, empty_cache = llama(weights, CONFIG, context=24)
    chance = np.random.default_rng(0)
    jobs = [(chance.integers(40, size=n), most) for n, most in [(1, 9), (7, 3), (4, 12), (12, 6)]]
    with Stepper(*decoder(forward, empty_cache(3), end_token=-1), slots=3) as stepper:
        sampled = [stepper.submit((jobs[0][0], 9, 2.0, 5))]
        futures = [stepper.submit((prompt, most, 0, 0)) for prompt, most in jobs]
        too_long = stepper.submit((jobs[1][0], 20, 0, 0))
        sampled.append(stepper.submit((jobs[0][0], 9, 2.0, 5)))
    for (prompt, most), future in zip(jobs, futures):
        tokens = prompt.tolist()
        for _ in range(most):
            tokens.append(peer(torch.tensor([tokens])).logits[0, -1].argmax().item())
        assert future.result().tolist() == tokens[len(prompt) :]
    first, second = (future.result().tolist() for future in sampled)
    assert first == second != futures[0].result().tolist()
    assert "do not fit" in str(too_long.exception()) and forward.compile_count == 1
