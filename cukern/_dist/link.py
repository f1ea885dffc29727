"""A rank's messages to and from the other ranks' hosts, its waits for them, and what ends those waits."""

import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from cukern._dist.ledger import GroupError, Ledger, Statement, require_one_operation


class Progress(NamedTuple):
    """Counts that every rank goes through alike."""

    steps: int = 0  # exchanges of values or host arrays, for which all ranks wait
    calls: int = 0  # entries of the ledger
    transfers: int = 0  # between the GPUs of processes


class _Statements(NamedTuple):
    statements: list[Statement]


class _Finished(NamedTuple):
    transfers: int


class _Value(NamedTuple):
    op: str
    value: Any


class Notice(NamedTuple):
    """What a rank sends when it takes no further part. Any wait for more than its `progress` then fails."""

    progress: Progress
    reason: str


class Deadline:
    """A timeout that starts anew whenever there is progress."""

    def __init__(self) -> None:
        self._progress: Any = None
        self._start = time.monotonic()

    def waited(self, progress: Any) -> float:
        now = time.monotonic()
        if progress != self._progress:
            self._progress, self._start = progress, now
        return now - self._start


class Link(ABC):
    """Subclasses carry the messages, which go to all other ranks and arrive in order."""

    # Whether `poll` runs in the background, which a rank needs if it is to go ahead of the others.
    is_watched = False

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self.peers = [peer for peer in range(size) if peer != rank]
        self.ledger = Ledger(rank, size)
        self.failure: str | None = None
        self.was_failure_raised = False
        self.queued_transfers = 0
        self.gpu_checks: list[Callable[[], Any]] = []  # each raises if it knows of a transfer that has failed
        self._steps, self._finished_transfers = 0, [0] * size
        self._values = {peer: deque[_Value]() for peer in self.peers}
        self._notices: list[Notice] = []
        self._lock = threading.RLock()

    @abstractmethod
    def _send(self, message: Any) -> None: ...

    @abstractmethod
    def _receive(self) -> Iterable[tuple[int, Any]]:
        """The messages that have arrived, each after its sender's rank."""

    @abstractmethod
    def _idle(self, late: Sequence[int], waited: float) -> None:
        """Lets a little time pass, in a wait for the ranks `late` that has lasted so many seconds."""

    def _pending_sends(self) -> Sequence[int]:
        """The ranks to which a message is still on its way, and needs this rank's polling to arrive."""
        return ()

    def _count_finished_transfers(self) -> int:
        return 0

    def transfer(self, enqueue: Callable[..., None], *args: Any) -> None:
        """`enqueue(*args)` puts work on the current stream that waits for other ranks' GPUs."""
        enqueue(*args)

    def poll(self) -> None:
        """Sends what is new, and takes in and compares what has arrived."""
        with self._lock:
            if self.failure:
                raise GroupError(self.failure)
            self._send_statements()
            for peer, message in self._receive():
                if isinstance(message, _Statements):
                    self.ledger.receive(peer, message.statements)
                elif isinstance(message, _Finished):
                    self._finished_transfers[peer] = message.transfers
                elif isinstance(message, _Value):
                    self._values[peer].append(message)
                else:
                    self._notices.append(message)
            try:
                self.ledger.compare()  # first, since a disagreement says more than the failed transfer that it causes
                finished = self._count_finished_transfers()
            except GroupError as error:
                self.fail(str(error))  # under the lock, so that no other thread compares the calls after this one
                raise
            if finished > self._finished_transfers[self.rank]:
                self._finished_transfers[self.rank] = finished
                self._send(_Finished(finished))

    def wait(self, goal: Progress, awaited: Callable[[], Sequence[int]]) -> None:
        """Polls until no rank is awaited. Any error breaks the group."""
        deadline = Deadline()
        try:
            while True:
                with self._lock:
                    self.poll()
                    late = awaited() or self._pending_sends()
                    waited = deadline.waited((self.ledger.compared, min(self._finished_transfers)))
                    self._raise_if_lost_or_late(goal, late, waited)
                if not late:
                    return
                self._idle(late, waited)
        except BaseException as error:
            self.fail_for(error, is_raised=True)
            raise

    def _raise_if_lost_or_late(self, goal: Progress, late: Sequence[int], waited: float) -> None:
        for notice in self._notices:
            if any(theirs < needed for theirs, needed in zip(notice.progress, goal, strict=True)):
                raise GroupError(notice.reason)
        if late and waited > self.timeout:
            ranks = f"rank{'s' * (len(late) > 1)} {', '.join(map(str, late))}"
            raise GroupError(f"{ranks} did not answer within {self.timeout:g} s")

    def step(self, awaited: Callable[[], Sequence[int]]) -> None:
        """A wait that all ranks make, in the same order."""
        self.wait(Progress(steps=self._steps + 1), awaited)
        self._steps += 1

    def exchange(self, op: str, value: Any) -> list[Any]:
        """Every rank's small value, by reference between threads and pickled between processes. It waits for no GPU."""
        self.require_unbroken()
        try:
            with self._lock:
                self._send_statements()  # first, so that the others compare the calls before they use the value
                self._send(_Value(op, value))
            self.step(lambda: [peer for peer, values in self._values.items() if not values])
            messages = [self._values[peer].popleft() for peer in self.peers]
            messages.insert(self.rank, _Value(op, value))
            require_one_operation([message.op for message in messages])
        except BaseException as error:
            self.fail_for(error, is_raised=True)
            raise
        return [message.value for message in messages]

    def _send_statements(self) -> None:
        if statements := self.ledger.take_unsent():
            self._send(_Statements(statements))

    def await_calls(self, count: int) -> None:
        """Waits until the first `count` calls have been compared."""
        self.wait(Progress(calls=count), lambda: self.ledger.missing() if self.ledger.compared < count else ())

    def await_all(self) -> None:
        """Waits until all calls have been compared, and every rank's GPU has finished their transfers.

        This rank's own GPU would not do: when NCCL is aborted on another rank, that one's kernels pass on garbage.
        """
        self.wait(self._goal(), lambda: self.ledger.missing() or self._unfinished())

    def is_settled(self) -> bool:
        is_compared = self.ledger.compared == self.ledger.stated and not self.ledger.has_unsent()
        return is_compared and min(self._finished_transfers) >= self.queued_transfers and not self._pending_sends()

    def _goal(self) -> Progress:
        return Progress(0, self.ledger.stated, self.queued_transfers)

    def _unfinished(self) -> list[int]:
        ranks = [rank for rank, count in enumerate(self._finished_transfers) if count < self.queued_transfers]
        return [rank for rank in ranks if rank != self.rank] or ranks

    def require_unbroken(self) -> None:
        if self.failure:
            prefix, self.was_failure_raised = "the group is broken: " * self.was_failure_raised, True
            raise GroupError(prefix + self.failure)

    def fail(self, reason: str) -> None:
        """Makes every rank refuse further calls."""
        with self._lock:
            if not self.failure:
                self.failure = reason
                progress = Progress(self._steps, self.ledger.compared, self._finished_transfers[self.rank])
                self._send(Notice(progress, reason[:500]))  # short, so that MPI sends it at once

    def fail_for(self, error: BaseException, *, is_raised: bool) -> None:
        """`is_raised` says that the error is on its way to the program."""
        self.was_failure_raised |= is_raised
        is_known = isinstance(error, GroupError)  # its message already names the rank at fault
        self.fail(str(error) if is_known else f"rank {self.rank} raised {type(error).__name__}: {error}")

    def leave(self, how: str) -> None:
        """Tells the others that this rank will make no more calls."""
        with self._lock:
            if not self.failure:
                reason = f"rank {self.rank} has {how}, and the others still need it"
                self._send_statements()
                self._send(Notice(self._goal()._replace(steps=self._steps), reason))
