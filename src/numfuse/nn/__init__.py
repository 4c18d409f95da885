"""Neural networks in plain NumPy: they run on ordinary arrays, and compile like any other code.

Channels and features come last, and any axes before those that a function uses are batch axes.
"""

from numfuse.nn._activations import (
    elu,
    gelu,
    leaky_relu,
    log_sigmoid,
    relu,
    relu6,
    sigmoid,
    silu,
    softplus,
    tanh,
)
from numfuse.nn._categories import attention, log_softmax, logsumexp, one_hot, softmax
from numfuse.nn._files import load, save
from numfuse.nn._layers import Chain, Conv, Dense, Embedding, LayerNorm
from numfuse.nn._losses import (
    absolute_error,
    binary_cross_entropy,
    cross_entropy,
    huber_loss,
    squared_error,
)
from numfuse.nn._regularisers import batch_norm, batch_statistics, dropout, layer_norm, rms_norm
from numfuse.nn._windows import avg_pool, conv, max_pool

__all__ = [
    "Chain",
    "Conv",
    "Dense",
    "Embedding",
    "LayerNorm",
    "absolute_error",
    "attention",
    "avg_pool",
    "batch_norm",
    "batch_statistics",
    "binary_cross_entropy",
    "conv",
    "cross_entropy",
    "dropout",
    "elu",
    "gelu",
    "huber_loss",
    "layer_norm",
    "leaky_relu",
    "load",
    "log_sigmoid",
    "log_softmax",
    "logsumexp",
    "max_pool",
    "one_hot",
    "relu",
    "relu6",
    "rms_norm",
    "save",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "squared_error",
    "tanh",
]
