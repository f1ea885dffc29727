"""Averages arrays over the ranks in buckets, on a second stream, while the caller's stream computes the next ones."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from cukern._base import DType
from cukern._cuda import graphs, runtime
from cukern._dispatch import Array, checks
from cukern._dist.group import Group


def fill(order: Sequence[int], arrays: Sequence[Any], bucket_bytes: int) -> list[list[int]]:
    """Deals positions in `arrays` into buckets of one dtype each, listed in the order in which they become complete."""
    buckets: list[list[int]] = []
    filling: dict[DType, tuple[list[int], int]] = {}
    for position in order:
        x = arrays[position]
        bucket, size = filling.pop(x.dtype, ([], 0))
        bucket.append(position)
        if (size := size + x.size * x.dtype.itemsize) >= bucket_bytes:
            buckets.append(bucket)
        else:
            filling[x.dtype] = bucket, size
    return buckets + [bucket for bucket, _ in filling.values()]


class Averager:
    """A context, at whose end the caller's stream waits for all the averages."""

    def __init__(self, op: str, group: Group, device: int | None) -> None:
        self._op, self._group, self._device = op, group, device
        # Until the end, no bucket's memory may go back to the caller's stream, which would use it at once.
        self._buckets: list[Array] = []

    def __enter__(self) -> "Averager":
        return self

    def __exit__(self, *_: object) -> None:
        if self._device is not None:
            graphs.outside(_join, self._device)

    def start(self, bucket: Array) -> None:
        """Replaces contiguous floats by their mean."""
        group, device = self._group, self._device
        self._buckets.append(bucket)
        # Each bucket is stated as a call, so the ledger notices if ranks order their buckets and the backward pass's
        # own collectives differently.
        with checks.checks(False):
            group._agree(f"bucket {len(self._buckets)} of {self._op}", {"place": group._claim(device)})
            with group._in_step(self._op, device):
                if device is None:
                    group._transport(None).average(bucket)
                else:
                    graphs.outside(_fork, group, device, bucket)


def _fork(group: Group, device: int, bucket: Array) -> None:
    packed = runtime.mark(device)
    with _second_stream(device, runtime.current_stream()):
        runtime.wait_for([packed])
        group._transport(device).average(bucket)


def _join(device: int) -> None:
    with _second_stream(device, runtime.current_stream()):
        averaged = runtime.mark(device)
    runtime.wait_for([averaged])


@lru_cache(maxsize=256)
def _second_stream(device: int, first: int) -> Any:
    """It is kept, because CuPy's pool gives freed memory only to the stream that allocated it."""
    return runtime.new_stream()
