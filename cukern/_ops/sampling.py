"""Sampling by the Gumbel-max trick: scores whose argmax is the sampled token. NumPy mirrors blocks/sampling.cuh."""

from typing import Any, NamedTuple

import numpy as np

from cukern._base import FLOAT32, FLOAT64, INT64, UINT64
from cukern._cuda import Grid, Kernel, runtime
from cukern._dispatch import Array, Primitive, checks, placement
from cukern._expr.functions import split_mix

KERNEL = Kernel("sampling_scores", "kernels/generate/sampling.cu")
_THREADS = 256


def scores(logits: Array, temperature: float, seed: int, position: int, first_token: int = 0) -> Array:
    """float32 scores for the 1-D logits of the tokens from `first_token` on, after feeding the one at `position`.

    The argmax of the scores of the whole vocabulary is a draw from softmax(logits / temperature).
    """
    return _scores(placement.location(logits), logits, temperature, seed, position, first_token)


def gumbel_noise(bits: Array) -> Array:
    uniform = np.minimum((bits | 1).astype(np.float32) * 2.0**-64, 1 - 2.0**-24)
    return -np.log(-np.log1p(-uniform))


def _numpy(logits: Array, temperature: float, seed: int, position: int, first_token: int) -> Array:
    logits, heat = logits.astype(np.float32), np.float32(temperature)
    if heat == 0:
        return logits
    tokens = np.arange(first_token, first_token + len(logits), dtype=np.uint64)
    noise = gumbel_noise(split_mix(split_mix(int(seed), np.zeros(1, np.uint64)), int(position) << 32 | tokens))
    return logits + heat * noise if heat < 1 else logits / heat + noise


def _cuda(logits: Array, temperature: float, seed: int, position: int, first_token: int) -> Array:
    result = runtime.empty(logits.shape, FLOAT32)
    KERNEL.launch(
        Grid.covering(len(logits), _THREADS),
        scores=result,
        logits=logits,
        stride=logits.strides[0],
        count=len(logits),
        seed=seed,
        position=position,
        first_token=first_token,
        temperature=temperature,
        dtype=logits.dtype,
    )
    return result


# The numbers are late, so that one plan serves every temperature, seed and position.
_scores = Primitive("sampling_scores", _numpy, _cuda, late=(float, int))


_FLOAT32 = np.finfo(np.float32)


class Limits(NamedTuple):
    """What shapes the distribution of a draw. Each default does nothing."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    def packed(self) -> Array:
        """As the kernel's struct Limits: five float64 on the host."""
        return np.array(self, FLOAT64)


def checked_limits(
    temperature: Any = 1.0, top_k: Any = None, top_p: Any = None, min_p: Any = None, repetition_penalty: Any = None
) -> Limits:
    """A user's arguments, of which None sets no limit."""
    if top_k is not None and checks.integer("top_k", top_k) < 1:
        raise ValueError(f"top_k must be at least 1, or None to keep every token, got {top_k}")
    penalty = 1.0 if repetition_penalty is None else checks.finite_number("repetition_penalty", repetition_penalty)
    if not float(_FLOAT32.tiny) <= penalty <= float(_FLOAT32.max):
        raise ValueError(f"repetition_penalty must be positive and fit float32, got {repetition_penalty}")
    return Limits(
        checks.number_in("temperature", temperature, 0, float(_FLOAT32.max)),
        0 if top_k is None else min(int(top_k), 2**31),
        1.0 if top_p is None else checks.number_in("top_p", top_p, 0, 1),
        0.0 if min_p is None else checks.number_in("min_p", min_p, 0, 1),
        penalty,
    )


def draw_tokens(
    logits: Array, limits: Array, seeds: Array, positions: Array, seen: Array | None = None, slots: Array | None = None
) -> Array:
    """The next token of each sequence, as (B,) int64: the argmax of `scores` among the tokens that the limits keep.

    Args:
        logits: (B, V).
        limits: `Limits.packed()`, beside the logits, so that a recorded graph serves any limits.
        seeds, positions: (B,) integers. A position is that of the token that was fed.
        seen: (slots, V) bool or uint8, the tokens that the repetition penalty applies to. The drawn ones are marked.
        slots: (B,) integers, each row's line of `seen`. A row whose slot is out of range, such as -1, has no line.
    """
    if placement.location(logits) is not None:  # until the kernel is there
        host = [None if x is None else placement.asnumpy(x) for x in (logits, limits, seeds, positions, seen, slots)]
        tokens = draw_tokens(*host)
        if seen is not None:
            seen[...] = placement.move(host[4], placement.location(logits))
        return placement.move(tokens, placement.location(logits))
    chosen, tokens = Limits(*limits.tolist()), np.empty(len(logits), INT64)
    with np.errstate(all="ignore"):
        for i, (row, seed) in enumerate(zip(logits.astype(FLOAT32), seeds.astype(UINT64), strict=True)):
            line = seen[slots[i]] if seen is not None and 0 <= slots[i] < len(seen) else np.zeros(len(row), bool)
            penalty = np.float32(chosen.repetition_penalty)
            row = np.where(line, np.where(row < 0, row * penalty, row / penalty), row)
            if np.float32(chosen.temperature) and np.isfinite(row.max()):
                row = np.where(kept(row, chosen), _numpy(row, chosen.temperature, seed, positions[i], 0), -np.inf)
            tokens[i] = row.argmax()
            line[tokens[i]] = 1
    return tokens


def kept(logits: Array, limits: Limits) -> Array:
    """Which of a row's tokens the limits keep. Its largest logit is finite, and the temperature is not 0."""
    gaps = (logits.astype(FLOAT64) - logits.max()) / limits.temperature
    is_kept = gaps >= np.log(limits.min_p) if limits.min_p else np.ones(len(gaps), bool)
    if limits.top_k or limits.top_p < 1:
        order = np.argsort(-logits)[: int(limits.top_k) or None]
        order = np.flatnonzero(logits >= logits[order[-1]])
        order = order[np.argsort(-logits[order])]
        mass = np.cumsum(np.exp(gaps[order]))
        last = np.searchsorted(mass, limits.top_p * mass[-1]) if limits.top_p < 1 else -1
        is_kept &= logits >= logits[order[last]]
    return is_kept
