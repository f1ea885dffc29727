"""Validation of arguments. It runs before dispatch, so that NumPy and CUDA calls fail with the same words."""

import math
import numbers
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np

from cukern._base import dtypes
from cukern._base.dtypes import FLOAT64, DType, compute_dtype, device_name, float_name, is_same_kind, ml_dtypes, promote
from cukern._base.tape import untraced, wants_gradient
from cukern._cuda import layout, plan_builder, runtime
from cukern._dispatch.placement import Array, adopt, asnumpy, is_array, is_read_only, location, move, place

_checking_values: ContextVar[bool] = ContextVar("checking_values", default=True)
are_on = _checking_values.get


@contextmanager
def checks(enabled: bool) -> Iterator[None]:
    """Turns the range check of lengths and indices on or off, for this thread, inside a `with` block.

    For an array on a GPU the check waits for the work that is ahead of it in the stream. With checks off, a value out
    of range still touches no memory out of bounds, but the rows that depend on it come out as NaN.

    >>> x = np.ones((1, 2, 1, 1))
    >>> with ck.checks(False):
    ...     ck.attention(x, x, x, kv_lengths=[3]).ravel()
    array([nan, nan])
    """
    token = _checking_values.set(flag("enabled", enabled))
    try:
        yield
    finally:
        _checking_values.reset(token)


def flag(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    if isinstance(value, np.bool_ | numbers.Integral) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, got {_summary(value)}")


def one_of(name: str, value: Any, choices: Collection[str | None]) -> Any:
    if not isinstance(value, str | None) or value not in choices:
        *others, last = map(repr, choices)
        raise ValueError(f"{name} must be {', '.join(others)} or {last}, got {shown(value)}")
    return value


def function(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, got a {type(value).__name__}")


def path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a string or a path, got a {type(value).__name__}")
    return Path(value).expanduser()


def finite_number(name: str, value: Any) -> float:
    is_real = isinstance(value, numbers.Real) or (isinstance(value, np.generic) and float_name(value.dtype))
    if isinstance(value, bool) or not is_real:
        raise TypeError(f"{name} must be a real number, got {_summary(value)}")
    if isinstance(value, int):
        fits(name, value, FLOAT64)
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def integer(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {_summary(value)}")
    return int(value)


def integer_in(name: str, value: Any, low: int, high: int, why: str = "") -> int:
    if not low <= (number := integer(name, value)) <= high:
        raise ValueError(f"{name} must be from {low} to {high}{why}, got {number}")
    return number


def at_least_one(name: str, value: Any) -> int | None:
    """A count that the caller may leave to be chosen."""
    count = None if value is None else integer(name, value)
    if count is not None and count < 1:
        raise ValueError(f"{name} must be at least 1, or None to have it chosen, got {count}")
    return count


def number_in(name: str, value: Any, low: float, high: float = math.inf) -> float:
    number = finite_number(name, value)
    if not low <= number <= high:
        raise ValueError(
            f"{name} must be {f'at least {low}' if high == math.inf else f'from {low} to {high}'}, got {value}"
        )
    return number


def integers(name: str, value: Any) -> tuple[int, ...]:
    """One integer, or a sequence of them."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, tuple | list | range):
        return tuple(integer(f"each item of {name}", each) for each in value)
    return (integer(name, value),)


def positions(name: str, chosen: Sequence[int], count: int) -> list[int]:
    """Distinct positions among a call's `count` positional arguments. A negative one counts from the end."""
    if outside := [i for i in chosen if not -count <= i < count]:
        raise ValueError(
            f"{name} names argument {outside[0]}, but the call has {count} positional arguments; keyword arguments "
            "do not count"
        )
    found = [i % count for i in chosen]
    if len(set(found)) < len(found):
        raise ValueError(f"{name} is {tuple(chosen)}; it must not name an argument twice")
    return found


def axis(name: str, value: Any, ndim: int) -> int:
    number = integer(name, value)
    if not -ndim <= number < ndim:
        raise np.exceptions.AxisError(f"{name} is {number}, which is out of bounds for an array of dimension {ndim}")
    return number % ndim


def axes(name: str, value: Any, ndim: int) -> tuple[int, ...]:
    """Distinct axes that are not negative, in the order given."""
    chosen = tuple(axis(name, each, ndim) for each in integers(name, value))
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"{name} is {value}; it must not name an axis twice")
    return chosen


def dtype(name: str, value: Any) -> DType:
    """An argument that gives the result's dtype, in any way that NumPy takes or as "bfloat16"."""
    if isinstance(value, tuple | list):
        plan_builder.refuse()  # NumPy prints the items that it rejects, and a placeholder cannot be read.
    try:
        parsed = np.dtype(ml_dtypes().bfloat16 if isinstance(value, str) and value == "bfloat16" else value)
    except TypeError:
        raise TypeError(f"{name} must be one of NumPy's or ck.bfloat16, got {shown(value)}") from None
    return known_dtype("the result", parsed)


def known_dtype(name: str, dtype: DType) -> DType:
    if not device_name(dtype):
        raise TypeError(f"{name} has dtype {dtype}; it must be bool, an integer, float16, bfloat16, float32 or float64")
    return dtype


def float_dtype(name: str, dtype: DType) -> DType:
    if not float_name(dtype):
        raise TypeError(f"{name} has dtype {dtype}; it must be float16, bfloat16, float32 or float64")
    return dtype


def fits(name: str, x: int, dtype: DType) -> None:
    if float_name(dtype):
        if abs(x) > sys.float_info.max:
            raise ValueError(f"{name} is an integer too large for a float")
    elif dtype.kind != "b" and not np.iinfo(dtype).min <= x <= np.iinfo(dtype).max:
        raise ValueError(f"{name} is {x}, which does not fit the dtype {dtype}")


def floats_fit(name: str, x: Array, dtype: DType) -> None:
    """Raises if a cast to `dtype` would turn a finite value of `x` into infinity."""
    largest = float(dtypes.finfo(dtype).max)
    if float(dtypes.finfo(x.dtype).max) <= largest:
        return
    values = asnumpy(x).astype(compute_dtype(x.dtype), copy=False)  # NumPy is slow at 16 bits
    large = values[np.abs(values) > largest]
    with np.errstate(over="ignore"):
        lost = large[np.isfinite(large) & np.isinf(large.astype(dtype))]  # the rest round to a finite value
    if lost.size:
        raise ValueError(f"{name} holds {lost[0]:g}, which overflows {dtype}; use a dtype with a wider range")


def same_kind(source_name: str, source: DType, target_name: str, target: DType) -> None:
    if not is_same_kind(source, target):
        raise TypeError(
            f"{source_name} has dtype {source}, which is of a higher kind than {target}, that of {target_name}"
        )


def constant(name: str, x: Any) -> Any:
    """An adopted argument through which no gradient flows."""
    if wants_gradient(x):
        raise TypeError(f"{name} is being differentiated, and this call would drop its gradient")
    return untraced(x)


def alone(name: str, x: Any) -> tuple[int | None, Array]:
    """Adopts a call's only array argument. Returns its device, and the argument as an array."""
    x = adopt(name, x)
    device = location(x) if is_array(x) else None
    return device, array(name, x, device)


def array(name: str, x: Any, device: int | None) -> Array:
    """An adopted argument as an array. A scalar or list gets NumPy's dtype for it, and goes to `device`."""
    if is_array(x):
        known_dtype(name, x.dtype)
        return x
    x = from_python(name, x)
    known_dtype(name, x.dtype)
    return move(x, device)


def require_array(name: str, x: Any) -> None:
    """Raises unless an adopted argument is an array, for calls that convert no scalar or list."""
    if not is_array(x):
        raise TypeError(f"{name} must be an array, got a {type(x).__name__}")


def arrays(named: dict[str, Any]) -> tuple[int | None, dict[str, Array]]:
    """The device of a call, and all its arguments as arrays there."""
    device, adopted = place(**named)
    return device, {name: array(name, x, device) for name, x in zip(named, adopted, strict=True)}


def common_float_dtype(**operands: Any) -> DType:
    """The promoted dtype of adopted arguments, in which lists have no say. With no array it is float64."""
    given = [float_dtype(name, x.dtype) for name, x in operands.items() if is_array(x)]
    return promote(*given) if given else FLOAT64


def floats(name: str, x: Any, list_dtype: DType, device: int | None) -> Array:
    """An adopted argument as an array of its own float dtype."""
    if not is_array(x):
        return move(from_python(name, x).astype(list_dtype), device)
    float_dtype(name, x.dtype)
    return x


def writable(name: str, x: Any) -> Array:
    """An adopted argument that a function is about to change."""
    if wants_gradient(x):
        raise TypeError(f"{name} is being differentiated, and changing it in place would drop its gradient")
    if not is_array(x := untraced(x)):
        raise TypeError(f"{name} must be an array, to be changed in place; got {_summary(x)}")
    known_dtype(name, x.dtype)
    if (
        0 in x.strides
        and x.size
        and any(size > 1 and stride == 0 for size, stride in zip(x.shape, x.strides, strict=True))
    ):
        raise ValueError(f"{name} is a broadcast view, whose elements share memory; it cannot be written")
    if is_read_only(x):
        why = "or not in this machine's byte order" if isinstance(x, np.ndarray) else "as JAX's arrays are"
        raise ValueError(f"{name} is read-only, {why}; it cannot be written")
    return x


def has_shape(name: str, x: Any, shape: tuple[int, ...], why: str) -> None:
    """An argument that was left out, and so is None, passes."""
    if x is not None and x.shape != shape:
        raise ValueError(f"{name} has shape {x.shape}; it must be {shape}, {why}")


def broadcast_shape(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    ndim = max(map(len, shapes.values()), default=0)
    result = []
    for sizes in zip(*(layout.padded_shape(shape, ndim) for shape in shapes.values()), strict=True):
        others = set(sizes) - {1}
        if len(others) > 1:
            described = " and ".join(f"{name} has shape {shape}" for name, shape in shapes.items())
            raise ValueError(f"{described}; they must broadcast together")
        result.append(others.pop() if others else 1)
    return tuple(result)


def can_broadcast(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    return all(1 in sizes or sizes[0] == sizes[1] for sizes in zip(a[::-1], b[::-1], strict=False))


def broadcasts_to(name: str, shape: tuple[int, ...], target: tuple[int, ...], target_name: str) -> None:
    if len(shape) > len(target) or any(a not in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False)):
        raise ValueError(f"{name} has shape {shape}; it must broadcast to {target}, {target_name}")


def can_read_back(device: int | None) -> bool:
    """Whether values are to be checked. A stream that is being captured into a graph cannot be read from."""
    return _checking_values.get() and not (device is not None and runtime.is_capturing(device))


def refuse_upload_in_graph(name: str, device: int | None) -> None:
    """Raises for an argument on the host if `device` is capturing a graph, which cannot record an upload."""
    if device is not None and runtime.is_capturing(device):
        raise TypeError(f"{name} must be an array on the GPU while a CUDA graph is being captured")


def integer_array(name: str, x: Any, device: int | None) -> Array:
    """An adopted argument as an integer array. A list stays on the host, to be checked there and moved later."""
    if not is_array(x):
        x = from_python(name, x)
        x = x if x.size else x.astype(np.int64)
        refuse_upload_in_graph(name, device)
    if x.dtype.kind not in "iu":
        raise TypeError(f"{name} has dtype {x.dtype}; it must hold integers")
    return x


def from_python(name: str, x: Any) -> Array:
    try:
        array = np.asarray(x)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} cannot be made an array: {error}") from None
    if array.dtype.kind not in "biuf" and not float_name(array.dtype):
        raise TypeError(f"{name} must be an array or a list of real numbers, got {_summary(x)}")
    return array


def shown(value: Any) -> str:
    """A bad argument's repr, for an error message."""
    plan_builder.refuse()  # The repr of an array reads it, and a placeholder has no memory.
    return repr(value)


def _summary(value: Any) -> str:
    if is_array(value):
        return f"an array of shape {value.shape}"
    text = shown(value)
    return text if len(text) <= 40 else f"a {type(value).__name__}"
