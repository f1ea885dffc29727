"""ck.linear_cross_entropy. The host and the GPU share its loop over chunks of rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cukern._base import DType, call_log, compute_dtype
from cukern._base.tape import Fresh, Pullback, Traced, wants_gradient
from cukern._cuda import ceil_div, round_up
from cukern._cuda.layout import is_column_major
from cukern._dispatch import Array, Primitive, placement, planned
from cukern._ops import memory, views
from cukern._ops.elementwise import engine
from cukern._ops.elementwise.primitive import compute
from cukern._ops.gemm.api import warn_if_widened
from cukern._ops.gemm.into import gemm_accumulate, gemm_into
from cukern._ops.reduce import api as reductions
from cukern._ops.rows import cross_entropy
from cukern._ops.rows.cross_entropy import Options

LOGITS_BYTES = 800 * 2**20  # the most memory that the logits take at once, unless a single row needs more
_ROW_UNIT, _LINE_BYTES = 256, 128  # the M of a pair of GEMM tiles, and the size of a cache line
# In float16 the logits' gradient is scaled up by this factor, because a typical probability would be subnormal.
_FLOAT16_GAIN = 2.0**15


@planned
def linear_cross_entropy(
    x: Any,
    weight: Any,
    targets: Any,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Array:
    """`cross_entropy(linear(x, weight), targets, ...)`, which holds the logits of only some rows at a time.

    When a "mean" or "sum" is being differentiated, the call also makes the gradients, so that each logit is computed
    once. With "none" the backward pass computes them again.

    Args:
        x: (..., inputs).
        weight: (classes, inputs).
        targets: (...) integers, each a class or `ignore_index`. The options are those of `cross_entropy`.

    >>> ck.linear_cross_entropy(np.ones((2, 3)), np.ones((8, 3)), [3, -100], reduction="none")
    array([2.07944154, 0.        ])
    """
    device, (x, weight, targets) = placement.place(x=x, weight=weight, targets=targets)
    given = {"x": x, "weight": weight}
    x, weight = memory.float_operands(device, **given)
    warn_if_widened(device, x.dtype, given)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"x has shape {x.shape} and weight {weight.shape}; they must be (..., inputs) and (classes, inputs)"
        )
    targets, options = cross_entropy.loss_arguments(
        device, (*x.shape[:-1], len(weight)), targets, ignore_index, label_smoothing, reduction
    )
    # The third flag makes ck.evaluate use the same kernel for the loss as a gradient does, and so give the same bits.
    flags = wants_gradient(x), wants_gradient(weight), isinstance(x, Traced) or isinstance(weight, Traced)
    eager = [flag and reduction != "none" for flag in flags]
    return _forward(device, x, weight, cross_entropy.valid_targets(targets, device, options), options, eager)[0]


def _chunk_rows(rows: int, row_bytes: int) -> int:
    """Chooses the fewest chunks that fit, of about equal size, since each costs a pass over the weight's gradient."""
    most = max(LOGITS_BYTES // max(row_bytes, 1), 1)
    unit = _ROW_UNIT if most >= _ROW_UNIT else 1
    chunks = max(ceil_div(rows, most // unit * unit), 1)
    return max(min(ceil_div(rows, chunks * unit) * unit, rows), 1)


def _sweep(
    x: Array, weight: Array, targets: Array, options: Options, scales: Array, wanted: Sequence[bool]
) -> tuple[Array, list[Array | None]]:
    """Returns the statistics, and the wanted gradients of x and the weight, in the compute dtype.

    `scales` has the gradient of each row's loss, or is None if no gradient is wanted.
    """
    device, wide, rows, classes = placement.location(x), compute_dtype(x.dtype), targets.size, len(weight)
    shape, x, targets = x.shape, views.reshape(x, (rows, x.shape[-1])), views.reshape(targets, -1)
    row_stride = round_up(classes * x.itemsize, _LINE_BYTES)
    chunk = _chunk_rows(rows, row_stride)
    call_log.note(f"the logits are made {chunk} rows at a time")
    buffer = placement.empty((chunk, row_stride // x.itemsize), x.dtype, device)
    statistics = placement.empty((4, rows), wide, device)
    dx = placement.empty(x.shape, wide, device) if wanted[0] else None
    dweight = _empty_like(weight, wide) if wanted[1] else None
    for start in range(0, max(rows, 1), chunk):  # with no rows, one empty chunk sets the weight's gradient to 0
        some = slice(start, start + chunk)
        logits = gemm_into(buffer[: len(x[some]), :classes], x[some], weight.T)
        found = cross_entropy.consume(device, logits, targets[some], None if scales is None else scales[some], options)
        engine.write(statistics[:, some], found)
        if dx is not None:
            gemm_accumulate(dx[some], logits, weight, first=True)
        if dweight is not None:
            gemm_accumulate(dweight, logits.T, x[some], first=start == 0)
    return statistics, [None if dx is None else dx.reshape(shape), dweight]


def _empty_like(matrix: Array, dtype: DType) -> Array:
    """The result is column-major if `matrix` is, so that a transposed weight's gradient has the weight's layout."""
    device = placement.location(matrix)
    if is_column_major(matrix):
        return placement.empty(matrix.shape[::-1], dtype, device).T
    return placement.empty(matrix.shape, dtype, device)


def _gain(dtype: DType) -> float:
    return _FLOAT16_GAIN if dtype == np.float16 else 1.0


def _body(x: Array, weight: Array, targets: Array, options: Options, eager: Sequence[bool]) -> tuple[Any, ...]:
    """Returns the loss, the number of rows that count in a mean, and the gradients of gain * sum(losses)."""
    scales = None
    if any(eager):
        gain = memory.full((), _gain(x.dtype), compute_dtype(x.dtype), placement.location(x))
        scales = placement.broadcast_to(gain, (targets.size,))
    statistics, gradients = _sweep(x, weight, targets, options, scales, eager)
    loss, _, count = cross_entropy.reduced(statistics, targets.shape, options.reduction)
    return loss, count, gradients


def _gradient(
    wanted: list[bool], result: tuple[Any, ...], x: Array, weight: Array, targets: Array, options: Options, _: Any
) -> Pullback:
    if options.reduction == "none":
        return lambda dy: (*_recomputed(dy, x, weight, targets, options, wanted), None, None, None)
    (_, count, ready), dtype = result, x.dtype
    return lambda dy: (*_scaled(ready, dy, count, dtype), None, None, None)


@planned
def _scaled(gradients: list[Array | None], factor: Array, count: Array | None, dtype: DType) -> list[Fresh | None]:
    """The gradients of a sweep times factor / count, with the gain taken out again."""
    factor = factor if count is None else engine.apply("average", factor, count)
    factor = factor if _gain(dtype) == 1 else engine.apply("divide", factor, _gain(dtype))
    return [None if g is None else Fresh(compute("multiply", g, g, factor, dtype=dtype)) for g in gradients]


@planned
def _recomputed(dy: Array, x: Array, weight: Array, targets: Array, options: Options, wanted: list[bool]) -> list[Any]:
    dy, gain = views.reshape(dy, -1), _gain(x.dtype)
    if gain == 1 or not dy.size:
        return _sweep(x, weight, targets, options, dy, wanted)[1]
    largest = reductions.max(engine.apply("abs", dy))
    scales = engine.apply("multiply", engine.apply("average", dy, largest), gain)
    return _scaled(_sweep(x, weight, targets, options, scales, wanted)[1], largest, None, x.dtype)


_forward = Primitive("linear_cross_entropy", _body, _body, _gradient)
