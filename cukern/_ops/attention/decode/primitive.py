"""Runs a validated decoding call: on its own kernels, in NumPy, or under ck.grad by way of other operators."""

import numpy as np

from cukern._base import INT64
from cukern._cuda import libraries, plan_builder, runtime
from cukern._dispatch import Array, Primitive
from cukern._ops import memory, views
from cukern._ops.attention import pages, primitive, reference
from cukern._ops.attention.decode import cuda
from cukern._ops.attention.functions import Bits
from cukern._ops.attention.problem import Decoding, Problem
from cukern._ops.elementwise import api as elementwise


def forward(device: int | None, problem: Problem, splits: int | None) -> tuple[Array, Array]:
    """The problem's arrays may lack leading axes of size 1, but the results have them all."""
    problem = primitive.canonical(problem)
    call = Decoding.of(problem, splits)
    if not problem.is_traced:
        return _decode(device, call)  # type: ignore[no-any-return]
    # Attention and other differentiable operators give the same results, and the gradient.
    k, v = (memory.in_dtype(_by_sequence(device, call, x), call.q.dtype) for x in (call.k, call.v))
    options = problem.options._replace(deterministic=True)
    return primitive.forward(device, problem._replace(k=k, v=v, page_table=None, options=options))


class _Cache:
    """A host cache as (batch, capacity, heads, size) in the dtype of q. It copies only the tiles that are read."""

    def __init__(self, call: Decoding, array: Array) -> None:
        self._call, self._array = call, array
        self.shape = len(call.q), call.capacity, *array.shape[2:]

    def __getitem__(self, where: tuple[int, slice]) -> Array:
        outer, keys = where
        if (table := self._call.page_table) is None:
            return self._array[where].astype(self._call.q.dtype, copy=False)
        entries, offsets = np.divmod(np.arange(keys.start, keys.stop), self._array.shape[1])
        return self._array[table[outer, entries], offsets].astype(self._call.q.dtype, copy=False)


def _numpy(call: Decoding) -> tuple[Array, Array]:
    """A length or a page that is out of range leaves NaN."""
    problem = Problem(**{name: x for name, x in call._asdict().items() if name in Problem._fields})
    problem = pages.with_bad_lengths_marked(problem)
    return reference.forward(problem._replace(k=_Cache(call, call.k), v=_Cache(call, call.v), page_table=None))


_decode = Primitive("attention_decode", _numpy, cuda.forward, late=(Bits,))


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
