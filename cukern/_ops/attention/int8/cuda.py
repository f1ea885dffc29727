"""Launches int8/quantize.cu, which gives codes to the Hopper kernel, or their values to any other."""

from typing import NamedTuple

import numpy as np

from cukern._base import FLOAT32, FLOAT64, HALF_NAMES, UINT8, DType
from cukern._cuda import CHUNK_BYTES, Grid, Kernel, TensorMap, runtime
from cukern._dispatch import Array, placement
from cukern._ops import memory
from cukern._ops.attention import sequences
from cukern._ops.attention.int8.reference import KEY_BLOCK, smooths
from cukern._ops.attention.problem import Fields, Problem
from cukern._ops.attention.tiled import arrays
from cukern._ops.elementwise import engine

_DIMS = 64, 128, 256
_FLOAT16_GAIN = 0.25  # k less its centre may be twice float16's largest value, and more once it is rounded


class Variant(NamedTuple):
    element: str
    dim: int
    widens: bool


KERNEL = Kernel(
    "attention_quantize",
    "kernels/attention/int8/quantize.cu",
    [Variant(element, dim, True) for element in (*HALF_NAMES, "float32") for dim in _DIMS]
    + [Variant(element, dim, False) for element in HALF_NAMES for dim in _DIMS[:2]],
)


class Codes(NamedTuple):
    """See int8/layout.cuh."""

    q: Array  # in the shape of q, with its heads padded
    k: Array
    v: Array
    scales: Fields  # the struct Scales

    def kv_sources(self, cluster: int) -> Fields:
        """The Hopper kernel's fields `k`, `v` and `paging`. A slot is a batch of a tensor map."""
        tiles = {"k": (self.k[:, :, None], KEY_BLOCK), "v": (self.v[:, :, None], self.k.shape[2] + 16)}  # see VTile
        maps = {name: TensorMap(x.data.ptr, x.shape, x.strides, rows // cluster) for name, (x, rows) in tiles.items()}
        return maps | {"paging": None}


def padded_head_size(problem: Problem) -> int:
    return next(dim for dim in _DIMS if dim >= max(problem.q.shape[3], problem.v.shape[3]))


def empty_lse_terms(problem: Problem, lse: Array | None) -> Array | None:
    """Room for what smoothing takes from the LSE, if it takes anything."""
    if lse is None or not (problem.options.int8 and smooths(problem)):
        return None
    return runtime.empty(lse.shape, FLOAT32)


def add_lse_terms(lse: Array | None, terms: Array | None) -> None:
    if terms is not None:
        engine.apply("add", lse, terms, out=lse)


def codes(problem: Problem, described: Fields, lse_terms: Array | None) -> Codes:
    (batches, q_len, heads, _), kv_heads, dim = problem.q.shape, problem.k.shape[2], padded_head_size(problem)
    per_batch = sequences.slots(problem, problem.keys, KEY_BLOCK)
    total = kv_heads * batches * per_batch
    q = runtime.empty((batches, q_len, heads, dim), UINT8)
    k, v = runtime.empty((total, KEY_BLOCK, dim), UINT8), runtime.empty((total, dim + 1, KEY_BLOCK), UINT8)
    scales = {
        "q": arrays.row_array(problem, runtime.empty((batches, heads, q_len), FLOAT32)),
        "slots": {"scales": runtime.empty((total, 2), FLOAT32), "count": total // kv_heads, "per_sequence": per_batch},
    }
    _launch(problem, described, (q, k, v), scales, lse_terms)
    return Codes(q, k, v, scales)


def widened(problem: Problem, lse_terms: Array | None) -> Problem:
    """A call with no precision, on the values that the codes stand for."""
    dtype, options, device = problem.q.dtype, problem.options, placement.location(problem.q)
    results = [memory.padded_empty(x.shape, _element(dtype), device) for x in problem[:3]]
    gain = _FLOAT16_GAIN if dtype == np.float16 else 1
    _launch(problem, sequences.describe(problem), tuple(results), None, lse_terms, gain)
    q, k, v = (memory.in_dtype(x, dtype) for x in results)
    return problem._replace(q=q, k=k, v=v, options=options._replace(int8=False, scale=options.scale / gain**2))


def _element(dtype: DType) -> DType:
    return FLOAT32 if dtype == FLOAT64 else dtype


def _launch(
    problem: Problem,
    described: Fields,
    results: tuple[Array, ...],
    scales: Fields | None,
    lse_terms: Array | None,
    gain: float = 1,
) -> None:
    operands: Fields = {}
    for name, x, result in zip("qkv", problem[:3], results, strict=True):
        blocks = sequences.slots(problem, x.shape[1], KEY_BLOCK)
        operands[name] = {
            "from": arrays.row_array(problem, _in_whole_chunks(name, x)),
            "to": arrays.row_array(problem, result),
            "heads": x.shape[2],
            "blocks": blocks,
            "ctas": len(x) * blocks * x.shape[2],
        }
    dim = padded_head_size(problem)
    KERNEL.launch(
        Grid(sum(each["ctas"] for each in operands.values()), 2 * dim),
        Variant(_element(problem.q.dtype).name, dim, widens=scales is None),
        **operands,
        q_scales=scales and scales["q"],
        lse_terms=arrays.row_array(problem, lse_terms),
        slots=scales and scales["slots"],
        sequences=described,
        smooths=smooths(problem),
        scale=problem.options.scale,
        gain=gain,
    )


def _in_whole_chunks(name: str, x: Array) -> Array:
    """`x` as the kernel reads it, with its heads padded by zeros to a multiple of 16 bytes."""
    x = memory.in_dtype(x, _element(x.dtype))
    unit = CHUNK_BYTES // x.itemsize
    return memory.zero_padded_copy(x, unit) if x.shape[3] % unit else arrays.addressable(name, x)
