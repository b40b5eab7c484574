from pathlib import Path

import numpy as np

from treadle.serving import Serving

WIDTH, VOCABULARY, MOST = 16, 12, 6
CONFIG = {"n_layer": 1, "n_head": 2, "n_embd": WIDTH, "eos_token_id": 0}


def small_weights():
    shapes = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (32, WIDTH)}
    for name in ("h.0.ln_1", "h.0.ln_2", "ln_f"):
        shapes |= {f"{name}.weight": (WIDTH,), f"{name}.bias": (WIDTH,)}
    for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"):
        width = 3 * WIDTH if name == "attn.c_attn" else WIDTH
        shapes |= {f"h.0.{name}.weight": (WIDTH, width), f"h.0.{name}.bias": (width,)}
    rng = np.random.default_rng(1)
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def test_callers_in_one_batch_get_the_tokens_that_numpy_gives_each_alone(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    from serve_gpt2 import GPT2, BatchedGPT2, padded

    prompts, weights = [[3], [5, 1, 4, 9], [7, 2]], small_weights()
    batched, single = BatchedGPT2(weights, CONFIG), GPT2(weights, CONFIG)
    options = {"batch_size": 3, "batch_timeout": 600, "hooks": ["token"], "preprocess": padded}
    with Serving(lambda ids: batched.generate(ids, MOST), **options) as serving:
        streams = [serving.stream([prompt]) for prompt in prompts]
    for prompt, (*tokens, answer) in zip(prompts, streams):
        alone = single.generate.__wrapped__(np.array(prompt), MOST).tolist()
        assert [event.value.item() for event in tokens[: len(alone)]] == alone
        assert answer.value.tolist() == [alone + [0] * (MOST - len(alone))]
    assert serving.stats()["batches"] == 1
