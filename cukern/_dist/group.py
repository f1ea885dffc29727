"""One rank's handle on a group, and the frame of every operation on it.

An operation has three parts:

    with checked(group)._validating("op"):       # an error here is raised on every rank
        device, x = checks.alone("x", x)
        place = group._claim(device)
    group._agree("op", {"place": place, "dtype": x.dtype, "shape": x.shape})
    with group._in_step("op", device):           # an error here breaks the group
        total = group._transport(device).all_reduce(x)

With checks on, the second part waits for the other hosts, and the third ends with a wait for the transfer. With checks
off neither waits. Under ck.capture the calls are only noted, and each launch of the graph states them.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from cukern._base import call_log
from cukern._cuda import graphs, runtime
from cukern._dispatch import checks
from cukern._dist.ledger import BAD_INPUT, Call, Entry, GroupError, Refusal, Statement, Verify
from cukern._dist.link import Link
from cukern._dist.transport import Transport

ON_HOST, ON_GPU = "the host", "a GPU"


class Group(ABC):
    """One rank's handle on a group, from `init` or `run_local`. `rank` counts from 0 to `size` - 1.

    >>> ck.dist.run_local(lambda group: (group.rank, group.size), 2)
    [(0, 2), (1, 2)]
    """

    _is_local: bool  # whether all ranks are threads of this process

    def __init__(self, link: Link, device: int | None) -> None:
        self._link = link
        self._device = device  # None until the first call with device arrays, if the rank was given no GPU
        self._workspace: Any = None  # the fused GEMM's, from its first call until the group ends
        self._bucket_orders: dict[Any, list[int]] = {}  # data_parallel's, for each tree of parameters
        self._recorded = weakref.WeakKeyDictionary[graphs.Graph, list[Call]]()

    @property
    def rank(self) -> int:
        return self._link.rank

    @property
    def size(self) -> int:
        return self._link.size

    def __repr__(self) -> str:
        return f"<rank {self.rank} of {self.size}{', broken' if self._link.failure else ''}>"

    def synchronize(self) -> None:
        """Waits for this rank's calls so far, and raises `GroupError` if one failed. Their results can then be trusted.

        It is needed only after calls under `ck.checks(False)` or `ck.capture`. It is not a barrier, so one rank may
        call it alone, for example before it saves a checkpoint.

        >>> def rank(group):
        ...     with ck.checks(False):
        ...         total = ck.dist.all_reduce(np.ones(2), group)
        ...     group.synchronize()
        ...     return total
        >>> ck.dist.run_local(rank, 2)
        [array([2., 2.]), array([2., 2.])]
        """
        if graphs.recording():
            raise RuntimeError("synchronize inside ck.capture would wait only once, while recording; call it outside")
        self._link.require_unbroken()
        self._link.await_all()
        if self._device is not None:
            with self._in_step(None, self._device):
                runtime.mark(self._device).synchronize()
                if self._workspace:
                    self._workspace.check(wait=True)

    @abstractmethod
    def _transport(self, device: int | None) -> Transport:
        """The collectives on plain arrays, with no checks. For use inside `_in_step`."""

    def _exchange(self, op: str, value: Any) -> list[Any]:
        """Every rank's small value. It waits for the other ranks' hosts, even while a graph is being recorded."""
        if not (graph := graphs.recording()):
            return self._link.exchange(op, value)
        with self._breaking():
            self._state_early(self._calls_in(graph))
            with graphs.letting_others_record():
                return self._link.exchange(op, value)

    def _validating(self, op: str) -> "_Validating":
        """An error inside the block reaches the other ranks, in the `_agree` that must follow it."""
        return _Validating(self, op)

    def _agree(
        self, op: str, facts: Mapping[str, Any], own: Any = None, *, needs_others: bool = False, verify: Verify = None
    ) -> list[Any]:
        """States a call. Returns every rank's `own` if it waited for them, which `needs_others` makes it do.

        The call is bad unless each fact is equal on the ranks that state it, and `verify` passes. If no rank has gone
        ahead, all raise, and the group stays usable.
        """
        link, place, graph = self._link, facts.get("place"), graphs.recording()
        link.require_unbroken()
        can_go_ahead = not needs_others and place == ON_GPU
        if place == ON_HOST:
            # Under ck.capture a host call runs only while recording. If one rank records alone, that call would
            # otherwise be matched with the others' next call outside the graph.
            facts = {**facts, "use of ck.capture": "a recording" if graph else "a plain call"}
        if graph:
            self._calls_in(graph).append((Statement(op, facts, own, place != ON_HOST), verify))
            return [] if can_go_ahead else self._agree_early(self._calls_in(graph))
        goes_ahead = can_go_ahead and not self._must_wait()
        try:
            entry = self._state(Statement(op, facts, own, goes_ahead), verify)
            if not goes_ahead:
                link.await_calls(entry.number)
            elif own is not None:  # another rank may be waiting for it
                link.poll()
        except BaseException as error:
            link.fail_for(error, is_raised=True)
            raise
        return [] if goes_ahead else _owns(entry)

    def _state(self, statement: Statement, verify: Verify) -> Entry:
        """For a call that runs now."""
        ledger = self._link.ledger
        if not ledger.early:
            return ledger.add(statement, verify)
        self._state_early([(statement, verify)])
        return ledger.early.pop(0)

    def _state_early(self, calls: Sequence[Call]) -> None:
        """For the calls that will run next. A function may be recorded twice, and they are still stated once."""
        ledger = self._link.ledger
        if not ledger.fits_early(calls):
            self._withdraw(Statement("the end of a recording of ck.capture that did not run", {}, None, False))
        ledger.early += [ledger.add(*call) for call in calls[len(ledger.early) :]]

    def _withdraw(self, statement: Statement) -> None:
        """Says that no call will run, nor those that were stated early. If another rank's do run, the group breaks."""
        link = self._link
        link.require_unbroken()
        with self._breaking(), graphs.letting_others_record():
            link.await_calls(link.ledger.add(statement, None).number)
        link.ledger.early.clear()

    def _agree_early(self, calls: list[Call]) -> list[Any]:
        """While recording: waits for the others' part in the last of the calls, which the graph will then assume."""
        ledger, last = self._link.ledger, len(calls) - 1
        with self._breaking():
            self._state_early(calls)
            with graphs.letting_others_record():
                self._link.await_calls((entry := ledger.early[last]).number)
        if entry.error:  # A rank that has refused the call has withdrawn those before it.
            del calls[last], ledger.early[:]
        elif any(each.facts.get("place") == ON_GPU for each in entry.statements or ()):
            calls[last] = calls[last][0]._replace(assumed=_owns(entry)), entry.verify
        else:  # Like all of the function's Python, a call on host arrays happens now, and never again.
            del calls[last], ledger.early[last]
        return _owns(entry)

    def _must_wait(self) -> bool:
        return checks.are_on() or not self._link.is_watched

    def _calls_in(self, graph: graphs.Graph) -> list[Call]:
        if graph not in self._recorded:
            self._recorded[graph] = []
            graph.around_launch.append(partial(self._replaying, self._recorded[graph]))
        return self._recorded[graph]

    @contextmanager
    def _replaying(self, calls: Sequence[Call]) -> Iterator[None]:
        link = self._link
        link.require_unbroken()
        with self._breaking():
            self._state_early(calls)
            del link.ledger.early[: len(calls)]
            link.poll()  # a rank that is still recording may be waiting for these
            yield
            if not link.is_watched:
                link.await_all()

    def _count_calls(self) -> int:
        """The calls that have run, or have been recorded in the current graph."""
        ledger, graph = self._link.ledger, graphs.recording()
        return ledger.stated - len(ledger.early) + (len(self._calls_in(graph)) if graph else 0)

    def _in_step(self, op: str | None, device: int | None) -> "_InStep":
        """Makes `device` current. An error inside the block breaks the group, since the other ranks go on.

        `ck.explain` shows the block as one call, if `op` names it.
        """
        return _InStep(self, op, device)

    def _claim(self, device: int | None) -> str:
        """Checks that this rank can work on `device` now. Returns the place, as a fact for `_agree`."""
        if device is None:
            return ON_HOST
        if self._device is None:
            self._device = device
        if device != self._device:
            raise ValueError(f"the arrays are on GPU {device}; they must be on GPU {self._device}, this rank's")
        if not graphs.recording() and runtime.is_capturing(device):
            raise ValueError("a CUDA graph is being captured, which cannot hold a collective; use ck.capture")
        return ON_GPU

    @contextmanager
    def _breaking(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._link.fail_for(error, is_raised=True)
            raise

    def _end(self) -> None:
        """Call it once all ranks have finished their work on the host and on the GPU, or the group is broken."""
        self._link.failure, self._link.was_failure_raised = self._link.failure or "it has ended", True
        if self._workspace:
            self._workspace.close()
            self._workspace = None


# These two are classes, because a generator costs the host more, and every call pays for both.
class _Validating:
    __slots__ = ("_group", "_op")

    def __init__(self, group: Group, op: str) -> None:
        self._group, self._op = group, op

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        if not isinstance(error, Exception) or isinstance(error, GroupError):
            return
        if kind := next((kind for kind in BAD_INPUT if isinstance(error, kind)), None):
            self._group._withdraw(Statement(self._op, {}, Refusal(kind, str(error)), False))
        elif graphs.recording():  # Nothing has run, so the group breaks only if the other ranks do not fail alike.
            failed = f"{self._op}, whose recording raised {type(error).__name__}"
            with suppress(GroupError):  # this rank's own error says more
                self._group._withdraw(Statement(failed, {}, None, False))
        else:
            self._group._link.fail_for(error, is_raised=True)


class _InStep:
    __slots__ = ("_contexts", "_group")

    def __init__(self, group: Group, op: str | None, device: int | None) -> None:
        self._group = group
        self._contexts: list[Any] = [] if device is None else [runtime.on_device(device)]
        if op and call_log.listener() is not None and not call_log.current_call():
            self._contexts.append(call_log.call(op, device))

    def __enter__(self) -> None:
        for context in self._contexts:
            context.__enter__()

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        group = self._group
        for context in self._contexts:
            context.__exit__(None, None, None)
        if graphs.recording():
            return
        if error:
            group._link.fail_for(error, is_raised=True)
        elif group._must_wait() and not group._link.is_settled():
            group._link.await_all()


def _owns(entry: Entry) -> list[Any]:
    if entry.error:
        raise entry.error
    return [statement.own for statement in entry.statements or ()]


def checked(group: Any) -> Group:
    if not isinstance(group, Group):
        raise TypeError(f"group must come from ck.dist.init or ck.dist.run_local, got a {type(group).__name__}")
    return group


def checked_timeout(timeout: Any) -> float:
    seconds = checks.finite_number("timeout", timeout)
    if seconds <= 0:
        raise ValueError(f"timeout must be a positive number of seconds, got {timeout}")
    return min(seconds, 1e6)  # locks refuse far longer waits


def checked_gpu(name: str, device: Any) -> int:
    index, count = checks.integer(name, device), len(runtime.gpus())
    if not 0 <= index < count:
        raise ValueError(f"{name} is {index}; it must be from 0 to {count - 1}, a GPU of this machine")
    return index
