"""Launches kernels/rows/fused.cu, for a program that reduces rows, or whose outputs are summed to smaller shapes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cukern._base import BOOL, FLOAT32, DType, call_log, compute_dtype, device_name
from cukern._cuda import CHUNK_BYTES, HOPPER_SHARED_BYTES, MAX_AXES, Axis, ceil_div, layout, runtime
from cukern._cuda.kernel import Kernel
from cukern._cuda.layout import Layout
from cukern._dispatch import Array, Shape
from cukern._expr import graph, passes, to_cuda
from cukern._expr.graph import Program
from cukern._expr.inputs import Described, Positions, describe, pointer
from cukern._ops.elementwise import cuda as elementwise
from cukern._ops.reduce.primitive import sum_to
from cukern._ops.rows import fused_teams

_ALL_PASSES = -1
_IN_ROWS = "contiguous", "constant", "summed", "index"


class Variant(NamedTuple):
    vector: int
    outputs: int
    inputs: int
    kept: int
    dtypes: tuple[str, ...]
    accesses: tuple[str, ...]
    program: Program
    max_axes: int = MAX_AXES


def _functor(variant: Variant) -> str:
    return to_cuda.by_rows(variant.program, tuple(each in _IN_ROWS for each in variant.accesses if each != "kept"))


def _example() -> Variant:
    """A declared variant, which stands for the generated ones wherever all kernels are compiled."""
    x = graph.leaf(FLOAT32, 0)
    return Variant(4, 1, 1, 0, ("float32",) * 2, ("summed", "contiguous"), Program((x / x.reduce("add"),)))


KERNEL = Kernel(
    "fused_rows",
    "kernels/rows/fused.cu",
    [_example()],
    dynamic_shared_bytes=HOPPER_SHARED_BYTES,
    open_ended=True,
    functor=_functor,
)


class _Target(NamedTuple):
    shape: Shape
    dtype: DType


def run(
    program: Program, shape: Shape, targets: Sequence[tuple[Shape, DType]], inputs: Sequence[Any], by_rows: bool
) -> list[Array]:
    """Returns each output summed to its target's shape. All shapes have the same rank, and some rows.

    With `by_rows`, a row is the last axis, and a target whose last size is 1 takes one value of each row. Otherwise the
    program has no reduction, so any axes may serve as the row, and it is not empty.
    """
    count, described = len(targets), list(map(describe, inputs))
    order = list(range(len(shape))) if by_rows else elementwise.common_order(shape, described)
    targets = [_Target(tuple(sizes[axis] for axis in order), dtype) for sizes, dtype in targets]
    sizes = tuple(shape[axis] for axis in order)
    strides = [Positions(target).strides_in(sizes) for target, _ in targets]
    strides += [_permuted_strides(x, shape, order) for x in described]
    axes = layout.axes_of(sizes, *strides)
    *leading, row = [*layout.merged(axes[:-1]), axes[-1]] if by_rows else layout.merged(axes)

    def is_readable(x: Described, stride: int) -> bool:
        return not isinstance(x, Layout) or stride in (0, x.dtype.itemsize)

    if not all(readable := list(map(is_readable, described, row.strides[count:]))):
        call_log.note("an input is copied first, because its rows are not contiguous")
        inputs = [x if is_fine else _copy(x, order) for x, is_fine in zip(inputs, readable, strict=True)]
        original = [(tuple(target[axis] for axis in layout.inverse_order(order)), dtype) for target, dtype in targets]
        return run(program, shape, original, inputs, by_rows)
    if not by_rows:
        outputs = zip(program.outputs, row.strides, strict=False)
        program = Program(tuple(y if stride else y.reduce("add") for y, stride in outputs))
    results = _run(program, leading or [Axis(1, (0,) * len(strides))], row, [dtype for _, dtype in targets], inputs)
    return [elementwise.unpermuted(x.reshape(target), order) for x, (target, _) in zip(results, targets, strict=True)]


def _permuted_strides(x: Described, shape: Shape, order: list[int]) -> Shape:
    if isinstance(x, Layout) and 0 in x.shape:  # an empty array may have any strides
        x = x._replace(strides=layout.contiguous_strides(x.shape, x.dtype.itemsize))
    return tuple(x.strides_in(shape)[axis] if x else 0 for axis in order)


def _copy(x: Array, order: list[int]) -> Array:
    shape = layout.padded_shape(x.shape, len(order))
    call = elementwise.Call("move", shape, x.dtype, x.dtype)
    return elementwise.run(call, elementwise.empty_in_order(shape, x.dtype, order), x)


def _run(program: Program, leading: list[Axis], row: Axis, dtypes: list[DType], inputs: Sequence[Any]) -> list[Array]:
    """The outputs' strides are those of their targets, and so are 0 along the axes that they are summed over."""
    count, gpu, sizes = len(dtypes), runtime.current_gpu(), [axis.size for axis in leading]
    down = _axis_to_go_down(leading, row, count)
    targets = [tuple(axis.size if axis.strides[k] else 1 for axis in leading) for k in range(count)]
    is_final = [list(target) == sizes for target in targets]
    stored = [dtype if final else compute_dtype(dtype) for dtype, final in zip(dtypes, is_final, strict=True)]
    schedule = passes.schedule(program, tuple(map(bool, row.strides)))
    variant, resident, streamed = _variant(program, schedule, leading[down], row, stored, inputs)
    variant = variant._replace(max_axes=elementwise.ALL_AXES) if len(leading) > MAX_AXES + 1 else variant

    # The vectors follow the alignment of the first contiguous operand. If that is an output, it starts aligned.
    first = variant.accesses.index("contiguous") if "contiguous" in variant.accesses else -1
    is_aligned = row.size % variant.vector == 0 and (
        first < count or layout.is_aligned(inputs[first - count].data.ptr, leading, first)
    )
    vectors = ceil_div(row.size + (0 if is_aligned else variant.vector - 1), variant.vector)
    shares = bool({"constant", "summed"} & set(variant.accesses))
    team = fused_teams.choose(
        KERNEL, variant, gpu, fused_teams.Demand(vectors, resident, streamed, program.reduces, shares)
    )
    ctas = gpu.multiprocessors * KERNEL.resident_ctas(
        variant, gpu, threads=team.threads, shared_bytes=team.shared_bytes
    )
    rows, outer = sizes[down], math.prod(sizes) // sizes[down]
    groups = fused_teams.groups(team, ctas, rows, outer, variant.accesses, is_aligned)
    call_log.note(
        f"each row is kept in shared memory by {team.lanes} threads"
        + f" in each of {team.blocks} blocks" * (team.blocks > 1)
        + f", for each of its {team.tiles} tiles" * (team.tiles > 1)
    )

    outputs = []
    for dtype, access in zip(stored, variant.accesses, strict=False):
        shape = [groups if a == down and access == "summed" else size for a, size in enumerate(sizes)]
        outputs.append(runtime.empty((*shape, 1 if access == "repeated" else row.size), dtype))
    own = [layout.contiguous_strides(x.shape, x.itemsize) for x in outputs]
    axes = [Axis(axis.size, (*(each[a] for each in own), *axis.strides[count:])) for a, axis in enumerate(leading)]
    reducing = sum(bool(each.reductions) for each in schedule.passes)
    partials = (
        runtime.empty((reducing, outer * rows, team.tiles, passes.TOTALS_BYTES), BOOL) if team.tiles > 1 else None
    )
    fields = {
        "pointers": [*outputs, *map(pointer, inputs, (node.dtype for node in program.inputs))],
        "row_strides": axes.pop(down).strides,
        "outer": axes,
        "width": row.size,
        "rows": rows,
        "groups": groups,
        "tile_teams": outer * groups,
        "steps": ceil_div(rows, groups),
        "team": {"lanes": team.lanes, "blocks": team.blocks},
        "aligned_to": -1 if is_aligned else first,
        "all_rows": outer * rows,
        "partials": partials,
        **{name: getattr(team, name) for name in ("vectors", "slots", "prefetches", "tiles")},
    }
    last = len(schedule.passes) - 1
    for number in range(reducing + 1) if team.tiles > 1 else [_ALL_PASSES]:
        grid = team.grid((1 if number > last else team.tiles) * outer * groups)  # The first tile writes a row's totals.
        KERNEL.launch(grid, variant, **fields, **{"pass": number}, is_writing=number in (_ALL_PASSES, last))
    return [
        x if final else sum_to(x, (*target, x.shape[-1]), dtype)
        for x, final, target, dtype in zip(outputs, is_final, targets, dtypes, strict=True)
    ]


def _axis_to_go_down(leading: list[Axis], row: Axis, outputs: int) -> int:
    """The one along which most outputs are summed, and then most inputs stay the same."""

    def merit(a: int) -> tuple[int, ...]:
        same = [k for k, stride in enumerate(row.strides) if stride and not leading[a].strides[k]]
        return sum(k < outputs for k in same), len(same), leading[a].size

    return max(range(len(leading)), key=merit)


def _variant(
    program: Program, schedule: passes.Schedule, down: Axis, row: Axis, outputs: list[DType], inputs: Sequence[Any]
) -> tuple[Variant, int, int]:
    """Also returns the bytes of shared memory for one vector, in the part that stays and in the part that changes."""

    def access(k: int, x: Any) -> str:
        if isinstance(x, int | float | Positions):
            return "scalar" if not isinstance(x, Positions) else "index" if row.strides[k] else "row_index"
        if not row.strides[k] or down.strides[k] or down.size == 1:
            return "contiguous" if row.strides[k] else "repeated"
        return "summed" if k < len(outputs) else "constant"

    accesses = (*(access(k, x) for k, x in enumerate((*outputs, *inputs))), *["kept"] * len(schedule.kept))
    dtypes = [*outputs, *(getattr(x, "dtype", BOOL) for x in inputs), *(compute_dtype(x.dtype) for x in schedule.kept)]

    def sizes(*kinds: str, first: int = 0) -> list[int]:
        return [dtype.itemsize for dtype, kind in zip(dtypes[first:], accesses[first:], strict=True) if kind in kinds]

    vector = CHUNK_BYTES // max([2, *sizes("contiguous", "constant")])
    names = tuple(str(device_name(dtype)) for dtype in dtypes)
    variant = Variant(vector, len(outputs), len(inputs), len(schedule.kept), names, accesses, program)
    resident, streamed = sizes("constant", "summed", "kept"), sizes("contiguous", first=len(outputs))
    return variant, vector * sum(resident), vector * sum(streamed)
