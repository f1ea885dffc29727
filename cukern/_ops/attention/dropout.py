"""Which weights dropout keeps, in NumPy. blocks/attention_dropout.cuh describes the generator, and is its twin."""

import numpy as np

from cukern._dispatch import Array
from cukern._expr.functions import split_mix

_QUERY_STEP, _KEY_STEP, _FIRST_FACTOR, _SECOND_FACTOR = 0x9E3779B1, 0x85EBCA77, 0xD256D193, 0xCD9E8D57


def kept(seed: int, dropped: int, b: int, h: Array, i: Array, j: Array) -> Array:
    """Whether dropout keeps each element of P. The index arrays broadcast together."""
    state = split_mix(seed, (b << 32) + h.astype(np.uint64))
    (query_pair, query_half), (key_pair, key_half) = map(_pair_and_half, (i, j))
    x = query_pair * np.uint32(_QUERY_STEP) + state.astype(np.uint32)
    y = key_pair * np.uint32(_KEY_STEP) + (state >> 32).astype(np.uint32)
    word = _folded_product(_folded_product(x + y, _FIRST_FACTOR) ^ x, _SECOND_FACTOR)
    return (word >> (16 * query_half + 8 * key_half) & 255) >= dropped


def _pair_and_half(index: Array) -> tuple[Array, Array]:
    index = index.astype(np.uint32)
    return index // 16 * 8 + index % 8, index // 8 % 2


def _folded_product(x: Array, factor: int) -> Array:
    product = x.astype(np.uint64) * np.uint64(factor)
    return (product ^ product >> 32).astype(np.uint32)
