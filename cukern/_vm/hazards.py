"""An index of the memory that a program's steps access, which finds the steps that a new access conflicts with."""

import math
from bisect import bisect_left, insort
from collections import defaultdict
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from cukern._cuda import round_up
from cukern._dispatch import placement
from cukern._vm.isa import Operation
from cukern._vm.operands import View

_Value = TypeVar("_Value")
_Interval = tuple[Any, ...]  # (low, high), and then whatever else identifies the entry


class _Intervals(Generic[_Value]):
    """A dict keyed by intervals. Each length class is sorted by start, so a search need only look back one length."""

    def __init__(self) -> None:
        self.values: dict[_Interval, _Value] = {}
        self._by_length = defaultdict[int, list[_Interval]](list)

    def setdefault(self, key: _Interval, default: _Value) -> _Value:
        if key not in self.values:
            insort(self._by_length[(key[1] - key[0]).bit_length()], key)
        return self.values.setdefault(key, default)

    def remove(self, key: _Interval) -> None:
        keys = self._by_length[(key[1] - key[0]).bit_length()]
        del keys[bisect_left(keys, key)], self.values[key]

    def overlapping(self, low: int, high: int) -> list[_Interval]:
        return [
            key
            for bits, keys in self._by_length.items()
            for key in keys[bisect_left(keys, (low - (1 << bits),)) : bisect_left(keys, (high,))]
            if low < key[1]
        ]


class Access(NamedTuple):
    """Some memory, and what is done to it. Two accesses of one `kind` need no order, unless that kind is None."""

    kind: object
    low: int
    high: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # none is negative
    itemsize: int

    @classmethod
    def of(cls, view: View, operation: Any) -> "Access":
        is_atomic = operation in (Operation.atomic_add, Operation.atomic_max)
        kind = (operation, view.format) if is_atomic else operation if operation == Operation.load else None
        return cls(kind, *placement.byte_range(view.footprint), view.shape, (*map(abs, view.strides),), view.itemsize)

    def overlaps(self, other: "Access") -> bool:
        return np.shares_memory(*(placement.stand_in(x.low, x.shape, x.strides, x.itemsize) for x in (self, other)))

    def covers(self, other: "Access") -> bool:
        """Whether this access touches all that `other` does. It must be a write, whose elements are all distinct."""
        is_dense = self.high - self.low == math.prod(self.shape) * self.itemsize
        return self[1:] == other[1:] or (is_dense and self.low <= other.low and other.high <= self.high)

    def width(self, pitch: int) -> int:
        """If memory is cut into rows of `pitch` bytes, the access lies in this many columns from low % pitch on."""
        axes = zip(self.shape, self.strides, strict=True)
        return self.itemsize + sum((size - 1) * stride for size, stride in axes if stride % pitch)


class Hazards:
    """Accesses are indexed by their rows and then by their columns, so that interleaved views are kept apart too."""

    def __init__(self) -> None:
        self._by_kind = defaultdict[object, _Intervals[_Intervals[list[int]]]](_Intervals)

    def conflicts(self, access: Access) -> set[int]:
        """The steps that `access` must follow, except for some that the rest already follow.

        What a write covers is forgotten: anything that conflicts with that also conflicts with the write.
        """
        steps: set[int] = set()
        for kind, by_rows in self._by_kind.items():
            if kind is not None and kind == access.kind:
                continue
            for rows in by_rows.overlapping(access.low, access.high):
                by_columns, pitch = by_rows.values[rows], rows[2]
                first, width = access.low % pitch, access.width(pitch)
                starts = first - pitch, first, first + pitch  # since either range of columns may wrap around
                for columns in {key for start in starts for key in by_columns.overlapping(start, start + width)}:
                    if access.overlaps(other := columns[2]):
                        steps.update(by_columns.values[columns])
                        if access.kind is None and access.covers(other):
                            by_columns.remove(columns)
                if not by_columns.values:
                    by_rows.remove(rows)
        return steps

    def add(self, access: Access, step: int, follows: int) -> None:
        """`follows` has a bit for each step that this one follows. It replaces those that made the same access."""
        pitch = min((1, *filter(None, access.strides)), key=lambda pitch: min(access.width(pitch) / pitch, 1))
        first = access.low % pitch
        rows = access.low - first, round_up(access.high, pitch), pitch
        by_columns = self._by_kind[access.kind].setdefault(rows, _Intervals())
        steps = by_columns.setdefault((first, first + access.width(pitch), access), [])
        while steps and follows >> steps[-1] & 1:
            steps.pop()
        steps.append(step)
