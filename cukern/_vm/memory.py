"""COPY and ZERO: how a call becomes instructions, and what those do in NumPy."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from cukern._cuda import CHUNK_BYTES, Axis, ceil_div, layout
from cukern._dispatch import Array
from cukern._vm import isa
from cukern._vm.builder import Builder
from cukern._vm.isa import CONSTANTS, Flag, Opcode, Operation
from cukern._vm.operands import AXES, HostMemory, View, is_integer, view_of


def zero(builder: Builder, dst: View, sm: int | None = None) -> None:
    _add(builder, Opcode.zero, [dst], [Operation.store], sm)


def copy(builder: Builder, dst: View, src: View, operation: Any = Operation.store, sm: int | None = None) -> None:
    """`src` must broadcast to `dst`."""
    same_elements = (src.address, src.shape, src.strides, src.itemsize) == (*dst[2:], dst.itemsize)
    if not same_elements and np.shares_memory(dst.footprint, src.footprint):
        # As in NumPy, all of src is read before dst is written.
        staged = view_of(builder.scratch(src.shape, src.array.dtype), src.format)
        copy(builder, staged, src, sm=sm)
        src = staged
    strides = np.broadcast_to(src.footprint, dst.shape).strides
    _add(builder, Opcode.copy, [dst, src._replace(shape=dst.shape, strides=strides)], [operation, Operation.load], sm)


def _add(builder: Builder, opcode: Any, views: list[View], operations: list[Any], sm: int | None) -> None:
    """The views are the destination and any source, of one shape."""
    if 0 in views[0].shape:
        return
    axes = layout.merged(layout.in_memory_order(layout.axes_of(views[0].shape, *(view.strides for view in views))))
    *outer, inner = [Axis(1, (0,) * len(views))] * (AXES - len(axes)) + axes
    # An instruction has four axes. If there are more, the shortest are unrolled, and each index may need tensor ids.
    if len(outer) >= AXES:
        outer.sort(key=lambda axis: axis.size)
        # An axis of size 1 frees an index, so that the instructions share ids.
        if math.prod(axis.size for axis in outer[: 1 - AXES]) > 16:
            outer.insert(-2, Axis(1, (0,) * len(views)))
    moves_bits = operations[0] == Operation.store and views[0].format == views[-1].format
    unrolled, parts = outer[: 1 - AXES], []
    for index in np.ndindex(*(axis.size for axis in unrolled)):
        starts = [
            view.address + sum(i * axis.strides[k] for i, axis in zip(index, unrolled, strict=True))
            for k, view in enumerate(views)
        ]
        for first, size, in_chunks in _segments(views, starts[0], outer, inner, moves_bits):
            box = [*outer[1 - AXES :], Axis(size, inner.strides)]
            operands = {}
            for k, (name, view, operation) in enumerate(zip(("dst", "src"), views, operations, strict=False)):
                shape, strides = zip(*((axis.size, axis.strides[k]) for axis in box), strict=True)
                part = view._replace(address=starts[k] + first * inner.strides[k], shape=shape, strides=strides)
                operands[name] = builder.encode_view(part, operation)
            columns = size * views[0].itemsize // CHUNK_BYTES if in_chunks else size
            tiles = _tiles([axis.size for axis in box[:-1]], columns, builder.sms if sm is None else 1)
            parts.append(isa.encode(opcode, len(tiles["first"]), in_chunks * Flag.in_chunks, **operands, tiles=tiles))
    for view, operation in zip(views, operations, strict=True):
        builder.access(view, operation)
    builder.add(parts, sm)


def _segments(
    views: list[View], address: int, outer: list[Axis], inner: Axis, moves_bits: bool
) -> list[tuple[int, int, bool]]:
    """Cuts a row into a head, a body of the destination's aligned chunks, and a tail: (first, size, in_chunks)."""
    item, per_chunk = views[0].itemsize, CHUNK_BYTES // views[0].itemsize
    head = -address % CHUNK_BYTES // item
    body = (inner.size - head) // per_chunk * per_chunk
    is_contiguous = set(inner.strides) == {item} and address % item == 0
    if not (moves_bits and is_contiguous and layout.is_aligned(0, outer, 0) and body > 0):
        return [(0, inner.size, False)]
    segments = (0, head, False), (head, body, True), (head + body, inner.size - head - body, False)
    return [each for each in segments if each[1]]


def _tile_shape(lane_shift: int, is_wide: bool) -> tuple[int, int]:
    depth = CONSTANTS.COPY_DEPTH
    return (1, depth << lane_shift) if is_wide else (depth * 32 >> lane_shift, 1 << lane_shift)


def _tiles(outer: list[int], columns: int, sms: int) -> dict[str, Any]:
    def counts(choice: tuple[int, bool]) -> tuple[int, int]:
        height, width = _tile_shape(*choice)
        return ceil_div(outer[2], height), ceil_div(columns, width)

    tall = layout.power_of_two(columns, 32).bit_length() - 1, False
    lane_shift, is_wide = choice = min((5, True), tall, key=lambda choice: math.prod(counts(choice)))
    down, across = counts(choice)
    count = outer[0] * outer[1] * down * across
    # The SMs take tiles round robin, so that together they sweep memory from start to end.
    step = min(sms, ceil_div(count, CONSTANTS.WARPS)) * CONSTANTS.WARPS
    return {
        "first": np.arange(0, step, CONSTANTS.WARPS),
        "step": step,
        "count": count,
        "rows": outer[2],
        "columns": columns,
        "across": isa.divisor(across),
        "down": isa.divisor(down),
        "axis1": isa.divisor(outer[1]),
        "lane_shift": lane_shift,
        "is_wide": is_wide,
    }


def _own_tiles(host: HostMemory, flags: Any, tiles: Any, *operands: Any) -> Iterator[list[Array]]:
    grid = [tiles.axis1.value, tiles.down.value, tiles.across.value]
    grid.insert(0, tiles.count // math.prod(grid))
    height, width = _tile_shape(tiles.lane_shift, tiles.is_wide)
    per_column = CHUNK_BYTES // host.view(operands[0], 0).itemsize if Flag.in_chunks in flags else 1
    views = [host.view(each, *grid[:2], tiles.rows, tiles.columns * per_column) for each in operands]
    width *= per_column
    numbers = (np.arange(tiles.first, tiles.count, tiles.step)[:, None] + np.arange(CONSTANTS.WARPS)).ravel()
    for i0, i1, down, across in np.transpose(np.unravel_index(numbers[numbers < tiles.count], grid)).tolist():
        yield [x[i0, i1, down * height : (down + 1) * height, across * width : (across + 1) * width] for x in views]


def _interpret_zero(host: HostMemory, flags: Any, body: Any, iteration: isa.Iteration) -> None:
    for (dst,) in _own_tiles(host, flags, body.tiles, body.dst):
        dst[...] = 0


_UPDATES = {
    Operation.add: np.add,
    Operation.subtract: np.subtract,
    Operation.atomic_add: np.add,
    Operation.atomic_max: np.maximum,
}


def _interpret_copy(host: HostMemory, flags: Any, body: Any, iteration: isa.Iteration) -> None:
    update = _UPDATES.get(body.dst.operation)
    for dst, src in _own_tiles(host, flags, body.tiles, body.dst, body.src):
        values = dst.dtype if is_integer(body.dst.dtype) else np.float32
        if update:
            dst[...] = update(dst.astype(values), src.astype(values))
        else:
            dst[...] = src if src.dtype == dst.dtype else src.astype(values)


EFFECTS = {Opcode.zero: _interpret_zero, Opcode.copy: _interpret_copy}
