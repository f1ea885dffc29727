"""What each op that can be fused does to symbolic arrays.

A rule takes the op's name, a way to make a `Value` of an array, the device, and the op's arguments by their names.
"""

import contextvars
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from cukern._base import FLOAT64, UINT32, UINT64, DType, compute_dtype, float_name
from cukern._base.symbolic import Symbolic
from cukern._dispatch import checks
from cukern._expr.graph import Node
from cukern._expr.ops import COMPARISON, OPS
from cukern._ops import memory, random
from cukern._ops.elementwise import engine
from cukern._transforms.fuse import formulas, values
from cukern._transforms.fuse.values import Value, by_rows, combine, number


class Context(NamedTuple):
    function: Callable[..., Any]
    arguments: dict[str, Any]
    device: int | None
    value_of: Callable[[Any], Value]  # for a symbol or an array
    refuse: Callable[[str, str], NoReturn]  # takes what cannot be traced, and the remedy

    @property
    def name(self) -> str:
        return self.function.__name__

    def array(self, name: str) -> Value:
        return self.value_of(checks.array(name, self.arguments[name], self.device))

    def result_dtype(self, **replaced: Any) -> DType:
        """Calls the op on the host, with one element for each symbol. That also validates its options."""
        arguments = {name: _stand_in(x) for name, x in (self.arguments | replaced).items()}
        result = contextvars.Context().run(self.function, **arguments)  # out of the sight of ck.explain
        return (result[0] if isinstance(result, tuple) else result).dtype  # type: ignore[no-any-return]


def _stand_in(x: Any) -> Any:
    if not isinstance(x, Symbolic | Value):
        return x
    return np.zeros(x.shape if 0 in x.shape else (1,) * len(x.shape), x.node.dtype if isinstance(x, Value) else x.dtype)


def _elementwise(context: Context) -> Value:
    name, given, out = (context.arguments[key] for key in ("name", "operands", "out"))
    if out is not None:
        context.refuse(f"ck.{name} with out=", "return the result instead")
    call, operands = engine.resolve(name, context.device, list(given), None)
    dtype = call.arithmetic
    arrays = [context.value_of(x) for x in operands if not isinstance(x, int | float)]
    if OPS[name].typing is COMPARISON and dtype != compute_dtype(dtype) and not all(map(values.is_rounded, arrays)):
        # `resolve` has rounded a number to 16 bits, which is right only beside values that are rounded too.
        operands = [old if isinstance(old, int | float) else new for old, new in zip(given, operands, strict=True)]
    if name == "power" and type(operands[1]) is int and operands[1] in (2, 3):
        base = context.value_of(operands[0])
        return combine(lambda x: x.to(dtype).square() if operands[1] == 2 else x.to(dtype).square() * x, base)
    if name == "divide" and isinstance(operands[1], int | float) and _has_inverse(operands[1]):
        return combine(
            lambda x, *y: x.to(dtype).divide_by(*y), context.value_of(operands[0]), *_divisor(operands[1], dtype)
        )
    inputs = [number(x, dtype) if isinstance(x, int | float) else context.value_of(x) for x in operands]
    return combine(lambda *nodes: Node(call.op, tuple(x.to(dtype) for x in nodes), call.result), *inputs)


def _has_inverse(y: float) -> bool:
    return not 0 < abs(y) < 1e-37 and not 1e37 < abs(y) < math.inf


def _divisor(y: float, dtype: DType) -> tuple[Value, Value]:
    """The last two operands of "divide_by"."""
    with np.errstate(divide="ignore"):
        return number(y, dtype), number(float(1 / compute_dtype(dtype).type(y)), dtype)


def _inverse(count: float, dtype: DType) -> Value:
    return _divisor(count, dtype)[1]


def _exponent_check(context: Context) -> Value:
    context.refuse(
        "ck.power of integers with an array of signed exponents, whose values it cannot check",
        "use floats, or unsigned exponents",
    )


def _cast(context: Context) -> Value:
    dtype = checks.dtype("dtype", context.arguments["dtype"])
    return combine(lambda x: x.rounded_to(dtype), context.array("x"))


def _stop_gradient(context: Context) -> Value:
    return combine(lambda x: x.stop_gradient(), context.array("x"))


def _masked_fill(context: Context) -> Value:
    x, mask, fill = context.array("x"), context.array("mask"), context.arguments["value"]
    checks.has_shape("value", fill if isinstance(fill, Symbolic) else None, (), "a scalar")
    dtype = context.result_dtype(x=x, mask=mask)
    checks.broadcasts_to("mask", mask.shape, x.shape, "the shape of x")
    fill = (
        context.value_of(fill)
        if isinstance(fill, Symbolic)
        else number(memory.scalar("value", fill, dtype, None), dtype)
    )
    return combine(lambda x, mask, fill: mask.where(fill.rounded_to(dtype), x), x, mask, fill)


def _dropout(context: Context) -> Value:
    x = context.value_of(checks.floats("x", context.arguments["x"], FLOAT64, context.device))
    dtype, seed = x.node.dtype, random.checked_seed(context.arguments["seed"])
    threshold, scale = random.dropout_factors(context.arguments["rate"])
    numbers = number(threshold, UINT32), number(scale, dtype)
    seed = number(seed, UINT64) if isinstance(seed, int) else context.value_of(seed)
    return combine(random.dropped, x, seed, values.positions(x.shape), *numbers)


def _require_last_axis(context: Context, x: Value) -> None:
    axis, rank = context.arguments["axis"], len(x.shape)
    if (tuple(range(rank)) if axis is None else checks.axes("axis", axis, rank)) != tuple(range(rank))[-1:]:
        raise TypeError(
            f"ck.fuse can fuse ck.{context.name} only over the last axis, but axis is {axis} and x has shape "
            f"{x.shape}; do that part outside the fused function"
        )


def _reduction(context: Context) -> Value:
    name, x = context.name, context.array("x")
    dtype = context.result_dtype()
    _require_last_axis(context, x)
    wide = FLOAT64 if x.node.dtype == FLOAT64 and float_name(dtype) else dtype  # `dtype=` rounds only the total.
    width, real = x.shape[-1] if x.shape else 1, wide if float_name(dtype) else FLOAT64
    rows = partial(by_rows, shape=x.shape[:-1] + (1,) * (bool(context.arguments["keepdims"]) and bool(x.shape)))
    if merge := {"sum": "add", "max": "maximum", "min": "minimum"}.get(name):
        return rows(lambda x: x.to(wide).reduce(merge).to(dtype), x)
    if name == "prod":  # The range of float64 keeps a product of narrower floats from overflowing on the way.
        return rows(lambda x: x.to(FLOAT64 if float_name(dtype) else dtype).reduce("multiply").to(dtype), x)
    if name in ("any", "all"):
        return rows(partial(formulas.holds, merge="maximum" if name == "any" else "minimum"), x)
    if name in ("argmax", "argmin"):
        return rows(partial(formulas.first_position, merge=f"{name[3:]}imum"), x, values.positions(x.shape[-1:]))
    if name == "mean":
        return rows(lambda x, *n: x.to(wide).reduce("add").to(real).divide_by(*n).to(dtype), x, *_divisor(width, real))
    if name in ("var", "std"):
        formula = formulas.variance if name == "var" else formulas.deviation
        numbers = _inverse(width, dtype), _inverse(max(width - float(context.arguments["ddof"]), 0), dtype)
        return rows(lambda x, *inverses: formula(x.to(dtype), *inverses), x, *numbers)
    return rows(lambda x: getattr(formulas, name)(x.to(dtype)), x)


def _softmax(context: Context) -> Value:
    context.result_dtype()
    _require_last_axis(context, x := context.array("x"))
    return by_rows(getattr(formulas, context.name), x)


def _norm(context: Context) -> Value | tuple[Value, Value]:
    given = {name: x for name, x in context.arguments.items() if name != "eps" and x is not None}
    list_dtype = checks.common_float_dtype(**given)
    arrays = {name: context.value_of(checks.floats(name, x, list_dtype, context.device)) for name, x in given.items()}
    x = arrays["x"]
    checks.has_shape("residual", arrays.get("residual"), x.shape, "as x has")
    for name in ("weight", "bias"):
        checks.has_shape(name, arrays.get(name), x.shape[-1:], "the last axis of x")
    dtype = context.result_dtype(**arrays)
    x = combine(lambda x: x.to(dtype), x)
    if "residual" in arrays:
        x = combine(lambda x, residual: x + residual, x, arrays["residual"])
    numbers = _inverse(x.shape[-1], dtype), number(float(context.arguments["eps"]), dtype)
    y = by_rows(getattr(formulas, context.name.removeprefix("add_")), x, *numbers)
    y = combine(lambda y, weight: y * weight, y, arrays["weight"]) if "weight" in arrays else y
    y = combine(lambda y, bias: y + bias, y, arrays["bias"]) if "bias" in arrays else y
    return (y, x) if "residual" in arrays else y


Rule = Callable[[Context], Value | tuple[Value, ...]]
_REDUCTIONS = "sum mean prod max min any all argmax argmin var std norm logsumexp"
# By the name of the function. The public elementwise functions need none, since they call `apply` and `cast`.
ELEMENTWISE: dict[str, Rule] = {
    "apply": _elementwise,
    "in_range": _exponent_check,
    "cast": _cast,
    "astype": _cast,
    "untraced": _stop_gradient,
    "masked_fill": _masked_fill,
}
RULES: dict[str, Rule] = {
    **ELEMENTWISE,
    "_dropout": _dropout,
    **dict.fromkeys(_REDUCTIONS.split(), _reduction),
    **dict.fromkeys(["softmax", "log_softmax"], _softmax),
    **dict.fromkeys(["layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm"], _norm),
}
