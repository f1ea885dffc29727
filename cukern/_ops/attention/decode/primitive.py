"""Runs a validated decoding call: on its own kernels, in NumPy, or under ck.grad by way of other operators."""

import math
from functools import partial
from typing import Any

import numpy as np

from cukern._base import INT64, DType, compute_dtype, performance
from cukern._cuda import libraries, plan_builder, runtime
from cukern._dispatch import Array, Primitive
from cukern._ops import memory, views
from cukern._ops.attention import pages, primitive, reference
from cukern._ops.attention.arguments import with_axes
from cukern._ops.attention.decode import caches, cuda
from cukern._ops.attention.functions import Bits
from cukern._ops.attention.problem import Decoding, Problem
from cukern._ops.elementwise import api as elementwise
from cukern._ops.quantized import reference as quantized_reference
from cukern._ops.quantized.api import dequantize
from cukern._ops.quantized.array import Quantized


def forward(device: int | None, problem: Problem, splits: int | None) -> tuple[Array, Array]:
    """The problem's arrays may lack leading axes of size 1, but the results have them all."""
    k, v = (caches.mapped(partial(with_axes, ndim=4), x) for x in (problem.k, problem.v))
    problem = primitive.canonical(problem._replace(k=None, v=None))._replace(k=k, v=v)
    call = Decoding.of(problem, splits)
    if not problem.is_traced:
        return _decode(device, call)  # type: ignore[no-any-return]
    # Attention and other differentiable operators give the same results, and the gradient.
    k, v = (memory.in_dtype(_by_sequence(device, call, x), call.q.dtype) for x in (call.k, call.v))
    options = problem.options._replace(deterministic=True)
    return primitive.forward(device, problem._replace(k=k, v=v, page_table=None, options=options))


class _Cache:
    """A host cache as (batch, capacity, heads, size) in floats. It copies only the tiles that are read."""

    def __init__(self, call: Decoding, array: Array) -> None:
        self._call, self._array = call, array
        self.shape = len(call.q), call.capacity, *array.shape[2:]

    def __getitem__(self, where: tuple[int, slice]) -> Array:
        outer, keys = where
        if (table := self._call.page_table) is None:
            index: tuple[Any, Any] = where
        else:
            entries, offsets = np.divmod(np.arange(keys.start, keys.stop), self._array.shape[1])
            index = table[outer, entries], offsets
        tile, dtype = caches.mapped(lambda x: x[index], self._array), self._call.q.dtype
        if isinstance(tile, Quantized):
            return quantized_reference.dequantize(tile, compute_dtype(dtype))
        return tile.astype(dtype, copy=False)


def _numpy(call: Decoding) -> tuple[Array, Array]:
    """A length or a page that is out of range leaves NaN."""
    problem = Problem(**{name: x for name, x in call._asdict().items() if name in Problem._fields})
    problem = pages.with_bad_lengths_marked(problem)
    return reference.forward(problem._replace(k=_Cache(call, call.k), v=_Cache(call, call.v), page_table=None))


_decode = Primitive("attention_decode", _numpy, cuda.forward, late=(Bits,))


def _by_sequence(device: int | None, problem: Decoding, cache: Array) -> Array:
    """A cache as (batch, capacity, heads, size). A page out of range reads as NaN, and gets no gradient."""
    if (table := problem.page_table) is not None:
        cache = caches.mapped(partial(pages.gathered, device, table), cache)
    if isinstance(cache, Quantized):
        cache = _widened(device, cache, problem.q.dtype)
    if problem.reach == problem.capacity:
        return cache
    # Attention ignores what lies past the length, but a NaN before the window could reach its results.
    lengths: Array = problem.capacity
    if problem.kv_lengths is not None:
        lengths = views.reshape(memory.in_dtype(problem.kv_lengths, INT64), (problem.kv_lengths.size, 1, 1, 1))
    is_in_reach = elementwise.greater_equal(_positions(device, problem.reach, problem.capacity), lengths)
    return elementwise.where(is_in_reach, cache, 0)


def _widened(device: int | None, cache: Quantized, dtype: DType) -> Array:
    if device is not None and math.prod(cache.shape) >= performance.LARGE_ELEMENTS:
        performance.warn_of_cliff(
            "a quantised cache under a transform",
            "under ck.grad or ck.evaluate, attention_decode widens a copy of a quantised cache; "
            "call it outside them, or pass ck.stop_gradient(q)",
        )
    return dequantize(cache, dtype)


def _positions(device: int | None, first: int, count: int) -> Array:
    if device is None:
        return np.arange(first, first + count).reshape(count, 1, 1)
    plan_builder.refuse()  # a plan cannot replay CuPy's kernels
    with runtime.on_device(device):  # made on the device, because a CUDA graph cannot record an upload
        return libraries.cupy().arange(first, first + count).reshape(count, 1, 1)
