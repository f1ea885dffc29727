"""ck.matmul, ck.linear and ck.outer."""

import math
from typing import Any

from cukern._base import DType, dtypes, performance
from cukern._base.tape import wants_gradient
from cukern._dispatch import Array, Shape, checks, placement, planned
from cukern._ops import memory, views
from cukern._ops.elementwise import engine
from cukern._ops.gemm import quantized
from cukern._ops.gemm.primitive import multiply
from cukern._ops.quantized import array
from cukern._ops.quantized.array import Quantized
from cukern._ops.quantized.formats import FLOAT8_NAMES
from cukern._ops.views import as_rows


@planned
def matmul(a: Any, b: Any) -> Array:
    """a @ b, as in NumPy: leading axes are batches and broadcast. 16-bit floats accumulate in float32.

    >>> ck.matmul([[1, 2], [3, 4]], [10, 1])
    array([12, 34])
    """
    device, (a, b) = promoted(a=a, b=b)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-2:][0]:
        raise ValueError(f"a has shape {a.shape} and b {b.shape}; a must have as many columns as b has rows")
    if not checks.can_broadcast(a.shape[:-2], b.shape[:-2]):
        raise ValueError(f"a has shape {a.shape} and b {b.shape}; their batch axes must broadcast together")
    if b.ndim == 1:
        return views.reshape(matmul(a, views.index(b, (..., None))), a.shape[:-1])
    if a.ndim == 1 and b.ndim > 2:
        return views.index(matmul(views.reshape(a, (1, a.size)), b), (..., 0, slice(None)))
    return multiply(device, a, b, None, False)[0]


@planned
def linear(x: Any, weight: Any, bias: Any = None, *, precision: str | None = None, out_dtype: Any = None) -> Array:
    """x @ weight.T + bias, rounded once. `x` is (..., inputs), `weight` (outputs, inputs) and `bias` (outputs,).

    `weight` may be a `ck.Quantized`. If it is of 8-bit floats, so may `x` be.

    Args:
        precision: "fp8" quantises plain operands to e4m3 by blocks, here and in both products of the backward pass.
        out_dtype: for a quantised `x`, the dtype of the result, to which `bias` is cast. By default it is bfloat16.

    >>> ck.linear([1.0, 2.0], [[1, 1], [1, -1]], [10, 20])
    array([13., 19.])
    >>> ck.linear([1.0, 2.0], ck.quantize([[7.0, 0.9], [7.0, -3.2]], "int4"))
    array([9., 1.])
    """
    if out_dtype is not None and not isinstance(x, Quantized):
        raise ValueError("out_dtype is only for a quantised x; otherwise the result has the dtype of the arrays")
    if checks.one_of("precision", precision, ("fp8", None)):
        return _linear_in_fp8(x, weight, bias)
    if isinstance(x, Quantized):
        return _linear_of_float8(x, weight, bias, "bfloat16" if out_dtype is None else out_dtype)
    if isinstance(weight, Quantized):
        return _linear_of_quantized_weight(x, weight, bias)
    device, (x, weight, bias) = promoted(x=x, weight=weight, bias=bias)
    check_layer("x", x.shape, "", weight, bias)
    return multiply(device, x, weight, bias, True)[0]


def _linear_in_fp8(x: Any, weight: Any, bias: Any) -> Array:
    if isinstance(x, Quantized) or isinstance(weight, Quantized):
        raise ValueError("precision='fp8' quantises plain arrays; leave it out, and pass both x and weight quantised")
    device, (x, weight, bias) = placement.place(x=x, weight=weight, bias=bias)
    dtype = checks.common_float_dtype(x=x, weight=weight, bias=bias)
    x, weight = checks.floats("x", x, dtype, device), checks.floats("weight", weight, dtype, device)
    bias = _bias_in(dtype, bias, device)
    check_layer("x", x.shape, "", weight, bias)
    wanted = wants_gradient(x), wants_gradient(weight)
    result = quantized.multiply_in_fp8(device, as_rows(x), weight, bias, dtype, *wanted)[0]
    return _unfolded(result, x.shape)


def _linear_of_float8(x: Quantized, weight: Any, bias: Any, out_dtype: Any) -> Array:
    for name, operand in ("x", x), ("weight", weight):
        if not isinstance(operand, Quantized) or operand.format not in FLOAT8_NAMES:
            raise TypeError(
                f"{name} is {operand.format if isinstance(operand, Quantized) else 'not quantised'}; if x is "
                "quantised, both it and weight must be e4m3 or e5m2. Otherwise pass ck.dequantize(x, dtype)"
            )
    x, weight, dtype = array.adopted("x", x), array.adopted("weight", weight), checks.dtype("out_dtype", out_dtype)
    device, (*_, bias) = placement.place(x=x.values, weight=weight.values, bias=bias)
    bias = _bias_in(checks.float_dtype("the result", dtype), bias, device)
    check_layer("x", x.shape, "", weight, bias)
    return _unfolded(quantized.multiply(device, array.as_rows(x), weight, bias, dtype), x.shape)


def _linear_of_quantized_weight(x: Any, weight: Quantized, bias: Any) -> Array:
    weight = array.adopted("weight", weight)
    device, (x, _, bias) = placement.place(x=x, weight=weight.values, bias=bias)
    dtype = checks.common_float_dtype(x=x, bias=bias)
    x, bias = memory.float_operand("x", x, dtype, device), _bias_in(dtype, bias, device)
    check_layer("x", x.shape, "", weight, bias)
    return _unfolded(quantized.multiply(device, as_rows(x), weight, bias, dtype), x.shape)


def _bias_in(dtype: DType, bias: Any, device: int | None) -> Array | None:
    return None if bias is None else memory.float_operand("bias", bias, dtype, device)


def _unfolded(rows: Array, x_shape: Shape) -> Array:
    return rows if len(x_shape) == 2 else views.reshape(rows, (*x_shape[:-1], rows.shape[1]))


@planned
def outer(a: Any, b: Any) -> Array:
    """The matrix of a[i] * b[j], for flattened a and b.

    >>> ck.outer([1, 2], [10, 100])
    array([[ 10, 100],
           [ 20, 200]])
    """
    device, (a, b) = placement.place(a=a, b=b)
    a, b = checks.array("a", a, device), checks.array("b", b, device)
    return engine.apply("multiply", views.reshape(a, (a.size, 1)), views.reshape(b, (1, b.size)))


def promoted(**operands: Any) -> tuple[int | None, list[Array]]:
    """The device of a call, and its arguments as arrays of one dtype. A bias may be None."""
    device, given = checks.arrays({name: x for name, x in operands.items() if x is not None or "bias" not in name})
    dtype = dtypes.promote(*(x.dtype for x in given.values()))
    warn_if_widened(device, dtype, given)
    return device, [memory.in_dtype(given[name], dtype) if name in given else None for name in operands]


def warn_if_widened(device: int | None, dtype: DType, operands: dict[str, Any]) -> None:
    """Warns if a large product on a GPU casts a 16-bit matrix up to `dtype`. The first two operands are its factors."""
    if device is None or dtype.itemsize <= 2:
        return
    arrays = {name: x for name, x in operands.items() if placement.is_array(x)}
    narrow = [name for name, x in arrays.items() if x.ndim > 1 and dtypes.float_name(x.dtype) in dtypes.HALF_NAMES]
    if not narrow or len(arrays) < 2:
        return
    (a, b, *_), name = arrays.values(), narrow[0]
    products = max(a.size * math.prod(b.shape[-2:]), b.size * math.prod(a.shape[-2:])) // max((1, *a.shape[-1:]))
    if products >= performance.LARGE_MULTIPLY_ADDS or arrays[name].size >= performance.LARGE_ELEMENTS:
        half = arrays[name].dtype
        other = next(each for each, x in arrays.items() if x.dtype != half)
        performance.warn_of_cliff(
            "a widened matrix",
            f"{name} is {half} but {other} is {arrays[other].dtype}, so each call copies {name} to {dtype} and "
            f"multiplies in that, several times more slowly than in {half}; cast {other} to {half} with ck.astype",
        )


def check_layer(name: str, shape: Shape, prefix: str, weight: Array, bias: Array | None) -> None:
    """Checks a layer against its input's shape. The messages call its arrays `prefix` + "weight" and "bias"."""
    if len(weight.shape) != 2 or shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"{name} has shape {shape} and {prefix}weight {weight.shape}; "
            "they must be (..., inputs) and (outputs, inputs)"
        )
    checks.has_shape(f"{prefix}bias", bias, weight.shape[:1], f"one for each row of {prefix}weight")
