"""Products into arrays that the caller owns, for operators that work in chunks. They have no gradient.

`a` and `b` are untraced matrices of one float dtype, which share no memory with the destination.
"""

from cukern._arrays import Array
from cukern._ops import memory
from cukern._ops.elementwise import engine
from cukern._ops.products.api import matmul


def multiply_into(out: Array, a: Array, b: Array) -> Array:
    """Sets `out`, of their dtype, to a @ b. It is fastest if each row of `out` is contiguous and starts on 16 bytes.

    Such a row owns the rest of its last 16 bytes, which may be overwritten.
    """
    return engine.write(out, matmul(a, b))


def accumulate_product(total: Array, a: Array, b: Array, *, first: bool) -> Array:
    """Adds a @ b to `total`, or sets it if `first`. That has the dtype which they compute in: no term is rounded.

    It is fastest if `total` is contiguous, by rows or by columns.
    """
    term = matmul(memory.in_dtype(a, total.dtype), memory.in_dtype(b, total.dtype))
    return engine.write(total, term) if first else engine.apply("add", total, term, out=total)
