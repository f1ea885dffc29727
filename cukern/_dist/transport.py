"""The collectives on plain arrays, built on one function that delivers arrays to other ranks."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from cukern._base import DType
from cukern._cuda import CHUNK_BYTES, graphs
from cukern._dispatch import Array, Shape, placement
from cukern._dist.sums import sum_in_order
from cukern._ops import memory, views
from cukern._ops.elementwise import engine
from cukern._ops.join import join

SPLIT_FROM_BYTES = 2**18  # below this, an all-reduce's second round costs more than it saves

Outgoing = Mapping[int, Array]
Incoming = Mapping[int, Shape]
Reader = Callable[..., Array]
# `deliver(outgoing, incoming, dtype, read)` sends each array of `outgoing` to its rank, and returns `read(*parts)` of
# the arrays from the ranks in `incoming`, or None if there are none. The parts are valid only inside `read`.
# Every rank must call it, even with nothing to send or receive.
Deliver = Callable[[Outgoing, Incoming, DType, Reader], Array]
# `swap(sends, receives)` sends the former, and fills the latter. Both hold contiguous arrays, by the rank of a peer.
Swap = Callable[[dict[int, Array], dict[int, Array]], None]


class Transport:
    """The ranks have agreed on the arguments. `sizes` holds each rank's length along `axis`. Results are new arrays."""

    def __init__(self, rank: int, size: int, device: int | None, deliver: Deliver) -> None:
        self.rank, self.ranks, self.device, self.deliver = rank, range(size), device, deliver

    def broadcast(self, x: Array, shape: Shape, dtype: DType, root: int) -> Array:
        outgoing = dict.fromkeys(self.ranks, x) if self.rank == root else {}
        return self.deliver(outgoing, {root: shape}, dtype, memory.copy)

    def scatter(self, x: Array, shape: Shape, dtype: DType, root: int, axis: int, sizes: Sequence[int]) -> Array:
        outgoing = dict(enumerate(split(x, axis, sizes))) if self.rank == root else {}
        return self.deliver(outgoing, {root: resized(shape, axis, sizes[self.rank])}, dtype, memory.copy)

    def gather(self, x: Array, receivers: Sequence[int], axis: int, sizes: Sequence[int]) -> Array:
        incoming = {rank: resized(x.shape, axis, sizes[rank]) for rank in self.ranks} if self.rank in receivers else {}
        return self.deliver(dict.fromkeys(receivers, x), incoming, x.dtype, partial(join, self.device, axis))

    def all_gather(self, x: Array, axis: int, sizes: Sequence[int]) -> Array:
        return self.gather(x, self.ranks, axis, sizes)

    def reduce(self, x: Array, root: int) -> Array:
        return self._sum({root: x}, x.dtype)

    def reduce_scatter(self, x: Array, axis: int, sizes: Sequence[int]) -> Array:
        return self._sum(dict(enumerate(split(x, axis, sizes))), x.dtype)

    def all_reduce(self, x: Array) -> Array:
        return self._all_reduce(x, 1)

    def average(self, x: Array) -> None:
        """Replaces contiguous floats by their mean over the ranks."""
        engine.write(x, self._all_reduce(x, len(self.ranks)))

    def _all_reduce(self, x: Array, divisor: int) -> Array:
        if len(self.ranks) <= 2 or x.nbytes < SPLIT_FROM_BYTES:
            return self._sum(dict.fromkeys(self.ranks, x), x.dtype, divisor)
        unit = CHUNK_BYTES // x.itemsize  # aligned shares get the faster kernels
        sizes = [unit * chunks for chunks in shares(x.size // unit, len(self.ranks))]
        sizes[-1] += x.size % unit
        own = self._sum(dict(enumerate(split(views.reshape(x, -1), 0, sizes))), x.dtype, divisor)
        return self.all_gather(own, 0, sizes).reshape(x.shape)

    def _sum(self, terms: Outgoing, dtype: DType, divisor: int = 1) -> Array:
        incoming = dict.fromkeys(self.ranks, terms[self.rank].shape) if self.rank in terms else {}
        return self.deliver(terms, incoming, dtype, partial(sum_in_order, divisor=divisor))


def deliver_by_copies(
    rank: int, device: int | None, swap: Swap, outgoing: Outgoing, incoming: Incoming, dtype: DType, read: Reader
) -> Array:
    """A `Deliver` for ranks that cannot read one another's arrays in place."""
    # Host arrays are copied, because after a timeout the caller may change one that a late rank has yet to fetch.
    distinct = {id(x): x for peer, x in outgoing.items() if peer != rank}
    packed = {key: x.copy(order="C") if device is None else memory.contiguous(x) for key, x in distinct.items()}
    sends = {peer: packed[id(x)] for peer, x in outgoing.items() if peer != rank}
    receives = {peer: placement.empty(shape, dtype, device) for peer, shape in incoming.items() if peer != rank}
    if device is None:
        swap(sends, receives)
    else:
        graphs.outside(swap, sends, receives)
    parts = [outgoing[rank] if peer == rank else receives[peer] for peer in incoming]
    return read(*parts) if parts else None


def shares(length: int, count: int) -> list[int]:
    """The lengths that numpy.array_split gives."""
    return [length // count + (rank < length % count) for rank in range(count)]


def split(x: Array, axis: int, sizes: Sequence[int]) -> list[Array]:
    return [x[views.along(axis, *ends)] for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])
