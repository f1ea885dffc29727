"""GEMMs into arrays that the caller owns, for operators that work in chunks. They have no gradient.

`a` and `b` are untraced matrices of one float dtype, which share no memory with the destination.
"""

from cukern._cuda import CHUNK_BYTES, runtime
from cukern._dispatch import Array, Primitive, placement
from cukern._ops import memory
from cukern._ops.elementwise import engine
from cukern._ops.gemm import cuda, hopper
from cukern._ops.gemm.api import matmul


def gemm_into(out: Array, a: Array, b: Array) -> Array:
    """Sets `out`, of their dtype, to a @ b. It is fastest if each row of `out` is contiguous and starts on 16 bytes.

    Such a row owns the rest of its last 16 bytes, which may be overwritten.
    """
    return _gemm_into(placement.location(out), out, a, b)


def gemm_accumulate(total: Array, a: Array, b: Array, *, first: bool) -> Array:
    """Adds a @ b to `total`, or sets it if `first`. `total` has their accumulator's dtype, so no term is rounded.

    It is fastest if `total` is contiguous, by rows or by columns.
    """
    _accumulate(placement.location(total), total, a, b, first)
    return total


def _composed_into(out: Array, a: Array, b: Array) -> Array:
    return engine.write(out, matmul(a, b))


def _composed_total(total: Array, a: Array, b: Array, first: bool) -> Array:
    return _set_or_add(total, matmul(memory.in_dtype(a, total.dtype), memory.in_dtype(b, total.dtype)), first)


def _set_or_add(total: Array, term: Array, first: bool) -> Array:
    return engine.write(total, term) if first else engine.apply("add", total, term, out=total)


def _has_rows_on(x: Array, alignment: int) -> bool:
    down, across = x.strides
    return bool(across == x.itemsize and down > 0 and down % alignment == 0 and x.data.ptr % alignment == 0)


def _cuda_into(out: Array, a: Array, b: Array) -> Array:
    gpu = runtime.gpu(out.data.device_id)
    if not (hopper.is_fast_unsplit(gpu, a.dtype, len(a), b.shape[1], len(b)) and _has_rows_on(out, CHUNK_BYTES)):
        return _composed_into(out, a, b)
    hopper.gemm_unsplit(a, b, "AddBias", "tma", out=[out])
    return out


def _cuda_total(total: Array, a: Array, b: Array, first: bool) -> Array:
    if total.strides[0] < total.strides[1]:
        total, a, b = total.T, b.T, a.T
    gpu, sizes = runtime.gpu(total.data.device_id), (len(a), b.shape[1], len(b))
    reason = hopper.unsupported_reason(gpu, a.dtype, *sizes)
    if not all(sizes) or (reason and not total.flags.c_contiguous):
        return _composed_total(total, a, b, first)
    if reason:  # cuBLAS takes 16-bit operands as they are, which keeps them on the tensor cores.
        cuda.gemm_by_cublas(total, a, b, add=not first)
        return total
    if hopper.uses_split_k(gpu, *sizes):  # The total is then small, and a temporary is cheap.
        is_direct = first and total.flags.c_contiguous and _has_rows_on(total, CHUNK_BYTES)
        term = total if is_direct else runtime.empty(total.shape, total.dtype)
        hopper.gemm(gpu, a, b, None, term)
        return total if is_direct else _set_or_add(total, term, first)
    if total.shape[1] % 2 or not _has_rows_on(total, 2 * total.itemsize):  # the kernel takes columns in pairs
        return _composed_total(total, a, b, first)
    hopper.gemm_unsplit(a, b, "Accumulate", "store_f32" if first else "add_f32", array=total)
    return total


_gemm_into = Primitive("gemm_into", _composed_into, _cuda_into)
_accumulate = Primitive("gemm_accumulate", _composed_total, _cuda_total)
