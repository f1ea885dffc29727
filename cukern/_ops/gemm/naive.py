"""Launches kernels/gemm/naive.cu, for integers and booleans, and for many tiny matrices of 16-bit floats."""

from cukern._base import HALF_NAMES, DType, float_name, performance, unsigned_name
from cukern._cuda import Gpu, Grid, Kernel, broadcast_strides, layout
from cukern._dispatch import Array

_THREADS = 256
_MAX_MULTIPLY_ADDS, _MAX_K = 512, 32  # of a tiny GEMM, which would fill little of the tensor cores' smallest tile

KERNEL = Kernel(
    "gemm_naive", "kernels/gemm/naive.cu", element=("boolean", "uint8", "uint16", "uint32", "uint64", *HALF_NAMES)
)


def is_faster(gpu: Gpu, dtype: DType, batches: int, m: int, n: int, k: int) -> bool:
    """Whether this kernel beats the tensor cores at a batch of floats."""
    is_tiny = m * n * k <= _MAX_MULTIPLY_ADDS and k <= _MAX_K
    return float_name(dtype) in HALF_NAMES and is_tiny and batches > max(gpu.multiprocessors, 128)


def gemm(a: Array, b: Array, result: Array) -> None:
    """Sets the contiguous `result` to a @ b. No axis is empty."""
    if not float_name(a.dtype) and result.size * a.shape[-1] >= performance.LARGE_MULTIPLY_ADDS:
        performance.warn_of_cliff(
            "an integer matmul",
            f"a matmul of {a.dtype} takes a simple kernel, many times slower than one of floats; cast the operands to "
            "float32, which is exact while every sum is within 2**24, or to float64, which is exact within 2**53",
        )
    (*a_strides, a_stride), (*b_strides, b_stride, b_across) = (broadcast_strides(x, result.shape) for x in (a, b))
    KERNEL.launch(
        Grid.covering(result.size, _THREADS),
        float_name(a.dtype) or unsigned_name(a.dtype),
        result=result,
        a=a,
        b=b,
        results=result.size,
        k=a.shape[-1],
        a_stride=a_stride,
        b_stride=b_stride,
        axes=layout.merged(layout.axes_of(result.shape, (*a_strides, 0), (*b_strides, 0, b_across))),
    )
