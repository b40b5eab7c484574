"""The building blocks of neural networks."""

from treadle.library.nn.activations import ffn, geglu, gelu, relu, sigmoid, silu, softplus, swiglu
from treadle.library.nn.recurrent import gru, lstm
from treadle.library.nn.rows import attention, layer_norm, log_softmax, logsumexp, rms_norm, softmax
from treadle.library.nn.windows import avg_pool, conv, conv_transpose, max_pool

__all__ = [
    "attention", "avg_pool", "conv", "conv_transpose", "ffn", "geglu", "gelu", "gru", "layer_norm",
    "log_softmax", "logsumexp", "lstm", "max_pool", "relu", "rms_norm", "sigmoid", "silu",
    "softmax", "softplus", "swiglu",
]  # fmt: skip
