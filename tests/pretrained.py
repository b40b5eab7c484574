"""Compile pretrained models with `treadle.torch.compile`, and compare them with eager PyTorch.

Each must be one native call from one compile, right to 1e-4 of its output's scale.
"""

import argparse
import sys
import time

import torch
import transformers
from torch.export import Dim

import treadle.torch

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "resnet50": "microsoft/resnet-50",
    "vit": "google/vit-base-patch16-224",
    "whisper": "openai/whisper-tiny",
}
HEADS = {
    "distilgpt2": transformers.AutoModelForCausalLM,
    "smollm2": transformers.AutoModelForCausalLM,
    "resnet50": transformers.AutoModelForImageClassification,
    "vit": transformers.AutoModelForImageClassification,
}


def load(name):
    model = HEADS.get(name, transformers.AutoModel).from_pretrained(MODELS[name], dtype="float32")
    return model.encoder if name == "whisper" else model


def tokens(config, batch, length):
    """Token ids, of which the last row is half padding."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, (length + 1) // 2 :] = 0
    return {"input_ids": torch.randint(config.vocab_size, (batch, length)), "attention_mask": mask}


def calls_for(model):
    """The keyword arguments of some calls, the first being the example, and the axes that vary."""
    config, name = model.config, model.main_input_name
    if name == "input_ids":
        calls = [tokens(config, *shape) for shape in ((2, 9), (1, 1), (1, 16), (3, 3), (5, 37))]
        return calls, {key: {0: Dim.DYNAMIC, 1: Dim.DYNAMIC} for key in calls[0]}
    if name == "pixel_values":
        shape = (3, *[getattr(config, "image_size", 224)] * 2)
    else:
        shape = (config.num_mel_bins, 2 * config.max_source_positions)
    return [{name: torch.randn(1, *shape)}], None


@torch.no_grad()
def compare(model, **options):
    """The compiled model, and its largest error as a share of the output's scale."""
    torch.manual_seed(0)
    model.eval().config.use_cache = False
    calls, shapes = calls_for(model)
    compiled = treadle.torch.compile(model, (), calls[0], dynamic_shapes=shapes, **options)
    errors = []
    for call in calls:
        got, want = compiled(**call), model(**call)
        assert type(got) is type(want) and got.keys() == want.keys()
        errors += [(got[key] - x).abs().max() / x.abs().max() for key, x in want.items()]
    return compiled, torch.stack(errors).max().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=" ".join(MODELS))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    passed = True
    for name in parser.parse_args().names:
        model, start = load(name), time.perf_counter()
        compiled, error = compare(model)
        counts = compiled.report.native_calls, compiled.compile_count
        passed &= error < 1e-4 and counts == (1, 1)
        figures = f"{compiled.report}, {counts[1]} compile, error {error:.1e}"
        print(f"{name}: {figures}, {time.perf_counter() - start:.0f} s", flush=True)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
