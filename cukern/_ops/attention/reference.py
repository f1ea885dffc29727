"""Attention in NumPy: the specification, and the path for host arrays. It works in tiles of bounded size."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cukern._base import DType, compute_dtype
from cukern._dispatch import Array
from cukern._expr import to_numpy
from cukern._ops.attention import dropout, lowering, sequences
from cukern._ops.attention.int8 import reference as int8
from cukern._ops.attention.problem import Gradients, Outputs, Problem, coarse_lse

_BLOCK_M, _BLOCK_N = 256, 1024
_LEADING_BITS = -1 << 42  # a float64's sign, its exponent and 10 bits more


class _WorkTile(NamedTuple):
    """Some rows of one sequence. Row i sees the keys from begin[i] up to end[i], counted along the whole axis."""

    sequence: sequences.Sequence
    rows: slice
    begin: Array
    end: Array
    alignment: int  # tiles start at a multiple of this many of the sequence's keys

    @property
    def batch(self) -> int:
        return self.sequence.batch

    def indices(self, problem: Problem, keys: slice) -> dict[str, Array]:
        """b, h, i and j, which broadcast to (KV heads, heads for each, rows, keys)."""
        return {
            "b": self.sequence.index,
            "h": np.arange(problem.q.shape[2]).reshape(-1, problem.group, 1, 1),
            "i": np.arange(self.rows.start, self.rows.stop)[:, None] - self.sequence.rows.start,
            "j": np.arange(keys.start, keys.stop) - self.sequence.room.start,
        }

    def key_tiles(self) -> Iterator[slice]:
        first, stop = int(self.begin.min()), int(self.end.max())
        first -= (first - self.sequence.room.start) % self.alignment
        return (slice(start, min(start + _BLOCK_N, stop)) for start in range(first, stop, _BLOCK_N))

    def part(self, x: Array, keys: slice) -> Array:
        """The view of a mask or bias that broadcasts to (heads, rows, keys)."""
        key = (slice(self.batch, self.batch + 1), slice(None), self.rows, keys)
        axes = zip(key, x.shape, x.strides, strict=True)
        return x[tuple(each if size > 1 and stride else slice(1) for each, size, stride in axes)][0]


def forward(problem: Problem) -> tuple[Array, Array]:
    batches, q_len, heads, _ = problem.q.shape
    out = np.zeros((batches, q_len, heads, problem.v.shape[3]), problem.q.dtype)
    lse = np.full((batches, heads, q_len), -np.inf, compute_dtype(out.dtype))
    problem, lse_terms = _prepared(problem), None
    if problem.options.int8:
        problem, lse_terms = int8.widened(problem)
    for sequence in sequences.on_host(sequences.extents(problem)):
        batch, rows = sequence.batch, _slice(sequence.rows)
        if sequence.keys is None:
            out[batch, rows] = lse[batch, :, rows] = np.nan
        elif problem.sinks is not None:
            lse[batch, :, rows] = problem.sinks[:, None]
        for work in _work_tiles(problem, sequence):
            out[batch, work.rows], lse[batch, :, work.rows] = _attend(problem, work)
    return out, lse if lse_terms is None else lse + lse_terms


def backward(problem: Problem, outputs: Outputs, gradients: Gradients) -> None:
    dq, dk, dv, dbias = (None if x is None else np.zeros(x.shape, outputs.lse.dtype) for x in gradients[:4])
    sums = Gradients(dq, dk, dv, dbias, tuple(None if x is None else np.zeros(x.shape) for x in gradients.captured))
    problem = _prepared(problem)
    for sequence in sequences.on_host(sequences.extents(problem)):
        if sequence.keys is None:
            batch, room = sequence.batch, _slice(sequence.room)
            sums.dq[batch, _slice(sequence.rows)] = sums.dk[batch, room] = sums.dv[batch, room] = np.nan
            if dbias is not None:
                dbias[batch if len(dbias) > 1 else 0] = np.nan
        for work in _work_tiles(problem, sequence):
            _add_gradients(problem, outputs, work, sums)
    for gradient, total in zip((*gradients[:4], *gradients.captured), (*sums[:4], *sums.captured), strict=True):
        if gradient is not None:
            gradient[...] = total


def _prepared(problem: Problem) -> Problem:
    """Converts once what every tile reads."""
    score_mod, mask_mod = (x and x.widened() for x in (problem.score_mod, problem.mask_mod))
    sinks = None if problem.sinks is None else _saturated(problem.sinks, compute_dtype(problem.q.dtype))
    seed = None if problem.seed is None else int(problem.seed) % 2**64
    return problem._replace(score_mod=score_mod, mask_mod=mask_mod, sinks=sinks, seed=seed)


def _slice(tokens: range) -> slice:
    return slice(tokens.start, tokens.stop)


def _work_tiles(problem: Problem, sequence: sequences.Sequence) -> Iterator[_WorkTile]:
    rows, keys = sequence.rows, sequence.keys
    if not keys or not problem.q.shape[2]:
        return
    left, right = problem.options.window(open_side=len(rows) + len(keys))
    for start in rows[::_BLOCK_M]:
        stop = min(start + _BLOCK_M, rows.stop)
        position = np.arange(start, stop)[:, None] + keys.stop - rows.stop
        begin, end = np.maximum(position - left, keys.start), np.minimum(position + right + 1, keys.stop)
        yield _WorkTile(sequence, slice(start, stop), begin, end, int8.KEY_BLOCK if problem.options.int8 else 1)


def _visible_tiles(problem: Problem, work: _WorkTile) -> Iterator[tuple[slice, Array | None]]:
    """The tiles of keys that a mask function does not empty, each with that function's values."""
    for keys in work.key_tiles():
        if (mask := problem.mask_mod) is None:
            yield keys, None
        elif (shown := mask.evaluate(mask.program.outputs, **work.indices(problem, keys))[0]).any():
            yield keys, shown


def _kept(problem: Problem, work: _WorkTile, keys: slice) -> Array:
    return dropout.kept(problem.seed, problem.options.dropped, **work.indices(problem, keys))


def _grouped(x: Array, kv_heads: int) -> Array:
    """(tokens, heads, size) as (KV heads, heads for each, tokens, size), in the compute dtype."""
    tokens, heads, size = x.shape
    x = x.transpose(1, 0, 2).astype(compute_dtype(x.dtype), order="C")
    return x.reshape(kv_heads, heads // kv_heads, tokens, size)


def _by_head(x: Array) -> Array:
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])


def _saturated(bias: Array, real: DType) -> Array:
    """Converts a bias to `real`. Finite values stay finite, since only -inf may mask a key."""
    if bias.itemsize > real.itemsize:
        bias = np.where(np.isinf(bias), bias, bias.clip(np.finfo(real).min, np.finfo(real).max))
    return bias.astype(real, copy=False)


def _matmul(problem: Problem, a: Array, b: Array) -> Array:
    """a @ b in a wider dtype, since a BLAS rounds after every term."""
    if problem.q.dtype != a.dtype:  # with 16-bit inputs, that rounding does not show
        return a @ b
    if a.dtype == np.float32:
        return a.astype(np.float64) @ b.astype(np.float64)
    # Each factor is split into its leading bits and a remainder. Products of leading bits are short enough to add up
    # exactly in float64, and the other terms are too small for their rounding to matter.
    short_a, short_b = ((x.view(np.int64) & _LEADING_BITS).view(np.float64) for x in (a, b))
    total = np.add(short_a @ short_b, short_a @ (b - short_b) + (a - short_a) @ b, dtype=np.longdouble)
    is_finite = np.isfinite(total)
    return total if is_finite.all() else np.where(is_finite, total, a @ b)  # an infinity cannot be split


class _Scores(NamedTuple):
    """A tile of scores, and what their gradient needs. They may be in a wider dtype than q."""

    s: Array  # -inf where masked
    tanh: Array | None  # of the softcap
    unmodified: Array | None  # what the score function got


def _scores(problem: Problem, work: _WorkTile, keys: slice, shown: Array | None, q: Array, k: Array) -> _Scores:
    """The scores of one tile. `q` and `k` are laid out as `_grouped` gives them."""
    options, tanh, unmodified = problem.options, None, None
    s = _matmul(problem, q, k.swapaxes(2, 3))
    s *= options.scale
    if options.softcap is not None:
        tanh = np.tanh(s / options.softcap)
        s = options.softcap * tanh
    if problem.bias is not None:
        _by_head(s)[...] += _saturated(work.part(problem.bias, keys), q.dtype)
        s = s.astype(q.dtype, copy=False)  # so that a huge bias rounds q k^T away, as it does on a GPU
    if function := problem.score_mod:
        unmodified, value = s.astype(q.dtype), lowering.narrowed(function.program, problem.q.dtype)
        s = np.empty_like(unmodified)
        s[...] = function.evaluate((value,), score=unmodified, **work.indices(problem, keys))[0]
    if shown is not None:
        np.copyto(s, -np.inf, where=~shown)
    if problem.mask is not None:
        np.copyto(_by_head(s), -np.inf, where=~work.part(problem.mask, keys))
    if keys.start < work.begin.max() or keys.stop > work.end.min():
        index = np.arange(keys.start, keys.stop)
        np.copyto(s, -np.inf, where=(index < work.begin) | (index >= work.end))
    return _Scores(s, tanh, unmodified)


def _attend(problem: Problem, work: _WorkTile) -> tuple[Array, Array]:
    """The output and the LSE of one work tile, by online softmax."""
    _, _, kv_heads, v_size = problem.v.shape
    q = _grouped(problem.q[work.batch, work.rows], kv_heads)
    row_max = np.full((*q.shape[:3], 1), -np.inf, q.dtype)
    sums = np.zeros((*q.shape[:3], v_size + 1), q.dtype)  # P V, and rowsum(P) in the last column
    if problem.sinks is not None:
        row_max[...] = problem.sinks.reshape(kv_heads, -1, 1, 1).clip(max=np.finfo(q.dtype).max)
        sums[..., -1:] = row_max != -np.inf

    for keys, shown in _visible_tiles(problem, work):
        k, v = (_grouped(x[work.batch, keys], kv_heads) for x in (problem.k, problem.v))
        s = _scores(problem, work, keys, shown, q, k).s
        old_max, row_max = row_max, np.maximum(row_max, s.max(axis=3, keepdims=True))
        base = np.where(row_max == -np.inf, 0, row_max)  # -inf minus -inf would be NaN
        s -= base
        p, shrink = np.exp(s, dtype=q.dtype), np.exp(old_max - base)
        if problem.options.int8:
            p = int8.rounded_probabilities(p)
        terms = _matmul(problem, p, np.insert(v, v_size, 1, axis=3))
        if problem.options.dropped:
            terms[..., :-1] = _matmul(problem, p * _kept(problem, work, keys), v) * problem.options.kept_scale
        sums = sums * shrink + terms

    total = sums[..., -1:]
    out = np.where(total == 0, 0, sums[..., :-1] / total)
    return _by_head(out).transpose(1, 0, 2), _by_head(row_max + np.log(total))[..., 0]


def _add_gradients(problem: Problem, outputs: Outputs, work: _WorkTile, sums: Gradients) -> None:
    batch, rows, kv_heads = work.batch, work.rows, problem.k.shape[2]
    q, out, dout = (_grouped(x[batch, rows], kv_heads) for x in (problem.q, outputs.out, outputs.dout))
    delta = (dout * out).sum(axis=3, keepdims=True)
    if outputs.dlse is not None:
        delta -= outputs.dlse[batch, :, rows].reshape(delta.shape)
    lse = outputs.lse[batch, :, rows].reshape(delta.shape)
    is_coarse = np.isfinite(lse) & (abs(lse) >= coarse_lse(lse.dtype))
    lse = np.where(lse == -np.inf, np.inf, lse)  # which makes the row's P all 0

    def recomputed() -> Iterator[tuple[slice, Array, Array, _Scores]]:
        for keys, shown in _visible_tiles(problem, work):
            k = _grouped(problem.k[batch, keys], kv_heads)
            scores = _scores(problem, work, keys, shown, q, k)
            s = scores.s.astype(q.dtype, copy=False)  # rounded like the LSE, so that a row's only key gets P = 1
            s -= lse
            yield keys, k, np.exp(s, out=s), scores

    if is_coarse.any():  # such an LSE is too coarse to hold log(l), so P must be normalised again
        total = sum(p.sum(axis=3, keepdims=True) for _, _, p, _ in recomputed())
        # If the total is smaller than rounding can explain, the LSE also covers other keys, as in ring attention.
        is_whole = (total > 1) | (lse + np.log(total) == lse)
        dout, delta = (np.where(is_coarse & is_whole, x / total, x) for x in (dout, delta))

    for keys, k, p, (_, tanh, unmodified) in recomputed():
        v = _grouped(problem.v[batch, keys], kv_heads)
        dp, weights = dout @ v.swapaxes(2, 3), p
        if problem.options.dropped:
            kept = _kept(problem, work, keys)
            dp, weights = (np.where(kept, x * problem.options.kept_scale, 0) for x in (dp, p))
        ds = np.where(p == 0, 0, p * (dp - delta))
        if problem.score_mod:
            ds = _pull_back(problem, ds, sums.captured, score=unmodified, **work.indices(problem, keys))
        if sums.dbias is not None:
            dbias = work.part(sums.dbias, keys)
            broadcast = tuple(axis for axis, size in enumerate(dbias.shape) if size == 1)
            dbias += _by_head(ds).sum(broadcast, np.float64, keepdims=True)
        ds *= problem.options.scale if tanh is None else problem.options.scale * (1 - tanh * tanh)
        sums.dq[batch, rows] += _by_head(ds @ k).transpose(1, 0, 2)
        sums.dk[batch, keys] += (ds.swapaxes(2, 3) @ q).sum(axis=1).transpose(1, 0, 2)
        sums.dv[batch, keys] += (weights.swapaxes(2, 3) @ dout).sum(axis=1).transpose(1, 0, 2)


def _pull_back(problem: Problem, ds: Array, sums: tuple[Array | None, ...], **coordinates: Array) -> Array:
    """Adds to the gradients of the score function's arrays, and returns that of the scores which it got."""
    function, wanted = problem.score_mod, tuple(number for number, x in enumerate(sums) if x is not None)
    assert function
    slope, terms = lowering.differentiate(lowering.narrowed(function.program, problem.q.dtype), wanted)
    for take, term in terms.items():
        total: Array = sums[lowering.array_number(take)]
        factor, *indices = function.evaluate((term, *take.args[1:]), **coordinates)
        flat = np.array(to_numpy.flat_indices(total.shape, indices), ndmin=ds.ndim)
        shared = tuple(axis for axis, size in enumerate(flat.shape) if size == 1)
        values = np.where(ds == 0, 0, ds * factor).sum(shared, np.float64, keepdims=True)
        np.add.at(total.reshape(-1), flat[flat >= 0], values[flat >= 0])
    if slope is None:
        return ds
    return np.where(ds == 0, 0, ds * function.evaluate((slope,), **coordinates)[0]).astype(ds.dtype)
