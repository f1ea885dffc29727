"""Replays NCCL's small collectives as CUDA graphs.

A non-blocking communicator starts a thread for every call, which costs the host far more than a small transfer costs
the GPU. So a call that keeps recurring is captured once, on two buffers, and from then on takes a copy in, a launch and
a copy out. NCCL needs all ranks to capture the same calls, so that choice follows only from what they agree on.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from cukern._cuda import graphs, libraries, peers, runtime
from cukern._cuda.libraries import checked
from cukern._dispatch import Array

MAX_BYTES = 4 * 2**20  # the copies of a larger array would take a GPU longer than the host gains
CAPTURED_AT_CALL = 3
_MAX_GRAPHS, _MAX_COUNTED = 128, 4096
# `enqueue(source, target)` puts the collective on the current stream, for arrays at those addresses.
Enqueue = Callable[[int, int], None]


class _Executable:
    """It is destroyed only once nothing refers to it, so another thread may drop it while this one launches it."""

    def __init__(self, enqueue: Callable[[], None]) -> None:
        cu = libraries.driver()
        with runtime.new_stream() as stream:
            checked(cu.cuStreamBeginCapture(stream.ptr, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                enqueue()
            finally:
                status, graph = cu.cuStreamEndCapture(stream.ptr)
                if not status:
                    status, self.handle = cu.cuGraphInstantiate(graph, 0)
                    cu.cuGraphDestroy(graph)
                if not status:
                    weakref.finalize(self, cu.cuGraphExecDestroy, self.handle).atexit = False
        checked((status,))


class SmallTransfers:
    def __init__(self) -> None:
        self._counts = Counter[Hashable]()
        self._executables: dict[Hashable, _Executable] = {}
        self._buffers: Any = None
        self._last_stream: Any = None
        self._is_closed = threading.Event()

    def takes(self, key: Hashable, x: Array, out: Array) -> bool:
        """`key` holds all of the call's arguments except its arrays."""
        if key in self._executables:
            return True
        if max(x.nbytes, out.nbytes) > MAX_BYTES or len(self._executables) >= _MAX_GRAPHS:
            return False
        if len(self._counts) >= _MAX_COUNTED:
            self._counts.clear()
        self._counts[key] += 1
        return self._counts[key] >= CAPTURED_AT_CALL

    def run(self, key: Hashable, enqueue: Enqueue, x: Array, out: Array) -> None:
        executable = self._executables.get(key) or self._capture(key, enqueue)
        cu, stream = libraries.driver(), libraries.cupy().cuda.get_current_stream()
        if self._last_stream is not None and stream.ptr != self._last_stream.ptr:
            stream.wait_event(self._last_stream.record())  # which may still be using the buffers
        self._last_stream = stream
        graphs.copy_bytes(self._buffers.ptr, x.data.ptr, x.nbytes)
        checked(cu.cuGraphLaunch(executable.handle, stream.ptr))
        graphs.copy_bytes(out.data.ptr, self._buffers.ptr + MAX_BYTES, out.nbytes)

    def _capture(self, key: Hashable, enqueue: Enqueue) -> _Executable:
        if self._buffers is None:
            self._buffers = peers.allocate(2 * MAX_BYTES)
            threading.Thread(target=self._drop_once_closed, name="cukern NCCL graphs", daemon=True).start()
        source = self._buffers.ptr
        executable = self._executables[key] = _Executable(lambda: enqueue(source, source + MAX_BYTES))
        if self._is_closed.is_set():
            self._executables.clear()
        return executable

    def close(self) -> None:
        """NCCL ends a communicator only once its graphs are destroyed."""
        self._is_closed.set()

    def _drop_once_closed(self) -> None:
        """In a thread of its own, since the driver may not return until NCCL's abort has freed the GPU."""
        self._is_closed.wait()
        self._executables.clear()
