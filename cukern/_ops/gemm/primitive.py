"""The Primitive behind ck.matmul and ck.linear, and its backward pass."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cukern._base import DType, compute_dtype
from cukern._base.tape import Pullback, Summed
from cukern._cuda.layout import is_column_major
from cukern._dispatch import Array, Primitive, placement
from cukern._ops import views
from cukern._ops.gemm import cuda, long_k
from cukern._ops.reduce.primitive import sum_to
from cukern._ops.views import as_rows


class Form(NamedTuple):
    """What the backward pass needs to know of the operands, which it keeps only if a wanted gradient reads them."""

    is_weight: bool  # whether b is a layer's weight, and so is transposed before it multiplies
    is_batched: bool  # whether b has batch axes; if not, those of a are folded into M
    a_by_columns: bool
    b_by_columns: bool


def form_of(a: Array, b: Array, is_weight: bool) -> Form:
    """`a` and `b` are the operands of the GEMM itself, after any folding and transposing."""
    return Form(is_weight, b.ndim > 2, is_column_major(a), is_column_major(b))


def gemm(a: Array, b: Array, bias: Array | None = None) -> Array:
    if not isinstance(a, np.ndarray):
        return cuda.gemm(a, b, bias)
    wide = compute_dtype(a.dtype)
    dtype, a, b = a.dtype, a.astype(wide, copy=False), b.astype(wide, copy=False)
    if long_k.is_too_long(dtype, a.shape[-1]):
        result = np.sum([np.matmul(*pair).sum(axis=-3, dtype=np.float64) for pair in long_k.chunks(a, b)], axis=0)
    else:
        result = np.matmul(a, b)
    if bias is not None:
        result += bias.astype(wide)
    return result.astype(dtype, copy=False)


def _forward(a: Array, b: Array, bias: Array | None, is_weight: bool) -> tuple[Array, Array, Form]:
    """Returns a @ b + bias, then `a` as the backward pass should get it, so that folding never copies it twice."""
    if b.ndim > 2:
        return gemm(a, b, bias), a, form_of(a, b, is_weight)
    rows, b = as_rows(a), b.T if is_weight else b  # With the batch folded into M, b's gradient is a single GEMM.
    result = gemm(rows, b, bias).reshape(*a.shape[:-1], b.shape[1])
    return result, a if a.flags.c_contiguous else rows, form_of(rows, b, is_weight)


def _gradient(
    wanted: list[bool], results: tuple[Array, Array, Form], a: Array, b: Array, bias: Array | None, is_weight: bool
) -> Pullback:
    _, a, form = results
    return partial(backward, placement.location(b), a if wanted[1] else None, b if wanted[0] else None, wanted[2], form)


def _backward(a: Array | None, b: Array | None, wants_bias: bool, form: Form, dy: Array) -> tuple[Array | None, ...]:
    """The gradients of `_forward`'s arguments. That of `a` is made if `b` is given, and that of `b` if `a` is."""
    rows, da, db = dy if form.is_batched else as_rows(dy), None, None
    if b is not None:
        da = _gemm_in_layout(rows, b if form.is_weight else _transposed(b), form.a_by_columns)
        da = views.reshape(da, (*dy.shape[:-1], da.shape[-1]))
    if a is not None:
        db = _gemm_in_layout(_transposed(a if form.is_batched else as_rows(a)), rows, form.b_by_columns)
        db = db.T if form.is_weight else db
    return da, db, bias_gradient(dy if dy.flags.c_contiguous else rows, dy.dtype) if wants_bias else None, None


def _gemm_in_layout(left: Array, right: Array, by_columns: bool) -> Array:
    """The product, column-major if `by_columns`. A gradient in its input's layout needs no transposed copy."""
    return _transposed(gemm(_transposed(right), _transposed(left))) if by_columns else gemm(left, right)


def _transposed(x: Array) -> Array:
    return x.swapaxes(-1, -2)


def bias_gradient(terms: Array, dtype: DType) -> Any:
    """The sum of the rows of `terms`. A single row is left to the tape, which casts and copies it only if it must."""
    if terms.size == terms.shape[-1]:
        return terms
    total = sum_to(terms, terms.shape[-1:], dtype)
    return total if dtype == compute_dtype(dtype) else Summed(total, terms)


multiply = Primitive("matmul", _forward, _forward, _gradient)
backward = Primitive("matmul_backward", _backward, _backward)
