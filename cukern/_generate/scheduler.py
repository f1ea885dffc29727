"""Continuous batching: running sequences decode together, and waiting ones enter, in order, as others finish."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from cukern._base import INT64
from cukern._cuda import ceil_div
from cukern._dispatch import Array, placement
from cukern._generate import kv_cache
from cukern._generate.prefill import Prefill
from cukern._generate.protocols import Batch, Call, Engine
from cukern._ops import memory

_prefills: WeakKeyDictionary[Engine, Prefill] = WeakKeyDictionary()  # whose graphs last as long as the engine


@dataclass(eq=False)
class Request:
    prompt: Array  # int64, on the host
    count: int  # the most ids to add
    seed: int
    new_ids: list[int] = field(default_factory=list)
    slot: int = -1
    pages: list[int] = field(default_factory=list)

    @property
    def length(self) -> int:
        """The most keys that it will have. The last id is never fed."""
        return len(self.prompt) + self.count - 1


class Scheduler:
    """Shares out an engine's pages and slots for one call.

    A request gets the pages for its whole length as it enters, so none is ever preempted.
    """

    def __init__(self, call: Call, engine: Engine, requests: Iterable[Request]) -> None:
        self._call, self._engine = call, engine
        if engine not in _prefills:
            _prefills[engine] = Prefill(engine.cache)
        self._prefill = _prefills[engine]
        self._waiting, self._running = deque(requests), list[Request]()
        self._free_pages = list(range(kv_cache.page_count(engine.cache)))
        self._free_slots = deque(range(engine.max_sequences))

    def run(self, most_steps: int) -> Iterator[None]:
        """Fills in the requests' `new_ids`, and yields after each round of at most `most_steps`."""
        while self._waiting or self._running:
            self._admit()
            # Rebuilding the batch takes as long as a step, so decoding runs a few steps past the first to finish.
            left = [each.count - len(each.new_ids) for each in self._running]
            self._decode(min(most_steps, max(left), min(left) + self._engine.spare_steps))
            yield

    def _admit(self) -> None:
        entering, page_size = [], kv_cache.page_size(self._engine.cache)
        while self._waiting and self._free_slots:
            if (needed := ceil_div(self._waiting[0].length, page_size)) > len(self._free_pages):
                break
            entering.append(request := self._waiting.popleft())
            request.slot, request.pages = self._free_slots.popleft(), self._free_pages[:needed]
            del self._free_pages[:needed]
            if self._call.limits.repetition_penalty != 1:
                self._mark_prompt(request)
        if entering:
            self._prefill(self._call, [each.prompt for each in entering], _page_table(entering))
            # Attention starts on the rows in order, and ends soonest if the longest come first.
            self._running = sorted(self._running + entering, key=lambda each: -len(each.prompt) - len(each.new_ids))

    def _mark_prompt(self, request: Request) -> None:
        seen = np.zeros(self._call.model.config.vocab, np.uint8)
        seen[request.prompt] = 1
        memory.copyto(self._engine.seen[request.slot], placement.move(seen, self._call.model._device))

    def _decode(self, steps: int) -> None:
        running, self._running = self._running, []
        ids = self._engine.decode(self._call, _batch(running), steps)
        is_end = np.isin(ids, self._call.end_ids)
        counts = np.where(is_end.any(1), is_end.argmax(1) + 1, ids.shape[1])  # up to and including the first end
        for request, row, count in zip(running, ids.tolist(), counts.tolist(), strict=True):
            request.new_ids += row[: min(count, request.count - len(request.new_ids))]
            if request.new_ids[-1] in self._call.end_ids or len(request.new_ids) == request.count:
                self._free_pages += request.pages
                self._free_slots.append(request.slot)
            else:
                self._running.append(request)


def _batch(requests: list[Request]) -> Batch:
    return Batch(
        tokens=np.array([each.new_ids[-1] if each.new_ids else each.prompt[-1] for each in requests], INT64),
        positions=np.array([len(each.prompt) + len(each.new_ids) - 1 for each in requests], INT64),
        seeds=np.array([each.seed for each in requests], np.uint64).view(INT64),
        slots=np.array([each.slot for each in requests], INT64),
        page_table=_page_table(requests),
    )


def _page_table(requests: list[Request]) -> Array:
    table = np.full((len(requests), max(len(each.pages) for each in requests)), -1, INT64)
    for row, request in zip(table, requests, strict=True):
        row[: len(request.pages)] = request.pages
    return table
