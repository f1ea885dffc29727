"""Launches the kernels in kernels/attention/portable/, which take every valid call."""

import math
from functools import partial
from typing import Any, NamedTuple

from cukern._base import FLOAT32, FLOAT64, DType, compute_dtype
from cukern._cuda import broadcast_strides, ceil_div, runtime
from cukern._cuda.kernel import MAX_BLOCKS, Grid, Kernel
from cukern._dispatch import Array
from cukern._ops.attention import captured_gradients, pages, program, scores, sequences
from cukern._ops.attention.problem import Fields, Gradients, Outputs, Problem, coarse_lse
from cukern._ops.attention.program import PLAIN, Features
from cukern._ops.elementwise import engine
from cukern._ops.reduce.primitive import sum_to

_THREADS, _BLOCK_M, _BLOCK_N_BYTES = 256, 64, 256  # as in portable/gemm.cuh
BIAS_CTAS = 512  # a bias's broadcast axes are split until there are this many CTAs, enough to fill a GPU


class Tiling(NamedTuple):
    real: str
    columns: int
    program: Features = PLAIN


class Scoring(NamedTuple):
    """The variant of a kernel that computes only scores."""

    real: str
    program: Features = PLAIN


def _tiling(dtype: DType, columns: int, features: Features = PLAIN) -> Tiling:
    # 128 columns of float64 would not fit in registers.
    return Tiling(compute_dtype(dtype).name, 128 if columns > 64 and dtype != FLOAT64 else 64, features)


_REALS = "float32", "float64"
_TILINGS = [_tiling(dtype, columns) for dtype in (FLOAT32, FLOAT64) for columns in (64, 128)]
_SCORINGS = [Scoring(real) for real in _REALS]

KERNEL = program.kernel("attention_portable", "portable/forward.cu", _TILINGS)
_ROW_TERMS = Kernel("attention_portable_row_terms", "kernels/attention/portable/row_terms.cu", real=_REALS)
_BACKWARD = program.kernel("attention_portable_backward", "portable/backward.cu", _TILINGS)
_BIAS = program.kernel("attention_portable_bias", "portable/bias_gradient.cu", _SCORINGS)
_ROW_SUMS = program.kernel("attention_weight_sums", "portable/row_sums.cu", _SCORINGS)


def forward(problem: Problem, out: Array, lse: Array | None) -> None:
    problem = pages.with_bad_lengths_marked(problem)
    tiling = _tiling(out.dtype, out.shape[3], program.of_forward(problem))
    grid = _grid(problem, out, max(ceil_div(out.shape[3], tiling.columns), 1))  # a head size of 0 still has an LSE
    _launch(KERNEL, tiling, grid["tiles"], problem=_describe(problem), grid=grid, out=_tokens(out), lse=_view(lse))


def backward(problem: Problem, outputs: Outputs, gradients: Gradients) -> None:
    """Writes all of each gradient, with the same bits on every run."""
    inputs = backward_inputs(problem, outputs, is_normalised=False)

    def launch(name: str, gradient: Array, features: Features, program_inputs: Fields) -> None:
        tiling = _tiling(gradient.dtype, gradient.shape[3], features)
        grid = _grid(problem, gradient, max(ceil_div(gradient.shape[3], tiling.columns), bool(features.wanted)))
        fields = inputs | {"problem": inputs["problem"] | {"program": program_inputs}}
        _launch(_BACKWARD, tiling, grid["tiles"], grid=grid, gradient=_tokens(gradient), input=name, **fields)

    plain = program.of_backward(problem), inputs["problem"]["program"]
    captured_gradients.run(partial(launch, "q", gradients.dq), *plain, gradients.captured, repeatable=True)
    launch("k", gradients.dk, *plain)
    launch("v", gradients.dv, *plain)
    if gradients.dbias is not None:
        bias_gradient(problem, inputs, gradients.dbias)


def backward_inputs(problem: Problem, outputs: Outputs, *, is_normalised: bool) -> Fields:
    """What all backward kernels read, which includes three numbers for each row. See row_terms.cu.

    `is_normalised` says that dout and dlse are already divided by the `row_sums`.
    """
    (out, lse, dout, dlse), described = outputs, _describe(problem)
    sums = None if is_normalised else row_sums(problem, outputs, described)
    terms = runtime.empty((*lse.shape, 3), lse.dtype)
    _launch(
        _ROW_TERMS,
        lse.dtype.name,
        ceil_div(lse.size, _THREADS // 32),
        terms=terms,
        out=_tokens(out),
        dout=_tokens(dout),
        lse=_view(lse),
        dlse=_view(dlse),
        sums=_view(sums),
        count=lse.size,
        heads=lse.shape[1],
        rows=lse.shape[2],
        v_dim=out.shape[3],
    )
    return {"problem": described, "dout": _tokens(dout), "row_terms": _view(terms)}


def row_sums(problem: Problem, outputs: Outputs, described: Fields | None = None, *, tolerance: float = 0) -> Array:
    """What to divide each row of P by, in the shape of the LSE. See row_sums.cu."""
    _, lse, dout, dlse = outputs
    sums, grid = runtime.empty(lse.shape, lse.dtype), _grid(problem, dout, 1)
    _launch(
        _ROW_SUMS,
        Scoring(lse.dtype.name, program.of_backward(_without_dropout(problem))),
        grid["tiles"],
        problem=described or _describe(problem),
        grid=grid,
        dout=_tokens(dout),
        lse=_view(lse),
        dlse=_view(dlse),
        sums=_view(sums),
        coarse_lse=coarse_lse(lse.dtype),
        tolerance=tolerance,
    )
    return sums


def _without_dropout(problem: Problem) -> Problem:
    return problem._replace(options=problem.options._replace(dropped=0))


def bias_gradient(problem: Problem, inputs: Fields, dbias: Array) -> None:
    """Folds each broadcast axis down to a few tiles, and sums those by a reduction, so the order is fixed."""
    (batches, q_len, heads, _), capacity = problem.q.shape, problem.k.shape[1]
    block_n = _BLOCK_N_BYTES // dbias.itemsize
    shape = _folded_shape((batches, heads, q_len, capacity), dbias.shape, (1, 1, _BLOCK_M, block_n))
    folded = dbias if shape == dbias.shape else runtime.empty(shape, dbias.dtype)
    row_tiles, key_tiles = ceil_div(shape[2], _BLOCK_M), ceil_div(shape[3], block_n)
    tiles = shape[0] * shape[1] * row_tiles * key_tiles
    _launch(
        _BIAS,
        Scoring(dbias.dtype.name, program.of_backward(problem)),
        tiles,
        **inputs,
        folded=_view(folded),
        heads=heads,
        folded_batches=shape[0],
        folded_heads=shape[1],
        folded_rows=shape[2],
        folded_keys=shape[3],
        row_tiles=row_tiles,
        key_tiles=key_tiles,
        tiles=tiles,
    )
    if folded is not dbias:
        engine.write(dbias, sum_to(folded, dbias.shape, dbias.dtype))


def _folded_shape(whole: tuple[int, ...], bias: tuple[int, ...], tile: tuple[int, ...]) -> tuple[int, ...]:
    shape = list(bias)
    for axis, size in enumerate(whole):
        if size != bias[axis]:
            ctas = max(math.prod(map(ceil_div, shape, tile)), 1)
            shape[axis] = min(ceil_div(BIAS_CTAS, ctas) * tile[axis], size)
    return tuple(shape)


def _launch(kernel: Kernel, variant: Tiling | Scoring | str, tiles: int, /, **fields: Any) -> None:
    kernel.launch(Grid(min(tiles, MAX_BLOCKS), _THREADS), variant, **fields)


def _grid(problem: Problem, result: Array, column_tiles: int) -> Fields:
    batches, tokens, heads, _ = result.shape
    token_tiles = sequences.slots(problem, tokens, _BLOCK_M)
    tiles = batches * heads * token_tiles * column_tiles
    return {"tiles": tiles, "heads": heads, "token_tiles": token_tiles, "column_tiles": column_tiles}


def _describe(problem: Problem) -> Fields:
    """The struct Problem of portable/problem.cuh."""
    (_, q_len, _, qk_dim), v_dim = problem.q.shape, problem.v.shape[3]
    left, right = problem.options.window(open_side=q_len + problem.capacity + _BLOCK_M)
    return {
        "q": _tokens(problem.q),
        "k": _tokens(problem.k),
        "v": _tokens(problem.v),
        "mask": _view(problem.mask),
        "bias": _view(problem.bias),
        "sequences": sequences.describe(problem),
        "window": {"left": left, "right": right},
        "group": problem.group,
        "qk_dim": qk_dim,
        "v_dim": v_dim,
        "scores": scores.policy(problem.options, problem.q.dtype),
        "pages": pages.describe(problem.page_table, problem.k.shape),
        "program": program.inputs(problem, problem.seed),
    }


def _tokens(x: Array) -> Fields | None:
    """The View of an array laid out as (batch, tokens, heads, head size)."""
    return _view(x.transpose(0, 2, 1, 3))


def _view(x: Array | None) -> Fields | None:
    """The View of an array laid out as (batch, heads, rows, columns), where the last axis may be left out."""
    if x is None:
        return None
    batch, head, row, column, *_ = *broadcast_strides(x), 0
    strides = {"batch_stride": batch, "head_stride": head, "row_stride": row, "column_stride": column}
    return {"data": x, "dtype": x.dtype, **strides}
