"""COPY and ZERO: how a call becomes instructions, and what those do in NumPy."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from cukern._cuda import CHUNK_BYTES, Axis, ceil_div, layout
from cukern._dispatch import Array
from cukern._vm import isa
from cukern._vm.builder import Builder
from cukern._vm.isa import CONSTANTS, Format, Opcode, Operation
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
    unrolled, parts = outer[: 1 - AXES], []
    for index in np.ndindex(*(axis.size for axis in unrolled)):
        starts = [
            view.address + sum(i * axis.strides[k] for i, axis in zip(index, unrolled, strict=True))
            for k, view in enumerate(views)
        ]
        for first, size, vector_size in _segments(views, operations[0], starts[0], outer, inner):
            box = [*outer[1 - AXES :], Axis(size, inner.strides)]
            operands = {}
            for k, (name, view, operation) in enumerate(zip(("dst", "src"), views, operations, strict=False)):
                shape, strides = zip(*((axis.size, axis.strides[k]) for axis in box), strict=True)
                part = view._replace(address=starts[k] + first * inner.strides[k], shape=shape, strides=strides)
                operands[name] = builder.encode_view(part, operation)
            tiles = _tiles([axis.size for axis in box[:-1]], size // vector_size, builder.sms if sm is None else 1)
            tiles["vector_size"] = vector_size
            parts.append(isa.encode(opcode, len(tiles["first"]), **operands, tiles=tiles))
    for view, operation in zip(views, operations, strict=True):
        builder.access(view, operation)
    builder.add(parts, sm)


def _segments(
    views: list[View], operation: Any, address: int, outer: list[Axis], inner: Axis
) -> list[tuple[int, int, int]]:
    """Cuts a row into a head, a body of the destination's aligned vectors, and a tail: (first, size, vector size)."""
    item, per_vector = views[0].itemsize, CHUNK_BYTES // max(view.itemsize for view in views)
    head = -address % (per_vector * item) // item
    body = (inner.size - head) // per_vector * per_vector
    is_contiguous = inner.strides == tuple(view.itemsize for view in views) and address % item == 0
    keeps_alignment = layout.is_aligned(0, outer, 0, per_vector * item)
    if not (is_contiguous and keeps_alignment and body > 0 and _takes_vectors(views, operation)):
        return [(0, inner.size, 1)]
    segments = (0, head, 1), (head, body, per_vector), (head + body, inner.size - head - body, 1)
    return [each for each in segments if each[1]]


def _takes_vectors(views: list[View], operation: Any) -> bool:
    """Whether memory.cuh has code for vectors with these formats and this operation."""
    formats = {view.format for view in views}
    if operation == Operation.store and len(formats) == 1:
        return True
    if operation == Operation.atomic_max or (operation == Operation.atomic_add and views[0].format != Format.float32):
        return False
    return formats <= {Format.float32, Format.bfloat16, Format.float16}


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


def _own_tiles(host: HostMemory, tiles: Any, *operands: Any) -> Iterator[list[Array]]:
    grid = [tiles.axis1.value, tiles.down.value, tiles.across.value]
    grid.insert(0, tiles.count // math.prod(grid))
    height, width = _tile_shape(tiles.lane_shift, tiles.is_wide)
    views = [host.view(each, *grid[:2], tiles.rows, tiles.columns * tiles.vector_size) for each in operands]
    width *= tiles.vector_size
    numbers = (np.arange(tiles.first, tiles.count, tiles.step)[:, None] + np.arange(CONSTANTS.WARPS)).ravel()
    for i0, i1, down, across in np.transpose(np.unravel_index(numbers[numbers < tiles.count], grid)).tolist():
        yield [x[i0, i1, down * height : (down + 1) * height, across * width : (across + 1) * width] for x in views]


def _interpret_zero(host: HostMemory, flags: Any, body: Any, iteration: isa.Iteration) -> None:
    for (dst,) in _own_tiles(host, body.tiles, body.dst):
        dst[...] = 0


_UPDATES = {
    Operation.add: np.add,
    Operation.subtract: np.subtract,
    Operation.atomic_add: np.add,
    Operation.atomic_max: np.maximum,
}


def _interpret_copy(host: HostMemory, flags: Any, body: Any, iteration: isa.Iteration) -> None:
    update = _UPDATES.get(body.dst.operation)
    for dst, src in _own_tiles(host, body.tiles, body.dst, body.src):
        values = dst.dtype if is_integer(body.dst.dtype) else np.float32
        if update:
            dst[...] = update(dst.astype(values), src.astype(values))
        else:
            dst[...] = src if src.dtype == dst.dtype else src.astype(values)


EFFECTS = {Opcode.zero: _interpret_zero, Opcode.copy: _interpret_copy}
