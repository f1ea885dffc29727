"""ck.dist.vocab_parallel_cross_entropy."""

import zlib
from functools import partial
from typing import Any

import numpy as np

from cukern._base import INT64, call_log
from cukern._dispatch import Array, Primitive, Shape, checks, placement
from cukern._dist.group import Group, checked
from cukern._ops import memory, views
from cukern._ops.elementwise import engine
from cukern._ops.rows import cross_entropy as rows

_NAME = "vocab_parallel_cross_entropy"
_INT64_MAX = 2**63 - 1


def vocab_parallel_cross_entropy(
    logits: Any,
    targets: Any,
    group: Group,
    *,
    vocab_size: int | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Array:
    """`ck.cross_entropy` of logits whose classes are spread over the ranks. They exchange five numbers for each row.

    Args:
        logits: (..., columns), the run of classes that follows the previous rank's. It may have any length.
        targets: (...) integers, the same on every rank, each a class of the whole vocabulary or `ignore_index`.
        vocab_size: the number of classes. Later columns are padding: they may hold anything, and get gradient 0.

    Returns:
        The loss, with the same bits on every rank. Its gradient needs no exchange.

    >>> def rank(group):
    ...     return ck.dist.vocab_parallel_cross_entropy(np.zeros((1, 5), np.float32), [6], group, vocab_size=8)
    >>> ck.dist.run_local(rank, 2)
    [array(2.0794415, dtype=float32), array(2.0794415, dtype=float32)]
    """
    with checked(group)._validating(_NAME):
        device, logits, targets, options = rows.arguments(logits, targets, ignore_index, label_smoothing, reduction)
        vocab_size = None if vocab_size is None else checks.integer("vocab_size", vocab_size)
        facts = {
            "place": group._claim(device),
            "dtype": logits.dtype,
            "shape of targets": targets.shape,
            "vocab_size": vocab_size,
            "ignore_index": options.ignore_index,
            "label_smoothing": options.smoothing,
            "reduction": options.reduction,
        }
        seen = None
        if checks.can_read_back(device):
            values = placement.asnumpy(targets)
            seen = values.dtype, values.tobytes()
            facts["targets"] = f"checksum {zlib.crc32(values.astype(np.int64).tobytes()):08x}"
    group._agree(_NAME, facts, (logits.shape[-1], seen), verify=partial(_verify, vocab_size, targets.shape, options))
    with group._in_step(_NAME, device), checks.checks(False):
        options = options._replace(classes=_INT64_MAX if vocab_size is None else min(max(vocab_size, 0), _INT64_MAX))
        targets = views.reshape(rows.valid_targets(targets, device, options), -1)
        return _forward(device, logits, targets, _placed(options, logits.shape[-1], group, device), group)[0]


def _verify(vocab_size: int | None, shape: Shape, options: rows.Options, owns: list[tuple[int, Any]]) -> None:
    """Only with all ranks' widths are the classes known. A rank with checks off gets the targets from the others."""
    columns = sum(width for width, _ in owns)
    if vocab_size is not None and not 0 <= vocab_size <= columns:
        raise ValueError(f"vocab_size is {vocab_size}; it must be from 0 to {columns}, the columns of all ranks")
    if seen := next((seen for _, seen in owns if seen), None):
        targets = np.frombuffer(seen[1], seen[0]).reshape(shape)
        with checks.checks(True):
            rows.valid_targets(targets, None, options._replace(classes=columns if vocab_size is None else vocab_size))


def _placed(options: rows.Options, width: int, group: Group, device: int | None) -> rows.Options:
    """Adds where this rank's shard lies among the classes. The GPUs work that out, so no host waits for another."""
    starts = memory.full((group.size + 1,), width, INT64, device)
    engine.write(starts[: group.rank + 1], 0)
    starts = group._transport(device).all_reduce(starts)
    return options._replace(first_column=starts[group.rank, ...], all_columns=starts[group.size, ...])


def _losses(logits: Array, targets: Array, options: rows.Options, group: Group) -> tuple[Array, ...]:
    device = placement.location(logits)
    own = rows.summarise(device, logits, targets, options)
    call_log.note(f"the ranks gather {own.nbytes} bytes from each, and merge them in order")
    summaries = group._transport(device).all_gather(own[None], 0, [1] * group.size)
    return rows.reduced(rows.merge(device, summaries, targets, options), logits.shape[:-1], options.reduction)


_forward = Primitive(_NAME, _losses, _losses, rows.gradient, planned=False)
