"""A call's sequences: on the host, and for blocks/attention_sequences.cuh."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cukern._base import INT64
from cukern._cuda import Grid, Kernel, ceil_div, runtime
from cukern._dispatch import Array, placement
from cukern._ops.attention.problem import Fields, Problem

_SEQUENCE_FIELDS = 6
MAX_ORDERED = 512  # see tiled/packed_order.cuh
KERNEL = Kernel("attention_sequences", "kernels/attention/sequences.cu")


class Extents(NamedTuple):
    """The sizes of a call's score matrices. The last five fields are as in a Problem."""

    count: int  # type: ignore[assignment]  # of the sequences
    heads: int
    rows: int  # the length of q's token axis
    keys: int
    capacity: int
    kv_lengths: Array | None = None
    offsets: tuple[Array, Array | None] | None = None

    def slots(self, tokens: int, size: int) -> int:
        """How many tiles of `size` there can be in one batch's `tokens`. Each packed sequence starts a new tile."""
        return tokens // size + self.count + 1 if self.offsets else ceil_div(tokens, size)


def extents(problem: Problem) -> Extents:
    *batch, rows, heads, _ = problem.q.shape
    sequences = len(problem.offsets[0]) - 1 if problem.offsets else batch[0] if batch else 1
    return Extents(sequences, heads, rows, problem.keys, problem.capacity, problem.kv_lengths, problem.offsets)


def count(problem: Problem) -> int:
    """Packed sequences get an extra one, which owns the tokens past the last offsets."""
    return len(problem.offsets[0] if problem.offsets else problem.q)


def slots(problem: Problem, tokens: int, size: int) -> int:
    return extents(problem).slots(tokens, size)


def describe(problem: Problem, order: Fields | None = None) -> Fields:
    return of_extents(extents(problem), order)


def of_extents(sizes: Extents, order: Fields | None = None) -> Fields:
    """The struct Sequences. For packed sequences, this launches the kernel that builds their table and `order`."""
    table, shared = None, {"kv_lengths": sizes.kv_lengths, "rows": sizes.rows, "keys": sizes.keys}
    if sizes.offsets:
        table = runtime.empty((sizes.count + 1, _SEQUENCE_FIELDS), INT64)
        offsets = {"q_offsets": sizes.offsets[0], "kv_offsets": sizes.offsets[1]}
        grid = Grid.covering(order["capacity"] if order else 1, MAX_ORDERED)
        KERNEL.launch(grid, table=table, count=sizes.count, order=order, **offsets, **shared)
    return {"packed": table, "count": sizes.count + bool(sizes.offsets), **shared}


class Sequence(NamedTuple):
    """One sequence on the host. Its ranges index the whole token axis."""

    index: int  # type: ignore[assignment]
    batch: int
    rows: range
    room: range  # the keys that belong to it
    keys: range | None  # those in use, or None if a length or an offset is out of range


def on_host(sizes: Extents) -> list[Sequence]:
    """A bad offset leaves one sequence, which has all tokens."""
    spans = [(i, range(sizes.rows), range(sizes.keys)) for i in range(sizes.count)]
    if sizes.offsets:
        shares = np.arange(sizes.count + 1) * (sizes.keys // max(sizes.count, 1))
        q_offsets, kv_offsets = (placement.asnumpy(shares if x is None else x).tolist() for x in sizes.offsets)
        for offsets, tokens in ((q_offsets, sizes.rows), (kv_offsets, sizes.keys)):
            if offsets[0] != 0 or any(a > b for a, b in pairwise([*offsets, tokens])):
                return [Sequence(0, 0, range(sizes.rows), range(sizes.keys), None)]
        pairs = zip(pairwise(q_offsets), pairwise(kv_offsets), strict=True)
        spans = [(0, range(*rows), range(*room)) for rows, room in pairs]
    given = [len(room) for *_, room in spans] if sizes.kv_lengths is None else placement.asnumpy(sizes.kv_lengths)
    lengths = np.broadcast_to(given, sizes.count).tolist()
    return [
        Sequence(i, batch, rows, room, room[:length] if 0 <= length <= len(room) else None)
        for i, ((batch, rows, room), length) in enumerate(zip(spans, lengths, strict=True))
    ]
