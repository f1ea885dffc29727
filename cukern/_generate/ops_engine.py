"""The engine that decodes with the operators. On a GPU, a step for the whole batch is one CUDA graph."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from cukern._base import INT64
from cukern._cuda import ceil_div, graph_addresses, power_of_two, runtime
from cukern._dispatch import Array, checks, placement
from cukern._generate import kv_cache
from cukern._generate.protocols import Batch, Call
from cukern._ops import memory, shapes
from cukern._ops.attention.decode.api import attention_decode
from cukern._ops.attention.decode.append import append_kv
from cukern._ops.elementwise.api import add
from cukern._ops.sampling import draw_tokens
from cukern._transforms.capture.api import capture

_PAGE_SIZE = 64
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256)  # a batch on a GPU is padded to one of these
_LEAST_ENTRIES = 8  # and its page table to a power of two, from this on
# Looking for the end of text waits for the GPU, but looking less often wastes the steps that run after it.
_STEPS_PER_READ_BACK, _STEPS_WITH_NO_END = 8, 64
_FIELDS = 6  # the rows of a step's state, ahead of its page table


class OpsEngine:
    max_sequences = _BATCH_SIZES[-1]

    def __init__(self, call: Call, lengths: Sequence[int]) -> None:
        model, self._device = call.model, call.model._device
        # The rows that pad a batch have one more page, and one more row of `seen`, to themselves.
        seen = placement.empty((self.max_sequences + 1, model.config.vocab), np.dtype(np.uint8), self._device)
        memory.fill(seen[-1], 0)
        pool = kv_cache.allocate(model, _PAGE_SIZE, ceil_div(max(lengths), _PAGE_SIZE) + 1, self._pages(lengths) + 1)
        self.cache, self.seen = pool[:, :, :-1], seen[:-1]
        self._step = _Step(pool, seen, placement.move(call.limits.packed(), self._device))
        can_record = self._device is not None and graph_addresses.can_be_found()
        self._run = capture(self._step.run) if can_record else self._step.run

    def _pages(self, lengths: Sequence[int]) -> int:
        """Enough for any of the sequences to run together."""
        return sum(ceil_div(length, _PAGE_SIZE) for length in sorted(lengths)[-self.max_sequences :])

    def suits(self, call: Call, lengths: Sequence[int]) -> bool:
        return self._pages(lengths) <= kv_cache.page_count(self.cache)

    def decode(self, call: Call, batch: Batch, steps: int) -> Array:
        device, step, (sequences, entries) = self._device, self._step, batch.page_table.shape
        size = sequences
        if device is not None:
            size = next(each for each in _BATCH_SIZES if each >= sequences)
            entries = power_of_two(max(entries, _LEAST_ENTRIES), 2**31)
        steps = min(steps, _STEPS_WITH_NO_END if not call.end_ids else 1 if device is None else _STEPS_PER_READ_BACK)
        memory.copyto(step.state(size, entries), placement.move(self._padded(batch, size, entries), device))
        memory.copyto(step.limits, placement.move(call.limits.packed(), device))
        # A function without arrays among its arguments is recorded on the current GPU. A drawn id is always valid.
        with nullcontext() if device is None else runtime.on_device(device), checks.checks(False):
            try:
                step.call = call
                ids = [self._run(size, entries, call.limits.repetition_penalty != 1) for _ in range(steps)]
            finally:
                del step.call
        return placement.asnumpy(ids[0] if steps == 1 else shapes.concatenate(ids)).reshape(steps, size).T[:sequences]

    def _padded(self, batch: Batch, size: int, entries: int) -> Array:
        """A step's state. The rows of padding stay at position 0 of their own page."""
        sequences, width = batch.page_table.shape
        fields = np.repeat([[0], [0], [1], [0], [0], [self.max_sequences]], size, axis=1)
        advances = np.ones(sequences, INT64)
        fields[:, :sequences] = batch.tokens, batch.positions, batch.positions + 1, advances, batch.seeds, batch.slots
        page_table = np.full((size, entries), kv_cache.page_count(self.cache), INT64)
        page_table[:sequences, :width] = batch.page_table
        return np.concatenate([fields.ravel(), page_table.ravel()])


class _Step:
    """What the graphs read and write. It is apart from the engine, which would otherwise be in a cycle with them."""

    call: Call  # only while the engine decodes

    def __init__(self, pool: Array, seen: Array, limits: Array) -> None:
        self._layers, self._seen, self.limits = kv_cache.by_layer(pool), seen, limits
        self._states: dict[tuple[int, int], Array] = {}

    def state(self, size: int, entries: int) -> Array:
        if (size, entries) not in self._states:
            device = placement.location(self._seen)
            self._states[size, entries] = placement.empty((size * (_FIELDS + entries),), INT64, device)
        return self._states[size, entries]

    def run(self, size: int, entries: int, has_penalty: bool) -> Array:
        """Feeds each row's token, draws the next, and leaves the state ready for that."""
        model, params, state = self.call.model, self.call.params, self._states[size, entries]
        fields, page_table = state[: _FIELDS * size].reshape(-1, size), state[_FIELDS * size :].reshape(size, -1)
        tokens, positions, lengths, advances, seeds, slots = fields

        def attend(layer: int, q: Array, k: Array, v: Array, **options: Any) -> Array:
            append_kv(*self._layers[layer], k, v, positions[:, None], page_table=page_table)
            return attention_decode(q, *self._layers[layer], lengths, page_table=page_table, **options)

        x = model._hidden_states(params, tokens[:, None], positions[:, None], attend)
        penalised = (self._seen, slots) if has_penalty else ()
        drawn = draw_tokens(model._logits(params, x[:, 0]), self.limits, seeds, positions, *penalised)
        memory.copyto(tokens, drawn)
        add(fields[1:3], advances, out=fields[1:3])  # the positions and the lengths
        return drawn
