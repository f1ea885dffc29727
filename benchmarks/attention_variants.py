"""Score and mask functions that cukern and FlexAttention can both trace."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Function = Callable[..., Any]

DOCUMENTS, PREFIX, GRID_WIDTH, REACH, CAP = 16, 1500, 128, 6, 30.0
T5_BUCKETS, T5_FARTHEST = 32, 128


class Library(NamedTuple):
    asarray: Function  # from NumPy
    tanh: Function


class Variant(NamedTuple):
    score_mod: Function | None = None
    mask: Function | None = None


def documents(library: Library, tokens: int, heads: int) -> Variant:
    """Causal within documents that end at random."""
    starts = np.sort(np.random.default_rng(0).choice(np.arange(1, tokens), DOCUMENTS - 1, replace=False))
    document = library.asarray(np.searchsorted(starts, np.arange(tokens), side="right").astype(np.int32))
    return Variant(mask=lambda b, h, i, j: (document[i] == document[j]) & (j <= i))


def prefix(library: Library, tokens: int, heads: int) -> Variant:
    return Variant(mask=lambda b, h, i, j: (j < PREFIX) | (j <= i))


def neighbourhood(library: Library, tokens: int, heads: int) -> Variant:
    def mask(b: Any, h: Any, i: Any, j: Any) -> Any:
        return (abs(i // GRID_WIDTH - j // GRID_WIDTH) <= REACH) & (abs(i % GRID_WIDTH - j % GRID_WIDTH) <= REACH)

    return Variant(mask=mask)


def alibi(library: Library, tokens: int, heads: int) -> Variant:
    slopes = library.asarray(np.exp2(-8 * np.arange(1, heads + 1) / heads).astype(np.float32))
    return Variant(score_mod=lambda score, b, h, i, j: score - slopes[h] * abs(i - j))


def tanh_cap(library: Library, tokens: int, heads: int) -> Variant:
    """Causal."""
    tanh = library.tanh
    return Variant(lambda score, b, h, i, j: CAP * tanh(score / CAP), lambda b, h, i, j: j <= i)


def t5_buckets(tokens: int) -> Any:
    """The bucket of each j - i, from 1 - tokens up to tokens - 1.

    Each direction has half of the buckets. Half of those hold one distance each, and the rest widen geometrically.
    """
    offset, half, exact = np.arange(1 - tokens, tokens), T5_BUCKETS // 2, T5_BUCKETS // 4
    edges = np.concatenate([np.arange(1, exact), np.geomspace(exact, T5_FARTHEST, exact, endpoint=False).round(6)])
    return (half * (offset > 0) + np.searchsorted(edges, abs(offset), side="right")).astype(np.int32)
