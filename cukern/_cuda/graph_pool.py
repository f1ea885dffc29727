"""Memory for the temporaries of graphs that never run at once."""

import bisect
import weakref
from collections.abc import Callable, KeysView
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from cukern._cuda import runtime
from cukern._cuda.layout import power_of_two, round_up

_ALIGNMENT = 512  # as in CuPy's pool


class _Block(NamedTuple):
    segment: int
    address: int
    size: int


@dataclass
class _Lease:
    """Lives as long as any array over a block does, and keeps the block's segment alive."""

    segment: Any


class Pool:
    """A best-fit allocator, like CuPy's. That one grows by exactly each request, which suits a single shape only."""

    def __init__(self) -> None:
        self.segments: list[tuple[Any, int]] = []  # the memory and size of each
        self.is_reused = False  # whether an earlier graph has its temporaries here
        self._free: list[_Block] = []  # sorted
        self._leases: dict[int, weakref.ref[_Lease]] = {}  # by address
        self._dropped: dict[_Block, Any] = {}

    def allocate(self, size: int, new_segment: Callable[[int], Any]) -> Any:
        self._reclaim()
        rounded = round_up(size, _ALIGNMENT)
        fitting = [block for block in self._free if block.size >= rounded] or [self._grow(rounded, new_segment)]
        segment, address, room = block = min(fitting, key=lambda block: block.size)
        n = bisect.bisect_left(self._free, block)
        self._free[n : n + 1] = [_Block(segment, address + rounded, room - rounded)] if room > rounded else []
        lease = _Lease(self.segments[segment][0])
        # A callback written in Python would swallow a Ctrl-C.
        self._leases[address] = weakref.ref(lease, partial(self._dropped.__setitem__, block._replace(size=rounded)))
        return runtime.foreign_memory(lease, lease.segment.device_id, address, size)

    def in_use(self) -> KeysView[int]:
        """The addresses of the blocks that some array is still over."""
        self._reclaim()
        return self._leases.keys()

    def _grow(self, size: int, new_segment: Callable[[int], Any]) -> _Block:
        # Graphs hold addresses, so a segment can never be exchanged for a larger one. Once shapes are seen to vary,
        # the pool grows geometrically, which leaves room for the larger blocks of later shapes.
        roomy = power_of_two(max(size, sum(each for _, each in self.segments) // 8))
        try:
            memory, size = (new_segment(roomy), roomy) if self.is_reused else (new_segment(size), size)
        except MemoryError:
            memory = new_segment(size)
        self._free.append(_Block(len(self.segments), memory.ptr, size))
        self.segments.append((memory, size))
        return self._free[-1]

    def _reclaim(self) -> None:
        """Frees the blocks whose arrays are gone, and merges each with its free neighbours."""
        free = self._free
        while self._dropped:
            block, _ = self._dropped.popitem()
            del self._leases[block.address]
            free.insert(position := bisect.bisect(free, block), block)
            for n in (position + 1, position):
                if 0 < n < len(free) and free[n][:2] == (free[n - 1].segment, free[n - 1].address + free[n - 1].size):
                    free[n - 1 : n + 1] = [free[n - 1]._replace(size=free[n - 1].size + free[n].size)]
