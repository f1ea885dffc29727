"""Strided layouts, and their reduction to the fewest axes."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from cukern._base import DType

CHUNK_BYTES = 16
MAX_AXES = 8


class Layout(NamedTuple):
    """The properties of an array that a launch may depend on. `misalignment` is its address modulo CHUNK_BYTES."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int

    def strides_in(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return broadcast_strides(self, shape)


def layout_of(x: Any) -> Layout:
    return Layout(x.dtype, x.shape, x.strides, x.data.ptr % CHUNK_BYTES)


def broadcast_strides(x: Any, shape: tuple[int, ...] = ()) -> tuple[int, ...]:
    """The strides of `x`, with 0 for each axis of size 1, and for each leading axis that only `shape` has."""
    own = (0 if size == 1 else stride for size, stride in zip(x.shape, x.strides, strict=True))
    return (0,) * (len(shape) - len(x.shape)) + tuple(own)


def padded_shape(shape: tuple[int, ...], ndim: int) -> tuple[int, ...]:
    """`shape` with ones in front, so that it has at least `ndim` axes."""
    return (1,) * (ndim - len(shape)) + shape


def inverse_order(order: Sequence[int]) -> list[int]:
    """The permutation of axes that undoes `order`."""
    return [order.index(axis) for axis in range(len(order))]


def is_column_major(x: Any) -> bool:
    """Whether the columns of a matrix, or of a batch of them, are contiguous and its rows are not."""
    return bool(x.strides[-2] == x.itemsize != x.strides[-1])


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # in each of several arrays


def axes_of(shape: Sequence[int], *strides: Sequence[int]) -> list[Axis]:
    return [Axis(size, tuple(each)) for size, *each in zip(shape, *strides, strict=True)]


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """Drops axes of size 1, and joins neighbours whose strides allow it in every array. Elements keep their order."""
    result: list[Axis] = []
    for size, strides in axes:
        if size == 1:
            continue
        if result and result[-1].strides == tuple(size * stride for stride in strides):
            size *= result.pop().size
        result.append(Axis(size, strides))
    return result


def in_memory_order(axes: Iterable[Axis]) -> list[Axis]:
    """Sorted by the first array's strides, with its broadcast axes outermost."""
    return sorted(axes, key=lambda axis: (axis.strides[0] != 0, -abs(axis.strides[0])))


def contiguous_strides(shape: Sequence[int], item_size: int) -> tuple[int, ...]:
    strides = []
    for size in reversed(shape):
        strides.append(item_size)
        item_size *= size
    return tuple(reversed(strides))


def is_aligned(misalignment: int, axes: Iterable[Axis], array: int, unit: int = CHUNK_BYTES) -> bool:
    """Whether every position along `axes` is at a multiple of `unit` bytes, in one of their arrays."""
    return misalignment % unit == 0 and all(axis.strides[array] % unit == 0 for axis in axes)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(n: int, multiple: int) -> int:
    return n + -n % multiple


def power_of_two(n: int, limit: int = 2**63) -> int:
    """The smallest power of two that is at least `n`, capped at `limit`."""
    return min(1 << max(n - 1, 0).bit_length(), limit)


def power_of_two_within(n: int) -> int:
    """The largest power of two that is at most `n`, or 1 if there is none."""
    return 1 << max(n, 1).bit_length() - 1


def block_threads(lanes: int, for_small_teams: int) -> int:
    """The size of a CTA for core/team.cuh. Teams of up to a warp share a CTA, and a larger team has its own."""
    return lanes if lanes > 32 else for_small_teams
