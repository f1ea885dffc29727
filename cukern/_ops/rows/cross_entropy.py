"""ck.cross_entropy, and its pieces for logits that are one shard of the classes."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cukern._base import INT64, Pullback, compute_dtype
from cukern._cuda import Grid, Kernel, runtime
from cukern._dispatch import Array, Primitive, Shape, checks, placement, planned, value_checks
from cukern._ops import memory, views
from cukern._ops.elementwise import engine
from cukern._ops.reduce.primitive import sum_to
from cukern._ops.rows import skeleton
from cukern._ops.rows.skeleton import READS_ONCE, REREADS_IN_PHASE
from cukern._ops.rows.softmax import row_sum

_REDUCTIONS = ("mean", "sum", "none")
_SUMMARY_SIZE, _MERGE_THREADS, _TOTAL_THREADS = 5, 128, 512
_MOST_ROWS_FOR_ONE_CTA = 16384

KERNEL = skeleton.declare(
    "cross_entropy", {"forward": (1, READS_ONCE), "backward": (1, READS_ONCE), "in_place": (1, REREADS_IN_PHASE)}
)
MERGE = Kernel("merge_losses", "kernels/rows/merge_losses.cu", element=("float32", "float64"))
TOTAL = Kernel("total_loss", "kernels/rows/total_loss.cu", element=("float32", "float64"))


class Options(NamedTuple):
    ignore_index: int
    smoothing: float
    reduction: str
    classes: int  # for a shard, the most that there may be; later columns are padding
    # For a shard, two int64 arrays of shape () beside it: the class of its first column, and the columns of all shards.
    first_column: Array = None
    all_columns: Array = None


@planned
def cross_entropy(
    logits: Any, targets: Any, *, ignore_index: int = -100, label_smoothing: float = 0.0, reduction: str = "mean"
) -> Array:
    """-log_softmax(logits)[target] for each row. The probabilities are never stored.

    Args:
        logits: (..., classes).
        targets: (...) integers, each a class or `ignore_index`.
        ignore_index: rows with this target have loss 0 and gradient 0, and do not count in the mean.
        label_smoothing: the share of each target's probability that is spread evenly over all classes.
        reduction: "mean", which is 0 if no row counts; "sum"; or "none" for each row's loss.

    Returns:
        The loss, in float32 (float64 for float64 logits).

    >>> ck.cross_entropy(np.zeros((2, 8), ck.bfloat16), [3, -100], reduction="none")
    array([2.0794415, 0.       ], dtype=float32)
    """
    device, logits, targets, options = arguments(logits, targets, ignore_index, label_smoothing, reduction)
    return _forward(device, logits, valid_targets(targets, device, options), options)[0]


def arguments(
    logits: Any, targets: Any, ignore_index: Any, label_smoothing: Any, reduction: Any
) -> tuple[int | None, Array, Array, Options]:
    """Validates everything except the targets' values."""
    device, (logits, targets) = placement.place(logits=logits, targets=targets)
    (logits,) = memory.float_operands(device, logits=logits)
    if logits.ndim == 0:
        raise ValueError("logits has shape (); it must have classes on its last axis")
    return device, logits, *loss_arguments(device, logits.shape, targets, ignore_index, label_smoothing, reduction)


def loss_arguments(
    device: int | None, shape: Shape, targets: Any, ignore_index: Any, label_smoothing: Any, reduction: Any
) -> tuple[Array, Options]:
    """Validates the targets and options of a loss whose logits have this shape."""
    targets = checks.integer_array("targets", targets, device)
    checks.has_shape("targets", targets, shape[:-1], "a class for each row")
    ignore_index = checks.integer("ignore_index", ignore_index)
    checks.fits("ignore_index", ignore_index, INT64)
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {_REDUCTIONS}, got {checks.shown(reduction)}")
    smoothing = checks.number_in("label_smoothing", label_smoothing, 0, 1)
    return targets, Options(ignore_index, smoothing, reduction, shape[-1])


def valid_targets(targets: Array, device: int | None, options: Options) -> Array:
    why = f"a class of logits, or ignore_index, {options.ignore_index}"
    return value_checks.indices("targets", targets, device, 0, options.classes - 1, why, exempt=options.ignore_index)


def reduced(statistics: Array, shape: tuple[int, ...], reduction: str) -> tuple[Array, Array, Array | None]:
    """Returns the loss, the statistics, and for a mean the number of rows that count."""
    if reduction == "none":
        return statistics[0].reshape(shape), statistics, None
    loss, count = _total(placement.location(statistics), statistics, reduction == "mean")
    return loss, statistics, count


def _forward_body(logits: Array, targets: Array, options: Options) -> tuple[Array, ...]:
    statistics = consume(placement.location(logits), logits, views.reshape(targets, -1), None, options)
    return reduced(statistics, targets.shape, options.reduction)


def _backward_body(
    dy: Array, count: Array, logits: Array, targets: Array, statistics: Array, options: Options
) -> Array:
    scales = views.reshape(dy if count is None else engine.apply("average", dy, count), -1)
    body = _numpy_backward if placement.location(dy) is None else partial(_launch, "backward")
    return body(logits, views.reshape(targets, -1), statistics, scales, options)


def gradient(
    wanted: list[bool], result: tuple[Array, ...], logits: Array, targets: Array, options: Options, *group: Any
) -> Pullback:
    """This is a shard's gradient rule too: the statistics hold all that it needs from the other shards."""
    (_, statistics, count), others = result, [None] * (len(wanted) - 1)
    return lambda dy: (_backward(placement.location(dy), dy, count, logits, targets, statistics, options), *others)


def _class_range(options: Options) -> tuple[int, int]:
    """On the host: the class of the logits' first column, and the number of classes."""
    if options.all_columns is None:
        return 0, options.classes
    return int(options.first_column), min(int(options.all_columns), options.classes)


def _one_hot(logits: Array, targets: Array, first_class: int) -> tuple[Array, Array]:
    """Returns the logits as a matrix in the compute dtype, and a mask of each row's target."""
    x = logits.astype(compute_dtype(logits.dtype), copy=False).reshape(len(targets), logits.shape[-1])
    return x, first_class + np.arange(x.shape[1]) == targets[:, None]


def _numpy_summaries(logits: Array, targets: Array, options: Options) -> Array:
    first_class, classes = _class_range(options)
    x, is_target = _one_hot(logits[..., : max(classes - first_class, 0)], targets, first_class)
    top = x.max(-1, keepdims=True, initial=np.finfo(x.dtype).min)  # finite, so that a shard of -inf sums to 0
    seen = np.full_like(top, x.shape[1] / max(classes, 1))
    gap = row_sum((top - x) / classes) if options.smoothing else np.zeros_like(top)
    return np.concatenate([top, row_sum(np.exp(x - top)), seen, gap, row_sum(np.where(is_target, x, 0))], -1)


def _numpy_merge(summaries: Array, targets: Array, options: Options) -> Array:
    tops, sums, seen, gaps, chosen = np.moveaxis(summaries, -1, 0)
    top, counts = tops.max(0), targets != options.ignore_index
    total = (sums * np.exp(tops - top)).sum(0)
    total = np.where((targets >= 0) & (targets < _class_range(options)[1]) & (total != 0), total, np.nan)
    loss = np.log(total)
    if options.smoothing < 1:
        loss += (1 - options.smoothing) * (top - chosen.sum(0))
    if options.smoothing > 0:
        loss += options.smoothing * np.where(seen == 0, 0, gaps + seen * (top - tops)).sum(0)
    return np.stack([np.where(counts, loss, 0), counts, top, total])


def _numpy_backward(logits: Array, targets: Array, statistics: Array, scales: Array, options: Options) -> Array:
    first_class, classes = _class_range(options)
    (x, is_target), (_, counts, top, total) = _one_hot(logits, targets, first_class), statistics[..., None]
    gradient = np.exp(x - top) / total - options.smoothing / max(classes, 1)
    gradient[is_target] -= 1 - options.smoothing
    matters = (counts != 0) & (first_class + np.arange(x.shape[1]) < classes)
    return np.where(matters, gradient * scales[:, None], 0).astype(logits.dtype).reshape(logits.shape)


def _numpy_consume(logits: Array, targets: Array, scales: Array | None, options: Options) -> Array:
    statistics = _numpy_merge(_numpy_summaries(logits, targets, options)[None], targets, options)
    if scales is not None:
        logits[...] = _numpy_backward(logits, targets, statistics, scales, options)
    return statistics


def _numpy_total(statistics: Array, is_mean: bool) -> tuple[Array, Array | None]:
    total, count = sum_to(statistics[:2], (2, 1), statistics.dtype)[:, 0]
    return (np.array(total / count if count else count), np.array(count)) if is_mean else (np.array(total), None)


def _problem(targets: Array, statistics: Array | None, options: Options) -> dict[str, Any]:
    """The struct Problem of kernels/rows/losses.cuh."""
    same = {name: getattr(options, name) for name in ("ignore_index", "smoothing", "first_column", "all_columns")}
    return {"targets": targets, "statistics": statistics, "rows": len(targets), "most_classes": options.classes, **same}


def _launch(
    op: str, logits: Array, targets: Array, statistics: Array, scales: Array, options: Options, summaries: Array = None
) -> Array:
    return skeleton.run(
        KERNEL,
        op,
        [logits],
        writes=op == "backward",
        problem=_problem(targets, statistics, options),
        summaries=summaries,
        scales=scales,
        scale_stride=0 if scales is None or len(scales) == 1 else scales.strides[0] // scales.itemsize,
    )


def _cuda_summaries(logits: Array, targets: Array, options: Options) -> Array:
    summaries = runtime.empty((len(targets), _SUMMARY_SIZE), compute_dtype(logits.dtype))
    _launch("forward", logits, targets, None, None, options, summaries)
    return summaries


def _cuda_merge(summaries: Array, targets: Array, options: Options) -> Array:
    statistics = runtime.empty((4, len(targets)), summaries.dtype)
    fields = {"problem": _problem(targets, statistics, options), "summaries": summaries, "shards": len(summaries)}
    MERGE.launch(Grid.covering(len(targets), _MERGE_THREADS), summaries.dtype.name, **fields)
    return statistics


def _cuda_consume(logits: Array, targets: Array, scales: Array | None, options: Options) -> Array:
    statistics = runtime.empty((4, len(targets)), compute_dtype(logits.dtype))
    _launch("forward" if scales is None else "in_place", logits, targets, statistics, scales, options)
    return statistics


def _cuda_total(statistics: Array, is_mean: bool) -> tuple[Array, Array | None]:
    dtype = statistics.dtype
    if statistics.shape[1] > _MOST_ROWS_FOR_ONE_CTA:
        statistics = sum_to(statistics[:2], (2, 1), dtype)
    loss, count = runtime.empty((), dtype), runtime.empty((), dtype) if is_mean else None
    fields = {"statistics": statistics, "rows": statistics.shape[1], "loss": loss, "count": count}
    TOTAL.launch(Grid(1, _TOTAL_THREADS), dtype.name, **fields)
    return loss, count


_forward = Primitive("cross_entropy", _forward_body, _forward_body, gradient)
_backward = Primitive("cross_entropy_grad", _backward_body, _backward_body)
_total = Primitive("cross_entropy", _numpy_total, _cuda_total)
# Returns the rows' statistics, which kernels/rows/losses.cuh defines. Given `scales`, the gradients of the rows'
# losses, it also overwrites the logits, whose rows must then be contiguous, with their gradient.
consume = Primitive("cross_entropy", _numpy_consume, _cuda_consume)
# For shards: `summarise` returns each row's Summary, and `merge` turns those of all shards, stacked, into statistics.
summarise = Primitive("cross_entropy", _numpy_summaries, _cuda_summaries)
merge = Primitive("cross_entropy", _numpy_merge, _cuda_merge)
