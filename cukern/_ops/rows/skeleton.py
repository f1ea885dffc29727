"""Launches the kernels that are built on kernels/rows/row.cuh."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cukern._base import FLOAT_NAMES, call_log
from cukern._cuda import CHUNK_BYTES, MAX_AXES, broadcast_strides, ceil_div, layout, power_of_two, runtime
from cukern._cuda.kernel import MAX_CLUSTER, Grid, Kernel
from cukern._dispatch import Array
from cukern._ops import memory
from cukern._ops.elementwise import engine
from cukern._ops.rows.teams import MAX_LANES, SMALL_TEAMS_THREADS, TEAM_SCRATCH_BYTES

_MAX_STAGED_BYTES = 96 * 1024  # every GPU from sm_80 on allows this
# Each pair was tuned on an H200: the bytes of a row that one CTA takes, and the 16-byte chunks that one thread takes.
_ONE_CTA = 64 * 1024, 8
_SPREAD = 32 * 1024, 16
_ONLY_READ = 256 * 1024, 64
_IN_PLACE = 112 * 1024, 16  # two such CTAs fit an SM, which is faster than a cluster


class Variant(NamedTuple):
    op: str
    element: str
    inputs: int
    staged: bool
    in_phase: bool


# Every op has a streamed build that takes any call. These are its faster builds, as (STAGED, IN_PHASE) of row.cuh.
Builds = tuple[tuple[bool, bool], ...]
REREADS: Builds = (True, False), (True, True)
REREADS_IN_PHASE: Builds = ((True, True),)
READS_ONCE: Builds = ((False, True),)


def declare(name: str, ops: Mapping[str, tuple[int, Builds]]) -> Kernel:
    """The kernel in kernels/rows/ of that name, from each op's count of inputs and its builds."""
    variants = [
        Variant(op, element, inputs, staged, in_phase and element != "float64")
        for op, (inputs, builds) in ops.items()
        for element in FLOAT_NAMES
        for staged, in_phase in ((False, False), *builds)
    ]
    shared_bytes = TEAM_SCRATCH_BYTES + max(_MAX_STAGED_BYTES, _IN_PLACE[0])
    return Kernel(f"{name}_rows", f"kernels/rows/{name}.cu", variants, dynamic_shared_bytes=shared_bytes)


def has_plain_rows(x: Array) -> bool:
    return bool(x.strides[-1] == x.itemsize or x.shape[-1] == 1) and (x.ndim <= MAX_AXES + 1 or x.flags.c_contiguous)


def run(
    kernel: Kernel,
    op: str,
    inputs: Sequence[Array],
    *,
    writes: bool = True,
    by_column: Sequence[Array | None] = (),
    **fields: Any,
) -> Array:
    """Runs an op along the last axis of inputs of one shape and dtype. With `writes`, returns its result.

    `by_column` names the contiguous arrays in `fields` that the op reads beside each row.
    """
    inputs = list(inputs)
    result = spare = runtime.empty(inputs[0].shape, inputs[0].dtype) if writes else None
    for k, x in enumerate(inputs):
        if not has_plain_rows(x):  # the kernel can work in place, so the first such copy costs no memory
            inputs[k], spare = memory.copy(x) if spare is None else engine.write(spare, x), None
    others = [x for x in (result, *by_column) if x is not None]
    variant, lanes, grid = _choose(kernel, op, inputs, others)
    where = "kept in shared memory" if variant.staged else "streamed"
    call_log.note(f"each row is {where} by {lanes} threads" + f" in each of {grid.cluster} blocks" * (grid.cluster > 1))
    kernel.launch(
        grid,
        variant,
        arrays={"inputs": [inputs[0], inputs[-1]], "result": result},
        layout={
            "rows": math.prod(inputs[0].shape[:-1]),
            "width": inputs[0].shape[-1],
            "team": {"lanes": lanes, "blocks": grid.cluster},
            "axes": row_axes(inputs[0], inputs[-1]),
        },
        **fields,
    )
    return result


def row_axes(first: Array, second: Array) -> list[layout.Axis]:
    """The axes that lead to a row, in two arrays of one shape."""
    leading = layout.axes_of(first.shape, first.strides, second.strides)[:-1]
    return layout.merged(leading) if all(axis.size for axis in leading) else []


def _are_in_phase(arrays: Sequence[Array], shape: tuple[int, ...]) -> bool:
    offsets = ((x.data.ptr, *broadcast_strides(x, shape)[:-1]) for x in arrays)
    return len({tuple(offset % CHUNK_BYTES for offset in each) for each in offsets}) == 1


def _choose(
    kernel: Kernel, op: str, inputs: list[Array], others: list[Array], most_blocks: int = MAX_CLUSTER
) -> tuple[Variant, int, Grid]:
    """Returns the variant, a row's threads in each CTA, and the grid.

    The team depends on the width alone, so a row's result does not depend on how many others there are.
    """
    gpu, dtype, (*leading, width) = runtime.current_gpu(), inputs[0].dtype, inputs[0].shape
    rows, vectors = math.prod(leading), width * dtype.itemsize // CHUNK_BYTES
    phases = (True, False) if _are_in_phase(inputs + others, inputs[0].shape) else (False,)

    def declared(staged: bool) -> list[Variant]:
        """The variants that can take the call, the fastest first."""
        variants = (Variant(op, dtype.name, len(inputs), staged, in_phase) for in_phase in phases)
        return [each for each in variants if each in kernel.variants]

    def team(block_bytes: int, chunks_per_thread: int) -> tuple[int, int]:
        chunks = vectors * len(inputs)
        blocks = power_of_two(ceil_div(chunks * CHUNK_BYTES, block_bytes), most_blocks if gpu.has_clusters else 1)
        lanes = power_of_two(ceil_div(chunks, blocks * chunks_per_thread), MAX_LANES)
        return max(lanes, power_of_two(vectors, 8)), blocks  # 8 lanes take a whole cache line

    lanes, blocks = team(*_ONE_CTA)
    most_bytes = _MAX_STAGED_BYTES
    if blocks > 1 and not others and vectors * CHUNK_BYTES <= _IN_PLACE[0] <= gpu.shared_bytes - TEAM_SCRATCH_BYTES:
        (lanes, blocks), most_bytes = team(*_IN_PLACE), _IN_PLACE[0]
    elif blocks > 1:
        lanes, blocks = team(*_SPREAD)
    threads = layout.block_threads(lanes, SMALL_TEAMS_THREADS)
    staged_bytes = threads * ceil_div(vectors, lanes * blocks) * len(inputs) * CHUNK_BYTES
    staged = declared(staged=True) if staged_bytes <= most_bytes else []
    variant = (staged or declared(staged=False))[0]
    if not variant.staged:
        lanes, blocks = team(*_SPREAD if others else _ONLY_READ)
        threads, staged_bytes = layout.block_threads(lanes, SMALL_TEAMS_THREADS), 0
    shared_bytes = TEAM_SCRATCH_BYTES + staged_bytes
    if blocks > 1 and blocks > kernel.largest_cluster(variant, gpu, threads=threads, shared_bytes=shared_bytes):
        return _choose(kernel, op, inputs, others, blocks // 2)
    return (
        variant,
        lanes,
        Grid(ceil_div(rows * lanes * blocks, threads), threads, blocks, shared_bytes).with_pdl_if_small(),
    )
