"""Serves MiniLM's sentence embeddings from a saved file, in an environment without PyTorch.

Where PyTorch and `transformers` are installed, write the folder once:

    python examples/serve_minilm.py export minilm

The rest needs only that folder, `tokenizers<1` and Treadle's `serve` extra:

    python examples/serve_minilm.py compare minilm "A cat sleeps" "A kitten naps" "Rates rose"
    python examples/serve_minilm.py serve minilm --port 8000
    curl http://127.0.0.1:8000/v2/models/minilm/infer -d \\
        '{"inputs": [{"name": "text", "datatype": "BYTES", "shape": [1], "data": ["A cat"]}]}'

To send token ids instead of text, `treadle serve minilm/model.safetensors` is enough.
"""

import argparse
from pathlib import Path

import numpy as np

import treadle as td
from treadle.serving import Serving

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256


def export(folder):
    import torch
    from transformers import AutoModel, AutoTokenizer

    import treadle.torch

    class Embedder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = AutoModel.from_pretrained(MODEL)

        def forward(self, ids):
            mask = ids != self.bert.config.pad_token_id
            hidden = self.bert(ids, attention_mask=mask.long()).last_hidden_state
            total = (hidden * mask[..., None]).sum(1)
            return {"embedding": torch.nn.functional.normalize(total, dim=-1)}

    embedder, tokenizer = Embedder().eval(), AutoTokenizer.from_pretrained(MODEL)
    texts = ["Two sentences", "of two different lengths"]
    ids = tokenizer(texts, padding=True, return_tensors="pt").input_ids
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens", max=MAX_TOKENS)}
    with torch.no_grad():
        compiled = treadle.torch.compile(
            embedder, (ids,), dynamic_shapes={"ids": sizes}, freeze=True
        )
        folder.mkdir(parents=True, exist_ok=True)
        td.save(folder / "model.safetensors", compiled, ids)
        tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
        error = td.load(folder / "model.safetensors")(ids)["embedding"] - embedder(ids)["embedding"]
    print(f"Wrote {folder}. Its embeddings are within {error.abs().max():.0e} of PyTorch's.")


def embedding_service(folder):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(MAX_TOKENS)
    # Texts share a batch when they are padded to one length: here, a multiple of 16.
    tokenizer.enable_padding(pad_to_multiple_of=16)

    def tokenize(text):
        return np.array([encoding.ids for encoding in tokenizer.encode_batch(list(text))])

    return Serving(td.load(folder / "model.safetensors"), preprocess=tokenize)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["export", "compare", "serve"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("texts", nargs="*", default=["A cat sleeps", "A kitten naps", "Rates rose"])
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    if args.action == "export":
        export(args.folder)
    elif args.action == "serve":
        from treadle.serving import http

        http.serve(embedding_service(args.folder), name="minilm", port=args.port, example=["Hi"])
    else:
        with embedding_service(args.folder) as serving:
            futures = [serving.submit([text]) for text in args.texts]
        embeddings = np.concatenate([future.result()["embedding"] for future in futures])
        for text, similarity in zip(args.texts, embeddings @ embeddings[0]):
            print(f"{similarity:6.3f}  {text}")


if __name__ == "__main__":
    main()
