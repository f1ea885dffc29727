"""Validates an elementwise call: promotion, broadcasting and `out=`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cukern._base import BOOL, FLOAT64, INT8, UINT64, DType, compute_dtype, dtypes, float_name
from cukern._base.tape import untraced, wants_gradient
from cukern._cuda import plan_builder, steps
from cukern._cuda.plan_builder import Late
from cukern._dispatch import Array, checks, placement, planned, planned_with_late_numbers, value_checks
from cukern._expr.ops import OPS, Typing
from cukern._ops.elementwise.cuda import Call
from cukern._ops.elementwise.primitive import run


@planned_with_late_numbers
def apply(name: str, *operands: Any, out: Any = None) -> Array:
    """Runs the op of that name on arguments as a user gave them."""
    device, (*placed, out) = placement.place(**dict(zip(OPS[name].names, operands, strict=True)), out=out)
    out = None if out is None else checks.writable("out", out)
    call, canonical = resolve(name, device, placed, out)
    return run(call, device, *canonical) if out is None else _run_into(out, call, canonical)


def resolve(op_name: str, device: int | None, operands: list[Any], out: Array | None) -> tuple[Call, list[Any]]:
    """The call, and its operands as arrays and Python scalars."""
    op, array_dtypes, weak, shapes = OPS[op_name], [], [], {}
    for k, (name, x) in enumerate(zip(op.names, operands, strict=True)):
        is_condition = name == "cond"
        if isinstance(x, np.generic):
            own = checks.known_dtype(name, x.dtype)
            array_dtypes += [] if is_condition else [own]
            x = x.item()
        elif isinstance(x, int | float):
            if type(x) not in (bool, int, float, Late):
                x = int(x) if isinstance(x, int) else float(x)
            weak += [] if is_condition else [_for_validation(x)]
        else:
            x = checks.array(name, x, device)
            shapes[name] = x.shape
            array_dtypes += [] if is_condition else [x.dtype]
        if name not in shapes and (is_condition or op.typing is Typing.LOGICAL):
            x = bool(x)
        operands[k] = x
    shape = checks.broadcast_shape(**shapes)
    if out is not None:
        checks.broadcasts_to("the result", shape, out.shape, "the shape of out")
        shape = out.shape

    common = dtypes.promote(BOOL, *array_dtypes)
    for scalar in weak:
        common = dtypes.promote_weak(common, scalar)
    arithmetic = _arithmetic_dtype(op_name, common)
    if op.typing is Typing.COMPARISON:
        arithmetic, operands = _comparable(arithmetic, array_dtypes, operands)
    for name, x in zip(op.names, map(_for_validation, operands), strict=True):
        if isinstance(x, int):
            checks.fits(name, x, arithmetic)
    if op_name == "where" and "cond" in shapes and operands[0].dtype != BOOL:
        operands[0] = apply("not_equal", operands[0], 0)
    if op_name == "power" and not float_name(arithmetic):
        _check_exponent(_for_validation(operands[1]), device)
    op_name = "logical_not" if op_name == "invert" and arithmetic == BOOL else op_name
    return Call(op_name, shape, arithmetic, BOOL if op.gives_bool else arithmetic), operands


def _for_validation(x: Any) -> Any:
    """Replaces a late integer by a bound that fits the same dtypes, so that one plan serves a whole range of them."""
    return steps.classify(_end_of_range, x) if isinstance(x, Late) and isinstance(x.first_value, int) else x


def _end_of_range(x: int) -> int:
    """The nearest limit of an integer dtype that is at least as far from 0 as `x`."""
    for bits in (7, 8, 15, 16, 31, 32, 63, 64, 1023):  # 1023 for those that only a float holds
        if -(1 << bits) <= x < 1 << bits:
            return -(1 << bits) if x < 0 else (1 << bits) - 1
    return x


def _arithmetic_dtype(name: str, common: DType) -> DType:
    op = OPS[name]
    if op.typing is Typing.FLOAT or (name == "round" and common == BOOL):
        return dtypes.to_float(common)
    if op.typing is Typing.QUOTIENT and not float_name(common):
        return FLOAT64
    if op.typing is Typing.NOT_BOOL and common == BOOL:
        raise TypeError(f"x has dtype bool, for which ck.{name} is not defined; use the logical ops or ck.astype")
    if op.typing is Typing.BITS and float_name(common):
        raise TypeError(f"the common dtype of {' and '.join(op.names)} is {common}; ck.{name} takes integers and bool")
    return INT8 if op.typing is Typing.NUMBER and common == BOOL else common


def _comparable(dtype: DType, array_dtypes: list[DType], operands: list[Any]) -> tuple[DType, list[Any]]:
    """Returns a dtype and operands whose comparison in that dtype gives NumPy's result for the given operands."""
    if dtype == FLOAT64 and {each.kind for each in array_dtypes} == {"i", "u"}:
        arrays = [x for x in operands if not isinstance(x, int)]
        if len(arrays) == 2:
            return UINT64, _as_uint64(*arrays)
        dtype = arrays[0].dtype if arrays else UINT64
    for k, x in enumerate(operands):
        if not isinstance(x, int | float):
            continue
        if dtype.kind in "iu" and not np.iinfo(dtype).min <= _for_validation(x) <= np.iinfo(dtype).max:
            plan_builder.refuse()  # the result depends on the values themselves
            if not isinstance(other := operands[1 - k], int):
                operands[k] = math.inf if x > 0 else -math.inf
            else:
                operands[k], operands[1 - k] = (x > other) - (x < other), 0
            return FLOAT64, operands
        if compute_dtype(dtype) != dtype:
            operands[k] = held_by("xy"[k], x, dtype)
    return dtype, operands


def held_by(name: str, x: float, dtype: DType) -> float:
    """The Python scalar that an element of that dtype holds when it is set to `x`."""
    if isinstance(x, Late) and float_name(dtype):
        return steps.call(held_by, name, x, dtype)  # type: ignore[no-any-return]
    if dtype == BOOL:
        return bool(x)
    if isinstance(x, float) and not float_name(dtype):
        x = int(checks.finite_number(name, x))
    if isinstance(x, int):
        checks.fits(name, x, dtype)
    with np.errstate(over="ignore"):
        return float(np.array(float(x)).astype(dtype)) if float_name(dtype) else int(x)


def _as_uint64(x: Array, y: Array) -> list[Array]:
    """No dtype holds both int64 and uint64. A negative value and its partner are replaced by 0 and 1."""
    if x.dtype.kind == "u":
        return _as_uint64(y, x)[::-1]
    return [cast(apply("maximum", x, 0), UINT64), apply("where", apply("less", x, 0), 1, y)]


def _check_exponent(y: Any, device: int | None) -> None:
    need = "an integer cannot be raised to a negative integer power"
    if isinstance(y, int):
        if y < 0:
            raise ValueError(f"y is {y}; {need}")
    elif y.dtype.kind == "i":
        value_checks.in_range("y", y, device, 0, 2**64, ValueError, need)
        value_checks.wait()  # before `out` is written


def _run_into(out: Array, call: Call, operands: Sequence[Any]) -> Array:
    """Writes the result to `out`, which is writable and has the call's shape. It may overlap the inputs."""
    device, result = placement.location(out), call.result
    if any(map(wants_gradient, operands)):
        raise TypeError("writing to out would drop the gradient of an input; use the result that is returned")
    operands = list(map(untraced, operands))
    checks.same_kind("the result", result, "out", out.dtype)
    rounds_alike = result == compute_dtype(result) and float_name(result) and out.itemsize <= result.itemsize
    if out.dtype != result and not rounds_alike:
        return write(out, run(call, device, *operands))
    operands = [cast(x, x.dtype) if _would_be_overwritten(x, out) else x for x in operands]
    return run(call._replace(result=out.dtype), device, *operands, out=out)


def _would_be_overwritten(x: Any, out: Array) -> bool:
    """Whether an element of `x` may be written before it is read. The very same view is safe."""
    if isinstance(x, int | float) or not x.size or not out.size:
        return False
    is_alike = (x.itemsize, x.shape, x.strides) == (out.itemsize, out.shape, out.strides)
    facts = *placement.reach(x), *placement.reach(out), is_alike
    return steps.ask(_overlaps_unsafely, facts, [placement.address(x), placement.address(out)])


def _overlaps_unsafely(facts: tuple[int, int, int, int, bool], x: int, out: int) -> bool:
    x_low, x_high, out_low, out_high, is_alike = facts
    return x + x_low < out + out_high and out + out_low < x + x_high and not (is_alike and x == out)


def _copying(x: Any, shape: tuple[int, ...], dtype: DType) -> Call:
    if isinstance(x, int | float):
        return Call("cast", shape, dtype, dtype)
    return Call("move" if x.dtype == dtype else "cast", shape, x.dtype, dtype)


@planned
def cast(x: Array, dtype: DType) -> Array:
    """A new array, with its axes in the same order in memory."""
    return run(_copying(x, x.shape, dtype), placement.location(x), x)


@planned_with_late_numbers
def write(out: Array, x: Any) -> Array:
    """Sets `out` to an array that broadcasts to it, cast in any way, or to a scalar that its dtype holds."""
    return _run_into(out, _copying(x, out.shape, out.dtype), [x])
