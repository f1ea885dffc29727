"""ATTENTION_PARTIAL and ATTENTION_REDUCE: how a call becomes instructions, and what those do in NumPy."""

import math
from typing import Any, NamedTuple

import numpy as np

from cukern._base import FLOAT32
from cukern._cuda import ceil_div, round_up
from cukern._dispatch import Array, placement
from cukern._ops.attention import reference
from cukern._ops.attention.decode import schedule
from cukern._ops.attention.decode.merge import merge_attention
from cukern._ops.attention.problem import Options, Problem
from cukern._ops.memory import has_whole_chunks
from cukern._vm import isa, memory
from cukern._vm.builder import Builder
from cukern._vm.isa import CONSTANTS, Flag, Opcode
from cukern._vm.operands import HostMemory, view_of

HEAD_SIZES = (64, 128)  # the sizes that MmaWarp is compiled for
_GENERAL_ROWS, _TENSOR_CORE_ROWS, _COLUMNS = 4, 16, 128
_LEAST_SPLIT_KEYS = 256


class Results(NamedTuple):
    out: Array  # (sequences, queries, heads, size)
    lse: Array | None  # (sequences, heads, queries)

    @property
    def flags(self) -> int:
        return 0 if self.lse is None else int(Flag.writes_lse)


class Inputs(NamedTuple):
    """q, k and v have four axes. With Flag.at_position, k and v are pages, and `keys` counts from a window's start."""

    q: Array
    k: Array
    v: Array
    scale: float
    keys: range
    flags: int = 0


def attend(
    builder: Builder,
    results: Results,
    inputs: Inputs,
    splits: int | None,
    sm: int | None = None,
    warps: int = CONSTANTS.WARPS,
) -> None:
    """Adds attention. With several splits, or results that overlap an input, it goes through partials in scratch."""
    q, k, v = inputs[:3]
    sequences, q_len, heads, size = results.out.shape
    if sequences * q_len * heads == 0:
        return
    needs = builder.needs
    if _takes_tensor_cores(needs.element, inputs):
        built = min(each for each in HEAD_SIZES if each >= max(k.shape[3], size))
        needs = needs._replace(element=q.dtype.name, head_size=max(needs.head_size, built))
        inputs = inputs._replace(flags=inputs.flags | Flag.tensor_cores)
    builder.needs = needs._replace(attention_warps=max(needs.attention_warps, warps))
    rows = _tile_rows(inputs.flags)
    tiles = sequences, k.shape[2], ceil_div(q_len * heads // k.shape[2], rows), max(ceil_div(size, _COLUMNS), 1)
    if splits is None:
        splits = min((builder.sms if sm is None else 1) // math.prod(tiles), len(inputs.keys) // _LEAST_SPLIT_KEYS)
    splits = max(min(splits, len(inputs.keys)), 1)

    partials = results
    if splits > 1 or _overlaps(results, q, k, v):
        out = builder.scratch((splits * sequences, q_len, heads, size), FLOAT32)
        partials = Results(out, builder.scratch((splits * sequences, heads, q_len), FLOAT32))
    # Neighbouring SMs take the same keys of different heads, which often lie side by side.
    split, sequence, kv_head, row_tile, column_tile = np.indices((splits, *tiles)).reshape(5, -1)
    instructions = isa.encode(
        Opcode.attention_partial,
        len(split),
        inputs.flags | partials.flags,
        **builder.stores(**partials._asdict()),
        **builder.loads(q=q, k=k, v=v),
        group=isa.divisor(heads // k.shape[2]),
        sequence=sequence,
        slot=split * sequences + sequence,
        kv_head=kv_head,
        first_row=row_tile * rows,
        first_column=column_tile * _COLUMNS,
        q_len=q_len,
        kv_len=inputs.keys.stop if inputs.flags & Flag.at_position else k.shape[1],
        size=k.shape[3],
        v_size=size,
        first_key=inputs.keys.start,
        stop_key=inputs.keys.stop,
        split=split,
        splits=splits,
        scale=inputs.scale,
    )
    builder.add([instructions], sm)
    if partials is not results:
        _reduce(builder, results, partials, sm)


def _reduce(builder: Builder, results: Results, partials: Results, sm: int | None) -> None:
    """The partials are float32, have one axis for (partial, sequence), and do not overlap the results."""
    sequences, q_len, heads, size = results.out.shape
    parts = schedule.parts_of(size)
    if not (merges := sequences * q_len * heads * parts):
        return
    count, sms, consumers = len(partials.out) // sequences, builder.sms if sm is None else 1, 32 * CONSTANTS.WARPS
    lane_shift = schedule.merge_shift(sms * consumers, merges, count)
    at_once = consumers >> lane_shift
    share = ceil_div(merges, sms * at_once) * at_once
    firsts = np.arange(0, merges, share)
    instructions = isa.encode(
        Opcode.attention_reduce,
        len(firsts),
        results.flags,
        **builder.stores(**results._asdict()),
        **builder.loads(outs=partials.out, lses=partials.lse),
        first_merge=firsts,
        stop_merge=np.minimum(firsts + share, merges),
        partials=count,
        sequences=sequences,
        q_len=q_len,
        heads=heads,
        parts=parts,
        size=size,
        lane_shift=lane_shift,
    )
    builder.add([instructions], sm)


def reduce_stacks(builder: Builder, results: Results, outs: list[Array], lses: list[Array], sm: int | None) -> None:
    """Reduces arrays of (partials, sequences, ...). Any that the instruction cannot read are first copied."""
    sequences, count = len(results.out), sum(map(len, outs))

    def joined(stacks: list[Array]) -> Array:
        first, shape = stacks[0], (count * sequences, *stacks[0].shape[2:])
        can_merge = 1 in (count, sequences) or first.strides[0] == sequences * first.strides[1]
        if len(stacks) == 1 and first.dtype == FLOAT32 and can_merge and not _overlaps(results, first):
            return first.reshape(shape)
        whole, start = builder.scratch(shape, FLOAT32), 0
        for x in stacks:
            memory.copy(builder, view_of(whole.reshape(count, *x.shape[1:])[start : start + len(x)]), view_of(x), sm=sm)
            start += len(x)
        return whole

    _reduce(builder, results, Results(joined(outs), joined(lses)), sm)


def _overlaps(results: Results, *inputs: Array) -> bool:
    return any(placement.share_memory(x, y) for x in results if x is not None for y in inputs)


def _takes_tensor_cores(element: str | None, inputs: Inputs) -> bool:
    """The kernel is compiled with tensor cores for only one dtype: that of the first call that can use them."""
    arrays, dtype = inputs[:3], inputs.q.dtype
    return (
        dtype.itemsize == 2
        and element in (None, dtype.name)
        and all(x.dtype == dtype and 0 < x.shape[3] <= max(HEAD_SIZES) for x in arrays)
        and all(map(has_whole_chunks, arrays))
        and max(*inputs.k.shape, inputs.q.shape[1] * inputs.q.shape[2]) < 2**28
    )


def _tile_rows(flags: int) -> int:
    return _TENSOR_CORE_ROWS if flags & Flag.tensor_cores else _GENERAL_ROWS


def _interpret_partial(host: HostMemory, flags: Any, body: Any, iteration: isa.Iteration) -> None:
    page, stored = body.sequence, body.kv_len
    if Flag.at_position in flags:
        page, stored = iteration.page(body.sequence), iteration.position(body.sequence) + 1
    kv_len, group = min(stored, body.kv_len), body.group.value
    stop = min(body.stop_key, kv_len)
    share = round_up(ceil_div(max(stop - body.first_key, 1), body.splits), CONSTANTS.SPLIT_KEYS)
    begin = body.first_key + body.split * share
    end = min(begin + share, stop)
    stop_row = min(body.first_row + _tile_rows(flags), body.q_len * group)
    query, head = np.divmod(np.arange(body.first_row, stop_row), group)
    queries, heads = slice(query[0], query[-1] + 1), (body.kv_head + 1) * group
    columns = slice(body.first_column, body.first_column + _COLUMNS)

    q = host.view(body.q, body.sequence + 1, body.q_len, heads, body.size)[-1:, queries, -group:]
    keys = slice(stored - kv_len + begin, stored - kv_len + end)
    k = host.view(body.k, page + 1, stored, body.kv_head + 1, body.size)[-1:, keys, -1:]
    v = host.view(body.v, page + 1, stored, body.kv_head + 1, body.v_size)[-1:, keys, -1:, columns]
    # The reference aligns its last query with its last key, so the mask's right edge is shifted to match.
    right = kv_len - end - (body.q_len - queries.stop) if Flag.causal in flags else None
    options = Options(body.scale, softcap=None, left=None, right=right, return_lse=True)
    out, lse = reference.forward(Problem(q.astype(FLOAT32), k.astype(FLOAT32), v.astype(FLOAT32), options))

    to_head = heads - group + head
    outs = host.view(body.out, body.slot + 1, body.q_len, heads, body.v_size)
    outs[-1, query, to_head, columns] = out[0, query - queries.start, head]
    if Flag.writes_lse in flags and body.first_column == 0:
        host.view(body.lse, body.slot + 1, heads, body.q_len)[-1, to_head, query] = lse[0, head, query - queries.start]


def _interpret_reduce(host: HostMemory, flags: Any, body: Any, iteration: isa.Iteration) -> None:
    rows = body.sequences, body.q_len, body.heads
    sequence, query, head, part = np.unravel_index(np.arange(body.first_merge, body.stop_merge), (*rows, body.parts))
    slots, slot = body.partials * body.sequences, np.arange(body.partials)[:, None] * body.sequences + sequence
    lses = host.view(body.lses, slots, body.heads, body.q_len)[slot, head, query]
    # Each merge is passed as a separate head. A column past the end repeats the last column.
    width = schedule.PARTIAL_COLUMNS
    column = np.minimum(part[:, None] * width + np.arange(min(body.size, width)), body.size - 1)
    at = query[:, None], head[:, None], column
    outs = host.view(body.outs, slots, *rows[1:], body.size)[(slot[..., None], *at)]
    out, lse = merge_attention(outs[:, None], lses[..., None])
    host.view(body.out, *rows, body.size)[(sequence[:, None], *at)] = out[0]
    if Flag.writes_lse in flags:
        merged, first = host.view(body.lse, body.sequences, body.heads, body.q_len), part == 0
        merged[sequence[first], head[first], query[first]] = lse[first, 0]


EFFECTS = {Opcode.attention_partial: _interpret_partial, Opcode.attention_reduce: _interpret_reduce}
