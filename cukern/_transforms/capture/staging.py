"""Copies of arguments, at the fixed addresses that a graph needs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cukern._base import UINT8, DType
from cukern._cuda import graphs, runtime
from cukern._dispatch import Array, Shape, placement
from cukern._ops.elementwise import engine


class Layout(NamedTuple):
    """An array, relative to some address."""

    offset: int
    shape: Shape
    strides: Shape
    dtype: DType

    @classmethod
    def of(cls, x: Array, origin: int = 0) -> "Layout":
        return cls(x.data.ptr - origin, x.shape, x.strides, x.dtype)

    def over(self, memory: Any) -> Array:
        if min(self.strides, default=0) >= 0:
            return runtime.array_over(memory + self.offset, self.shape, self.dtype, self.strides)
        first = runtime.array_over(memory + self.offset, (), self.dtype, ())
        return placement.as_strided(first, self.shape, self.strides)


def span(arrays: Sequence[Array]) -> tuple[int, int]:
    """The bytes that hold them all, from an address that suits each dtype."""
    lows, highs = zip(*map(placement.byte_range, arrays), strict=True)
    return min(lows) - min(lows) % max(x.itemsize for x in arrays), max(highs)


class Group(NamedTuple):
    """Arguments, by position, that go into one buffer."""

    members: tuple[int, ...]
    size: int
    layouts: tuple[Layout, ...] | None  # None for one array that becomes contiguous, whatever its strides


def groups(arrays: Sequence[Array], positions: Sequence[int]) -> list[Group]:
    """Arrays that share memory, with others or within themselves, keep their layout, and so go on sharing it."""
    together: dict[int, tuple[int, ...]] = {i: (i,) for i in positions}
    for a, b in placement.overlaps([arrays[i] for i in positions]) if len(positions) > 1 else ():
        i, j = positions[a], positions[b]
        if j not in together[i] and placement.share_memory(arrays[i], arrays[j]):
            merged = tuple(sorted(together[i] + together[j]))
            together.update(dict.fromkeys(merged, merged))
    found = []
    for members in dict.fromkeys(together.values()):
        if len(members) == 1 and not _may_repeat_elements(arrays[members[0]]):
            found.append(Group(members, arrays[members[0]].nbytes, None))
        else:
            low, high = span([arrays[i] for i in members])
            found.append(Group(members, high - low, tuple(Layout.of(arrays[i], low) for i in members)))
    return found


def _may_repeat_elements(x: Array) -> bool:
    if x.flags.c_contiguous or not x.size:
        return False
    reach = x.itemsize
    for stride, size in sorted((abs(stride), size) for stride, size in zip(x.strides, x.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def stand_ins(group: Group, arrays: Sequence[Array]) -> list[Array]:
    """New arrays for the group's members, in one allocation. They are not filled."""
    if group.layouts is None:
        return [runtime.empty(arrays[i].shape, arrays[i].dtype) for i in group.members]
    memory = runtime.empty((group.size,), UINT8).data
    return [layout.over(memory) for layout in group.layouts]


def copy(target: Array, source: Array) -> None:
    """Copies only the elements, so that the gaps in a view are left alone."""
    if not target.size:
        return
    if target.flags.c_contiguous and source.flags.c_contiguous:
        graphs.copy_bytes(target.data.ptr, source.data.ptr, target.nbytes)
    else:
        once = tuple(slice(None) if stride else slice(1) for stride in target.strides)
        engine.write(target[once], source[once])
