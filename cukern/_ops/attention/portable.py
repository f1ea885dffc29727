"""Launches kernels/attention/portable.cu, which takes every valid call."""

from typing import NamedTuple

from cukern._arrays import Array
from cukern._cuda import structs
from cukern._cuda.kernel import MAX_BLOCKS, Kernel
from cukern._cuda.layout import ceil_div
from cukern._cuda.runtime import Gpu
from cukern._cuda.structs import F64, I64, INDEX_ARRAY, POINTER, Struct
from cukern._dtypes import FLOAT_NAMES
from cukern._ops.attention.options import Options

_THREADS, _TILE_ROWS = 256, 64


class Variant(NamedTuple):
    element: str
    out_columns: int


def _variant(element: str, v_dim: int) -> Variant:
    # 128 columns of float64 would not fit in registers.
    return Variant(element, 128 if v_dim > 64 and element != "float64" else 64)


_INPUT = Struct(data=POINTER, batch_stride=I64, row_stride=I64, head_stride=I64, column_stride=I64)
_VISIBILITY = Struct(q_len=I64, kv_capacity=I64, left=I64, right=I64)
_PARAMS = Struct(
    q=_INPUT,
    k=_INPUT,
    v=_INPUT,
    out=POINTER,
    lse=POINTER,
    kv_lengths=INDEX_ARRAY,
    visibility=_VISIBILITY,
    batches=I64,
    heads=I64,
    group=I64,
    qk_dim=I64,
    v_dim=I64,
    row_tiles=I64,
    column_tiles=I64,
    scale=F64,
    softcap=F64,
)
KERNEL = Kernel(
    "attention_portable",
    "kernels/attention/portable.cu",
    _PARAMS,
    [_variant(element, v_dim) for element in FLOAT_NAMES for v_dim in (64, 128)],
)


def launch(
    gpu: Gpu, q: Array, k: Array, v: Array, kv_lengths: Array | None, options: Options, out: Array, lse: Array | None
) -> None:
    (batches, q_len, heads, qk_dim), (_, capacity, kv_heads, v_dim) = q.shape, v.shape
    variant = _variant(q.dtype.name, v_dim)
    row_tiles = ceil_div(q_len, _TILE_ROWS)
    column_tiles = max(ceil_div(v_dim, variant.out_columns), 1)  # with no columns there is still the LSE
    left, right = options.window(open_side=q_len + capacity + _TILE_ROWS)
    params = _PARAMS.pack(
        q=_input(q),
        k=_input(k),
        v=_input(v),
        out=structs.pointer(out),
        lse=structs.pointer(lse),
        kv_lengths=structs.index_array(kv_lengths),
        visibility=_VISIBILITY.pack(q_len=q_len, kv_capacity=capacity, left=left, right=right),
        batches=batches,
        heads=heads,
        group=heads // kv_heads,
        qk_dim=qk_dim,
        v_dim=v_dim,
        row_tiles=row_tiles,
        column_tiles=column_tiles,
        scale=options.scale,
        softcap=options.softcap or 0,
    )
    tiles = batches * heads * row_tiles * column_tiles
    KERNEL.launch(variant, gpu, params, blocks=min(tiles, MAX_BLOCKS), threads=_THREADS)


def _input(x: Array) -> bytes:
    batch, row, head, column = (stride // x.itemsize for stride in x.strides)
    return _INPUT.pack(data=x.data.ptr, batch_stride=batch, row_stride=row, head_stride=head, column_stride=column)
