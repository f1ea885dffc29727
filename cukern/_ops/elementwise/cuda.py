"""Launches the kernel in kernels/elementwise/, for a single op or for a fused program."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cukern._base import BOOL, UINT64, DType, call_log, device_name, float_name
from cukern._cuda import Grid, Kernel, layout, runtime
from cukern._cuda.layout import CHUNK_BYTES, MAX_AXES, Axis, Layout, ceil_div
from cukern._dispatch import Array, Shape
from cukern._expr import to_cuda
from cukern._expr.graph import Program
from cukern._expr.inputs import Described, Positions, describe, pointer
from cukern._ops.elementwise import programs

SPECIALISED_FROM = 2**19  # elements; below this, a kernel of its own would not repay its compilation
ALL_AXES = 40  # that many axes of 2 elements would not fit in any GPU
_THREADS, _TILE_THREADS, _TILE_VECTORS = 128, 256, 8
_SHORTEST_TILED_AXIS, _MOST_TILED_INPUTS = 16, 3


class Variant(NamedTuple):
    """Unless it is `specialised`, the kernel reads the op, dtypes and accesses from Params as it runs."""

    value: str  # the dtype of a single op's arithmetic, with float16 for both 16-bit floats
    widest: int
    inputs: int
    outputs: int = 1
    unroll: int = 1
    tiled: bool = False
    whole: bool = False
    rank: int = 3
    specialised: bool = False
    any_size: bool = False
    moves: bool = False
    dtypes: tuple[str, ...] = ("boolean",)
    accesses: tuple[str, ...] = ("scalar",)
    max_axes: int = MAX_AXES
    program: Program | None = None


def _functor(variant: Variant) -> str:
    cases = [variant.program] if variant.program else programs.shared(np.dtype(variant.value), variant.inputs)
    return to_cuda.elementwise(cases)


_FLOATS = ("float16", 2), ("float32", 4), ("float64", 8)
_INTEGERS = ("int32", 1), ("int32", 2), ("int32", 4), ("int64", 8), ("uint64", 8)
KERNEL = Kernel(
    "map_elements",
    "kernels/elementwise/elementwise.cu",
    [Variant(*value, inputs) for inputs in (1, 2, 3, 4) for value in _FLOATS + _INTEGERS * (inputs < 4)],
    open_ended=True,
    functor=_functor,
)
Launch = tuple[Variant, Grid, dict[str, Any]]  # the last is Params without the pointers


class Call(NamedTuple):
    """A validated call. `arithmetic` is the inputs' common dtype, or the float type that the op makes of it."""

    op: str
    shape: Shape
    arithmetic: DType
    result: DType
    by: int | None = None  # for the op's gradient, the position of the input that it belongs to

    def program(self, dtype: DType) -> Program:
        if self.by is None:
            return programs.of_op(self.op, dtype)
        return programs.of_gradients(self.op, dtype, (self.by,))[0]


def run(call: Call, out: Array | None, *inputs: Any) -> Array:
    described = list(map(describe, inputs))
    if out is None:
        out = empty_in_order(call.shape, call.result, common_order(call.shape, described))
    if not out.size:
        return out
    variant, grid, params = configure(call, [describe(out), *described])
    kind = "is large, so its kernel is compiled for it" if variant.specialised else "is small, so it shares a kernel"
    name = call.op if call.by is None else f"gradient of {call.op}"
    call_log.note(f"an elementwise {name} {kind}" + "; a transposed input goes through shared memory" * variant.tiled)
    KERNEL.launch(grid, variant, pointers=[out, *(pointer(x, np.dtype(variant.value)) for x in inputs)], **params)
    return out


def run_fused(program: Program, shape: Shape, dtypes: Sequence[DType], inputs: Sequence[Any]) -> list[Array]:
    """The outputs of a program with no reduction, in that shape and those dtypes."""
    described = list(map(describe, inputs))
    order = common_order(shape, described)
    outputs = [empty_in_order(shape, dtype, order) for dtype in dtypes]
    if math.prod(shape):
        variant, grid, params = configure_fused(program, shape, [*map(describe, outputs), *described])
        pointers = map(pointer, inputs, (node.dtype for node in program.inputs))
        call_log.note(
            "the expression is elementwise" + "; a transposed input goes through shared memory" * variant.tiled
        )
        KERNEL.launch(grid, variant, pointers=[*outputs, *pointers], **params)
    return outputs


def common_order(shape: Shape, inputs: Sequence[Described]) -> list[int]:
    """The axes in the order that all full-sized inputs have in memory, as in NumPy. If they disagree, C order.

    With `Positions` it is C order too, so that positions rise by 1 along a row.
    """
    plain = list(range(len(shape)))
    if any(isinstance(each, Positions) for each in inputs):
        return plain
    moving = [axis for axis in plain if shape[axis] > 1]
    orders = {
        tuple(sorted(moving, key=lambda axis: -abs(strides[axis])))
        for strides in (each.strides_in(shape) for each in inputs if isinstance(each, Layout))
        if all(strides[axis] for axis in moving)
    }
    ranked = iter(orders.pop() if len(orders) == 1 else moving)
    return [next(ranked) if axis in moving else axis for axis in plain]


def empty_in_order(shape: Shape, dtype: DType, order: list[int]) -> Array:
    """An array whose axes lie in memory in that order."""
    return unpermuted(runtime.empty(tuple(shape[axis] for axis in order), dtype), order)


def unpermuted(x: Array, order: list[int]) -> Array:
    return x if order == sorted(order) else x.transpose(layout.inverse_order(order))


def _value_type(call: Call, widest: int) -> tuple[str, int]:
    """The dtype that the kernel computes in, and the most bytes that it allows an element."""
    dtype = call.arithmetic
    widest = max(widest, dtype.itemsize)
    if float_name(dtype) or (call.op == "move" and widest > 1):
        return f"float{8 * widest}", widest
    if widest == 8 or device_name(dtype) == "uint32":
        return ("uint64" if dtype == UINT64 else "int64"), 8
    return "int32", widest


def configure(call: Call, operands: Sequence[Described]) -> Launch:
    """Chooses the launch for a single op. The result is the first operand."""
    value, widest = _value_type(call, max(each.dtype.itemsize for each in operands if each))
    variant, program = Variant(value, widest, len(operands) - 1), call.program(np.dtype(value))
    if math.prod(call.shape) >= SPECIALISED_FROM:
        variant = variant._replace(specialised=True, moves=call.op == "move", program=program)
        return _choose_traversal(variant, call.shape, operands)
    # Case 0 copies bits, so a cast, which has the same program, takes any other number and so the default case.
    number = programs.shared(np.dtype(value), variant.inputs).index(program)
    return _choose_traversal(variant, call.shape, operands, -1 if call.op == "cast" else number)


def configure_fused(program: Program, shape: Shape, operands: Sequence[Described]) -> Launch:
    """The outputs are the first operands. The variant follows from their dtypes and layouts, but not from sizes."""
    count, moving = len(program.outputs), [axis for axis, size in enumerate(shape) if size > 1]
    last = min(moving, key=lambda axis: _strides(operands[0], shape)[axis], default=None)
    in_rows = [x for x in operands[count:] if isinstance(x, Layout) and last is not None and x.strides_in(shape)[last]]
    widest = max(x.dtype.itemsize for x in (*operands[:count], *in_rows) if x)
    variant = Variant("", widest, len(program.inputs), count, specialised=True, any_size=True, program=program)
    return _choose_traversal(variant, shape, operands)


def _strides(x: Described, shape: Shape) -> Shape:
    return x.strides_in(shape) if x else (0,) * len(shape)


def _choose_traversal(variant: Variant, shape: Shape, operands: Sequence[Described], op: int = 0) -> Launch:
    """Chooses how the threads go through the elements, and completes the variant."""
    axes = layout.merged(layout.in_memory_order(layout.axes_of(shape, *(_strides(x, shape) for x in operands))))
    sizes = [x.dtype.itemsize if isinstance(x, Layout) else 0 for x in operands]
    *outer, row = axes or [Axis(1, tuple(size * (k < variant.outputs) for k, size in enumerate(sizes)))]
    widest, inputs = variant.widest, range(variant.outputs, len(operands))
    per_vector = CHUNK_BYTES // widest

    def is_aligned(k: int, along: list[Axis]) -> bool:
        x = operands[k]
        return isinstance(x, Layout) and layout.is_aligned(x.misalignment, along, k, per_vector * sizes[k])

    def access(k: int, x: Described) -> str:
        if not isinstance(x, Layout):
            return "scalar" if x is None else "index" if row.strides[k] else "row_index"
        if row.strides[k] != sizes[k]:
            return "strided" if row.strides[k] else "repeated"
        return "aligned" if is_aligned(k, outer) else "contiguous"

    def transposed(axis: Axis) -> list[int]:
        return [k for k in inputs if accesses[k] == "strided" and axis.strides[k] == sizes[k] == widest]

    accesses = [access(k, x) for k, x in enumerate(operands)]
    candidates = outer if variant.specialised and row.size >= _SHORTEST_TILED_AXIS else []
    column = next((axis for axis in candidates if axis.size >= _SHORTEST_TILED_AXIS and transposed(axis)), None)
    follow_alignment = not column and accesses[0] == "contiguous" and row.size >= 2 * per_vector
    whole = row.size % per_vector == 0 and not follow_alignment
    if column:
        outer.remove(column)
        for k in transposed(column)[:_MOST_TILED_INPUTS]:
            accesses[k], whole = "transposed", whole and is_aligned(k, [*outer, row])
        unroll = 4 if len(inputs) == 1 or widest == 1 else 2
        across = ceil_div(row.size, _TILE_VECTORS * per_vector)
        down = ceil_div(column.size, _TILE_THREADS * unroll // _TILE_VECTORS)
        rows = math.prod(axis.size for axis in outer) * down
        blocks = rows * across
    else:
        # Loading 16 bytes for each thread keeps memory busy. Unrolling further would only cost registers.
        # If no input moves along the row, CTAs of one vector for each thread would end faster than they can start.
        loaded = max((sizes[k] for k in inputs if row.strides[k] and sizes[k] <= widest), default=0)
        unroll = 1 if not variant.specialised else min(widest // loaded, 4) if loaded else 2
        across = ceil_div(row.size + follow_alignment * (per_vector - 1), per_vector)
        down, rows = 1, math.prod(axis.size for axis in outer)
        blocks = ceil_div(rows * across, _THREADS * unroll)

    *_, matrices, matrix_rows = Axis(1, (0,) * len(operands)), Axis(1, (0,) * len(operands)), *outer
    is_small = max(map(abs, (rows * across, *matrices.strides, *matrix_rows.strides))) < 2**31 - _THREADS * unroll
    is_regular = variant.any_size and whole and "contiguous" not in accesses and len(outer) <= 2 and is_small
    if follow_alignment or variant.any_size:
        accesses = ["contiguous" if each == "aligned" else each for each in accesses]
    if variant.specialised:
        dtypes = tuple(str(device_name(x.dtype if x else BOOL)) for x in operands)
        variant = variant._replace(unroll=unroll, tiled=bool(column), dtypes=dtypes, accesses=tuple(accesses))
    if variant.specialised and not variant.any_size:
        variant = variant._replace(whole=whole, rank=min(len(axes), 3) or 1)
    if len(outer) > MAX_AXES:
        variant = variant._replace(max_axes=ALL_AXES)
    described = [
        {
            "stride": row.strides[k],
            "row_stride": column.strides[k] if column else 0,
            "outer_strides": [matrix_rows.strides[k], matrices.strides[k]] if is_regular else None,
            "dtype": x.dtype if x else BOOL,
            "item_size": sizes[k],
            "access": accesses[k],
        }
        for k, x in enumerate(operands)
    ]
    params = {
        "width": row.size,
        "height": column.size if column else 0,
        "rows": rows,
        "across": across,
        "down": down,
        "op": op,
        "follow_alignment": follow_alignment,
        "regular": rows * across if is_regular else 0,
        "divisors": [across, matrix_rows.size] if is_regular else None,
        "operands": described,
        "axes": outer,
    }
    return variant, Grid(blocks, _TILE_THREADS if column else _THREADS).with_pdl_if_small(), params
