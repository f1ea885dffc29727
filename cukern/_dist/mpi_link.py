"""Messages and host arrays between processes, and the thread that keeps watch while the caller does other things.

No blocking call of MPI is used, since none has a timeout.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from cukern._cuda import peers, runtime
from cukern._dispatch import Array
from cukern._dist.ledger import GroupError
from cukern._dist.link import Deadline, Link

_MESSAGE, _ARRAY, _EXIT = range(3)  # tags
MESSAGE_BYTES = 2**30  # before version 4, MPI counts in 32 bits
_SPIN_SECONDS, _NAP_SECONDS = 0.05, 0.0002
_WATCH_SECONDS, _CLOSE_SECONDS = 0.02, 10.0
give_way = getattr(os, "sched_yield", lambda: None)

# MPI and NCCL may touch the buffers of an unfinished request at any time, so they are kept for good.
unfinished: list[Any] = []


class MpiLink(Link):
    def __init__(self, mpi: Any, comm: Any, timeout: float) -> None:
        super().__init__(comm.rank, comm.size, timeout)
        self._mpi, self._comm, self._status = mpi, comm, mpi.Status()
        self._sends: list[tuple[int, Any]] = []
        self._receives = {peer: deque[Any]() for peer in self.peers}
        self._counter: peers.TransferCounter | None = None
        self._watchdog: threading.Thread | None = None
        self._has_ended = threading.Event()

    def _send(self, message: Any) -> None:
        for peer in self.peers:
            with suppress(self._mpi.Exception):  # The peer is dead, which the next wait for it will show.
                self._sends.append((peer, self._comm.isend(message, peer, _MESSAGE)))

    def _receive(self) -> Iterator[tuple[int, Any]]:
        self._sends = [(peer, request) for peer, request in self._sends if not request.Test()]
        while message := self._comm.improbe(tag=_MESSAGE, status=self._status):
            self._receives[self._status.source].append(message.irecv())
        for peer, requests in self._receives.items():
            while requests and (outcome := requests[0].test())[0]:
                requests.popleft()
                yield peer, outcome[1]

    def _pending_sends(self) -> list[int]:
        return sorted({peer for peer, _ in self._sends})

    def _idle(self, late: Sequence[int], waited: float) -> None:
        _idle(waited)

    def fail_for(self, error: BaseException, *, is_raised: bool) -> None:
        if isinstance(error, self._mpi.Exception):
            super().fail_for(failure := GroupError(f"MPI failed on rank {self.rank}: {error}"), is_raised=is_raised)
            raise failure from error
        super().fail_for(error, is_raised=is_raised)

    def fail(self, reason: str) -> None:
        super().fail(reason)
        self._has_ended.set()

    def swap(self, sends: dict[int, Array], receives: dict[int, Array]) -> None:
        """Host arrays travel as bytes and are summed by their receiver, since MPI has no 16-bit floats."""
        requests: dict[int, list[Any]] = {peer: [] for peer in self.peers}
        try:
            for start, arrays in ((self._comm.Irecv, receives), (self._comm.Isend, sends)):
                for peer, x in arrays.items():
                    requests[peer] += [start(piece, peer, _ARRAY) for piece in _pieces(x)]
            self.step(lambda: [peer for peer, own in requests.items() if not self._mpi.Request.Testall(own)])
        except BaseException:
            unfinished.append((requests, sends, receives))
            raise

    def transfer(self, enqueue: Callable[..., None], *args: Any) -> None:
        self._counter = self._counter or peers.TransferCounter()
        self.queued_transfers += 1  # first, so that the watchdog also ends a launch that blocks
        enqueue(*args)
        self._counter.note(self.queued_transfers)

    def _count_finished_transfers(self) -> int:
        count = self._counter.finished() if self._counter else 0
        for check in self.gpu_checks:  # after counting, so that no transfer that has failed is reported as finished
            check()
        return count

    def start_watchdog(self, device: int, close: Callable[[bool], None]) -> None:
        """The thread ends by calling `close(has_failed)`, which must free any stream that waits for another rank."""
        self.is_watched = self._mpi.Query_thread() == self._mpi.THREAD_MULTIPLE
        self._watchdog = threading.Thread(target=self._watch, args=(device, close), name="cukern watchdog", daemon=True)
        self._watchdog.start()

    def _watch(self, device: int, close: Callable[[bool], None]) -> None:
        """The caller may be anywhere, such as in a wait for the GPU that only an abort will end."""
        # A new thread's current device is GPU 0, on which ncclCommAbort could create a stray context, or hang.
        # The device is set at the start, because any CUDA call may block once a transfer hangs.
        runtime.make_current(device)
        calls, transfers = Deadline(), Deadline()
        while not self._has_ended.wait(_WATCH_SECONDS):
            with self._lock, suppress(GroupError):
                try:
                    if self.is_watched and not self.is_settled():
                        self.poll()
                    missing, slow = self.ledger.missing(), self._unfinished()
                    for deadline, late, count in (
                        (calls, missing, self.ledger.compared),
                        (transfers, slow, min(self._finished_transfers)),
                    ):
                        waited = deadline.waited((count, bool(late)))
                        if late and self.is_watched:
                            self._raise_if_lost_or_late(self._goal(), missing or late, waited)
                except Exception as error:
                    self.fail_for(error, is_raised=False)
        close(bool(self.failure))

    def stop_polling(self) -> None:
        """Once this returns, the watchdog makes no more calls of MPI."""
        with self._lock:
            self.is_watched = False

    def announce_exit(self) -> list[Any]:
        """Tells the other ranks that this process is exiting. Returns requests that end once they are too."""
        self.leave("exited")
        for peer in self.peers:
            with suppress(self._mpi.Exception):
                unfinished.append(self._comm.isend(None, peer, _EXIT))
        return [self._comm.irecv(source=peer, tag=_EXIT) for peer in self.peers]

    def close(self) -> None:
        with self._lock:
            list(self._receive())  # some MPIs complain of unread messages
        self._has_ended.set()
        if self._watchdog:
            self._watchdog.join(_CLOSE_SECONDS)


def holds_within(timeout: float, condition: Callable[[], bool]) -> bool:
    start = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - start) > timeout:
            return False
        _idle(waited)
    return True


def _idle(waited: float) -> None:
    if waited < _SPIN_SECONDS:
        give_way()
    else:
        time.sleep(_NAP_SECONDS)


def _pieces(x: Array) -> list[Array]:
    flat = x.reshape(-1).view(np.uint8)
    return [flat[start : start + MESSAGE_BYTES] for start in range(0, flat.size, MESSAGE_BYTES)]
