"""Describes the operands of kernels/gemm/hopper.cu to TMA, and copies those that it cannot read."""

from typing import Any, NamedTuple

from cukern._base import call_log
from cukern._cuda import CHUNK_BYTES, TensorMap, broadcast_strides, ceil_div, layout, round_up
from cukern._cuda.tensor_map import has_addressable_strides
from cukern._dispatch import Array, Shape
from cukern._ops import memory
from cukern._ops.gemm.tiling import BLOCK_K, K_TILE_BYTES

_PIECE_BYTES = 64  # as in gemm/prefetch.cuh


class Operand(NamedTuple):
    """The axes of `shape` and `strides` are a TensorMap's: (outer batch, line, inner batch, contiguous axis)."""

    array: Array
    shape: Shape
    strides: Shape
    is_mn_major: bool  # whether the contiguous axis is M or N, and not K

    def loaded(self, tile_size: int, cluster: int = 1) -> int:
        """How much of BLOCK_M or BLOCK_N to load. TMA is slow to zero-fill, so a short operand gets a short box."""
        if self.is_mn_major:
            return round_up(tile_size, BLOCK_K)  # in whole slabs
        return tile_size if cluster > 1 else min(round_up(self.shape[1], 8), tile_size)

    def tensor_map(self, tile_size: int, cluster: int = 1) -> TensorMap:
        """Each CTA of a cluster loads an equal part of a tile's lines."""
        return self.with_box((BLOCK_K if self.is_mn_major else self.loaded(tile_size, cluster)) // cluster)

    def with_box(self, lines: int) -> TensorMap:
        return TensorMap(self.array.data.ptr, self.shape, self.strides, lines)

    def prefetch(self, k_tiles: int, splits: int, split_k_tiles: int) -> dict[str, Any]:
        """The Prefetch of gemm/prefetch.cuh, for the first `k_tiles` of each split of one matrix."""
        (_, lines, _, length), stride = self.shape, self.strides[1] if self.shape[1] > 1 else 0
        line_bytes = length * self.array.itemsize
        last_byte = (lines - 1) * stride + line_bytes - 1
        if self.is_mn_major:
            lines, split_stride = min(lines, k_tiles * BLOCK_K), split_k_tiles * BLOCK_K * stride
        else:
            line_bytes, split_stride = min(line_bytes, k_tiles * K_TILE_BYTES), split_k_tiles * K_TILE_BYTES
        pieces = ceil_div(line_bytes, _PIECE_BYTES)
        # The kernel's offsets have 32 bits. One that is cut short only prefetches the wrong piece.
        offsets = {"line_stride": stride, "split_stride": split_stride, "last_byte": last_byte}
        sizes = {"count": splits * lines * pieces, "line_pieces": pieces, "lines": lines}
        return {"data": self.array, **sizes, **{name: min(x, 2**32 - 1) for name, x in offsets.items()}}


def readable(a: Array, b: Array, batch: Shape = ()) -> tuple[Operand, Operand]:
    """Describes `a` and `b`, or copies of them."""
    batch_strides = (broadcast_strides(x, (*batch, *x.shape[-2:]))[:-2] for x in (a, b))
    axes = layout.merged(layout.axes_of(batch, *batch_strides))
    if len(axes) > 2:
        a, b = _padded(a, batch), _padded(b, batch)
    else:
        outer, inner = [layout.Axis(1, (0, 0))] * (2 - len(axes)) + axes
        left, right = _describe(a, 0, outer, inner), _describe(b, 1, outer, inner)
        if left and right:
            return left, right
        a, b = a if left else _padded(a, a.shape[:-2]), b if right else _padded(b, b.shape[:-2])
    call_log.note(
        "an operand is copied first: TMA needs one contiguous axis, and other strides in multiples of 16 bytes"
    )
    return readable(a, b, batch)


def by_lines(x: Array) -> Operand:
    """Describes a (line, column) matrix, or a batch of them, or a copy of it, with the columns contiguous."""
    if not (described := in_place(x)):
        call_log.note("an operand is copied first: its rows must be contiguous, and start on 16 bytes")
        return by_lines(memory.padded_copy(x, x.shape))
    return described


def in_either_major(b: Array) -> Operand:
    """Describes B, a (K, N) matrix or a batch of them, or a copy of it."""
    if described := in_place(b.swapaxes(-1, -2)):
        return described
    if abs(b.strides[-2]) < abs(b.strides[-1]):  # A copy that keeps the major is the faster one.
        return by_lines(b.swapaxes(-1, -2))
    return by_lines(b)._replace(is_mn_major=True)


def in_place(x: Array) -> Operand | None:
    """Like `by_lines`, but None where that would copy."""
    batches, lines, columns = (1, *x.shape)[-3:]
    batch_stride, line_stride, stride = (0, *x.strides)[-3:]
    shape, strides = (1, lines, batches, columns), (0, line_stride, batch_stride, stride if columns > 1 else x.itemsize)
    is_readable = x.data.ptr % CHUNK_BYTES == 0 and has_addressable_strides(shape, strides, x.itemsize)
    return Operand(x, shape, strides, is_mn_major=False) if is_readable else None


def _describe(x: Array, which: int, outer: layout.Axis, inner: layout.Axis) -> Operand | None:
    """`which` is 0 for A, whose last axis is K, and 1 for B. The result is None if TMA cannot read `x`."""
    for contiguous, lines in ((-1, -2), (-2, -1)):
        shape = outer.size, x.shape[lines], inner.size, x.shape[contiguous]
        stride = x.itemsize if shape[3] == 1 else x.strides[contiguous]
        strides = outer.strides[which], x.strides[lines], inner.strides[which], stride
        if x.data.ptr % CHUNK_BYTES == 0 and has_addressable_strides(shape, strides):
            return Operand(x, shape, strides, is_mn_major=contiguous != (-1, -2)[which])
    return None


def _padded(x: Array, batch: Shape) -> Array:
    """A copy whose lines start on 16 bytes. It keeps the major of `x`, since a transposing copy is slower."""
    rows, columns = x.shape[-2:]
    if columns == 1 or (rows > 1 and abs(x.strides[-2]) < abs(x.strides[-1])):
        return memory.padded_copy(x.swapaxes(-1, -2), (*batch, columns, rows)).swapaxes(-1, -2)
    return memory.padded_copy(x, (*batch, rows, columns))
