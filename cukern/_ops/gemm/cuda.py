"""Chooses the kernel for a GEMM, and lays out batches of matrices for cuBLAS."""

import math

import numpy as np

from cukern._base import FLOAT32, call_log, float_name
from cukern._cuda import Gpu, blas, broadcast_strides, layout, runtime
from cukern._dispatch import Array, Shape
from cukern._ops import memory
from cukern._ops.elementwise import engine
from cukern._ops.gemm import hopper, long_k, naive, thin
from cukern._ops.reduce.primitive import sum_to

_STACKED = 64  # the dot products that one GEMM computes


def gemm(a: Array, b: Array, bias: Array | None) -> Array:
    """a @ b + bias, for operands of one dtype with at least two axes."""
    batch, (m, k), n = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2:], b.shape[-1]
    result = runtime.empty((*batch, m, n), a.dtype)
    if result.size == 0 or k == 0:
        return engine.write(result, 0 if bias is None else bias)
    if not float_name(a.dtype):
        naive.gemm(a, b, result)
        return result if bias is None else engine.apply("add", result, bias, out=result)
    gpu = runtime.current_gpu()
    if bias is None and naive.is_faster(gpu, a.dtype, math.prod(batch), m, n, k):
        call_log.note("the naive kernel, because the matrices are many and tiny")
        naive.gemm(a, b, result)
        return result
    reason = hopper.unsupported_reason(gpu, a.dtype, math.prod(batch) * m, n, k)
    if not reason and bias is None and _is_batch_for_cublas(gpu, a, b, batch):
        reason = "the matrices are many, and much smaller than the Hopper kernel's tiles"
    if not reason:
        if thin.takes(gpu, a, b):
            call_log.note("the thin kernel, because M is small and both operands are K-major")
            thin.gemm(gpu, a, b, bias, result)
        else:
            call_log.note("the Hopper kernel, because the GPU is SM90 and the dtype has 16 bits")
            hopper.gemm(gpu, a, b, bias, result)
        return result
    call_log.note(f"cuBLAS multiplies, because {reason}")
    if bias is not None and a.itemsize == 2:
        # Some of cuBLAS's kernels round a @ b to 16 bits before they add C, which would round twice.
        unrounded = runtime.empty(result.shape, FLOAT32)
        gemm_by_cublas(unrounded, a, b, add=False)
        return engine.apply("add", unrounded, bias, out=result)
    if bias is not None:
        engine.write(result, bias)
    gemm_by_cublas(result, a, b, add=bias is not None)
    return result


def _is_batch_for_cublas(gpu: Gpu, a: Array, b: Array, batch: Shape) -> bool:
    """Whether each SM would take many matrices that fill at most half of the smallest tile, and none needs a copy."""
    shorter, longer = sorted((a.shape[-2], b.shape[-1]))
    is_many = math.prod(batch) >= 8 * gpu.multiprocessors
    return is_many and shorter <= 32 and longer <= 64 and all(_in_place(x, batch) for x in (a, b))


def gemm_by_cublas(result: Array, a: Array, b: Array, *, add: bool) -> None:
    """`result` is contiguous, and may have the dtype that `a` and `b` compute in. No axis is empty."""
    if long_k.is_too_long(a.dtype, a.shape[-1]):
        call_log.note("in chunks of K, whose results are then added")
        total = _sum_of_dot_products if result.shape[-2:] == (1, 1) and a.itemsize == 2 else _sum_of_gemms
        whole, *rest = (total(result.shape, *pair) for pair in long_k.chunks(a, b))
        for term in (*rest, result) if add else rest:
            engine.apply("add", whole, term, out=whole)
        engine.write(result, whole)
        return
    batch, (m, n) = result.shape[:-2], result.shape[-2:]
    left, right = _for_cublas(a, batch), _for_cublas(b, batch)
    blas.multiply(result, left, right, (math.prod(batch), m, n, a.shape[-1]), add=add)


def _sum_of_gemms(shape: Shape, a: Array, b: Array) -> Array:
    """The float32 sum of a @ b over the last batch axis."""
    partials = runtime.empty((*shape[:-2], a.shape[-3], *shape[-2:]), FLOAT32)
    gemm_by_cublas(partials, a, b, add=False)
    return sum_to(partials, (*shape[:-2], 1, *shape[-2:]), FLOAT32).reshape(shape)


def _sum_of_dot_products(shape: Shape, a: Array, b: Array) -> Array:
    """Like `_sum_of_gemms`, for M = N = 1, where cuBLAS's batches run at a fraction of the memory's speed.

    Stacked as the rows of A and the columns of B, many dot products are the diagonal of one GEMM.
    """
    stacks, left = divmod(a.shape[-3], _STACKED)
    if not stacks:
        return _sum_of_gemms(shape, a, b)
    rows, columns = (
        x[..., : stacks * _STACKED, :].reshape(*x.shape[:-2], stacks, _STACKED, -1) for x in (a[..., 0, :], b[..., 0])
    )
    products = runtime.empty((*shape[:-2], stacks, _STACKED, _STACKED), FLOAT32)
    gemm_by_cublas(products, rows, columns.swapaxes(-1, -2), add=False)
    total = sum_to(products.reshape(*shape[:-2], stacks, -1)[..., :: _STACKED + 1], shape, FLOAT32)
    if left:
        engine.apply("add", total, _sum_of_gemms(shape, a[..., -left:, :, :], b[..., -left:, :, :]), out=total)
    return total


def _for_cublas(x: Array, batch: Shape) -> blas.Matrices:
    """`x` itself if cuBLAS can read it in place, and otherwise a copy."""
    return _in_place(x, batch) or _for_cublas(memory.copy(x, (*batch, *x.shape[-2:])), batch)


def _in_place(x: Array, batch: Shape) -> blas.Matrices | None:
    m, n = x.shape[-2:]
    *batch_strides, down, across = (stride // x.itemsize for stride in broadcast_strides(x, (*batch, m, n)))
    batches = layout.merged(layout.axes_of(batch, batch_strides))
    batch_stride = batches[0].strides[0] if batches else 0
    if len(batches) <= 1 and batch_stride >= 0:
        for by_columns, lines, line_stride, length, stride in ((False, m, down, n, across), (True, n, across, m, down)):
            if (stride == 1 or length == 1) and (line_stride >= length or lines == 1):
                return blas.Matrices(x, by_columns, line_stride if lines > 1 else length, batch_stride)
    return None
