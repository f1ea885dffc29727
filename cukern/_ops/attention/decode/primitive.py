"""Runs a validated decoding call: on its own kernels, in NumPy, or under ck.grad by way of other operators."""

import numpy as np

from cukern._base import INT64, compute_dtype
from cukern._cuda import libraries, plan_builder, runtime
from cukern._dispatch import Array, Primitive
from cukern._ops import memory, views
from cukern._ops.attention import pages, primitive, reference
from cukern._ops.attention.decode import cuda
from cukern._ops.attention.problem import Decoding, Problem
from cukern._ops.elementwise import api as elementwise


def _numpy(problem: Decoding) -> tuple[Array, Array]:
    """Causal attention on each sequence's keys. A length or a page that is out of range leaves NaN."""
    q, k, v, kv_lengths, page_table, options, *_ = problem
    sequences, q_len, heads, _ = q.shape
    out = np.full((sequences, q_len, heads, v.shape[3]), np.nan, q.dtype)
    lse = np.full((sequences, heads, q_len), np.nan, compute_dtype(q.dtype))
    lengths = np.broadcast_to(problem.capacity if kv_lengths is None else kv_lengths, sequences)
    for i, length in enumerate(lengths.tolist()):
        if not 0 <= length <= problem.capacity:
            continue
        first = max(length - problem.reach, 0)
        if page_table is None:
            keys, values = k[i, first:length], v[i, first:length]
        else:
            entries, offsets = np.divmod(np.arange(first, length), k.shape[1])
            found = page_table[i, entries]
            if ((found < 0) | (found >= len(k))).any():
                continue
            keys, values = k[found, offsets], v[found, offsets]
        keys, values = (x[None].astype(q.dtype, copy=False) for x in (keys, values))
        out[i : i + 1], lse[i : i + 1] = reference.forward(Problem(q[i : i + 1], keys, values, options))
    return out, lse


forward = Primitive("attention_decode", _numpy, cuda.forward)  # for calls that take no gradient


def differentiable(device: int | None, problem: Decoding) -> tuple[Array, Array]:
    """The same results from attention and other differentiable operators, which give the gradient."""
    k, v = (memory.in_dtype(_by_sequence(device, problem, x), problem.q.dtype) for x in (problem.k, problem.v))
    options = problem.options._replace(deterministic=True)
    return primitive.forward(device, Problem(problem.q, k, v, options, problem.kv_lengths))


def _by_sequence(device: int | None, problem: Decoding, cache: Array) -> Array:
    """A cache as (batch, capacity, heads, size). A page out of range reads as NaN, and gets no gradient."""
    if (table := problem.page_table) is not None:
        cache = pages.gathered(device, table, cache)
    if problem.reach == problem.capacity:
        return cache
    # Attention ignores what lies past the length, but a NaN before the window could reach its results.
    lengths: Array = problem.capacity
    if problem.kv_lengths is not None:
        lengths = views.reshape(memory.in_dtype(problem.kv_lengths, INT64), (problem.kv_lengths.size, 1, 1, 1))
    is_in_reach = elementwise.greater_equal(_positions(device, problem.reach, problem.capacity), lengths)
    return elementwise.where(is_in_reach, cache, 0)


def _positions(device: int | None, first: int, count: int) -> Array:
    if device is None:
        return np.arange(first, first + count).reshape(count, 1, 1)
    plan_builder.refuse()  # a plan cannot replay CuPy's kernels
    with runtime.on_device(device):  # made on the device, because a CUDA graph cannot record an upload
        return libraries.cupy().arange(first, first + count).reshape(count, 1, 1)
