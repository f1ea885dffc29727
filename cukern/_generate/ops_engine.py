"""The engine that decodes with the operators. On a GPU, a step for the whole batch is one CUDA graph."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from cukern._base import INT64, UINT8
from cukern._cuda import ceil_div, power_of_two, runtime
from cukern._dispatch import Array, placement
from cukern._generate import kv_cache
from cukern._generate.graphs import Graphs, padded_size
from cukern._generate.protocols import Batch, Call, Pair
from cukern._ops import memory, shapes
from cukern._ops.attention.decode.api import attention_decode
from cukern._ops.attention.decode.append import append_kv
from cukern._ops.elementwise.api import add
from cukern._ops.sampling import draw_tokens

_PAGE_SIZE = 64
_FEW_KEYS = 256  # splitting a sequence this short over several SMs costs more than it saves
_LEAST_ENTRIES = 8  # a page table on a GPU is padded to a power of two, from this on
# Looking for the end of text costs a copy, but looking less often wastes the steps that run after it.
_STEPS_PER_READ_BACK, _MOST_STEPS, _SPARE_STEPS = 4, 64, 16
_ENDED_SHARE = 1 / 8  # `decode` returns early once this share of the batch has reached its end of text
_FEW_ROWS = 64  # up to here a step takes about as long with any number, so a shrinking batch needs no new graph
# The rows of a step's state, ahead of its page table. Each has the value that it takes for the padding of a batch.
_FIELDS = {"token": 0, "position": 0, "length": 1, "advance": 0, "seed": 0, "slot": -1}

_States = dict[tuple[int, int], Array]  # by the shape of the page table; graphs hold their addresses


class OpsEngine:
    max_sequences = 256

    def __init__(self, call: Call, lengths: Sequence[int]) -> None:
        model, self._device = call.model, call.model._device
        # With checks off, a GPU's kernels skip what lies past a sequence's pages, whereas NumPy's would raise.
        self.spare_steps = 0 if self._device is None else _SPARE_STEPS
        seen = placement.empty((self.max_sequences, model.config.vocab), UINT8, self._device)
        least = ceil_div(max(lengths), _PAGE_SIZE)
        wanted = padded_size(max(self._pages(lengths), _LEAST_ENTRIES))  # so that it suits a chat that grows
        # The rows that pad a batch have one more page to themselves.
        self._pool = kv_cache.allocate(model, _PAGE_SIZE, least + 1, wanted + 1)
        self.cache, self.seen = self._pool[:, :, :-1], seen
        self._limits, self._states = placement.move(call.limits.packed(), self._device), _States()
        step = partial(_step, layers=kv_cache.by_layer(self._pool), seen=seen, limits=self._limits, states=self._states)
        self._step = Graphs(step, self._device)

    @property
    def nbytes(self) -> int:
        return int(self._pool.nbytes)

    def _pages(self, lengths: Sequence[int]) -> int:
        """Enough for any of the sequences to run together."""
        return sum(ceil_div(length, _PAGE_SIZE) for length in sorted(lengths)[-self.max_sequences :])

    def suits(self, lengths: Sequence[int]) -> bool:
        return self._pages(lengths) <= kv_cache.page_count(self.cache)

    def decode(self, call: Call, batch: Batch, steps: int) -> Array:
        device, (size, entries) = self._device, batch.page_table.shape
        if device is not None:
            size = padded_size(max(size, min(call.sequences, _FEW_ROWS)))
            entries = power_of_two(max(entries, _LEAST_ENTRIES))
        state = self._padded(batch, size, entries)
        if (size, entries) not in self._states:
            self._states[size, entries] = placement.empty(state.shape, INT64, device)
        memory.copyto(self._states[size, entries], placement.move(state, device))
        memory.copyto(self._limits, placement.move(call.limits.packed(), device))
        has_penalty = call.limits.repetition_penalty != 1
        splits = 1 if self._needs_no_splits(batch.positions + 1) else None
        steps, rows = min(steps, _MOST_STEPS), len(batch.tokens)
        interval = steps if not call.end_ids else 1 if device is None else _STEPS_PER_READ_BACK
        in_flight = 0 if device is None else 1  # a GPU runs the next steps while the host reads the ids of the last
        queued, ids = deque[Callable[[], Array]](), list[Array]()
        for first in range(0, steps, interval):
            drawn = [self._step(call, size, entries, has_penalty, splits) for _ in range(min(interval, steps - first))]
            queued.append(placement.asnumpy_later(shapes.concatenate(drawn).reshape(-1, size)))
            if len(queued) > in_flight:
                ids.append(queued.popleft()())
                if np.isin(np.vstack(ids)[:, :rows], call.end_ids).any(0).mean() >= _ENDED_SHARE:
                    break
        return np.vstack([*ids, *(read() for read in queued)]).T[:rows]

    def _needs_no_splits(self, lengths: Array) -> bool:
        """Whether no KV head has more keys than one SM's share. Attention then needs no kernel to combine splits."""
        if self._device is None:
            return False
        share = int(lengths.sum()) * self.cache.shape[3] // runtime.gpu(self._device).multiprocessors
        return int(lengths.max()) <= max(share, _FEW_KEYS)

    def _padded(self, batch: Batch, size: int, entries: int) -> Array:
        """A step's state. The rows of padding stay at position 0 of their own page."""
        sequences, width = batch.page_table.shape
        fields = np.tile(list(_FIELDS.values()), (size, 1)).T
        advances = np.ones(sequences, INT64)
        fields[:, :sequences] = batch.tokens, batch.positions, batch.positions + 1, advances, batch.seeds, batch.slots
        page_table = np.full((size, entries), kv_cache.page_count(self.cache), INT64)
        page_table[:sequences, :width] = batch.page_table
        return np.concatenate([fields.ravel(), page_table.ravel()])


def _step(
    call: Call,
    size: int,
    entries: int,
    has_penalty: bool,
    splits: int | None,
    *,
    layers: list[Pair],
    seen: Array,
    limits: Array,
    states: _States,
) -> Array:
    """Feeds each row's token, draws the next, and leaves the state ready for that."""
    state, table_start = states[size, entries], len(_FIELDS) * size
    fields, page_table = state[:table_start].reshape(-1, size), state[table_start:].reshape(size, -1)
    tokens, positions, lengths, advances, seeds, slots = fields

    def attend(layer: int, q: Array, k: Array, v: Array, **options: Any) -> Array:
        append_kv(*layers[layer], k, v, positions[:, None], page_table=page_table)
        return attention_decode(q, *layers[layer], lengths, page_table=page_table, splits=splits, **options)

    x = call.model._hidden_states(call.params, tokens[:, None], positions[:, None], attend)
    penalised = (seen, slots) if has_penalty else ()
    drawn = draw_tokens(call.model._logits(call.params, x[:, 0]), limits, seeds, positions, *penalised)
    memory.copyto(tokens, drawn)
    add(fields[1:3], advances, out=fields[1:3])  # the positions and the lengths
    return drawn
