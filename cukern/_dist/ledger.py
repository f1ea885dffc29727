"""Compares the ranks' calls, in order, whenever their statements have arrived.

Each rank states each of its calls to all others. A rank that waits for the comparison can still refuse a bad call. One
that *goes ahead* has queued its work already, so a disagreement then breaks the group. Every rank judges the same
statements by the same rules, so all come to the same verdict.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

BAD_INPUT = (np.exceptions.AxisError, ValueError, TypeError, IndexError)  # other ranks get the first that fits


class GroupError(RuntimeError):
    """A rank was lost, came too late or fell out of step. The group refuses all further calls.

    >>> ck.dist.run_local(lambda group: group.rank or ck.dist.all_reduce(1, group), 2)
    Traceback (most recent call last):
    cukern.dist.GroupError: rank 1 has returned, and the others still need it
    """

    __module__ = "cukern.dist"


class Refusal(NamedTuple):
    """What a rank states as its `own` when its arguments are bad."""

    kind: type[Exception]
    message: str


class Statement(NamedTuple):
    op: str
    facts: Mapping[str, Any]  # each must be equal on the ranks that state it
    own: Any  # what may differ, such as the length of a share
    goes_ahead: bool
    assumed: list[Any] | None = None  # in a graph, every rank's `own` at the time of its recording


# Takes every rank's `own`, and raises one of BAD_INPUT if they do not fit together.
Verify = Callable[[list[Any]], None] | None
Call = tuple[Statement, Verify]


@dataclass(slots=True)
class Entry:
    """One of this rank's calls. Once it has been compared it has every rank's statement, and perhaps an error."""

    statement: Statement
    verify: Verify
    number: int  # from 1
    statements: list[Statement] | None = None
    error: Exception | None = None


class Ledger:
    """One thread may state calls while another sends, receives and compares."""

    def __init__(self, rank: int, size: int) -> None:
        self.stated = self.compared = 0
        # Calls that were stated while a graph was recorded, and have yet to run.
        self.early: list[Entry] = []
        self._rank, self._open, self._unsent = rank, deque[Entry](), deque[Statement]()
        self._received = {peer: deque[Statement]() for peer in range(size) if peer != rank}

    def add(self, statement: Statement, verify: Verify) -> Entry:
        self._open.append(entry := Entry(statement, verify, self.stated + 1))
        self._unsent.append(statement)
        self.stated += 1
        return entry

    def fits_early(self, calls: Sequence[Call]) -> bool:
        """Whether these next calls are the ones that were stated early, as far as both go."""
        return all(entry.statement[:3] == call[0][:3] for entry, call in zip(self.early, calls, strict=False))

    def take_unsent(self) -> list[Statement]:
        return [self._unsent.popleft() for _ in range(len(self._unsent))]

    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def receive(self, peer: int, statements: Iterable[Statement]) -> None:
        self._received[peer].extend(statements)

    def missing(self) -> list[int]:
        """The ranks that have yet to state the oldest open call."""
        return [peer for peer, statements in self._received.items() if not statements] if self._open else []

    def compare(self) -> None:
        while self._open and all(self._received.values()):
            entry, statements = self._open.popleft(), [each.popleft() for each in self._received.values()]
            statements.insert(self._rank, entry.statement)
            try:
                _judge(statements, entry.verify)
            except BAD_INPUT as error:
                if any(statement.goes_ahead for statement in statements):
                    raise GroupError(f"{error}. That was call {entry.number}, which had been queued") from None
                entry.error = error
            entry.statements = statements
            self.compared += 1


def _judge(statements: Sequence[Statement], verify: Verify) -> None:
    (op, facts, *_), owns = statements[0], [statement.own for statement in statements]
    ops = [statement.op for statement in statements]
    for rank, own in enumerate(owns):
        if isinstance(own, Refusal):
            kind = own.kind if len(set(ops)) == 1 else GroupError
            raise kind(f"rank {rank} gave {ops[rank]} a bad argument: {own.message}")
    require_one_operation(ops)
    if any(statement.facts != facts for statement in statements):
        for name in dict.fromkeys(name for statement in statements for name in statement.facts):
            require_same(op, name, {rank: x.facts[name] for rank, x in enumerate(statements) if name in x.facts})
    for rank, statement in enumerate(statements):
        if statement.assumed not in (None, owns):
            raise ValueError(
                f"rank {rank} replays a graph of ck.capture in which {op} has the shapes that the ranks had at its "
                "recording, and another rank's have changed since; pad them, so that they change on all ranks or none"
            )
    if verify:
        verify(owns)


def require_one_operation(ops: Sequence[str]) -> None:
    if difference := _difference(dict(enumerate(ops))):
        raise GroupError(f"the ranks disagree on the operation: {difference}")


def require_same(op: str, name: str, by_rank: Mapping[int, Any]) -> None:
    if difference := _difference(by_rank):
        raise ValueError(f"the ranks of {op} disagree on the {name}: {difference}")


def _difference(by_rank: Mapping[int, Any]) -> str | None:
    (first, expected), *others = by_rank.items()
    for rank, value in others:
        if value != expected:
            return f"rank {first} has {expected}, and rank {rank} has {value}"
    return None
