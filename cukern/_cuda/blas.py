"""GEMM by cuBLAS, with float32 accumulation and no TF32."""

import ctypes
import threading
import weakref
from collections.abc import Callable
from ctypes import c_int64, c_void_p
from typing import Any, NamedTuple

from cukern._base import compute_dtype, float_name
from cukern._base.dtypes import UINT8
from cukern._cuda import graphs, libraries, runtime, steps

_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
# By the accumulator's size in bytes: the type of alpha and beta, and CUBLAS_COMPUTE_32F or _64F.
_COMPUTE_TYPES: dict[int, Any] = {4: (ctypes.c_float, 68), 8: (ctypes.c_double, 70)}
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_DEFAULT_ALGORITHM = -1
_WORKSPACE_BYTES = 32 * 2**20  # NVIDIA's advice for Hopper


class Matrices(NamedTuple):
    """A batch of matrices. Strides are in elements."""

    array: Any
    by_columns: bool
    leading_stride: int
    batch_stride: int


class _Handle:
    def __init__(self) -> None:
        library, handle = libraries.cublas(), c_void_p()
        _check(library.cublasCreate_v2(ctypes.byref(handle)))
        self.value, self.stream, self.workspace = handle, -1, 0
        weakref.finalize(self, library.cublasDestroy_v2, self.value).atexit = False
        _check(library.cublasSetMathMode(self.value, _DISALLOW_REDUCED_PRECISION_REDUCTION))

    def bind(self, stream: int, workspace: int) -> None:
        self.workspace = 0  # Setting the stream resets it, and the next call must know that if this one is interrupted.
        _check(libraries.cublas().cublasSetStream_v2(self.value, stream))
        _check(libraries.cublas().cublasSetWorkspace_v2(self.value, workspace, _WORKSPACE_BYTES))
        self.stream, self.workspace = stream, workspace


_handles = threading.local()  # A handle holds its stream, so threads cannot share one.


def _check(status: int) -> None:
    if status:
        raise (MemoryError if status == 3 else RuntimeError)(f"a cuBLAS call failed with status {status}")


def multiply(out: Any, a: Matrices, b: Matrices, sizes: tuple[int, int, int, int], *, add: bool) -> None:
    """Sets the contiguous `out` to a @ b, or adds that to it. `sizes` is the batches, M, N and K.

    `out` has the operands' dtype, or the one that they compute in.
    """
    batches, m, n, k = sizes
    # The workspace is a temporary like any other, so it belongs to this stream, graph or allocator. With one that
    # streams share, cuBLAS could choose other kernels while they run at once, and give other bits.
    workspace = runtime.empty((_WORKSPACE_BYTES,), UINT8)
    # cuBLAS stores by columns, so it is asked for the transpose, b^T a^T.
    gemm = _bound_gemm(b, a, Matrices(out, False, n, m * n), (batches, n, m, k), add)
    steps.call(graphs.call_opaque, gemm, steps.stream(), *map(steps.address, (workspace, b.array, a.array, out)))


def _bound_gemm(a: Matrices, b: Matrices, c: Matrices, sizes: tuple[int, ...], add: bool) -> Callable[..., None]:
    """cuBLAS's GEMM as a function of the stream and the addresses, with all else already converted to C types."""
    gemm, device = libraries.cublas().cublasGemmStridedBatchedEx_64, str(c.array.data.device_id)
    batches, m, n, k = map(c_int64, sizes)
    shape = int(a.by_columns), int(b.by_columns), m, n, k
    a_layout, b_layout, c_layout = (
        (_DATA_TYPES[str(float_name(x.array.dtype))], c_int64(x.leading_stride), c_int64(x.batch_stride))
        for x in (a, b, c)
    )
    scalar, compute_type = _COMPUTE_TYPES[compute_dtype(a.array.dtype).itemsize]
    alpha, beta = (scalar * 1)(1), (scalar * 1)(add)  # ctypes passes an array as a pointer to it

    def run(stream: int, workspace: int, at_a: int, at_b: int, at_c: int) -> None:
        handles = vars(_handles)
        handle = handles.get(device) or handles.setdefault(device, _Handle())
        if stream != handle.stream or workspace != handle.workspace:  # A pool mostly returns the same block again.
            handle.bind(stream, workspace)
        operands = c_void_p(at_a), *a_layout, c_void_p(at_b), *b_layout
        result = c_void_p(at_c), *c_layout
        _check(gemm(handle.value, *shape, alpha, *operands, beta, *result, batches, compute_type, _DEFAULT_ALGORITHM))

    return run
