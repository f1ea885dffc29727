"""Attention in NumPy: the specification, and the path for host arrays. It works in blocks of bounded size."""

import numpy as np

from cukern._arrays import Array
from cukern._dtypes import compute_dtype
from cukern._ops.attention.options import Options

_BLOCK_ROWS, _BLOCK_KEYS = 256, 1024


def forward(q: Array, k: Array, v: Array, kv_lengths: Array | None, options: Options) -> tuple[Array, Array]:
    batches, q_len, heads, _ = q.shape
    capacity = k.shape[1]
    out = np.empty((batches, q_len, heads, v.shape[3]), q.dtype)
    lse = np.empty((batches, heads, q_len), compute_dtype(q.dtype))
    if lse.size == 0:
        return out, lse
    left, right = options.window(open_side=q_len + capacity)
    lengths = np.broadcast_to(capacity if kv_lengths is None else kv_lengths, batches).tolist()

    with np.errstate(all="ignore"):  # NaN and inf propagate without a warning, as on the GPU
        for batch, kv_len in enumerate(lengths):
            if not 0 <= kv_len <= capacity:
                out[batch] = lse[batch] = np.nan
                continue
            for start in range(0, q_len, _BLOCK_ROWS):
                rows = slice(start, min(start + _BLOCK_ROWS, q_len))
                position = np.arange(rows.start, rows.stop)[:, None] + kv_len - q_len
                begin, end = np.maximum(position - left, 0), np.minimum(position + right + 1, kv_len)
                out[batch, rows], lse[batch, :, rows] = _attend(q[batch, rows], k[batch], v[batch], begin, end, options)
    return out, lse


def _attend(q: Array, k: Array, v: Array, begin: Array, end: Array, options: Options) -> tuple[Array, Array]:
    """Online softmax for some rows of one sequence. Row i sees the keys from begin[i] up to end[i]."""
    (rows, heads, head_size), (_, kv_heads, v_size) = q.shape, v.shape
    real = compute_dtype(q.dtype)
    grouped = (kv_heads, heads // kv_heads, rows)
    q = q.transpose(1, 0, 2).astype(real, order="C").reshape(*grouped, head_size)
    top = np.full((*grouped, 1), -np.inf, real)
    total = np.zeros((*grouped, 1), real)
    out = np.zeros((*grouped, v_size), real)

    for start in range(begin.min(), end.max(), _BLOCK_KEYS):
        stop = min(start + _BLOCK_KEYS, end.max())
        keys, values = (x[start:stop].transpose(1, 0, 2).astype(real, order="C")[:, None] for x in (k, v))
        scores = q @ keys.swapaxes(2, 3)
        scores *= options.scale
        if options.softcap is not None:
            scores = options.softcap * np.tanh(scores / options.softcap)
        if start < begin.max() or stop > end.min():
            index = np.arange(start, stop)
            np.copyto(scores, -np.inf, where=(index < begin) | (index >= end))

        old_top, top = top, np.maximum(top, scores.max(axis=3, keepdims=True))
        base = np.where(top == -np.inf, 0, top)  # -inf minus -inf would be NaN
        scores -= base
        weights, shrink = np.exp(scores, out=scores), np.exp(old_top - base)
        total = total * shrink + weights.sum(axis=3, keepdims=True)
        out = out * shrink + weights @ values

    out = np.where(total == 0, 0, out / total)
    return out.reshape(heads, rows, v_size).transpose(1, 0, 2), (top + np.log(total)).reshape(heads, rows)
