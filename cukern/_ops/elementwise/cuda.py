"""Plans and launches the kernels in kernels/elementwise/."""

import ctypes
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from cukern import _trace
from cukern._arrays import Array, broadcast_to
from cukern._cuda import layout, runtime, sources, structs
from cukern._cuda.kernel import Kernel, Launcher
from cukern._cuda.layout import AXES, CHUNK_BYTES, MAX_AXES, Axis, Layout, ceil_div
from cukern._cuda.structs import ENUM, I32, I64, POINTER, WIDE_DIVISOR, ArrayOf, Struct
from cukern._dtypes import UINT64, DType, device_name, float_name
from cukern._ops.elementwise.table import OPS, Op, Typing

_ALIGNED_THREADS, _GENERAL_THREADS = 128, 256
_TILE_VECTORS, _TILE_GROUP = 8, 16
_SHORTEST_TILED_AXIS = 16
ALIGNED_UNROLL = {1: 2, 2: 2, 3: 2}


class Aligned(NamedTuple):
    op: str
    element: str
    inputs: int
    unroll: int


class General(NamedTuple):
    value: str
    widest: int
    tiled: bool
    inputs: int
    moves: bool = False
    group: int = 16


_POINTERS = Struct(of=ArrayOf(POINTER, 4))
_pack_pointers = struct.Struct("<4Q").pack
_ACCESSES = ArrayOf(ENUM, 4)
_OPERAND = Struct(step=I64, row_step=I64, dtype=ENUM, item_size=I32, access=ENUM)
_OPERANDS = ArrayOf(_OPERAND, 4)
_SCALAR_TYPES: dict[str, Any] = {
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "int": ctypes.c_int32,
    "i64": ctypes.c_int64,
    "u64": ctypes.c_uint64,
}
_FLOAT_VALUES = ("float", 2), ("float", 4), ("double", 8)
_INTEGER_VALUES = ("int", 1), ("int", 2), ("int", 4), ("i64", 8), ("u64", 8)
_ALIGNED_VARIANTS = [
    Aligned(op.name, element, len(op.inputs), ALIGNED_UNROLL[len(op.inputs)])
    for op in OPS.values()
    if op.typing not in (Typing.COMPARISON, Typing.LOGICAL) and op.name not in ("where", "average")
    for element in ("float16", "bfloat16", "float32")
]
# By the number of inputs, on which Params depends.
ALIGNED = {
    inputs: Kernel(
        "elementwise_aligned",
        "kernels/elementwise/aligned.cu",
        Struct(pointers=_POINTERS, chunks=I64, access=_ACCESSES, axes=AXES[inputs + 1]),
        [variant for variant in _ALIGNED_VARIANTS if variant.inputs == inputs],
    )
    for inputs in (1, 2, 3)
}
GENERAL = {
    inputs: Kernel(
        "elementwise_general",
        "kernels/elementwise/general.cu",
        Struct(
            pointers=_POINTERS,
            width=I64,
            height=I64,
            rows=I64,
            across=WIDE_DIVISOR,
            down=WIDE_DIVISOR,
            op=ENUM,
            follow_alignment=I32,
            operands=_OPERANDS,
            axes=AXES[inputs + 1],
        ),
        [General(*value, False, inputs) for value in _FLOAT_VALUES + _INTEGER_VALUES]
        + [General(*value, True, inputs) for value in _FLOAT_VALUES]
        + [
            General("int", size, tiled, 1, moves=True)
            for size in (1, 2, 4, 8)
            for tiled in (False, True)
            if inputs == 1
        ],
    )
    for inputs in (1, 2, 3)
}


class Signature(NamedTuple):
    """A validated call. `arithmetic` is the inputs' common dtype, or the float type that the op makes of it."""

    op: Op
    shape: tuple[int, ...]
    arithmetic: DType
    result: DType


@dataclass(frozen=True)
class Plan:
    """A launch that lacks only its pointers and scalars."""

    stored_shape: tuple[int, ...]
    transposition: tuple[int, ...] | None  # from the stored axes to the result's
    dtype: DType
    scalar_type: Any
    launch: Launcher
    constants: bytes
    reason: str

    def run(self, operands: Sequence[Any], out: Array | None = None) -> Array:
        if out is None:
            out = runtime.empty(self.stored_shape, self.dtype)
            if self.transposition:
                out = out.transpose(self.transposition)
        slots = [out.data.ptr, 0, 0, 0]
        for slot, x in enumerate(operands, 1):
            is_scalar = isinstance(x, (int, float))
            slots[slot] = int.from_bytes(self.scalar_type(x), "little") if is_scalar else x.data.ptr
        _trace.note(self.reason)
        self.launch(_pack_pointers(*slots) + self.constants)
        return out


def run(signature: Signature, device: int, operands: Sequence[Any], out: Array | None) -> Array:
    if planned := plan(signature, device, operands, out):
        return planned.run(operands, out)
    # Too many axes for one launch: take the first apart.
    shape = signature.shape
    out = runtime.empty(shape, signature.result) if out is None else out
    for i in range(shape[0]):
        parts = [x if isinstance(x, int | float) else broadcast_to(x, shape)[i] for x in operands]
        run(signature._replace(shape=shape[1:]), device, parts, out[i])
    return out


def plan(signature: Signature, device: int, operands: Sequence[Any], out: Array | None) -> Plan | None:
    inputs = tuple(None if isinstance(x, int | float) else layout.layout_of(x) for x in operands)
    return _plan(signature, runtime.gpu(device), inputs, None if out is None else layout.layout_of(out))


@lru_cache(maxsize=4096)
def _plan(signature: Signature, gpu: runtime.Gpu, inputs: tuple[Layout | None, ...], out: Layout | None) -> Plan | None:
    shape = signature.shape
    order = _common_order(shape, inputs)
    stored_shape = tuple(shape[axis] for axis in order)
    back = tuple(order.index(axis) for axis in range(len(shape)))
    if out is None:
        stored_strides = layout.contiguous_strides(stored_shape, signature.result.itemsize)
        out = Layout(signature.result, shape, tuple(stored_strides[axis] for axis in back), 0)
    operands = (out, *inputs)
    strides = [each.strides_in(shape) if each else (0,) * len(shape) for each in operands]
    axes = layout.merged(layout.in_memory_order(layout.axes_of(shape, *strides)))
    axes = axes or [Axis(1, (0,) * len(operands))]

    if 0 in shape:
        launch = _Launch(lambda params: None, bytes(_POINTERS.size), "double", "the result is empty")
    elif len(axes) > MAX_AXES:
        return None
    else:
        launch = _aligned(signature, gpu, operands, axes) or _general(signature, gpu, operands, axes)
    return Plan(
        stored_shape,
        None if order == sorted(order) else back,
        signature.result,
        _SCALAR_TYPES[launch.value],
        launch.launcher,
        launch.params[_POINTERS.size :],
        launch.reason,
    )


def _common_order(shape: tuple[int, ...], inputs: tuple[Layout | None, ...]) -> list[int]:
    """The axes in the order that all full-sized inputs have in memory, as in NumPy; else in their own."""
    plain = list(range(len(shape)))
    moving = [axis for axis in plain if shape[axis] > 1]
    orders = {
        tuple(sorted(moving, key=lambda axis: -abs(strides[axis])))
        for strides in (each.strides_in(shape) for each in inputs if each)
        if all(strides[axis] for axis in moving)
    }
    ranked = iter(orders.pop() if len(orders) == 1 else moving)
    return [next(ranked) if axis in moving else axis for axis in plain]


class _Launch(NamedTuple):
    launcher: Launcher
    params: bytes
    value: str
    reason: str


def _accesses(operands: Sequence[Layout | None], row: Axis) -> list[str]:
    return [
        "scalar" if not each else {each.dtype.itemsize: "contiguous", 0: "repeated"}.get(step, "strided")
        for each, step in zip(operands, row.strides, strict=True)
    ]


def _access_code(access: str) -> int:
    return sources.enum("Access", "kernels/elementwise/operands.cuh")[access]


def _aligned(
    signature: Signature, gpu: runtime.Gpu, operands: Sequence[Layout | None], axes: list[Axis]
) -> _Launch | None:
    (*outer, row), dtype, inputs = axes, signature.arithmetic, len(operands) - 1
    per_chunk, accesses = CHUNK_BYTES // dtype.itemsize, _accesses(operands, row)
    element = {2: "float16", 4: "float32"}.get(dtype.itemsize) if signature.op.name == "move" else device_name(dtype)
    kernel, variant = ALIGNED[inputs], Aligned(signature.op.name, str(element), inputs, ALIGNED_UNROLL[inputs])
    if variant not in kernel.variants or row.size % per_chunk or "strided" in accesses:
        return None
    for k, each in enumerate(operands):
        if each and each.dtype != dtype:
            return None
        if each and accesses[k] == "contiguous" and not layout.is_aligned(each.misalignment, outer, k):
            return None
    axes = [*outer, Axis(row.size // per_chunk, tuple(step * per_chunk for step in row.strides))]
    chunks = math.prod(axis.size for axis in axes)
    params = kernel.params.pack(
        pointers=b"",
        chunks=chunks,
        access=_ACCESSES.pack([_access_code(access) for access in accesses]),
        axes=AXES[inputs + 1].of(axes),
    )
    blocks = ceil_div(chunks, _ALIGNED_THREADS * variant.unroll)
    launcher = kernel.launcher(variant, gpu, blocks=blocks, threads=_ALIGNED_THREADS)
    return _Launch(launcher, params, "float", "the aligned kernel, because rows are whole 16-byte chunks of one dtype")


def _value_type(signature: Signature, widest: int) -> tuple[str, int]:
    """The type that the general kernel computes in, and the most bytes that it allows an element."""
    dtype = signature.arithmetic
    widest = max(widest, dtype.itemsize)
    if signature.op.name == "move":
        return "int", widest
    if float_name(dtype):
        return ("double" if widest == 8 else "float"), widest
    if widest == 8 or device_name(dtype) == "uint32":
        return ("u64" if dtype == UINT64 else "i64"), 8
    return "int", widest


def _general(signature: Signature, gpu: runtime.Gpu, operands: Sequence[Layout | None], axes: list[Axis]) -> _Launch:
    (*outer, row), out, inputs = axes, operands[0], len(operands) - 1
    assert out
    value, widest = _value_type(signature, max(each.dtype.itemsize for each in operands if each))
    per_vector, accesses = CHUNK_BYTES // widest, _accesses(operands, row)
    block_vectors = _GENERAL_THREADS * (4 if inputs == 1 else 2)

    def transposed_inputs(axis: Axis) -> list[int]:
        widths = (each.dtype.itemsize if each else 0 for each in operands)
        fits = (width == stride == widest for width, stride in zip(widths, axis.strides, strict=True))
        return [k for k, fit in enumerate(fits) if k and fit and accesses[k] == "strided"]

    column = next((axis for axis in outer if axis.size >= _SHORTEST_TILED_AXIS and transposed_inputs(axis)), None)
    follow_alignment = False
    variant = General(value, widest, True, inputs, signature.op.name == "move", _TILE_GROUP)
    if column and row.size >= _SHORTEST_TILED_AXIS and variant in GENERAL[inputs].variants:
        for k in transposed_inputs(column):
            accesses[k] = "transposed"
        outer.remove(column)
        across = ceil_div(row.size, _TILE_VECTORS * per_vector)
        down = ceil_div(column.size, block_vectors // _TILE_VECTORS)
        rows = math.prod(axis.size for axis in outer) * down
        blocks = ceil_div(rows, _TILE_GROUP) * _TILE_GROUP * across
    else:
        column, down, rows = None, 1, math.prod(axis.size for axis in outer)
        if accesses[0] == "contiguous" and row.size >= 2 * per_vector:
            follow_alignment = not layout.is_aligned(out.misalignment, outer, 0, per_vector * out.dtype.itemsize)
        across = ceil_div(row.size + follow_alignment * (per_vector - 1), per_vector)
        blocks = ceil_div(rows * across, block_vectors)

    described = [
        _OPERAND.pack(
            step=row.strides[k],
            row_step=column.strides[k] if column else 0,
            dtype=structs.dtype_code(each.dtype) if each else 0,
            item_size=each.dtype.itemsize if each else 0,
            access=_access_code(accesses[k]),
        )
        for k, each in enumerate(operands)
    ]
    params = GENERAL[inputs].params.pack(
        pointers=b"",
        width=row.size,
        height=column.size if column else 0,
        rows=rows,
        across=structs.wide_divisor(across),
        down=structs.wide_divisor(down),
        op=sources.enum("Op", "kernels/elementwise/ops.cuh")[signature.op.name],
        follow_alignment=follow_alignment,
        operands=_OPERANDS.pack(described),
        axes=AXES[inputs + 1].of(outer),
    )
    variant = variant._replace(tiled=column is not None)
    launcher = GENERAL[inputs].launcher(variant, gpu, blocks=blocks, threads=_GENERAL_THREADS)
    return _Launch(launcher, params, value, f"the general kernel; along a row the inputs are {', '.join(accesses[1:])}")
