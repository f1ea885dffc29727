"""GPU operators that are called as in NumPy: CuPy arrays run CUDA kernels, NumPy arrays run a reference.

>>> import cukern as ck, numpy as np
>>> q = k = v = np.ones((1, 4, 2, 8), ck.bfloat16)  # (batch, tokens, heads, head size)
>>> ck.attention(q, k, v, causal=True).shape
(1, 4, 2, 8)
"""

import importlib as _importlib
import typing as _typing

from cukern import dist, optim, random, testing, tree
from cukern._base import dtypes as _dtypes
from cukern._base.performance import PerformanceWarning
from cukern._dispatch.checks import checks
from cukern._dispatch.placement import asnumpy
from cukern._ops.attention import api as _attention
from cukern._ops.attention.decode import api as _decode
from cukern._ops.attention.decode.append import append_kv
from cukern._ops.attention.decode.merge import merge_attention
from cukern._ops.axes import broadcast_to, expand_dims, flip, moveaxis, squeeze
from cukern._ops.elementwise.api import (
    abs,
    add,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    ceil,
    clip,
    cos,
    divide,
    equal,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    floor_divide,
    gelu,
    greater,
    greater_equal,
    invert,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    log2,
    log_sigmoid,
    logaddexp,
    logical_and,
    logical_not,
    logical_or,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    power,
    reciprocal,
    relu,
    remainder,
    round,
    rsqrt,
    sigmoid,
    sign,
    silu,
    sin,
    softplus,
    sqrt,
    square,
    subtract,
    swiglu,
    tanh,
    where,
)
from cukern._ops.experts.api import grouped_linear, moe
from cukern._ops.gemm.api import linear, matmul, outer
from cukern._ops.gemm.einsum import einsum
from cukern._ops.gemm.mlp import gelu_mlp, swiglu_mlp
from cukern._ops.index.api import embedding, one_hot, scatter_add, take, take_along_axis
from cukern._ops.memory import accumulate_grad, ascontiguousarray, astype, copyto, fill
from cukern._ops.quantized.api import dequantize, quantize
from cukern._ops.quantized.array import Quantized
from cukern._ops.random import dropout
from cukern._ops.rearrange import pad, roll, tile
from cukern._ops.reduce.api import all, any, argmax, argmin, logsumexp, max, mean, min, norm, prod, std, sum, var
from cukern._ops.rope import rope
from cukern._ops.rows.cross_entropy import cross_entropy
from cukern._ops.rows.linear_cross_entropy import linear_cross_entropy
from cukern._ops.rows.norms import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from cukern._ops.rows.softmax import log_softmax, softmax
from cukern._ops.sampling import sample
from cukern._ops.scan import cumsum
from cukern._ops.shapes import concatenate, masked_fill, repeat, stack, tril, triu
from cukern._ops.sort.api import argsort, sort, top_k
from cukern._ops.sort.bincount import bincount
from cukern._ops.views import reshape, slice, split, swapaxes, transpose
from cukern._tools.bench import bench
from cukern._tools.config import show_config
from cukern._tools.explain import explain
from cukern._transforms.attention.api import programmable as _programmable
from cukern._transforms.attention.block_mask import BlockMask, block_mask
from cukern._transforms.capture.api import capture
from cukern._transforms.fuse.api import fuse
from cukern._transforms.grad.api import grad, stop_gradient, value_and_grad, vjp
from cukern._transforms.grad.checkpoint import checkpoint
from cukern._transforms.grad.custom_vjp import custom_vjp
from cukern._transforms.grad.evaluate import evaluate
from cukern._version import __version__

attention = _programmable(_attention.attention)
attention_backward = _programmable(_attention.attention_backward)
attention_decode = _programmable(_decode.attention_decode)
attention_qkv = _programmable(_attention.attention_qkv)
attention_varlen = _programmable(_attention.attention_varlen)

__all__ = [
    "BlockMask",
    "PerformanceWarning",
    "Quantized",
    "__version__",
    "abs",
    "accumulate_grad",
    "add",
    "add_layer_norm",
    "add_rms_norm",
    "all",
    "any",
    "append_kv",
    "argmax",
    "argmin",
    "argsort",
    "ascontiguousarray",
    "asnumpy",
    "astype",
    "attention",
    "attention_backward",
    "attention_decode",
    "attention_qkv",
    "attention_varlen",
    "bench",
    "bfloat16",
    "bincount",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "block_mask",
    "broadcast_to",
    "capture",
    "ceil",
    "checkpoint",
    "checks",
    "clip",
    "concatenate",
    "copyto",
    "cos",
    "cross_entropy",
    "cumsum",
    "custom_vjp",
    "dequantize",
    "dist",
    "divide",
    "dropout",
    "einsum",
    "embedding",
    "equal",
    "erf",
    "evaluate",
    "exp",
    "exp2",
    "expand_dims",
    "explain",
    "expm1",
    "fill",
    "flip",
    "floor",
    "floor_divide",
    "fuse",
    "gelu",
    "gelu_mlp",
    "grad",
    "greater",
    "greater_equal",
    "grouped_linear",
    "invert",
    "isfinite",
    "isinf",
    "isnan",
    "layer_norm",
    "less",
    "less_equal",
    "linear",
    "linear_cross_entropy",
    "log",
    "log1p",
    "log2",
    "log_sigmoid",
    "log_softmax",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logsumexp",
    "masked_fill",
    "matmul",
    "max",
    "maximum",
    "mean",
    "merge_attention",
    "min",
    "minimum",
    "models",
    "moe",
    "moveaxis",
    "multiply",
    "negative",
    "norm",
    "not_equal",
    "one_hot",
    "optim",
    "outer",
    "pad",
    "power",
    "prod",
    "quantize",
    "random",
    "reciprocal",
    "relu",
    "remainder",
    "repeat",
    "reshape",
    "rms_norm",
    "roll",
    "rope",
    "round",
    "rsqrt",
    "sample",
    "scatter_add",
    "show_config",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "slice",
    "softmax",
    "softplus",
    "sort",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "stop_gradient",
    "subtract",
    "sum",
    "swapaxes",
    "swiglu",
    "swiglu_mlp",
    "take",
    "take_along_axis",
    "tanh",
    "testing",
    "tile",
    "top_k",
    "transpose",
    "tree",
    "tril",
    "triu",
    "value_and_grad",
    "var",
    "vjp",
    "vm",
    "where",
]

if _typing.TYPE_CHECKING:
    from ml_dtypes import bfloat16

    from cukern import models, vm
else:
    _LAZY_MODULES = ("models", "vm")  # imported on first use, to keep `import cukern` quick

    def __getattr__(name: str) -> object:
        if name == "bfloat16":
            return _dtypes.ml_dtypes().bfloat16
        if name in _LAZY_MODULES:
            return _importlib.import_module(f"cukern.{name}")
        raise AttributeError(f"module 'cukern' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list({*globals(), "bfloat16", *_LAZY_MODULES})
