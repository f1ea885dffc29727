"""Ranks that are threads of this process."""

import contextvars
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

from cukern._base import DType
from cukern._cuda import graphs, libraries, runtime
from cukern._dispatch import Array, checks, placement
from cukern._dist.group import Group, checked_gpu, checked_timeout
from cukern._dist.ledger import GroupError
from cukern._dist.link import Link, Notice
from cukern._dist.transport import Incoming, Outgoing, Reader, Transport, deliver_by_copies
from cukern._ops import memory
from cukern._ops.elementwise import engine

T = TypeVar("T")

# Streams are reused, because CuPy's pool gives freed memory only to the stream that allocated it. A result may be freed
# while the caller's queued work still reads it, so each stream is reused only for one caller, whose work it waits for.
_idle_streams: dict[tuple[int, ...], Any] = {}


def run_local(
    fn: Callable[[Group], T], size: int, devices: Sequence[int] | None = None, *, timeout: float = 60.0
) -> list[T]:
    """Runs `fn(group)` on `size` ranks, each a thread with its own stream, and returns their results in rank order.

    `devices` names each rank's GPU; by default all share the current one. NumPy arrays need none. A rank waits at
    most `timeout` seconds for another. If ranks raise, the error that came first is raised here.

    >>> ck.dist.run_local(lambda group: ck.dist.all_reduce(np.full(2, group.rank), group), 3)
    [array([3, 3]), array([3, 3]), array([3, 3])]
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function of the group, got a {type(fn).__name__}")
    if (size := checks.integer("size", size)) < 1:
        raise ValueError(f"size must be at least 1, got {size}")
    timeout = checked_timeout(timeout)
    mailboxes, outcomes, gpus = _Mailboxes(size), _Outcomes(), _devices(devices, size)
    groups = [LocalGroup(_ThreadLink(mailboxes, rank, timeout), gpus) for rank in range(size)]
    try:
        for group in groups:
            stream = nullcontext() if group._device is None else _stream(group._device, group.rank)
            # A daemon, so that a rank that never returns cannot keep the interpreter from exiting.
            arguments, name = (outcomes.run, fn, group, stream), f"cukern rank {group.rank}"
            threading.Thread(target=contextvars.copy_context().run, args=arguments, name=name, daemon=True).start()
        with outcomes.changed:
            outcomes.changed.wait_for(lambda: outcomes.errors or len(outcomes.results) == size)
            all_ended = outcomes.changed.wait_for(lambda: len(outcomes.results) == size, timeout)
    except BaseException as error:
        for group in groups:
            group._link.fail(f"run_local was interrupted by {type(error).__name__}")
        raise
    if all_ended:  # otherwise a rank may still be using any workspace
        for group in groups:
            group._end()
    if errors := outcomes.errors:
        raise next((error for error in errors if not isinstance(error, GroupError)), errors[0])
    return [outcomes.results.pop(rank) for rank in range(size)]


def _devices(devices: Any, size: int) -> Sequence[int | None]:
    if devices is None:
        with suppress(libraries.CudaUnavailableError):
            if runtime.array_type():
                return [runtime.current_gpu().index] * size
        return [None] * size
    indices = checks.integers("devices", devices)
    if len(indices) != size:
        raise ValueError(f"devices is {devices}; it must name a GPU for each of the {size} ranks")
    return [checked_gpu(f"devices[{rank}]", index) for rank, index in enumerate(indices)]


def _stream(device: int, rank: int) -> AbstractContextManager[None]:
    """Call it in the caller's thread, and enter it in the rank's, whose stream then waits for the caller's work."""
    with runtime.on_device(device):
        key = device, rank, threading.get_ident(), runtime.current_stream()
        callers_work = runtime.mark(device)

    @contextmanager
    def entered() -> Iterator[None]:
        with runtime.on_device(device):
            stream = _idle_streams.pop(key, None) or runtime.new_stream()
            try:
                with stream:
                    runtime.wait_for([callers_work])
                    yield
            finally:
                stream.synchronize()
                _idle_streams[key] = stream

    return entered()


class _Outcomes:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.results: dict[int, Any] = {}  # of the ranks that have ended; None for one that raised
        self.errors: list[BaseException] = []

    def run(self, fn: Callable[[Group], Any], group: Group, stream: AbstractContextManager[None]) -> None:
        graphs.own_recordings.set(weakref.WeakKeyDictionary())
        result = None
        try:
            # The inner one tells the others at once, because leaving the stream waits for the GPU.
            with group._breaking(), stream, group._breaking():
                result = fn(group)
        except BaseException as error:
            self.errors.append(error)
        group._link.leave("returned")
        with self.changed:
            self.results[group.rank] = result
            self.changed.notify()


class _Mailboxes:
    """One lock guards them all, so a message reaches all ranks at once."""

    def __init__(self, size: int) -> None:
        self.lock = threading.Lock()
        self.inboxes: list[list[tuple[int, Any]]] = [[] for _ in range(size)]
        # A sleeping rank is woken only once all that it awaits have written, since each waking takes Python's lock.
        self.awaited: list[set[int]] = [set() for _ in range(size)]
        self.bells = [threading.Condition(self.lock) for _ in range(size)]


class _ThreadLink(Link):
    """Threads never go ahead of one another.

    They share a CUDA context, in which a stream must not wait for work that has yet to be queued: the thread that is
    to queue it may first load a kernel, and that waits for all streams.
    """

    def __init__(self, mailboxes: _Mailboxes, rank: int, timeout: float) -> None:
        super().__init__(rank, len(mailboxes.inboxes), timeout)
        self._boxes = mailboxes

    def _send(self, message: Any) -> None:
        boxes = self._boxes
        with boxes.lock:
            for peer in self.peers:
                boxes.inboxes[peer].append((self.rank, message))
                boxes.awaited[peer].discard(self.rank)
                if isinstance(message, Notice) or not boxes.awaited[peer]:
                    boxes.bells[peer].notify()

    def _receive(self) -> list[tuple[int, Any]]:
        with self._boxes.lock:
            messages, self._boxes.inboxes[self.rank] = self._boxes.inboxes[self.rank], []
        return messages

    def _idle(self, late: Sequence[int], waited: float) -> None:
        with self._boxes.lock:
            if not self._boxes.inboxes[self.rank]:
                self._boxes.awaited[self.rank] = set(late)
                self._boxes.bells[self.rank].wait(self.timeout - waited)


class LocalGroup(Group):
    _is_local = True

    def __init__(self, link: Link, devices: Sequence[int | None]) -> None:
        super().__init__(link, devices[link.rank])
        self._devices = devices  # of all ranks; None where that was left to the first call

    def _transport(self, device: int | None) -> Transport:
        return Transport(self.rank, self.size, device, partial(self._deliver, device))

    def _deliver(self, device: int | None, outgoing: Outgoing, incoming: Incoming, dtype: DType, read: Reader) -> Array:
        """Ranks read one another's arrays in place, unless a graph needs them at addresses of its own."""
        if device is not None and graphs.recording():
            return deliver_by_copies(self.rank, device, partial(self._swap, device), outgoing, incoming, dtype, read)
        with self._offering(device, outgoing, list(incoming)) as parts:
            return read(*parts) if parts else None

    def _swap(self, device: int, sends: dict[int, Array], receives: dict[int, Array]) -> None:
        with self._offering(device, sends, list(receives)) as parts:
            for target, x in zip(receives.values(), parts, strict=True):
                engine.write(target, x)

    @contextmanager
    def _offering(self, device: int | None, outgoing: Outgoing, sources: Sequence[int]) -> Iterator[list[Array]]:
        """Yields what `sources` offer this rank. Events order the streams, so no host waits for a GPU."""
        if device is not None and any(self._devices[rank] != device for rank in outgoing):
            outgoing = {rank: memory.contiguous(x) for rank, x in outgoing.items()}
        offers = self._meet(device, outgoing, after=sources)
        parts = [offers[rank][self.rank] for rank in sources]
        yield [x if placement.location(x) == device else runtime.copy_from_peer(x) for x in parts]
        self._meet(device, None, after=list(outgoing))  # an array may be changed or freed only after its readers end

    def _meet(self, device: int | None, value: Any, after: Sequence[int]) -> Sequence[Any]:
        """Returns every rank's value. This rank's stream then waits for what the ranks in `after` have queued."""
        mark = None if device is None else runtime.mark(device)
        values, marks = zip(*self._exchange("a transfer", (value, mark)), strict=True)
        if device is not None:
            runtime.wait_for(marks[rank] for rank in after if rank != self.rank)
        return values
