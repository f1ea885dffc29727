"""NCCL's communicator, used as the section "Fault Tolerance" of NCCL's guide requires.

It is non-blocking, so no call of NCCL waits for another rank. Every call is made under one lock, so the watchdog's
abort never meets a thread inside NCCL.
"""

import ctypes
import os
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any

from cukern._cuda import libraries, runtime
from cukern._dist.ledger import GroupError
from cukern._dist.link import Progress
from cukern._dist.mpi_link import MpiLink, give_way, unfinished

_SUCCESS, _IN_PROGRESS = 0, 7  # of ncclResult_t
_LAUNCH_SECONDS = 0.002  # a call that takes longer is waiting for another rank


class _OnThisCore:
    """A thread that starts inside the block shares this one's core. Waking another would double the time of a call."""

    __slots__ = ("_allowed",)

    def __enter__(self) -> None:
        self._allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, (_libc().sched_getcpu(),))

    def __exit__(self, *_: object) -> None:
        os.sched_setaffinity(0, self._allowed)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


class Communicator:
    def __init__(self, link: MpiLink) -> None:
        self.nccl, self._link, self._lock = libraries.nccl(), link, threading.Lock()
        self._handle: Any = None

    def connect(self) -> None:
        """Waits for all ranks. This one's GPU must be current."""
        link, nccl = self._link, self.nccl
        key = link.exchange("starting NCCL", None if link.rank else bytes(nccl.get_unique_id()))[0]
        config = nccl.Config()
        config.blocking = 0
        with self._lock:
            link.require_unbroken()
            try:
                self._handle = nccl.comm_init_rank_config(link.size, nccl.UniqueId.from_buffer(key), link.rank, config)
            except nccl.NCCLError as error:
                raise self._failure(error) from error
        link.gpu_checks.append(self._is_busy)
        self._await_success()

    def enqueue(self, calls: Callable[[Any, int], None], *arrays: Any) -> None:
        """`calls(handle, stream)` makes calls of NCCL on `arrays`. This returns once their kernel is on the stream."""
        nccl = self.nccl
        with self._lock, _OnThisCore():
            self._link.require_unbroken()
            try:
                calls(self._handle, runtime.portable_stream())
                # A thread of NCCL's launches the kernel, and nothing else may go on the stream until it has.
                end = time.monotonic() + _LAUNCH_SECONDS
                while (status := nccl.comm_get_async_error(self._handle)) == _IN_PROGRESS and time.monotonic() < end:
                    give_way()
            except nccl.NCCLError as error:
                raise self._failure(error) from error
        if status != _SUCCESS:
            try:
                self._await_success()
            except BaseException:
                unfinished.append(arrays)
                raise

    def _await_success(self) -> None:
        """NCCL connects two ranks at the first call that needs it, and that takes both."""
        link = self._link
        goal = Progress(calls=link.ledger.stated - len(link.ledger.early), transfers=link.queued_transfers)
        link.wait(goal, lambda: (link.ledger.missing() or link.peers or [link.rank]) if self._is_busy() else ())

    def _is_busy(self) -> bool:
        """Raises for an error that NCCL has met in the background, such as a lost connection."""
        with self._lock:
            try:
                status = self.nccl.comm_get_async_error(self._handle) if self._handle else _SUCCESS
                self.nccl.check_status(status)
            except self.nccl.NCCLError as error:
                raise self._failure(error) from error
        return bool(status == _IN_PROGRESS)

    def _failure(self, error: Exception) -> GroupError:
        return GroupError(f"NCCL failed on rank {self._link.rank} ({error}); NCCL_DEBUG=WARN shows why")

    def close(self, abort: bool) -> None:
        """Aborting stops the kernels that wait for a lost rank, which frees their streams."""
        with self._lock:
            handle, self._handle = self._handle, None
        if handle:  # No other thread can enter NCCL any more.
            (self.nccl.comm_abort if abort else self.nccl.comm_destroy)(handle)
