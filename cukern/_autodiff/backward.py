"""Walks a tape backwards, from the gradients of results to those of inputs."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cukern import _arrays
from cukern._arrays import Array
from cukern._cuda import layout
from cukern._dtypes import DType, compute_dtype
from cukern._ops import memory, views
from cukern._ops.elementwise import engine
from cukern._ops.elementwise.primitive import compute
from cukern._ops.reduce.primitive import sum_to
from cukern._tape import Item, Node, Part


class _Sums:
    """Each node's gradient so far. It may be a view of another's until this class has had to make a new array."""

    def __init__(self) -> None:
        self._totals: dict[Node, Array] = {}
        self._owned: set[Node] = set()

    def __contains__(self, node: Node) -> bool:
        return node in self._totals

    def add(self, node: Node, term: Any) -> None:
        if isinstance(term, Item):
            self._totals.setdefault(node, {})[term.position] = term.value
            return
        total: Any = self._totals.get(node)
        dtype = compute_dtype(node.dtype) if node.uses > 2 else node.dtype  # so that the sum is rounded once
        if isinstance(term, Part):
            if node not in self._owned:
                total = memory.full(node.shape, 0 if total is None else total, dtype, _arrays.location(term.value))
            engine.apply("add", total[term.key], term.value, out=total[term.key])
        elif total is None:
            self._totals[node] = _in_shape(term, node.shape, dtype)
            return
        else:
            term = _in_shape(term, node.shape, dtype)
            if node in self._owned:
                engine.apply("add", total, term, out=total)
            else:
                total = compute("add", total if total.itemsize >= term.itemsize else term, total, term, dtype=dtype)
        self._totals[node] = total
        self._owned.add(node)

    def take(self, node: Node) -> Array:
        total = self._totals.pop(node)
        return total if isinstance(total, dict) else memory.in_dtype(total, node.dtype)


def _in_shape(term: Array, shape: tuple[int, ...], dtype: DType) -> Array:
    """A float array of that shape. Its dtype is the one given only if it had to be summed."""
    if term.size != math.prod(shape):
        return sum_to(memory.copy(term) if term.ndim > layout.MAX_AXES else term, shape, dtype)
    return term if term.shape == shape else views.reshape(term, shape)


def pull(
    nodes: Iterable[Node], seeds: Sequence[tuple[Node, Array]], inputs: Sequence[tuple[Node, int | None]]
) -> list[Array]:
    """The gradient of each input, which is given with its device. `nodes` runs from the latest to the earliest."""
    sums = _Sums()
    for node, seed in seeds:
        sums.add(node, seed)
    for node in nodes:
        if node.pullback and node in sums:
            _pull_through(node, sums)
    gradients = [
        sums.take(node) if node in sums else memory.full(node.shape, 0, node.dtype, device) for node, device in inputs
    ]
    # Users write to gradients, so each must have memory of its own.
    shared = {later - len(seeds) for _, later in _arrays.overlaps([*(seed for _, seed in seeds), *gradients])}
    return [x if i not in shared and _is_dense(x) else memory.copy(x) for i, x in enumerate(gradients)]


def _pull_through(node: Node, sums: _Sums) -> None:
    assert node.pullback
    for parent, term in zip(node.parents, node.pullback(sums.take(node)), strict=True):
        if parent is not None:
            sums.add(parent, term)


def _is_dense(x: Array) -> bool:
    if isinstance(x, np.ndarray) and not x.flags.writeable:
        return False
    axes = layout.merged(layout.in_memory_order(layout.axes_of(x.shape, x.strides)))
    return not axes or axes == [(x.size, (x.itemsize,))]
