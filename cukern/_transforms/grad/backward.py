"""Walks a tape backwards, and adds up the gradients that reach each node with as few new arrays as it can."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from cukern._base import DType, compute_dtype
from cukern._base.tape import Fresh, Item, Node, Part, Sparse, Summed, Traced
from cukern._cuda import layout
from cukern._dispatch import Array, Shape, placement
from cukern._ops import memory, views
from cukern._ops.elementwise import engine
from cukern._ops.elementwise.primitive import compute
from cukern._ops.reduce.primitive import sum_to


def pull(nodes: Iterable[Node], seeds: Sequence[tuple[Node, Array]], inputs: Sequence[Traced]) -> list[Array]:
    """The gradient of each input. `nodes` runs from the latest to the earliest."""
    sums = Sums(seeds)
    walk(nodes, sums)
    gradients = list(map(sums.gradient_of, inputs))
    # Users write to gradients, so each must have memory of its own.
    shared = {later - len(seeds) for _, later in placement.overlaps([*(seed for _, seed in seeds), *gradients])}
    return [x if i not in shared and _is_dense(x) else memory.copy(x) for i, x in enumerate(gradients)]


def walk(nodes: Iterable[Node], sums: "Sums") -> None:
    for node in nodes:
        if node.pullback and node in sums.totals:
            _pull_through(node, sums)


def _pull_through(node: Node, sums: "Sums") -> None:
    """A function of its own, so that no local variable keeps a gradient alive while the next node runs."""
    assert node.pullback
    for parent, term in zip(node.parents, node.pullback(sums.take(node)), strict=True):
        if parent is not None and term is not None:
            sums.add(parent, term)


def _is_dense(x: Array) -> bool:
    if placement.is_read_only(x):
        return False
    if x.flags.c_contiguous:
        return True
    return layout.merged(layout.in_memory_order(layout.axes_of(x.shape, x.strides))) == [(x.size, (x.itemsize,))]


class _Run(NamedTuple):
    """A range of indices along one axis, with all of the other axes."""

    axis: int
    start: int
    stop: int


class Sums:
    """Each node's gradient so far. A total may share memory with another; only an owned one is added to in place."""

    def __init__(self, seeds: Iterable[tuple[Node, Array]]) -> None:
        self.totals: dict[Node, Array] = {}
        self._owned: set[Node] = set()
        # For a total made of adjacent slices so far, the range that they cover. The rest is uninitialised.
        self._written: dict[Node, _Run] = {}
        for node, seed in seeds:
            self.add(node, seed)

    def gradient_of(self, x: Traced) -> Array:
        """The gradient of an input, once all its uses have been walked. It may share memory with another's."""
        return self.take(x.node) if x.node in self.totals else memory.full(x.shape, 0, x.dtype, placement.location(x))

    def add(self, node: Node, term: Any) -> None:
        if isinstance(term, Summed):
            term = term.terms if node.uses > 2 else term.value
        if node not in self.totals and getattr(term, "shape", None) == node.shape:  # by far the most common case
            self.totals[node] = term
            return
        if isinstance(term, Item):
            self.totals.setdefault(node, {})[term.position] = term.value
            return
        if isinstance(term, Part) and (run := _run_of(term.key, node.shape)):
            if term.value.size == math.prod(node.shape):
                term = term.value
            elif self._join(node, run, term):
                return
        self._settle(node)
        dtype = compute_dtype(node.dtype) if node.uses > 2 else node.dtype  # so that the sum is rounded once
        if isinstance(term, Part):
            part = self._writable(node, dtype, placement.location(term.value))[term.key]
            engine.apply("add", part, term.value, out=part)
        elif isinstance(term, Sparse):
            term.add_to(self._writable(node, dtype, term.device))
        elif isinstance(term, Fresh):
            self._add_array(node, term.value, dtype, is_fresh=True)
        else:
            array = _in_shape(term, node.shape, dtype)
            self._add_array(node, array, dtype, is_fresh=array.size != term.size)

    def take(self, node: Node) -> Array:
        if self._written:
            self._settle(node)
        total = self.totals.pop(node)
        return total if isinstance(total, dict) or total.dtype == node.dtype else engine.cast(total, node.dtype)

    def _add_array(self, node: Node, term: Array, dtype: DType, is_fresh: bool) -> None:
        total = self.totals.get(node)
        if total is None:
            self.totals[node] = term
            if is_fresh:
                self._owned.add(node)
        elif self._owns(node, dtype):
            engine.apply("add", total, term, out=total)
        else:
            like = total if total.itemsize >= term.itemsize else term
            self.totals[node] = compute("add", like, total, term, dtype=dtype)
            self._owned.add(node)

    def _owns(self, node: Node, dtype: DType) -> bool:
        return node in self._owned and self.totals[node].dtype == dtype

    def _writable(self, node: Node, dtype: DType, device: int | None) -> Array:
        """The total, in contiguous memory of its own."""
        if not (self._owns(node, dtype) and self.totals[node].flags.c_contiguous):
            self.totals[node] = memory.full(node.shape, self.totals.get(node, 0), dtype, device)
            self._owned.add(node)
        return self.totals[node]

    def _join(self, node: Node, run: _Run, term: Part) -> bool:
        """Writes a part that is the first, or lies next to those so far, as the parts of a split do."""
        if node not in self.totals:
            self.totals[node] = placement.empty(node.shape, node.dtype, placement.location(term.value))
            self._owned.add(node)
        elif (
            (old := self._written.get(node))
            and old.axis == run.axis
            and (run.stop == old.start or run.start == old.stop)
        ):
            run = _Run(run.axis, min(run.start, old.start), max(run.stop, old.stop))
        else:
            return False
        self._written[node] = run
        engine.write(self.totals[node][term.key], term.value)
        return True

    def _settle(self, node: Node) -> None:
        """Sets what no part has covered to zero."""
        if run := self._written.pop(node, None):
            for start, stop in ((0, run.start), (run.stop, node.shape[run.axis])):
                if start < stop:
                    engine.write(self.totals[node][views.along(run.axis, start, stop)], 0)


def _run_of(key: tuple[Any, ...], shape: Shape) -> _Run | None:
    """What a basic index selects, if it is a run and keeps the axes as they are. `key` has an ellipsis."""
    at = key.index(...)
    items = (*key[:at], *[slice(None)] * (len(shape) + 1 - len(key)), *key[at + 1 :])
    if not shape or not all(isinstance(item, slice) and item.step in (None, 1) for item in items):
        return None
    ranges = [range(size)[item] for size, item in zip(shape, items, strict=True)]
    cut = [axis for axis, size in enumerate(shape) if len(ranges[axis]) != size] or [0]
    return _Run(cut[0], ranges[cut[0]].start, ranges[cut[0]].start + len(ranges[cut[0]])) if len(cut) == 1 else None


def _in_shape(term: Array, shape: tuple[int, ...], dtype: DType) -> Array:
    """A float array of that shape. Its dtype is the one given only if it had to be summed."""
    if term.size != math.prod(shape):
        return sum_to(memory.copy(term) if term.ndim > layout.MAX_AXES else term, shape, dtype)
    return term if term.shape == shape else views.reshape(term, shape)
