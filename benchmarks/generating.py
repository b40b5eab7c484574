"""Time `generate()` of transformers with `model.forward = td.jit(model.forward)`, beside eager.

The first figure is for the first prompt, and so holds both compiles. The tokens must be eager's.
"""

import run

MODELS = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
PROMPTS = (
    "The capital of France is",
    "Once upon a time there was a very small dog that lived by the sea, and",
    "def fibonacci",
)
TOKENS = 20


def with_treadle(model):
    import treadle as td

    model.forward = td.jit(model.forward)


ENGINES = {"treadle": with_treadle, "torch": lambda model: None}


def measure(name, engine):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32").eval()
    tokenizer = AutoTokenizer.from_pretrained(name)

    def generate(prompt):
        settings = {"max_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}
        return model.generate(**tokenizer(prompt, return_tensors="pt"), **settings).tolist()

    want = list(map(generate, PROMPTS))
    engine(model)
    times, got = zip(*(run.timed(generate, (prompt,)) for prompt in PROMPTS))
    if list(got) != want:
        return {"failed": "other tokens than eager's"}
    if (count := getattr(model.forward, "compile_count", 0)) > 2:
        return {"failed": f"{count} compiles"}
    return {"run": min(times[1:]), "first": times[0], "resized": times[1]}


if __name__ == "__main__":
    run.main(__file__, MODELS, ENGINES, measure)
