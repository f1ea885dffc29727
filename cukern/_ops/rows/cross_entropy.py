"""ck.cross_entropy."""

import functools
from typing import Any, NamedTuple

import numpy as np

from cukern import _arrays, _checks
from cukern._arrays import Array
from cukern._cuda import runtime, structs
from cukern._cuda.structs import F64, I64, INDEX_ARRAY, POINTER
from cukern._dtypes import INT64, compute_dtype
from cukern._ops import memory, views
from cukern._ops.elementwise import engine
from cukern._ops.reduce.primitive import sum_to
from cukern._ops.rows import skeleton
from cukern._ops.rows.softmax import row_sum
from cukern._primitive import Primitive
from cukern._tape import Pullback

_REDUCTIONS = ("mean", "sum", "none")
KERNEL = skeleton.declare(
    "cross_entropy",
    {"forward": 1, "backward": 1},
    rereads=False,
    targets=INDEX_ARRAY,
    statistics=POINTER,
    scales=POINTER,
    scale_stride=I64,
    ignore_index=I64,
    smoothing=F64,
)


class _Options(NamedTuple):
    ignore_index: int
    smoothing: float
    reduction: str


def cross_entropy(
    logits: Any, targets: Any, *, ignore_index: int = -100, label_smoothing: float = 0.0, reduction: str = "mean"
) -> Array:
    """-log_softmax(logits)[target] for each row. The probabilities are never stored.

    Args:
        logits: (..., classes).
        targets: (...) integers, each a class or `ignore_index`.
        ignore_index: rows with this target have loss 0 and gradient 0, and do not count in the mean.
        label_smoothing: the share of each target's weight that is spread evenly over all classes.
        reduction: "mean", which is 0 if no row counts; "sum"; or "none" for each row's loss.

    Returns:
        The loss, in float32 (float64 for float64 logits).

    >>> ck.cross_entropy(np.zeros((2, 8), ck.bfloat16), [3, -100], reduction="none")
    array([2.0794415, 0.       ], dtype=float32)
    """
    device, (logits, targets) = _arrays.place(logits=logits, targets=targets)
    (logits,) = memory.float_operands(device, logits=logits)
    if logits.ndim == 0:
        raise ValueError("logits has shape (); it must have classes on its last axis")
    targets = _checks.integer_array("targets", targets, device)
    if targets.shape != logits.shape[:-1]:
        raise ValueError(f"targets has shape {targets.shape}; it must be {logits.shape[:-1]}, a class for each row")
    ignore_index = _checks.integer("ignore_index", ignore_index)
    _checks.fits("ignore_index", ignore_index, INT64)
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {_REDUCTIONS}, got {reduction!r}")
    options = _Options(ignore_index, _checks.number_in("label_smoothing", label_smoothing, 0, 1), reduction)
    why = f"a class of logits, or ignore_index, {ignore_index}"
    targets = _checks.indices("targets", targets, device, 0, logits.shape[-1] - 1, why, exempt=ignore_index)
    return _forward(device, logits, views.reshape(targets, -1), options)[0]


def _reduced(statistics: Array, shape: tuple[int, ...], reduction: str) -> tuple[Array, Array, Array | None]:
    """The loss, the statistics, and the count of rows for a mean."""
    if reduction == "none":
        return statistics[0].reshape(shape), statistics, None
    totals = sum_to(statistics[:2], (2, 1), statistics.dtype)
    total, count = totals[0, 0, ...], totals[1, 0, ...]
    return (
        (total, statistics, None) if reduction == "sum" else (engine.apply("average", total, count), statistics, count)
    )


def _one_hot(logits: Array, targets: Array) -> tuple[Array, Array]:
    """The logits as a matrix in the dtype of the arithmetic, and where the targets are in it."""
    x = logits.astype(compute_dtype(logits.dtype), copy=False).reshape(len(targets), logits.shape[-1])
    return x, np.arange(x.shape[1]) == targets[:, None]


def _numpy(logits: Array, targets: Array, options: _Options) -> tuple[Array, Array, Array | None]:
    x, is_target = _one_hot(logits, targets)
    counts, top = targets[:, None] != options.ignore_index, x.max(-1, keepdims=True, initial=-np.inf)
    total = np.where(is_target.any(-1, keepdims=True), row_sum(np.exp(x - top)), np.nan)
    loss = np.log(total)
    if options.smoothing < 1:
        loss += (1 - options.smoothing) * row_sum(np.where(is_target, top - x, 0))
    if options.smoothing > 0:
        loss += options.smoothing * row_sum((top - x) / x.shape[1])
    statistics = np.stack([np.where(counts, loss, 0), counts, top, total])[..., 0]
    return _reduced(statistics, logits.shape[:-1], options.reduction)


def _numpy_backward(scales: Array, logits: Array, targets: Array, statistics: Array, options: _Options) -> Array:
    (x, is_target), (_, counts, top, total) = _one_hot(logits, targets), statistics[..., None]
    gradient = np.exp(x - top) / total - options.smoothing / max(x.shape[1], 1)
    gradient[is_target] -= 1 - options.smoothing
    return np.where(counts != 0, gradient * scales[:, None], 0).astype(logits.dtype).reshape(logits.shape)


def _launch(
    op: str, scales: Array | None, logits: Array, targets: Array, statistics: Array, options: _Options
) -> Array:
    return skeleton.run(
        KERNEL,
        op,
        [logits],
        writes=scales is not None,
        targets=structs.index_array(targets),
        statistics=statistics.data.ptr,
        scales=structs.pointer(scales),
        scale_stride=0 if scales is None or len(scales) == 1 else scales.strides[0] // scales.itemsize,
        ignore_index=options.ignore_index,
        smoothing=options.smoothing,
    )


def _cuda(logits: Array, targets: Array, options: _Options) -> tuple[Array, Array, Array | None]:
    statistics = runtime.empty((4, len(targets)), compute_dtype(logits.dtype))
    _launch("forward", None, logits, targets, statistics, options)
    return _reduced(statistics, logits.shape[:-1], options.reduction)


def _gradient(
    wanted: list[bool], result: tuple[Array, ...], logits: Array, targets: Array, options: _Options
) -> Pullback:
    _, statistics, count = result

    def pullback(dy: Array) -> tuple[Array, None, None]:
        scales = views.reshape(dy if count is None else engine.apply("average", dy, count), -1)
        return _backward(_arrays.location(dy), scales, logits, targets, statistics, options), None, None

    return pullback


_forward = Primitive("cross_entropy", _numpy, _cuda, _gradient)
_backward = Primitive("cross_entropy_grad", _numpy_backward, functools.partial(_launch, "backward"))
