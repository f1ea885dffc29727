"""The instructions of a language model's decoding step: how they are made. `decoder_effects` has what they do.

Activations have a row for each sequence of the batch, which is a power of two. Weights, scales, biases, gains and
rotations are read before an instruction's wait is over, so no instruction may write them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cukern._base import INT32
from cukern._cuda import ceil_div, round_up
from cukern._dispatch import Array
from cukern._vm import isa
from cukern._vm.builder import Builder
from cukern._vm.isa import CONSTANTS, Flag, Norm, Opcode, Operation, Storage

_CONSUMERS: int = 32 * CONSTANTS.WARPS
_TILE_ROWS: int = CONSTANTS.PAGE_ROWS
_SCALE_BYTES = 8192  # of scratch. The scales also get what the vectors leave of the panel, and always room for a tile.


class Matrix(NamedTuple):
    """The arrays have a row for each output. Quantised values are viewed as int8."""

    values: Array
    storage: Any = Storage.plain
    scales: Array | None = None  # one for each row, or for int4 one for each SCALE_GROUP columns
    bias: Array | None = None  # (rows, 1)

    def map(self, change: Callable[[Array], Array]) -> "Matrix":
        scales, bias = (None if x is None else change(x) for x in (self.scales, self.bias))
        return Matrix(change(self.values), self.storage, scales, bias)


class Input(NamedTuple):
    """The vectors of a product. With a gain they are float32 and get an RMS norm, or with a shift too a layer norm."""

    x: Array
    gain: Array | None = None
    shift: Array | None = None
    eps: float = 0.0

    @property
    def norm(self) -> Any:
        return Norm.none if self.gain is None else Norm.rms if self.shift is None else Norm.layer

    @property
    def element(self) -> Any:
        return (self.x if self.gain is None else self.gain).dtype


class Pace(NamedTuple):
    """What a product may take. More pages in flight fill the ring sooner, but slow every counter and activation."""

    early_pages: int  # in flight while it still waits for its inputs
    most_pages: int
    panel_bytes: int  # of shared memory, for the vectors of the whole batch: a multiple of LEAST_PANEL_BYTES


class Heads(NamedTuple):
    """Where Q, K or V goes."""

    out: Array  # (sequences, 1, heads, size), or with Flag.at_position (pages, positions, heads, size)
    flags: int


class _Pairs(NamedTuple):
    """A matrix as pairs of rows. Both halves are (runs, pairs, columns). An odd total leaves the last pair one row."""

    even: Matrix
    odd: Matrix
    total: int


class _Pieces(NamedTuple):
    """The rows of each instruction, and which of the step's SMs it goes to."""

    firsts: Array
    counts: Array
    sms: Array


def _neighbours(weight: Matrix) -> _Pairs:
    return _Pairs(weight.map(lambda x: x[None, ::2]), weight.map(lambda x: x[None, 1::2]), len(weight.values))


def _halves_of_heads(weight: Matrix, heads: int) -> _Pairs:
    halves = weight.map(lambda x: x.reshape(heads, 2, -1, x.shape[1]))
    return _Pairs(halves.map(lambda x: x[:, 0]), halves.map(lambda x: x[:, 1]), len(weight.values))


def _scale_bytes(storage: Any, columns: int) -> int:
    """What each row's scales take of the scratch."""
    return 4 * ceil_div(columns, CONSTANTS.SCALE_GROUP) if storage == Storage.int4 else 0


def _panel_bytes(given: Input, pace: Pace) -> int:
    """The shared memory that the vectors take: their own size, or the most that the pace allows."""
    return min(int(given.x.size * given.element.itemsize), pace.panel_bytes)


def most_scratch_bytes(columns: int, has_int4: bool) -> int:
    """The most scratch that a product over `columns` needs, if its panel is the smallest."""
    scales = has_int4 * max(_SCALE_BYTES, _TILE_ROWS * _scale_bytes(Storage.int4, columns))
    return int(CONSTANTS.PANEL_OFFSET + CONSTANTS.LEAST_PANEL_BYTES + scales)


def _cut(sms: int, matrices: Sequence[_Pairs], given: Input, pace: Pace) -> list[_Pieces]:
    """Gives each SM about as many tiles, of one matrix. A consumer finishes one pair of rows for one sequence."""
    (batch, columns), scale_room = given.x.shape, _SCALE_BYTES + pace.panel_bytes - _panel_bytes(given, pace)
    tiles = [ceil_div(each.total, _TILE_ROWS) for each in matrices]
    share = ceil_div(sum(tiles), sms)
    while sum(ceil_div(count, share) for count in tiles) > max(sms, len(tiles)):
        share += 1
    result, first_sm = [], 0
    for pairs, count in zip(matrices, tiles, strict=True):
        most_rows = min(2 * _CONSUMERS // batch, scale_room // max(_scale_bytes(pairs.even.storage, columns), 1))
        piece = ceil_div(share, ceil_div(share, max(most_rows // _TILE_ROWS, 1)))
        firsts = np.flatnonzero(np.arange(count) % share % piece == 0)
        rows = firsts * _TILE_ROWS
        result.append(_Pieces(rows, np.diff(rows, append=pairs.total), first_sm + firsts // share))
        first_sm += ceil_div(count, share)
    return result


def _encode(
    builder: Builder, opcode: Any, pairs: _Pairs, pieces: _Pieces, given: Input, pace: Pace, flags: int = 0, **body: Any
) -> Array:
    (batch, columns), storage = given.x.shape, pairs.even.storage
    scales = round_up(int(pieces.counts.max()), _TILE_ROWS) * _scale_bytes(storage, columns)
    scratch = max(builder.needs.scratch_bytes, CONSTANTS.PANEL_OFFSET + _panel_bytes(given, pace) + scales)
    builder.needs = builder.needs._replace(
        element=given.element.name,
        scratch_bytes=scratch,
        streams_weights=True,
        is_batched=builder.needs.is_batched or batch > 1,
        is_quantized=builder.needs.is_quantized or storage != Storage.plain,
    )

    # A slice of int4 fills only half a page, so twice as many pages may be in flight.
    page_factor = 2 if storage == Storage.int4 else 1
    product = {
        "even": builder.loads(values=pairs.even.values, scales=pairs.even.scales, bias=pairs.even.bias),
        "odd": builder.loads(values=pairs.odd.values, scales=pairs.odd.scales, bias=pairs.odd.bias),
        **builder.flats(Operation.load, x=given.x, gain=given.gain, shift=given.shift),
        "eps": given.eps,
        "first_pair": pieces.firsts // 2,
        "run": pairs.even.values.shape[1],
        "columns": columns,
        "count": pieces.counts,
        "storage": storage,
        "norm": given.norm,
        "batch_shift": batch.bit_length() - 1,
        "panel_slices": pace.panel_bytes // (batch * CONSTANTS.SLICE_BYTES),
        "early_pages": pace.early_pages * page_factor,
        "most_pages": pace.most_pages * page_factor,
    }
    flags |= 0 if pairs.even.bias is None else Flag.biased
    instructions = isa.encode(opcode, len(pieces.firsts), flags, product=product, **body)
    if given.x.size * given.element.itemsize <= pace.panel_bytes:
        instructions["header"]["flags"][1:][np.diff(pieces.sms) == 0] |= np.uint8(Flag.same_vectors)
    return instructions


def _add(builder: Builder, opcode: Any, pairs: _Pairs, given: Input, pace: Pace, **body: Any) -> None:
    (pieces,) = _cut(builder.sms, [pairs], given, pace)
    builder.add([_encode(builder, opcode, pairs, pieces, given, pace, **body)], groups=pieces.sms)


def norm_project_rope(
    builder: Builder,
    given: Input,
    weights: Sequence[Matrix],
    outs: Sequence[Heads],
    rotations: Array | None,
    pace: Pace,
) -> None:
    """`rotations` is (positions, size / 2, 2), with each cosine before its sine."""
    matrices = [_halves_of_heads(weight, out.shape[2]) for weight, (out, _) in zip(weights, outs, strict=True)]
    cuts, parts = _cut(builder.sms, matrices, given, pace), []
    for (out, flags), pairs, pieces in zip(outs, matrices, cuts, strict=True):
        body = builder.stores(out=out) | builder.flats(Operation.load, rotations=rotations)
        parts.append(_encode(builder, Opcode.norm_project_rope, pairs, pieces, given, pace, flags, **body))
    builder.add(parts, groups=np.concatenate([pieces.sms for pieces in cuts]))


def norm_heads_rope(
    builder: Builder,
    inputs: Sequence[Array],
    gains: Sequence[Array],
    eps: float,
    outs: Sequence[Heads],
    rotations: Array,
) -> None:
    """Each input is (sequences, 1, heads, size)."""
    parts = []
    for x, gain, (out, flags) in zip(inputs, gains, outs, strict=True):
        batch, _, heads, size = x.shape
        firsts = np.arange(0, batch * heads, CONSTANTS.WARPS)
        body = builder.flats(Operation.load, x=x, gain=gain, rotations=rotations) | builder.stores(out=out)
        body |= {"first": firsts, "count": np.diff(firsts, append=batch * heads), "heads": heads, "size": size}
        parts.append(isa.encode(Opcode.norm_heads_rope, len(firsts), flags, **body, eps=eps))
    builder.add(parts)


def project_add(builder: Builder, residual: Array, weight: Matrix, x: Array, pace: Pace) -> None:
    operand = builder.operand(residual, Operation.add)
    _add(builder, Opcode.project_add, _neighbours(weight), Input(x), pace, residual=operand)


def norm_swiglu(builder: Builder, out: Array, given: Input, gate: Matrix, up: Matrix, pace: Pace) -> None:
    """`gate` and `up` have one storage, and both or neither has a bias."""
    pairs = _Pairs(gate.map(lambda x: x[None]), up.map(lambda x: x[None]), 2 * len(gate.values))
    _add(builder, Opcode.norm_swiglu, pairs, given, pace, **builder.stores(out=out))


def norm_gelu(builder: Builder, out: Array, given: Input, weight: Matrix, is_tanh: bool, pace: Pace) -> None:
    _add(builder, Opcode.norm_gelu, _neighbours(weight), given, pace, **builder.stores(out=out), is_tanh=is_tanh)


def norm_score(builder: Builder, given: Input, weight: Matrix, seen: Array, pace: Pace) -> Array:
    """Returns each sequence's candidates, which are 64-bit numbers, as pairs of int32."""
    pairs = _neighbours(weight)
    (pieces,) = _cut(builder.sms, [pairs], given, pace)
    count = len(pieces.firsts)
    candidates = builder.scratch((len(given.x), 2 * count), INT32)
    body = builder.flats(Operation.store, candidates=candidates) | builder.flats(Operation.load, seen=seen)
    body |= {"column": np.arange(count), "columns": count, "vocab": pairs.total}
    builder.add([_encode(builder, Opcode.norm_score, pairs, pieces, given, pace, **body)], groups=pieces.sms)
    return candidates


def next_token(
    builder: Builder,
    candidates: Array,
    embedding: Array,
    position_embedding: Array | None,
    is_end: Array,
    stop: Array,
    **results: Array,
) -> None:
    """The results are `tokens`, with a column for each iteration, `x` and `seen`."""
    instruction = isa.encode(
        Opcode.next_token,
        **builder.loads(embedding=embedding, position_embedding=position_embedding),
        **builder.flats(Operation.load, candidates=candidates, is_end=is_end),
        **builder.flats(Operation.store, stop=stop),
        **builder.stores(**results),
        count=candidates.shape[1] // 2,
        columns=embedding.shape[1],
        positions=0 if position_embedding is None else len(position_embedding),
        batch_shift=len(candidates).bit_length() - 1,
    )
    builder.add([instruction])
