"""Small random versions of the models in `make torch-models`, and one with its real weights."""

import pretrained
import pytest
import torch
import transformers as hf
from torch_support import close, gradients, through_dynamo

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SMALL | {"vocab_size": 50, "intermediate_size": 24}
MODELS = {
    "bert": lambda: hf.BertModel(hf.BertConfig(**TEXT)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SMALL, vocab_size=50)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, num_key_value_heads=2)),
    "resnet": lambda: hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1], image_size=33)
    ),
    "vit": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(**SMALL, intermediate_size=24, image_size=12, patch_size=4)
    ),
    "whisper": lambda: hf.models.whisper.modeling_whisper.WhisperEncoder(
        hf.WhisperConfig(**SMALL, encoder_ffn_dim=24, num_mel_bins=5, max_source_positions=10)
    ),
    "minilm": lambda: pretrained.load("minilm"),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_one_native_call_from_one_compile(name):
    model = MODELS[name]()
    if name != "minilm":  # Fresh biases are zero and fresh gains are one, which would hide faults.
        with torch.no_grad():
            for weight in model.parameters():
                weight += 0.2 * torch.randn_like(weight)
    compiled, error = pretrained.compare(model)
    assert (compiled.report.native_calls, compiled.compile_count) == (1, 1)
    assert error < 1e-4


@pytest.mark.filterwarnings("error:Treadle")
def test_a_language_model_trains_under_torch_compile():
    config = hf.LlamaConfig(**TEXT | {"num_hidden_layers": 1}, num_key_value_heads=2)
    model, ids = hf.LlamaForCausalLM(config), torch.randint(50, (2, 6))

    def loss(ids):
        return model(ids, labels=ids, use_cache=False).loss

    got, want = (gradients(f, [ids], model.parameters()) for f in (through_dynamo(loss, ()), loss))
    close(got, want)
