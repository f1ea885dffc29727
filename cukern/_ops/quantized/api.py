"""ck.quantize and ck.dequantize."""

from typing import Any

from cukern._base import float_name
from cukern._base.tape import untraced, wants_gradient
from cukern._dispatch import Array, Primitive, checks, placement, planned
from cukern._ops import memory
from cukern._ops.quantized import array, cuda, formats, reference
from cukern._ops.quantized.array import Quantized


@planned
def quantize(x: Any, format: str, *, block: Any = None) -> Quantized:
    """`x` in fewer bits, with a float32 scale for each block that makes its largest magnitude the format's.

    Values round to the nearest, and saturate. A block that holds NaN or infinity stands for NaN throughout.

    Args:
        x: floats, with at least two axes.
        format: "e4m3" or "e5m2", the 8-bit floats; "int8"; or "int4".
        block: the rows and columns, of the last two axes, that share a scale, such as (1, 128) or (128, 128). By
            default it is a row, or for "int4" (1, 128).

    >>> q = ck.quantize([[127.0, -50.4], [0.0, 0.0]], "int8")
    >>> q.values.tolist(), float(q.scales[0, 0])
    ([[127, -50], [0, 0]], 1.0)
    """
    device, (x,) = placement.place(x=x)
    if wants_gradient(x):
        raise TypeError(
            "x is being differentiated, and ck.quantize would drop its gradient; pass ck.stop_gradient(x), "
            "or train with ck.linear(x, weight, precision='fp8')"
        )
    (x,) = memory.float_operands(device, x=untraced(x))
    if x.ndim < 2:
        raise ValueError(f"x has shape {x.shape}; it must have at least two axes, which the blocks divide")
    format = checks.one_of("format", format, formats.FORMATS)
    q: Quantized = _quantize(device, x, format, formats.checked_block(block, format, x.shape[-1]))
    return q


@planned
def dequantize(q: Quantized, dtype: Any) -> Array:
    """The array that `q` stands for: (value - zero) * scale in float32, or in float64 for that dtype, rounded once.

    >>> ck.dequantize(ck.quantize([[7.0, 2.4, -0.6]], "int4"), np.float32)
    array([[ 7.,  2., -1.]], dtype=float32)
    """
    if not isinstance(q, Quantized):
        raise TypeError(f"q must be a ck.Quantized, got a {type(q).__name__}")
    q, dtype = array.adopted("q", q), checks.dtype("dtype", dtype)
    if not float_name(dtype):
        raise TypeError(f"dtype is {dtype}; it must be float16, bfloat16, float32 or float64")
    return _dequantize(placement.location(q.values), q, dtype)


_quantize = Primitive("quantize", reference.quantize, cuda.quantize)
_dequantize = Primitive("dequantize", reference.dequantize, cuda.dequantize)
