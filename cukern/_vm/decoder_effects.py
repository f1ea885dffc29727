"""What the instructions of `decoder` do, in NumPy."""

from typing import Any

import numpy as np

from cukern._base import FLOAT32, UINT64
from cukern._cuda import ceil_div
from cukern._dispatch import Array
from cukern._ops import sampling
from cukern._ops.elementwise.api import gelu
from cukern._ops.quantized.formats import float8_dtype
from cukern._vm.isa import CONSTANTS, Flag, Iteration, Norm, Opcode, Storage
from cukern._vm.operands import HostMemory


def _vectors(host: HostMemory, product: Any) -> Array:
    x = host.flat(product.x, 1 << product.batch_shift, product.columns)
    if product.norm == Norm.none:
        return x
    gain = host.flat(product.gain, product.columns)
    if product.norm == Norm.rms:
        return _rms_norm(x, gain, product.eps).astype(gain.dtype)
    shift = host.flat(product.shift, product.columns).astype(FLOAT32)
    return (_rms_norm(x - x.mean(1, keepdims=True), gain, product.eps) + shift).astype(gain.dtype)


def _rms_norm(x: Array, gain: Array, eps: float) -> Array:
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps) * gain.astype(FLOAT32)


def _times_rows(host: HostMemory, flags: Any, product: Any, rows: Any, pairs: Array, x: Array) -> Array:
    run, pair = np.divmod(pairs, product.run)
    columns, storage = product.columns, product.storage

    def read(operand: Any, width: int) -> Array:
        return host.view(operand, int(run.max(initial=-1)) + 1, int(pair.max(initial=-1)) + 1, width)[run, pair]

    if storage == Storage.int4:
        packed = read(rows.values, columns // 2)
        codes = np.stack([packed & 15, packed >> 4 & 15], -1).reshape(-1, columns)
        scales = read(rows.scales, ceil_div(columns, CONSTANTS.SCALE_GROUP))
        weights = (codes - 8) * scales[:, np.arange(columns) // CONSTANTS.SCALE_GROUP]
    else:
        weights = read(rows.values, columns)
        weights = (weights.view(float8_dtype("e4m3")) if storage == Storage.e4m3 else weights).astype(FLOAT32)
        if storage != Storage.plain:
            weights *= read(rows.scales, 1)
    y = np.stack([weights @ row for row in x])  # one by one, so that equal rows give equal bits
    return y + read(rows.bias, 1).T.astype(FLOAT32) if Flag.biased in flags else y


def _multiply(host: HostMemory, flags: Any, product: Any) -> tuple[Array, Array, Array]:
    """The pairs' indices, and the results of their even and of their odd rows, as (sequences, pairs)."""
    x, pairs = _vectors(host, product).astype(FLOAT32), product.first_pair + np.arange(ceil_div(product.count, 2))
    even = _times_rows(host, flags, product, product.even, pairs, x)
    return pairs, even, _times_rows(host, flags, product, product.odd, pairs[: product.count // 2], x)


def _multiply_neighbours(host: HostMemory, flags: Any, product: Any) -> tuple[slice, Array]:
    _, even, odd = _multiply(host, flags, product)
    y = np.empty((len(even), product.count), FLOAT32)
    y[:, ::2], y[:, 1::2] = even, odd
    return slice(2 * product.first_pair, 2 * product.first_pair + product.count), y


def _store_rotated(
    host: HostMemory, flags: Any, body: Any, iteration: Iteration, at: tuple[Any, ...], half: int, values: Any
) -> None:
    """`at` is a sequence, and the heads and the columns of the first of `values`. The second is half a head further."""
    (sequence, head, column), (low, high) = at, values
    position = iteration.position(sequence)
    if Flag.rotates in flags:
        cosine, sine = host.flat(body.rotations, position + 1, half, 2)[-1, column].T
        low, high = low * cosine - high * sine, high * cosine + low * sine
    page, row = (iteration.page(sequence), position) if Flag.at_position in flags else (sequence, 0)
    out = host.view(body.out, page + 1, row + 1, int(np.max(head)) + 1, 2 * half)[-1, -1]
    out[head, column], out[head, column + half] = low, high


def _norm_project_rope(host: HostMemory, flags: Any, body: Any, iteration: Iteration) -> None:
    pairs, lows, highs = _multiply(host, flags, body.product)
    half = body.product.run
    for sequence, values in enumerate(zip(lows, highs, strict=True)):
        _store_rotated(host, flags, body, iteration, (sequence, *np.divmod(pairs, half)), half, values)


def _norm_heads_rope(host: HostMemory, flags: Any, body: Any, iteration: Iteration) -> None:
    x, half = host.flat(body.x, body.first + body.count, body.size)[body.first :], body.size // 2
    for index, head in enumerate(_rms_norm(x.astype(FLOAT32), host.flat(body.gain, body.size), body.eps), body.first):
        at = *divmod(index, body.heads), np.arange(half)
        _store_rotated(host, flags, body, iteration, at, half, head.reshape(2, half))


def _project_add(host: HostMemory, flags: Any, body: Any, iteration: Iteration) -> None:
    columns, y = _multiply_neighbours(host, flags, body.product)
    host.view(body.residual, len(y), columns.stop)[:, columns] += y


def _norm_swiglu(host: HostMemory, flags: Any, body: Any, iteration: Iteration) -> None:
    pairs, gate, up = _multiply(host, flags, body.product)
    host.view(body.out, len(gate), int(pairs[-1]) + 1)[:, pairs] = gate / (1 + np.exp(-gate)) * up


def _norm_gelu(host: HostMemory, flags: Any, body: Any, iteration: Iteration) -> None:
    columns, y = _multiply_neighbours(host, flags, body.product)
    host.view(body.out, len(y), columns.stop)[:, columns] = gelu(y, approximate=bool(body.is_tanh))


def _norm_score(host: HostMemory, flags: Any, body: Any, iteration: Iteration) -> None:
    tokens, all_logits = _multiply_neighbours(host, flags, body.product)
    candidates = host.flat(body.candidates, len(all_logits), 2 * body.columns).view(UINT64)
    for row, (logits, sequence) in enumerate(zip(all_logits, iteration.sequences, strict=False)):
        if (penalty := sequence["repetition_penalty"]) != 1:
            seen = host.flat(body.seen, int(sequence["slot"]) + 1, body.vocab)[-1, tokens]
            logits = np.where(seen, np.where(logits < 0, logits * penalty, logits / penalty), logits)
        temperature, seed = float(sequence["temperature"]), int(sequence["seed"])
        scores = sampling.scores(logits, temperature, seed, iteration.position(row), tokens.start)
        best = int(scores.argmax())
        # As in decoder.cuh, the keys order tokens as argmax does.
        bits = 0x7FFFFFFF if np.isnan(scores[best]) else int((scores[best] + 0).view(np.uint32))
        key = (bits ^ 0xFFFFFFFF if bits >> 31 else bits | 1 << 31) << 32 | (tokens.start + best) ^ 0xFFFFFFFF
        candidates[row, body.column] = key


def _next_token(host: HostMemory, flags: Any, body: Any, iteration: Iteration) -> None:
    for row, keys in enumerate(host.flat(body.candidates, 1 << body.batch_shift, 2 * body.count).view(UINT64)):
        token, position = ~int(keys.max()) & 0xFFFFFFFF, iteration.position(row) + 1
        x = host.view(body.embedding, token + 1, body.columns)[-1].astype(FLOAT32)
        if position < body.positions:
            x += host.view(body.position_embedding, position + 1, body.columns)[-1].astype(FLOAT32)
        host.view(body.x, row + 1, body.columns)[-1] = x
        host.view(body.tokens, row + 1, iteration.number + 1)[-1, -1] = token
        host.view(body.seen, int(iteration.sequences["slot"][row]) + 1, token + 1)[-1, -1] = 1
        host.flat(body.stop, 1)[...] |= host.flat(body.is_end, token + 1)[-1]


EFFECTS = {
    Opcode.norm_project_rope: _norm_project_rope,
    Opcode.norm_heads_rope: _norm_heads_rope,
    Opcode.project_add: _project_add,
    Opcode.norm_swiglu: _norm_swiglu,
    Opcode.norm_gelu: _norm_gelu,
    Opcode.norm_score: _norm_score,
    Opcode.next_token: _next_token,
}
