"""Writes prompts into the KV cache. They are laid end to end, and fed in chunks."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from cukern._cuda import power_of_two
from cukern._dispatch import Array, Shape, checks, placement
from cukern._generate import kv_cache
from cukern._generate.graphs import Graphs, padded_size
from cukern._generate.protocols import Call, Pair
from cukern._ops.attention.api import attention_varlen
from cukern._ops.attention.decode.append import append_kv

_CHUNK_TOKENS = 8192  # bounds the memory for activations
_GRAPH_TOKENS = 512  # up to here the host takes longer to launch a chunk's kernels than the GPU to run them
# A token is a column of five fields. These are the values of one that pads a chunk, whose offset append_kv skips.
_PADDING = {"id": 0, "position": 0, "prompt_length": 1, "page": 0, "offset": -1}


class Prefill:
    def __init__(self, cache: Array) -> None:
        self._device, self._page_size = placement.location(cache), kv_cache.page_size(cache)
        self._feed: Callable[..., None] = partial(_feed, layers=kv_cache.by_layer(cache))
        self._graphs = Graphs(self._feed, self._device)

    def __call__(self, call: Call, prompts: Sequence[Array], page_table: Array) -> None:
        """Feeds all but the last token of each prompt, which decoding starts from. The arrays are on the host."""
        counts = np.array([len(prompt) - 1 for prompt in prompts])
        ids, rows = np.concatenate([prompt[:-1] for prompt in prompts]), np.repeat(np.arange(len(prompts)), counts)
        positions = np.arange(len(ids)) - (np.cumsum(counts) - counts)[rows]
        entries, offsets = np.divmod(positions, self._page_size)
        tokens = np.stack([ids, positions, counts[rows] + 1, page_table[rows, entries], offsets])
        for first in range(0, len(ids), _CHUNK_TOKENS):
            chunk = slice(first, first + _CHUNK_TOKENS)
            lasts = np.flatnonzero(np.diff(rows[chunk], append=-1))  # of each prompt in this chunk
            # Where each prompt's queries end, and its keys, which include those of earlier chunks.
            ends = np.stack([np.r_[0, lasts + 1], np.r_[0, np.cumsum(positions[first + lasts] + 1)]])
            self._run(call, tokens[:, chunk], ends, page_table[rows[first + lasts], : entries[chunk].max() + 1])

    def _run(self, call: Call, tokens: Array, ends: Array, page_table: Array) -> None:
        """Feeds one chunk. On a GPU a short one is padded, and replayed as a graph."""
        count, feed = tokens.shape[1], self._feed
        if self._device is not None and count <= _GRAPH_TOKENS:
            more_rows, more_entries = (power_of_two(size) - size for size in page_table.shape)
            tokens = np.hstack([tokens, np.tile(list(_PADDING.values()), (padded_size(count) - count, 1)).T])
            ends = np.pad(ends, [(0, 0), (0, more_rows)], mode="edge")  # which adds empty sequences
            page_table, feed = np.pad(page_table, [(0, more_rows), (0, more_entries)]), self._graphs
        arrays = tokens, ends, page_table
        flat = placement.move(np.concatenate([x.ravel() for x in arrays]), self._device)  # in one upload
        with checks.checks(False):
            feed(call, flat, *(x.shape for x in arrays))


def _feed(call: Call, flat: Array, *shapes: Shape, layers: list[Pair]) -> None:
    """`flat` holds a chunk's three arrays end to end."""
    parts = zip(accumulate(map(math.prod, shapes)), shapes, strict=True)
    tokens, ends, page_table = (flat[end - math.prod(shape) : end].reshape(shape) for end, shape in parts)
    (ids, positions, prompt_lengths, pages, offsets), (q_offsets, kv_offsets) = tokens, ends

    def attend(layer: int, q: Array, k: Array, v: Array, **options: Any) -> Array:
        # append_kv takes no packed sequences, so each token is given as a sequence with one page.
        append_kv(*layers[layer], k.swapaxes(0, 1), v.swapaxes(0, 1), offsets[:, None], page_table=pages[:, None])
        options |= {"causal": True, "page_table": page_table}
        out: Array = attention_varlen(q[0], *layers[layer], q_offsets, kv_offsets, **options)
        return out[None]

    call.model._hidden_states(call.params, ids[None], positions, attend, prompt_lengths)
