"""Records CUDA graphs, and keeps alive the memory that they work in."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, TypeVar

from cukern._base import UINT32, trees
from cukern._cuda import graph_addresses, libraries, plan_builder, rollback, runtime
from cukern._cuda.graph_pool import Pool
from cukern._cuda.libraries import checked

_T = TypeVar("_T")
_recording: ContextVar["Graph | None"] = ContextVar("recording", default=None)
recording = _recording.get  # the graph that this thread is recording, if any
# A recording holds the arrays that its function can reach, which may be temporaries of another thread's recording.
one_recording = threading.RLock()
# The ranks of run_local wait for one another inside a replay, so they would deadlock on a captured function's lock.
# Each therefore keeps its own recordings here, by captured function.
own_recordings: ContextVar[weakref.WeakKeyDictionary[Any, Any] | None] = ContextVar("own_recordings", default=None)


class Graph:
    """Recorded once and launched many times, with its device current. Whatever is in `kept` outlives every launch.

    It is one CUDA graph, unless `outside` has cut it into pieces with a step of the host between each two.
    """

    def __init__(self, device: int, pool: Pool) -> None:
        cuda = libraries.cupy().cuda
        self.device, self.pool = device, pool
        self.kept: list[Any] = [pool]
        self.before_launch: list[Callable[[], Any]] = []  # the host's share of the work, in order
        self.around_launch: list[Callable[[], AbstractContextManager[None]]] = []  # entered even before that
        self.used: dict[int, Any] = {}  # the arrays from outside that operators have reported, by id
        self.adopted: dict[type, list[Any]] = {}  # those of them that came by DLPack, by their producer's type
        # The address range of each piece of its own memory, after the count of nodes recorded before it was taken.
        self.owned = [(0, memory.ptr, memory.ptr + size) for memory, size in pool.segments]
        self.callers_stream, self._callers_allocator = cuda.get_current_stream(), cuda.get_allocator()
        self._stream = runtime.new_stream()
        self._opaque: set[int] = set()
        self._last_use: list[Any] = []
        self._pieces: list[tuple[Any, Any]] = []  # while recording: the status of each ended capture, and its graph
        self._earlier_nodes = 0  # in those pieces
        self._host_steps: list[Callable[[], Any]] = []
        self._steps: list[Callable[[], Any]] = []  # the pieces' launches and the host's steps, in order

    def record(self, body: Callable[[], None]) -> list[graph_addresses.Node]:
        """What `body` puts on the current stream goes into the graph, and does not run."""
        cu, pieces = libraries.driver(), self._pieces

        def capture() -> None:
            _recording.set(self)
            self._stream.use()
            self._begin_piece()
            body()

        def end() -> None:
            runtime.make_current(self.device)
            self.callers_stream.use()
            if len(pieces) <= len(self._host_steps):
                pieces.append(cu.cuStreamEndCapture(self._stream.ptr))

        def require_whole(cause: Exception | None) -> None:
            if status := next((status for status, _ in pieces if status), None):
                raise _broken(status) from cause

        executables: list[Any] = []
        weakref.finalize(self, _release, cu, executables, self._last_use, self.kept).atexit = False
        try:
            try:
                rollback.run(capture, self._allocate, end)
            except Exception as error:
                require_whole(error)
                raise
            require_whole(None)
            nodes: list[graph_addresses.Node] = []
            for n, (_, piece) in enumerate(pieces):
                if found := graph_addresses.read(piece, skip={each - len(nodes) for each in self._opaque}):
                    nodes += found
                    executables.append(checked(cu.cuGraphInstantiate(piece, 0)))
                    self._steps.append(partial(_launch, cu, executables[-1]))
                self._steps += self._host_steps[n : n + 1]
        finally:
            while pieces:
                status, piece = pieces.pop()
                if not status:
                    cu.cuGraphDestroy(piece)
        self.pool.is_reused = True
        return nodes

    @property
    def is_empty(self) -> bool:
        return not self._steps

    def _begin_piece(self) -> None:
        cu = libraries.driver()
        # The relaxed mode lets kernels be loaded and memory be allocated, and leaves other threads alone.
        checked(cu.cuStreamBeginCapture(self._stream.ptr, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))

    def _cut(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.use(trees.values(args))

        def detached(x: Any) -> Any:
            """The step must hold no temporary, not even by an empty view."""
            if runtime.is_device_array(x) and not x.size:
                return runtime.empty(x.shape, x.dtype)
            return self.unowned(x) if self.holds(x) else x

        args = trees.map_values(detached, args)
        # The step is added first, because `record` ends a capture only while pieces do not outnumber steps.
        self._earlier_nodes = self._node_count()
        self._host_steps.append(partial(function, *args))
        self._pieces.append(libraries.driver().cuStreamEndCapture(self._stream.ptr))
        self._begin_piece()

    def _allocate(self, size: int) -> Any:
        if libraries.cupy().cuda.runtime.getDevice() != self.device or not runtime.is_capturing(self.device):
            raise RuntimeError("f works on another stream or GPU than it was called on, which ck.capture cannot record")
        return self.pool.allocate(size, self.lasting_memory) if size else self._callers_allocator(0)

    def on_callers_stream(self, function: Callable[..., _T], *args: Any) -> _T:
        """While recording: does work now, and not in the graph."""
        inside = libraries.cupy().cuda.get_current_stream()
        self.callers_stream.use()
        try:
            return function(*args)
        finally:
            inside.use()

    def aside(self, function: Callable[[], _T]) -> _T:
        """While recording: runs operators now, on the caller's stream and with its allocator, and not in the graph."""

        def unrecorded() -> _T:
            _recording.set(None)
            return self.on_callers_stream(function)

        return rollback.run(unrecorded, self._callers_allocator)

    def lasting_memory(self, size: int) -> Any:
        """While recording: memory that is no temporary's, and so may be written before a launch."""
        # CuPy reuses a block only on the stream that it came from.
        self.kept.append(memory := self.on_callers_stream(self._callers_allocator, size))
        self.owned.append((self._node_count(), memory.ptr, memory.ptr + size))
        return memory

    @cached_property
    def tile_counter(self) -> Any:
        """While recording: a uint32 that kernels leave at 0. It is cleared now, since memset nodes stall a graph."""
        counter = runtime.array_over(self.lasting_memory(UINT32.itemsize), (), UINT32, ())
        libraries.cupy().cuda.runtime.memsetAsync(counter.data.ptr, 0, counter.nbytes, self.callers_stream.ptr)
        return counter

    def _node_count(self) -> int:
        cu = libraries.driver()
        piece = checked(cu.cuStreamGetCaptureInfo(self._stream.ptr))[2]
        return self._earlier_nodes + int(checked(cu.cuGraphGetNodes(piece, 0))[1])

    def holds(self, x: Any) -> bool:
        """While recording: whether `x` is an array among the graph's temporaries."""
        return bool(runtime.is_device_array(x) and x.size and x.data.mem.ptr in self.pool.in_use())

    def unowned(self, x: Any) -> Any:
        """A temporary's memory as an array that does not keep its block from being used again."""
        start = x.data.mem.ptr
        memory = runtime.foreign_memory(None, self.device, start, x.data.mem.size)
        return runtime.array_over(memory + (x.data.ptr - start), x.shape, x.dtype, x.strides)

    def use(self, values: Iterable[Any]) -> None:
        """While recording: notes the CuPy arrays among `values`, which an operator is about to read or write."""
        temporaries = self.pool.in_use()
        for x in filter(runtime.is_device_array, values):
            if x.size and x.data.mem.ptr not in temporaries and x.data.ptr < plan_builder.FIRST_ADDRESS:
                self.used[id(x)] = x

    def launch(self) -> None:
        with ExitStack() as stack:
            for context in self.around_launch:
                stack.enter_context(context())
            for step in (*self.before_launch, *self._steps):
                step()

    def mark_use(self) -> Any:
        """An event after the work queued so far, which the graph's memory will not be freed before."""
        self._last_use[:] = [runtime.mark(self.device)]
        return self._last_use[0]


def outside(function: Callable[..., Any], *args: Any) -> None:
    """Calls a function that no CUDA graph can hold. A recording ends its piece here, and each launch makes the call.

    The function must take every array that it uses through `args`, which may be trees.
    """
    if graph := recording():
        graph._cut(function, args)
    else:
        function(*args)


@contextmanager
def letting_others_record() -> Iterator[None]:
    """Releases `one_recording` during a wait for other threads, which may have to record before they can answer."""
    if not recording():
        yield
        return
    one_recording.release()
    try:
        yield
    finally:
        one_recording.acquire()


def call_opaque(function: Callable[..., _T], *args: Any) -> _T:
    """Calls a library such as cuBLAS on arrays that have been reported to `use`.

    A recording does not read its kernels' arguments, which also point to that library's own memory.
    """
    if not (graph := recording()):
        return function(*args)
    first, result = graph._node_count(), function(*args)
    graph._opaque.update(range(first, graph._node_count()))
    return result


def _broken(status: Any) -> RuntimeError:
    return RuntimeError(
        f"f did what ck.capture cannot record ({status.name}), such as reading an array back or waiting for the GPU; "
        "return the array, and read it outside. None of f's work on the GPU has run"
    )


def _launch(cu: Any, executable: Any) -> None:
    checked(cu.cuGraphLaunch(executable, runtime.current_stream()))


def _release(cu: Any, executables: list[Any], last_use: list[Any], kept: list[Any]) -> None:
    # The memory goes back to the stream that allocated it, which need not be the one that ran the graph.
    for event in last_use:
        with suppress(RuntimeError):  # a fault of the GPU is for the next call to report
            event.synchronize()
    for executable in executables:
        cu.cuGraphExecDestroy(executable)
    kept.clear()


def copy_bytes(target: int, source: int, size: int) -> None:
    checked(libraries.driver().cuMemcpyDtoDAsync(target, source, size, runtime.current_stream()))
