"""One small call of every differentiable operator, for the tests that go through them all."""

import numpy as np

import cukern as ck
from tests.helpers import support
from tests.helpers.support import BOOL, F64
from tests.ops.elementwise import pointwise

X, ROW, COLUMN = (support.normal(seed, F64, shape) for seed, shape in enumerate([(2, 3, 4), (4,), (3, 1)]))
POSITIVE, OTHER = support.positive(3, F64, (2, 3, 4)), support.normal(4, F64, (2, 3, 4))
MATRIX, HEADS = support.normal(5, F64, (5, 4)), support.normal(6, F64, (2, 3, 2, 4))
MASK, IDS = support.small(7, BOOL, (3, 4)), np.array([[0, 3, 3], [1, 0, 2]])
PICKS, TARGETS = support.indices(8, np.int64, (2, 3, 4), 3), np.array([[0, -100, 3], [1, 1, 2]])
QUERIES, KEYS, VALUES = (
    support.normal(10 + i, F64, (2, *shape, 8)) for i, shape in enumerate([(3, 2), (4, 1), (4, 1)])
)


def _elementwise(name):
    x, other = (POSITIVE, abs(COLUMN) + 0.5) if name in pointwise.POSITIVE_ONLY else (X, COLUMN)
    return (pointwise.operator(name), x, other) if name in pointwise.BINARY else (pointwise.operator(name), x)


def _reduction(name):
    return lambda x: getattr(ck, name)(x, (0, -1), keepdims=True), X


def int4_weight(integers):
    return ck.quantize(ck.astype(integers, F64), "int4")


def _attention(q, k, v, bias, mask):
    return ck.attention(q, k, v, bias=bias, mask=mask, deterministic=True)


def _attention_qkv(qkv):
    return ck.attention_qkv(qkv, kv_heads=1, deterministic=True)


def _attention_varlen(q, k, v, q_offsets, kv_offsets):
    return ck.attention_varlen(q, k, v, q_offsets, kv_offsets, deterministic=True)


# A function, then its arguments.
CALLS = {
    **{name: _elementwise(name) for name in pointwise.DERIVATIVES},
    **{name: _reduction(name) for name in ("sum", "mean", "max", "min", "logsumexp")},
    **{name: _reduction(name) for name in ("var", "std", "norm", "prod")},
    "where": (ck.where, MASK, X, ROW),
    "clip": (ck.clip, X, -abs(ROW), POSITIVE),
    "dropout": (lambda x: ck.dropout(x, 0.25, 3), X),
    "fused_elements": (ck.fuse(lambda x, w: ck.tanh(x * w) * 0.5), X, ROW),
    "fused_rows": (ck.fuse(lambda x, w: ck.sum(ck.softmax(x) * w, -1)), X, ROW),
    "astype": (lambda x: ck.astype(x, np.float64), X),
    "ascontiguousarray": (lambda x: ck.ascontiguousarray(ck.transpose(x)), X),
    "softmax": (ck.softmax, X),
    "log_softmax": (lambda x: ck.log_softmax(x, 1), X),
    "layer_norm": (ck.layer_norm, X, ROW, MATRIX[0]),
    "rms_norm": (ck.rms_norm, X, ROW),
    "add_layer_norm": (lambda *x: ck.multiply(*ck.add_layer_norm(*x)), X, OTHER, ROW, MATRIX[0]),
    "add_rms_norm": (lambda *x: ck.multiply(*ck.add_rms_norm(*x)), X, OTHER, ROW),
    "linear_cross_entropy": (ck.linear_cross_entropy, X, MATRIX, TARGETS),
    "linear_losses_by_row": (lambda *x: ck.linear_cross_entropy(*x, reduction="none"), X, MATRIX, TARGETS),
    "cross_entropy": (ck.cross_entropy, X, TARGETS),
    "smoothed_sum": (lambda x, t: ck.cross_entropy(x, t, label_smoothing=0.2, reduction="sum"), X, TARGETS),
    "losses_by_row": (lambda x, t: ck.cross_entropy(x, t, ignore_index=3, reduction="none"), X, IDS),
    "embedding": (ck.embedding, IDS, MATRIX),
    "take_along_axis": (lambda x, i: ck.take_along_axis(x, i, 1), X, PICKS),
    "scatter_add": (lambda x, i, values: ck.scatter_add(x, i, values, 1), X, PICKS, OTHER),
    "sort": (lambda x: ck.sort(x, 1), X),
    "top_k": (lambda x: ck.top_k(x, 2)[0], X),
    "cumsum": (lambda x: ck.cumsum(x, -1), X),
    "cumsum_of_columns": (lambda x: ck.cumsum(x, 0), X),
    "reshape": (lambda x: ck.reshape(x, (4, -1)), X),
    "transpose": (lambda x: ck.transpose(x, (1, 2, 0)), X),
    "swapaxes": (lambda x: ck.swapaxes(x, 0, -1), X),
    "split": (lambda x: ck.split(x, [1, 3], -1)[1], X),
    "slice": (lambda x: ck.slice(x, [1, 0], [2, None], [1, 2]), X),
    "concatenate": (lambda a, b: ck.concatenate([a, b, a], 1), X, OTHER),
    "stack": (lambda a, b: ck.stack([a, b], -2), X, OTHER),
    "repeat": (lambda x: ck.repeat(x, 3, 1), X),
    "broadcast_to": (lambda x: ck.broadcast_to(x, (2, 3, 4)), COLUMN),
    "expand_dims": (lambda x: ck.expand_dims(x, 1), X),
    "squeeze": (ck.squeeze, COLUMN),
    "moveaxis": (lambda x: ck.moveaxis(x, 0, -1), X),
    "flip": (lambda x: ck.flip(x, (0, 2)), X),
    "roll": (lambda x: ck.roll(x, (1, -1), (1, 2)), X),
    "tile": (lambda x: ck.tile(x, (2, 3)), X),
    "pad": (lambda x: ck.pad(x, (1, 2), constant_values=0.5), X),
    "take": (lambda x, i: ck.take(x, i, 2), X, IDS),
    "einsum": (lambda a, b: ck.einsum("bij,bkj->kib", a, b), X, OTHER),
    "einsum_diagonal": (lambda a, b: ck.einsum("ii,i->", a, b), MATRIX[:4], ROW),
    "tril": (lambda x: ck.tril(x, 1), X),
    "triu": (ck.triu, X),
    "masked_fill": (lambda x, mask: ck.masked_fill(x, mask, -2.0), X, MASK),
    "matmul": (ck.matmul, X, MATRIX.T),
    "outer": (ck.outer, ROW, MATRIX[:, 0]),
    "linear": (ck.linear, X, MATRIX, MATRIX[:, 1]),
    "linear_int4": (lambda x, ids, bias: ck.linear(x, int4_weight(ids), bias), X, PICKS[0], COLUMN[:, 0]),
    "gelu_mlp": (ck.gelu_mlp, X, MATRIX, MATRIX[:, 1], OTHER.reshape(-1)[:15].reshape(3, 5), COLUMN[:, 0]),
    "swiglu_mlp": (ck.swiglu_mlp, X, MATRIX[:3], OTHER[0], OTHER[1].T),
    "grouped_linear": (ck.grouped_linear, MATRIX, X, np.array([0, 1, 4])),
    "moe": (ck.moe, X, PICKS[..., :2], OTHER[..., :2], HEADS.reshape(3, 4, 4), POSITIVE.reshape(3, 4, 2)),
    "rope": (ck.rope, HEADS),
    "interleaved_rope": (lambda x, at: ck.rope(x, at, base=100.0, interleaved=True), HEADS, IDS),
    "attention": (_attention, QUERIES, KEYS, VALUES, OTHER[:, None, :1], MASK),
    "attention_qkv": (_attention_qkv, support.normal(13, F64, (2, 3, 4, 8))),
    "attention_varlen": (_attention_varlen, QUERIES[0], KEYS[0], VALUES[0], np.array([0, 1, 3]), np.array([0, 2, 4])),
}


def call(name, dtype=F64):
    """A function, its arguments with the floats in `dtype`, and a gradient for its result."""
    function, *arguments = CALLS[name]
    arguments = [x.astype(dtype if x.dtype == F64 else x.dtype) for x in arguments]
    result = function(*arguments)
    return function, arguments, support.normal(9, result.dtype, result.shape)


def on_gpu(cupy, name):
    """A function that gives a call's result and gradients, and its float32 arguments on the current GPU."""
    function, arguments, dy = call(name, support.F32)
    return support.with_gradients(function), [cupy.asarray(x) for x in (dy, *arguments)]
