"""Walks a tape backwards, from the gradients of results to those of inputs."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cukern import _arrays
from cukern._arrays import Array
from cukern._cuda import layout
from cukern._ops import memory, views
from cukern._ops.elementwise import engine
from cukern._ops.reduce.primitive import sum_to
from cukern._tape import Node, Part


class _Sums:
    """Each node's gradient so far. It may be a view of another's until this class has had to make a new array."""

    def __init__(self) -> None:
        self.totals: dict[Node, Array] = {}
        self._owned: set[Node] = set()

    def add(self, node: Node, term: Any) -> None:
        total: Any = self.totals.get(node)
        if isinstance(term, Part):
            if node not in self._owned:
                total = memory.full(node.shape, 0 if total is None else total, node.dtype, _arrays.location(term.value))
            engine.apply("add", total[term.key], term.value, out=total[term.key])
        elif total is None:
            self.totals[node] = _fitted(term, node)
            return
        else:
            total = engine.apply("add", total, _fitted(term, node), out=total if node in self._owned else None)
        self.totals[node] = total
        self._owned.add(node)


def _fitted(term: Array, node: Node) -> Array:
    if term.size != node.size:
        return sum_to(term, node.shape, node.dtype)
    return memory.in_dtype(term if term.shape == node.shape else views.reshape(term, node.shape), node.dtype)


def pull(
    nodes: Iterable[Node], seeds: Sequence[tuple[Node, Array]], inputs: Sequence[tuple[Node, int | None]]
) -> list[Array]:
    """The gradient of each input, which is given with its device. `nodes` runs from the latest to the earliest."""
    sums = _Sums()
    for node, seed in seeds:
        sums.add(node, seed)
    for node in nodes:
        if node.pullback and node in sums.totals:
            _pull_through(node, sums)
    gradients = [
        sums.totals[node] if node in sums.totals else memory.full(node.shape, 0, node.dtype, device)
        for node, device in inputs
    ]
    # Users write to gradients, so each must have memory of its own.
    shared = {later - len(seeds) for _, later in _arrays.overlaps([*(seed for _, seed in seeds), *gradients])}
    return [x if i not in shared and _is_dense(x) else memory.copy(x) for i, x in enumerate(gradients)]


def _pull_through(node: Node, sums: _Sums) -> None:
    assert node.pullback
    for parent, term in zip(node.parents, node.pullback(sums.totals.pop(node)), strict=True):
        if parent is not None:
            sums.add(parent, term)


def _is_dense(x: Array) -> bool:
    if isinstance(x, np.ndarray) and not x.flags.writeable:
        return False
    axes = layout.merged(layout.in_memory_order(layout.axes_of(x.shape, x.strides)))
    return not axes or axes == [(x.size, (x.itemsize,))]
