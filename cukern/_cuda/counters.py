"""The counters from which persistent kernels draw their work tiles."""

from functools import lru_cache
from typing import Any

import numpy as np

from cukern._cuda import graphs, libraries
from cukern._cuda.runtime import current_stream, is_capturing

# Those of graphs captured by hand are kept for good: nothing says when such a graph is gone.
_counters_of_graphs: list[Any] = []


def zeroed_counter(device: int) -> Any:
    """A uint32 that is 0 when the next kernel on the current stream starts. That kernel must leave it at 0.

    Kernels of one stream run one after the other, so they can share a counter and save clearing it. A graph
    may be replayed on any stream, and gets one of its own.
    """
    if graph := graphs.recording():
        return graph.tile_counter
    if is_capturing(device):
        counter = libraries.cupy().zeros((), np.uint32)
        _counters_of_graphs.append(counter)
        return counter
    # Unlike its handle, a stream's id is never reused.
    return _counter_of_stream(device, int(libraries.checked(libraries.driver().cuStreamGetId(current_stream()))))


@lru_cache(maxsize=64)
def _counter_of_stream(device: int, stream_id: int) -> Any:
    return libraries.cupy().zeros((), np.uint32)
