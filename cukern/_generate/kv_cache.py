"""The KV cache that all engines use, and the writing of a prompt into it."""

from functools import partial

import numpy as np

from cukern._dispatch import Array, checks, placement
from cukern._generate.protocols import LanguageModel
from cukern._ops.attention.api import attention
from cukern._ops.attention.decode.append import append_kv

_PREFILL_TOKENS = 2048  # prefill runs in chunks of this many tokens, which bounds the memory for activations

Pair = tuple[Array, Array]  # keys and values


def empty(model: LanguageModel, capacity: int) -> Array:
    """An uninitialised (layers, 2, kv_heads, capacity, head_size) array. Axis 1 holds keys, after RoPE, and values."""
    config = model.config
    return placement.empty((config.layers, 2, config.kv_heads, capacity, config.head_size), model.dtype, model._device)


def by_layer(cache: Array) -> list[Pair]:
    """Views of each layer's keys and values in attention's layout, (1, capacity, kv_heads, head_size)."""
    return [(layer[:1], layer[1:]) for layer in cache.swapaxes(2, 3)]


def prefill(model: LanguageModel, cache: Array, ids: Array) -> None:
    """Fills the start of the cache from 1-D ids, which are on the host and have been checked."""
    params, layers = model._checked_params(), by_layer(cache)

    def attend(first: int, positions: Array, layer: int, q: Array, k: Array, v: Array) -> Array:
        append_kv(*layers[layer], k, v, positions)
        return attention(q, *(each[:, : first + q.shape[1]] for each in layers[layer]), causal=True)

    with checks.checks(False):
        for first in range(0, len(ids), _PREFILL_TOKENS):
            chunk = placement.move(ids[None, first : first + _PREFILL_TOKENS], model._device)
            positions = placement.move(first + np.arange(chunk.size), model._device)
            model._hidden_states(params, chunk, positions, partial(attend, first, positions))
