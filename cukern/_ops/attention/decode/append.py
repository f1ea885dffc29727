"""ck.append_kv, with its NumPy body and the launch of kernels/attention/decode/append.cu."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cukern._base import FLOAT32, INT64
from cukern._cuda import Grid, Kernel, broadcast_strides, ceil_div, params, power_of_two
from cukern._dispatch import Array, Primitive, Shape, checks, placement, planned, value_checks
from cukern._ops import memory
from cukern._ops.attention import arguments, pages
from cukern._ops.attention.arguments import with_axes
from cukern._ops.attention.decode import caches
from cukern._ops.attention.problem import Fields
from cukern._ops.quantized import reference
from cukern._ops.quantized.array import Quantized
from cukern._ops.quantized.formats import FORMATS

KERNEL = Kernel("append_kv", "kernels/attention/decode/append.cu")
_THREADS, _VECTOR = 128, 8
# From this many heads on there are threads to spare, and each takes several vectors for the one slot that it looks up.
_MANY_HEADS, _VECTORS_OF_MANY = 2**14, 4


class _Slots(NamedTuple):
    """Where the tokens go."""

    positions: Array  # broadcasts to `shape`
    table: Array | None  # (sequences, entries)
    shape: Shape  # (sequences, tokens)
    pool: Shape  # (pages, page size); a cache without a table has a page for each sequence

    @property
    def capacity(self) -> int:
        return int(self.pool[1] * (1 if self.table is None else self.table.shape[1]))


@planned
def append_kv(
    k_cache: Array | Quantized, v_cache: Array | Quantized, k: Any, v: Any, positions: Any, *, page_table: Any = None
) -> None:
    """Writes tokens into a KV cache, in place. A `Quantized` cache gets the bits that `quantize` would give.

    Each token needs a slot of its own: what a slot holds after two tokens were written to it is unspecified.

    Args:
        k_cache: (B, capacity, Hkv, D), or with a page table (pages, page size, Hkv, D), as for `attention_decode`.
        v_cache: the same, with a last axis Dv of its own.
        k: (B, S, Hkv, D), of any float dtype. The batch axis may be left out, and is then left out of the positions,
            and of a page table or unpaged caches too.
        v: (B, S, Hkv, Dv).
        positions: (S,) or (B, S) integers, as for `rope`: which key of its sequence each token becomes.
        page_table: (B, entries) integers. Key j of sequence b lies in page page_table[b, j // page size].

    >>> k_cache, v_cache = np.zeros((2, 3, 1, 1)), ck.quantize(np.zeros((2, 3, 1, 1)), "int8")
    >>> ck.append_kv(k_cache, v_cache, np.ones((2, 1, 1, 1)), np.full((2, 1, 1, 1), 127.0), [[0], [2]])
    >>> k_cache.ravel(), ck.dequantize(v_cache, np.float32).ravel()
    (array([1., 0., 0., 0., 0., 1.]), array([127.,   0.,   0.,   0.,   0., 127.], dtype=float32))
    """
    k_cache, v_cache = _writable("k_cache", k_cache), _writable("v_cache", v_cache)
    named = {"k_cache": caches.values(k_cache), "v_cache": caches.values(v_cache), "k": k, "v": v}
    device, (_, _, k, v, positions, page_table) = arguments.place(**named, positions=positions, page_table=page_table)
    positions = checks.integer_array("positions", positions, device)
    k, v = _tokens("k", k, k_cache, device), _tokens("v", v, v_cache, device)
    table = None if page_table is None else checks.integer_array("page_table", page_table, device)
    _check_shapes(k_cache.shape, v_cache.shape, k.shape, v.shape, positions.shape, table)
    if _is_same_view(caches.values(k_cache), caches.values(v_cache)) and k.size and not _is_same_view(k, v):
        raise ValueError("k_cache and v_cache are the same array, so v would overwrite k; allocate one for each")

    is_batched, with_batch = k.ndim == 4, partial(with_axes, ndim=4)
    targets = caches.mapped(with_batch, k_cache), caches.mapped(with_batch, v_cache)
    tokens = [_unaliased(targets, with_batch(x)) for x in (k, v)]
    slots = _Slots(positions, with_axes(table, 2), tokens[0].shape[:2], targets[0].shape[:2])
    _append(device, targets, tokens, _checked(device, slots, is_batched))


def _writable(name: str, cache: Any) -> Array:
    if isinstance(cache := caches.adopted(name, cache), Quantized):
        values, scales = (checks.writable(f"{name}.{part}", getattr(cache, part)) for part in ("values", "scales"))
        return replace(cache, values=values, scales=scales)
    checks.float_dtype(name, (cache := checks.writable(name, placement.adopt(name, cache))).dtype)
    return cache


def _tokens(name: str, x: Any, cache: Array, device: int | None) -> Array:
    return checks.floats(name, checks.constant(name, x), getattr(cache, "dtype", FLOAT32), device)


def _check_shapes(k_cache: Shape, v_cache: Shape, k: Shape, v: Shape, positions: Shape, table: Array | None) -> None:
    arguments.check_axes("k", k)
    batch, tokens = k[:-3], k[-3]
    if table is None:
        arguments.check_unpaged_cache(k_cache, "k", k)
    else:
        arguments.check_pool("k_cache", k_cache)
        if not table.ndim or table.shape[:-1] != batch:
            raise ValueError(f"page_table has shape {table.shape} and k has {k}; it must have a row for each sequence")
    if v_cache[:-1] != k_cache[:-1]:
        raise ValueError(
            f"v_cache has shape {v_cache} and k_cache has {k_cache}; they must agree on all axes but the last"
        )
    for name, shape, cache in ("k", k, k_cache), ("v", v, v_cache):
        if shape != (needed := (*batch, tokens, *cache[-2:])):
            raise ValueError(f"{name} has shape {shape}; it must be {needed}, with the heads of {name}_cache")
    if positions not in ((tokens,), (*batch, tokens), (1,) * len(batch) + (tokens,)):
        raise ValueError(f"positions has shape {positions}; it must be {(tokens,)}" + f" or {k[:2]}" * len(batch))


def _is_same_view(a: Array, b: Array) -> bool:
    return bool(a.size) and (a.shape, a.strides) == (b.shape, b.strides) and placement.have_same_address(a, b)


def _unaliased(targets: Sequence[Array], x: Array) -> Array:
    """`x`, or a copy if it may lie in a cache."""
    written = [part for cache in targets for part in caches.parts(cache)]
    return memory.copy(x) if any(first == 0 for first, _ in placement.overlaps([x, *written])) else x


def _checked(device: int | None, slots: _Slots, is_batched: bool) -> _Slots:
    """The slots on `device`, once a position or a page that is out of range has raised."""

    def explain(slots: _Slots) -> None:
        if culprit := value_checks.first_outside("positions", slots.positions, 0, slots.capacity - 1):
            room = "k_cache" if slots.table is None else "a row of page_table"
            raise IndexError(f"{culprit}; it must be from 0 to {slots.capacity - 1}, a key that {room} has room for")
        slots = slots._replace(positions=placement.asnumpy(slots.positions))
        if slots.table is None:
            return
        table = placement.asnumpy(slots.table)
        is_valid, _, _ = _locate(slots._replace(table=table))
        if not is_valid.all():
            sequence, token = np.argwhere(~is_valid)[0].tolist()
            entry = int(np.broadcast_to(slots.positions, slots.shape)[sequence, token]) // slots.pool[1]
            raise IndexError(
                f"page_table{[sequence] * is_batched + [entry]} is {table[sequence, entry]}; "
                f"it must be from 0 to {slots.pool[0] - 1}, a page of k_cache"
            )

    is_on_host = all(x is None or isinstance(x, np.ndarray) for x in (slots.positions, slots.table))
    if is_on_host and 0 not in slots.shape and checks.can_read_back(device):
        explain(slots)
    positions, table = (placement.move(x, device) if isinstance(x, np.ndarray) else x for x in slots[:2])
    slots = slots._replace(positions=positions, table=table)
    if is_on_host or device is None:
        return slots
    if slots.table is not None and slots.table.itemsize < 4:  # the check's launch must not allocate
        slots = slots._replace(table=memory.in_dtype(slots.table, INT64))
    value_checks.queue(device, lambda flag: _launch(slots, heads=1, lanes=1, copies=[], flag=flag), explain, slots)
    value_checks.wait()  # before a cache is written
    return slots


def _locate(slots: _Slots) -> tuple[Array, Array, Array]:
    """On the host: whether each token has a slot, and its page and its offset in that."""
    positions = np.broadcast_to(slots.positions, slots.shape).astype(np.int64)
    is_valid = (positions >= 0) & (positions < slots.capacity)
    entries, offsets = np.divmod(positions, max(slots.pool[1], 1))
    found = np.indices(slots.shape)[0]
    if slots.table is not None:
        found[is_valid] = slots.table[found[is_valid], entries[is_valid]]
    return is_valid & (found >= 0) & (found < slots.pool[0]), found, offsets


def _numpy(targets: Sequence[Array], tokens: Sequence[Array], slots: _Slots) -> None:
    is_valid, found, offsets = _locate(slots)
    for cache, x in zip(targets, tokens, strict=True):
        if isinstance(cache, Quantized):
            x = reference.quantize(x[is_valid], cache.format, cache.block)
        else:
            x = memory.in_dtype(x[is_valid], cache.dtype)
        for target, source in zip(caches.parts(cache), caches.parts(x), strict=True):
            target[found[is_valid], offsets[is_valid]] = source


def _cuda(targets: Sequence[Array], tokens: Sequence[Array], slots: _Slots) -> None:
    per_lane = _VECTOR * (_VECTORS_OF_MANY if math.prod(tokens[0].shape[:3]) >= _MANY_HEADS else 1)
    lanes = power_of_two(ceil_div(max(x.shape[3] for x in tokens), per_lane), 32)
    _launch(slots, tokens[0].shape[2], lanes, list(map(_copy, targets, tokens)), None)


def _copy(cache: Array, tokens: Array) -> Fields:
    """The struct Copy."""
    fields = {
        "tokens": caches.describe(tokens),
        "cache": caches.describe(cache),
        "scales": caches.describe_scales(cache),
    }
    is_in_vectors = memory.has_whole_chunks(tokens)
    if not isinstance(cache, Quantized):
        is_in_vectors = is_in_vectors and tokens.dtype == cache.dtype and memory.has_whole_chunks(cache)
        return fields | {"format": None, "largest": None, "is_in_vectors": is_in_vectors}
    is_in_vectors = is_in_vectors and tokens.itemsize <= 4 and memory.has_whole_chunks(cache.values, _VECTOR)
    return fields | {"format": cache.format, "largest": FORMATS[cache.format].largest, "is_in_vectors": is_in_vectors}


def _launch(slots: _Slots, heads: int, lanes: int, copies: list[Fields], flag: Any) -> None:
    sequences, tokens = slots.shape
    if not sequences * tokens * heads:
        return
    sequence_stride, token_stride = broadcast_strides(slots.positions, slots.shape)
    KERNEL.launch(
        Grid(2 * ceil_div(sequences * tokens * heads * lanes, _THREADS), _THREADS, pdl=True),
        copies=copies,
        positions=params.index_array(slots.positions, stride=1),
        sequence_stride=sequence_stride,
        token_stride=token_stride,
        pages=pages.describe(slots.table, slots.pool),
        sequences=sequences,
        capacity=slots.capacity,
        heads=heads,
        tokens=tokens,
        lane_shift=lanes.bit_length() - 1,
        flag=flag,
    )


_append = Primitive("append_kv", _numpy, _cuda)
