"""Time pretrained models under `torch.compile(backend="treadle")` and `td.jit`, beside peers."""

import resource

import numpy as np
import run
from engines import onnx_session
from workloads import normal


def tokens(batch):
    return lambda n: (np.random.default_rng(0).integers(1000, 20000, (batch, n)),)


def images(n):
    return (normal(0, 1, 3, n, n),)


MODELS = {
    "minilm_1x16": ("sentence-transformers/all-MiniLM-L6-v2", tokens(1), 16),
    "minilm_8x128": ("sentence-transformers/all-MiniLM-L6-v2", tokens(8), 128),
    "distilgpt2_1x64": ("distilbert/distilgpt2", tokens(1), 64),
    "resnet50_1x224": ("microsoft/resnet-50", images, 224),
}


def load(name):
    import torch
    from transformers import AutoModel

    class HiddenStates(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = AutoModel.from_pretrained(name)
            self.model.config.use_cache = False

        def forward(self, x):
            mask = {} if x.is_floating_point() else {"attention_mask": torch.ones_like(x)}
            return self.model(x, **mask).last_hidden_state

    torch.set_grad_enabled(False)
    return HiddenStates().eval()


def with_torch(**options):
    def engine(module, example):
        import torch
        import torch._inductor.config

        torch._inductor.config.freezing = True
        call = torch.compile(module, fullgraph=True, **options) if options else module
        return lambda x: call(torch.from_numpy(x)).numpy()

    return engine


def with_jit(**options):
    def engine(module, example):
        import torch

        import treadle as td

        call = td.jit(module, **options)
        return lambda x: call(torch.from_numpy(x)).numpy()

    return engine


ENGINES = {
    "treadle": with_torch(backend="treadle"),
    "treadle-frozen": with_torch(backend="treadle", options={"freeze": True}),
    "treadle-jit": with_jit(),
    "treadle-jit-frozen": with_jit(freeze=True),
    "torch": with_torch(),
    "dynamo": with_torch(backend="eager"),  # What `torch.compile` costs before any back end.
    "inductor": with_torch(backend="inductor"),
    "onnxruntime": lambda module, example: onnx_session(module, example, free=range(4)),
}


def measure(model, engine):
    name, make_inputs, size = model
    module, usual, other = load(name), make_inputs(size), make_inputs(size - 7)
    build, call = run.timed(engine, (module, usual))
    first, got = run.timed(call, usual)
    steady = run.steady(call, usual, seconds=3)
    resized, got_other = run.timed(call, other)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    eager = ENGINES["torch"](module, usual)
    errors = run.error(got, eager(*usual)), run.error(got_other, eager(*other))
    if not all(e < 1e-4 for e in errors):
        return {"failed": f"wrong result, errors {errors}"}
    return {"run": steady, "first": build + first, "resized": resized, "peak": peak}


if __name__ == "__main__":
    run.main(__file__, MODELS, ENGINES, measure)
