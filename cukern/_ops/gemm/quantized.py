"""The GEMMs behind ck.linear with a quantised operand or with precision="fp8", and the choice among their kernels.

FP8 training follows DeepSeek-V3 (arXiv 2412.19437, section 3.3). Every operand is e4m3, with a scale for each 128
terms of a sum. A weight's blocks are square, so they serve its transpose too. The other operands' are one row high.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from cukern._base import FLOAT32, DType, Pullback, call_log, compute_dtype, performance
from cukern._cuda import runtime
from cukern._dispatch import Array, Primitive, placement
from cukern._ops import memory
from cukern._ops.gemm import hopper_fp8, weight_only
from cukern._ops.gemm.primitive import bias_gradient, gemm
from cukern._ops.quantized import cuda, reference
from cukern._ops.quantized.array import Quantized

_ROW_BLOCK, _WEIGHT_BLOCK = (1, 128), (128, 128)


def _in_dtype(x: Any, dtype: DType) -> Array:
    if not isinstance(x, Quantized):
        return memory.in_dtype(x, dtype)
    return reference.dequantize(x, dtype) if isinstance(x.values, np.ndarray) else cuda.dequantize(x, dtype)


def _by_widening(a: Any, b: Quantized, bias: Array | None, dtype: DType, wide: DType) -> Array:
    """a @ b.T + bias in `dtype`, as a GEMM in `wide`. `a` is plain or quantised."""
    result = gemm(_in_dtype(a, wide), _in_dtype(b, wide).T, None if bias is None else _in_dtype(bias, wide))
    return memory.in_dtype(result, dtype)


def _numpy(a: Any, b: Quantized, bias: Array | None, dtype: DType) -> Array:
    return _by_widening(a, b, bias, dtype, compute_dtype(dtype))


def _cuda(a: Any, b: Quantized, bias: Array | None, dtype: DType) -> Array:
    if isinstance(a, Quantized):
        # The operands may overflow float16 where their product does not.
        return _fp8_gemm(a, b, bias, dtype, FLOAT32 if dtype == np.float16 else dtype)
    if dtype.itemsize == 2:
        return weight_only.gemm(a, b, bias)
    if math.prod(b.shape) >= performance.LARGE_ELEMENTS:
        performance.warn_of_cliff(
            "a widened quantised weight",
            f"weight is quantised but the product is in {dtype}, so each call dequantises all of weight to that, "
            "which takes several times as long; cast x and bias to bfloat16 or float16 with ck.astype",
        )
    return _by_widening(a, b, bias, dtype, dtype)


def _fp8_gemm(a: Quantized, b: Quantized, bias: Array | None, dtype: DType, wide: DType) -> Array:
    """a @ b.T + bias in either place. `wide` is the dtype to multiply in on a GPU whose FP8 kernel cannot."""
    (m, k), n = a.shape, b.shape[0]
    if isinstance(a.values, np.ndarray) or 0 in (m, n, k):
        return _by_widening(a, b, bias, dtype, compute_dtype(dtype))
    gpu = runtime.current_gpu()
    if not (reason := hopper_fp8.unsupported_reason(gpu, a, b, dtype)):
        call_log.note("the FP8 kernel, because the GPU is SM90 and both operands are 8-bit floats")
        hopper_fp8.gemm(gpu, a, b, bias, result := runtime.empty((m, n), dtype))
        return result
    call_log.note(f"the operands are widened to {wide}, because {reason}")
    is_sm90 = gpu.capability == (9, 0)
    if m * n * k >= performance.LARGE_MULTIPLY_ADDS and (is_sm90 or wide != dtype):
        blocks = "blocks that are whole rows or a multiple of 128 wide, and " if is_sm90 else ""
        performance.warn_of_cliff(
            "widened 8-bit floats",
            f"the 8-bit operands are widened to {wide}, which takes at least twice as long, because {reason}; "
            f"use {blocks}a bfloat16 result",
        )
    return _by_widening(a, b, bias, dtype, wide)


def _gradient(wanted: list[bool], result: Array, a: Any, b: Quantized, bias: Array | None, dtype: DType) -> Pullback:
    return partial(_backward, placement.location(result), b if wanted[0] else None, wanted[2])


def _backward_body(weight: Quantized | None, wants_bias: bool, dy: Array) -> tuple[Any, ...]:
    dx = None
    if weight is not None:
        wide = compute_dtype(dy.dtype) if isinstance(dy, np.ndarray) else dy.dtype
        dx = memory.in_dtype(gemm(_in_dtype(dy, wide), _in_dtype(weight, wide)), dy.dtype)
    return dx, None, bias_gradient(dy, dy.dtype) if wants_bias else None, None


def _both_ways(x: Array, block: tuple[int, int], plain: bool, transposed: bool) -> tuple[Any, Any]:
    quantize = reference.quantize_both_ways if isinstance(x, np.ndarray) else cuda.quantize_both_ways
    return quantize(x, block, plain, transposed)


def _fp8_forward(
    x: Array, weight: Array, bias: Array | None, dtype: DType, wants_dx: bool, wants_dweight: bool
) -> tuple[Array, Quantized | None, Quantized | None]:
    """The result, and the quantised transposes of x and the weight, which are all that the backward pass keeps."""
    qx, x_transposed = _both_ways(x, _ROW_BLOCK, True, wants_dweight)
    qweight, weight_transposed = _both_ways(weight, _WEIGHT_BLOCK, True, wants_dx)
    return _fp8_gemm(qx, qweight, bias, dtype, dtype), x_transposed, weight_transposed


def _fp8_gradient(wanted: list[bool], results: tuple[Any, ...], x: Array, *_: Any) -> Pullback:
    return partial(_fp8_backward, placement.location(x), *results[1:], wanted[2])


def _fp8_backward_body(
    x_transposed: Quantized | None, weight_transposed: Quantized | None, wants_bias: bool, dy: Array
) -> tuple[Any, ...]:
    qdy, dy_transposed = _both_ways(dy, _ROW_BLOCK, weight_transposed is not None, x_transposed is not None)
    product = partial(_fp8_gemm, bias=None, dtype=dy.dtype, wide=dy.dtype)
    dx = None if weight_transposed is None else product(qdy, weight_transposed)
    dweight = None if x_transposed is None else product(dy_transposed, x_transposed)
    return dx, dweight, bias_gradient(dy, dy.dtype) if wants_bias else None, None, None, None


multiply = Primitive("quantized_linear", _numpy, _cuda, _gradient)
_backward = Primitive("quantized_linear_backward", _backward_body, _backward_body)
multiply_in_fp8 = Primitive("fp8_linear", _fp8_forward, _fp8_forward, _fp8_gradient)
_fp8_backward = Primitive("fp8_linear_backward", _fp8_backward_body, _fp8_backward_body)
