"""Multiplies 16-bit activations by a quantised weight: chooses the kernel and its tiles, or widens the weight first."""

from cukern._base import call_log
from cukern._dispatch import Array
from cukern._ops.gemm import cuda
from cukern._ops.gemm import weight_only_kernels as kernels
from cukern._ops.quantized.array import Quantized
from cukern._ops.quantized.cuda import dequantize


def gemm(x: Array, weight: Quantized, bias: Array | None) -> Array:
    """x @ weight.T + bias, for a matrix `x` of 16-bit floats on the current GPU. `bias` has its dtype."""
    if x.size == 0 or weight.shape[0] == 0 or len(x) > 64 or kernels.unsupported_reason(x, weight):
        call_log.note("the weight is widened first")
        return cuda.gemm(x, dequantize(weight, x.dtype).T, bias)
    return kernels.by_mma(x, weight, bias, kernels.MmaTile(16, 64, 2, 4, 3, 2), 1)
