"""Writes prompts into the KV cache. They are laid end to end with no padding, and fed in chunks."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from cukern._dispatch import Array, checks, placement
from cukern._generate import kv_cache
from cukern._generate.protocols import Call, Pair
from cukern._ops.attention.api import attention_varlen
from cukern._ops.attention.decode.append import append_kv

_CHUNK_TOKENS = 4096  # bounds the memory for activations


def prefill(call: Call, cache: Array, prompts: Sequence[Array], page_table: Array) -> None:
    """Feeds all but the last token of each prompt, which decoding starts from. The arguments are on the host."""
    counts = np.array([len(prompt) - 1 for prompt in prompts])
    if not counts.any():
        return
    ids, rows = np.concatenate([prompt[:-1] for prompt in prompts]), np.repeat(np.arange(len(prompts)), counts)
    positions = np.arange(len(ids)) - (np.cumsum(counts) - counts)[rows]
    tokens, layers = np.stack([ids, positions, counts[rows] + 1, rows]), kv_cache.by_layer(cache)
    with checks.checks(False):
        for first in range(0, len(ids), _CHUNK_TOKENS):
            _feed(call, layers, page_table, *tokens[:, first : first + _CHUNK_TOKENS])


def _feed(
    call: Call, layers: list[Pair], page_table: Array, ids: Array, positions: Array, lengths: Array, rows: Array
) -> None:
    """One chunk. Each token comes with its prompt's length, and its prompt's row of the page table."""
    entries, offsets = np.divmod(positions, layers[0][0].shape[1])
    lasts = np.flatnonzero(np.diff(rows, append=-1))  # of each prompt in this chunk
    ids, positions, lengths, pages, offsets, q_offsets, kv_offsets, page_table = _moved_together(
        call.model._device,
        ids[None],
        positions,
        lengths,
        page_table[rows, entries][:, None],
        offsets[:, None],
        np.r_[0, lasts + 1],
        np.r_[0, np.cumsum(positions[lasts] + 1)],
        page_table[rows[lasts], : entries.max() + 1],
    )

    def attend(layer: int, q: Array, k: Array, v: Array, **options: Any) -> Array:
        # append_kv takes no packed sequences, so each token is given as a sequence with one page.
        append_kv(*layers[layer], k.swapaxes(0, 1), v.swapaxes(0, 1), offsets, page_table=pages)
        options |= {"causal": True, "page_table": page_table}
        return attention_varlen(q[0], *layers[layer], q_offsets, kv_offsets, **options)[None]

    call.model._hidden_states(call.params, ids, positions, attend, lengths)


def _moved_together(device: int | None, *arrays: Array) -> list[Array]:
    """Host arrays of one dtype on `device`, in a single upload."""
    flat = placement.move(np.concatenate([x.ravel() for x in arrays]), device)
    ends = accumulate(x.size for x in arrays)
    return [flat[end - x.size : end].reshape(x.shape) for x, end in zip(arrays, ends, strict=True)]
