"""Casts, copies, and the functions that write in place."""

import math
from typing import Any

from cukern._base import DType, dtypes, untraced
from cukern._cuda import CHUNK_BYTES, round_up
from cukern._dispatch import Array, Primitive, checks, placement, planned, planned_with_late_floats
from cukern._ops.elementwise import engine


@planned
def astype(x: Any, dtype: Any) -> Array:
    """A copy of `x` in another dtype. Floats round to the nearest, and towards zero on the way to integers.

    >>> ck.astype([257.0, 0.1], ck.bfloat16).tolist()
    [256.0, 0.10009765625]
    """
    _, x = checks.alone("x", x)
    return engine.cast(x, checks.dtype("dtype", dtype))


@planned
def ascontiguousarray(x: Any) -> Array:
    """`x` itself if its elements lie in C order without gaps, and otherwise a copy in which they do.

    >>> ck.ascontiguousarray(np.ones((2, 3)).T).strides
    (16, 8)
    """
    _, x = checks.alone("x", x)
    return contiguous(x)


def fill(x: Array, value: Any) -> None:
    """Sets every element of `x` to a scalar, in place.

    >>> x = np.zeros(3)
    >>> ck.fill(x[1:], 7)
    >>> x
    array([0., 7., 7.])
    """
    device, (x, value) = placement.place(x=x, value=value)
    x = checks.writable("x", x)
    engine.write(x, scalar("value", checks.constant("value", value), x.dtype, device))


@planned_with_late_floats
def copyto(dst: Array, src: Any) -> None:
    """Copies `src`, broadcast and cast, into `dst`. They may overlap. Floats do not go into integers.

    >>> x = np.arange(4.0)
    >>> ck.copyto(x[1:], x[:-1])
    >>> x
    array([0., 0., 1., 2.])
    """
    device, (dst, src) = placement.place(dst=dst, src=src)
    dst = checks.writable("dst", dst)
    engine.write(dst, operand_for("src", checks.constant("src", src), dst.shape, dst.dtype, "dst", device))


def accumulate_grad(dst: Array, grad: Any, rate: float = 1.0) -> None:
    """Adds `rate * grad` to `dst` in place, with one rounding. `grad` may have another dtype.

    >>> total = np.ones(2, np.float32)
    >>> ck.accumulate_grad(total, np.array([2, 4], ck.bfloat16), 0.5)
    >>> total
    array([2., 3.], dtype=float32)
    """
    _accumulate(dst, grad, checks.finite_number("rate", rate))


@planned_with_late_floats
def _accumulate(dst: Array, grad: Any, rate: float) -> None:
    device, (dst, grad) = placement.place(dst=dst, grad=grad)
    checks.float_dtype("dst", checks.writable("dst", dst).dtype)
    grad = checks.array("grad", checks.constant("grad", grad), device)
    checks.broadcasts_to("grad", grad.shape, dst.shape, "the shape of dst")
    engine.apply("add_scaled", dst, grad, rate, out=dst)


def scalar(name: str, value: Any, dtype: DType, device: int | None) -> Any:
    """An adopted argument as a Python scalar or a 0-d array that `dtype` holds."""
    if not isinstance(value, int | float):
        is_array = placement.is_array(value)
        value = checks.array(name, value, device if is_array else None)
        if value.ndim:
            raise ValueError(f"{name} has shape {value.shape}; it must be a scalar")
        if is_array:
            return in_dtype(value, dtype)
        value = value.item()
    return engine.held_by(name, value, dtype)


def operand_for(name: str, x: Any, shape: tuple[int, ...], dtype: DType, target: str, device: int | None) -> Any:
    """An adopted argument that may be written to an array of this shape and dtype."""
    if isinstance(x, int | float):
        checks.same_kind(name, dtypes.promote_weak(dtype, x), target, dtype)
        return engine.held_by(name, x, dtype)
    x = checks.array(name, x, device)
    checks.same_kind(name, x.dtype, target, dtype)
    checks.broadcasts_to(name, x.shape, shape, f"the shape that {target} needs")
    return x


def float_operands(device: int | None, **operands: Any) -> list[Array]:
    """Adopted arguments as arrays of one float dtype. Lists take the dtype and place of the arrays beside them."""
    dtype = checks.common_float_dtype(**operands)
    return [float_operand(name, x, dtype, device) for name, x in operands.items()]


def float_operand(name: str, x: Any, dtype: DType, device: int | None) -> Array:
    """An adopted argument, which must be a list or an array of floats, as an array of `dtype`."""
    return in_dtype(checks.floats(name, x, dtype, device), dtype)


def in_dtype(x: Array, dtype: DType) -> Array:
    return x if x.dtype == dtype else engine.cast(x, dtype)


def contiguous(x: Array) -> Array:
    return x if untraced(x).flags.c_contiguous else copy(x)


def full(shape: tuple[int, ...], value: Any, dtype: DType, device: int | None) -> Array:
    """A new array in C order. `value` is a scalar that the dtype holds, or an array that broadcasts."""
    return engine.write(placement.empty(shape, dtype, device), value)


_copy = Primitive("copy", full, full, lambda *_: lambda dy: (None, dy, None, None))


def copy(x: Array, shape: tuple[int, ...] | None = None, dtype: DType | None = None) -> Array:
    """A new array in C order, broadcast to `shape`."""
    device = placement.location(x)
    return _copy(device, x.shape if shape is None else shape, x, dtype or x.dtype, device)


def has_aligned_rows(x: Array, alignment: int = CHUNK_BYTES) -> bool:
    """Whether each run along the last axis is contiguous, and starts on a multiple of `alignment` bytes."""
    strides = (stride for size, stride in zip(x.shape[:-1], x.strides, strict=False) if size != 1)
    return x.strides[-1] == x.itemsize and math.gcd(placement.address(x), *strides) % alignment == 0


def has_whole_chunks(x: Array, chunk_bytes: int = CHUNK_BYTES) -> bool:
    """Whether each run along the last axis is contiguous, and starts and ends on a chunk's boundary."""
    return has_aligned_rows(x, chunk_bytes) and x.shape[-1] * x.itemsize % chunk_bytes == 0


def padded_copy(x: Array, shape: tuple[int, ...]) -> Array:
    """`x` broadcast to `shape`, in new memory where each run along the last axis starts on 16 bytes."""
    return engine.write(padded_empty(shape, x.dtype, placement.location(x)), x)


def zero_padded_copy(x: Array, multiple: int, dtype: DType | None = None) -> Array:
    """A copy whose last axis is extended with zeros to a multiple of `multiple`."""
    size = x.shape[-1]
    shape = *x.shape[:-1], round_up(size, multiple)
    padded = placement.empty(shape, x.dtype if dtype is None else dtype, placement.location(x))
    if size % multiple:
        engine.write(padded[..., size:], 0)
    engine.write(padded[..., :size], x)
    return padded


def padded_empty(shape: tuple[int, ...], dtype: DType, device: int | None) -> Array:
    unit = CHUNK_BYTES // dtype.itemsize
    return placement.empty((*shape[:-1], round_up(shape[-1], unit)), dtype, device)[..., : shape[-1]]
