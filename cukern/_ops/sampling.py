"""ck.sample, and the draw that ends each step of generation. Both launch kernels/generate/sampling.cu.

By the Gumbel-max trick, a draw is the token with the best score among those that the limits keep.
"""

from typing import Any, NamedTuple

import numpy as np

from cukern._base import FLOAT32, FLOAT64, INT64, UINT64, untraced
from cukern._cuda import Grid, Kernel, ceil_div, runtime
from cukern._cuda.layout import power_of_two, power_of_two_within
from cukern._dispatch import Array, Primitive, checks, placement, planned_with_late_numbers
from cukern._expr.functions import split_mix
from cukern._ops import memory, views
from cukern._ops.elementwise import api as elementwise
from cukern._ops.random import checked_seed
from cukern._ops.reduce import api as reductions

_RUN = 8  # RowShare::RUN, the tokens that a thread takes at a time
_FEWEST_THREADS, _MOST_THREADS, _CTAS_PER_SM = 64, 512, 2
_SHARED_BYTES = 7 * 1024 + 128  # the kernel's struct Shared
_MOST_TOKENS, _HOST_LOGITS_AT_ONCE = 2**31, 2**18
_FLOAT32 = np.finfo(np.float32)
KERNEL = Kernel(
    "sample",
    "kernels/generate/sampling.cu",
    dynamic_shared_bytes=_SHARED_BYTES,
    element=("bfloat16", "float16", "float32"),
    vectors=(True, False),
)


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


class _Draw(NamedTuple):
    """The arguments besides the logits, as `draw_tokens` has them or else as `sample` does."""

    limits: Array | Limits
    seeds: Array | int  # one for each row, or one for all
    positions: Array | None = None  # None stands for the rows' indices
    seen: Array | None = None
    slots: Array = None
    centred: bool = False  # whether a row's largest logit is subtracted before the noise is added


def sample(
    logits: Any,
    seed: Any,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
) -> Array:
    """Draws a token from softmax(logits / temperature) along the last axis. The result is int64, without that axis.

    The limits apply in the order below, each to what the one before has kept. Tokens that tie at a cut are all kept.

    Args:
        seed: an int or a 0-d integer array. Each row gets noise of its own from it.
        temperature: 0 takes the likeliest token.
        top_k: keeps this many of the likeliest tokens.
        top_p: keeps the fewest likeliest tokens whose probabilities add up to at least this.
        min_p: keeps the tokens that are at least this many times as likely as the likeliest.

    >>> logits = np.log([[0.1, 0.5, 0.1, 0.3]] * 100)
    >>> np.unique(ck.sample(logits, 0, top_p=0.7))
    array([1, 3])
    """
    limits = checked_limits(temperature, top_k, top_p, min_p)
    device, (logits, seed) = placement.place(logits=logits, seed=seed)
    logits = checks.floats("logits", untraced(logits), FLOAT64, device)
    if not logits.ndim or not 1 <= logits.shape[-1] <= _MOST_TOKENS:
        raise ValueError(f"logits has shape {logits.shape}; it must have a last axis of 1 to 2^31 tokens")
    return _sample(logits, checked_seed(seed), limits)


@planned_with_late_numbers
def _sample(logits: Array, seed: Any, limits: Limits) -> Array:
    rows = views.as_rows(logits)
    if rows.dtype == FLOAT64:  # Draws are made in float32, which holds the gaps between logits better than the logits.
        largest = reductions.max(rows, -1, keepdims=True)
        rows = elementwise.where(elementwise.isnan(largest), rows, elementwise.subtract(rows, largest))
    tokens = _draw(placement.location(rows), rows, _Draw(limits, seed, centred=True))
    return views.in_shape(tokens, logits.shape[:-1])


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
        0 if top_k is None else min(int(top_k), _MOST_TOKENS),
        1.0 if top_p is None else checks.number_in("top_p", top_p, 0, 1),
        0.0 if min_p is None else checks.number_in("min_p", min_p, 0, 1),
        penalty,
    )


def draw_tokens(
    logits: Array, limits: Array, seeds: Array, positions: Array, seen: Array | None = None, slots: Array | None = None
) -> Array:
    """The next token of each sequence, as (B,) int64: the argmax of `scores` among the tokens that the limits keep.

    Args:
        logits: (B, V). At temperature 0 and with no `seen`, float64 ones are compared without rounding.
        limits: `Limits.packed()`, beside the logits, so that a recorded graph serves any limits.
        seeds, positions: (B,) integers. A position is that of the token that was fed.
        seen: (slots, V) bool or uint8, the tokens that the repetition penalty applies to. The drawn ones are marked.
        slots: (B,) integers, each row's own line of `seen`. A row whose slot is out of range, such as -1, has none.
    """
    rows, width = logits.shape
    if limits.shape != (len(Limits._fields),) or limits.strides != (8,) or limits.dtype != FLOAT64:
        raise ValueError(f"limits has shape {limits.shape} and dtype {limits.dtype}; it must be Limits.packed()")
    for name, x in ("seeds", seeds), ("positions", positions), ("slots", slots):
        checks.has_shape(name, x, (rows,), "one for each row")
    if seen is not None and (
        slots is None or seen.shape[1:] != (width,) or seen.itemsize != 1 or not seen.flags.c_contiguous
    ):
        raise ValueError(f"seen must come with slots, and be a contiguous table with lines of {width} bytes")
    tokens = _draw(placement.location(logits), logits, _Draw(limits, seeds, positions, seen, slots))
    if logits.dtype == FLOAT64 and seen is None:  # Scores are float32, in which the two largest logits may tie.
        return elementwise.where(elementwise.equal(limits[0], 0), reductions.argmax(logits, -1), tokens)
    return tokens


def scores(logits: Array, temperature: float, seed: Any, position: Any, first_token: int = 0) -> Array:
    """float32 scores for the host's logits of the tokens from `first_token` on, as in blocks/sampling.cuh.

    The argmax of a whole row's scores is a draw from softmax(logits / temperature). `seed` and `position` are ints,
    or have an item for each row.
    """
    with np.errstate(all="ignore"):
        logits, heat = logits.astype(np.float32), np.float32(temperature)
        if heat == 0:
            return logits
        seed, position = (np.asarray(x).astype(UINT64)[..., None] for x in (seed, position))
        tokens = np.arange(first_token, first_token + logits.shape[-1], dtype=UINT64)
        noise = gumbel_noise(split_mix(split_mix(seed, np.zeros(1, UINT64)), position << 32 | tokens))
        return logits + heat * noise if heat < 1 else logits / heat + noise


def gumbel_noise(bits: Array) -> Array:
    uniform = np.minimum((bits | 1).astype(np.float32) * 2.0**-64, 1 - 2.0**-24)
    return -np.log(-np.log1p(-uniform))


def kept(logits: Array, limits: Limits) -> Array:
    """Which tokens the limits keep, in rows whose largest logit is finite. The temperature must not be 0."""
    logits = logits.astype(FLOAT64)
    largest = logits.max(-1, keepdims=True)
    cut = largest + limits.temperature * np.log(limits.min_p) if limits.min_p else -np.inf
    if limits.top_k or limits.top_p < 1:
        ranked = np.sort(logits)[..., ::-1]
        top_k_cut = ranked[..., : int(limits.top_k) or None][..., -1:]
        cut = np.maximum(cut, top_k_cut)
        if limits.top_p < 1:
            mass = np.cumsum(np.exp((ranked - largest) / limits.temperature) * (ranked >= top_k_cut), -1)
            last = (mass < limits.top_p * mass[..., -1:]).sum(-1, keepdims=True)
            cut = np.maximum(cut, np.take_along_axis(ranked, last, -1))
    return logits >= cut


def _numpy(logits: Array, draw: _Draw) -> Array:
    (rows, width), limits = logits.shape, Limits._make(map(float, draw.limits))
    seeds = np.broadcast_to(draw.seeds, rows)
    positions = np.arange(rows) if draw.positions is None else draw.positions
    seen, slots = (np.zeros((0, width), bool), np.zeros(rows, INT64)) if draw.seen is None else (draw.seen, draw.slots)
    tokens, penalty = np.empty(rows, INT64), np.float32(limits.repetition_penalty)
    step = ceil_div(_HOST_LOGITS_AT_ONCE, width)
    for part in (slice(first, first + step) for first in range(0, rows, step)):
        x = logits[part].astype(FLOAT32)
        has_line = (slots[part] >= 0) & (slots[part] < len(seen))
        lines, own = slots[part][has_line], x[has_line]
        x[has_line] = np.where(seen[lines], np.where(own < 0, own * penalty, own / penalty), own)
        if np.float32(limits.temperature):
            largest = x.max(-1, keepdims=True)
            noisy = scores(x - largest if draw.centred else x, limits.temperature, seeds[part], positions[part])
            x = np.where(np.isfinite(largest), np.where(kept(x, limits), noisy, -np.inf), x)
        tokens[part] = x.argmax(-1)
        seen[lines, tokens[part][has_line]] = 1
    return tokens


def _cuda(logits: Array, draw: _Draw) -> Array:
    (rows, width), (limits, seeds, positions, seen, slots, centred) = logits.shape, draw
    tokens = runtime.empty((rows,), INT64)
    if not rows:
        return tokens
    if logits.dtype == FLOAT64:
        logits = memory.in_dtype(logits, FLOAT32)
    vectors = width % _RUN == 0 and memory.has_whole_chunks(logits)
    vectors = vectors and (seen is None or memory.has_whole_chunks(seen, _RUN))
    variant = KERNEL.variants[0]._make((logits.dtype.name, vectors))
    grid = _grid(variant, rows, width)
    KERNEL.launch(
        grid,
        variant,
        tokens=tokens,
        logits=logits,
        row_stride=logits.strides[0],
        stride=logits.strides[1],
        width=width,
        cluster=grid.cluster,
        stored_limits=None if isinstance(limits, Limits) else limits,
        limits=limits._asdict() if isinstance(limits, Limits) else None,
        seeds=seeds if placement.is_array(seeds) else None,
        seed=None if placement.is_array(seeds) else seeds,
        positions=positions,
        seen=seen,
        seen_stride=None if seen is None else seen.strides[0],
        slot_count=None if seen is None else len(seen),
        slots=slots,
        centred=centred,
    )
    return tokens


def _grid(variant: Any, rows: int, width: int) -> Grid:
    """Few rows are each spread over a cluster. A CTA's size follows from the width alone, as a row's token must."""
    gpu, runs = runtime.current_gpu(), ceil_div(width, _RUN)
    threads = power_of_two(max(runs, _FEWEST_THREADS), _MOST_THREADS)
    cluster = 1
    if runs > threads:
        largest = KERNEL.largest_cluster(variant, gpu, threads=threads, shared_bytes=_SHARED_BYTES)
        most = min(largest, runs // threads, _CTAS_PER_SM * gpu.multiprocessors // rows)
        cluster = power_of_two_within(most)
    return Grid(rows * cluster, threads, cluster, pdl=True)


# The numbers are late, so that one plan serves every limit and seed.
_draw = Primitive("sample", _numpy, _cuda, late=(float, int))
