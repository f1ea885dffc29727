"""Validation of arguments. It runs before dispatch, so that NumPy and CUDA calls fail with the same words."""

import math
import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from cukern._arrays import Array, asnumpy, cast, is_array, move
from cukern._cuda import runtime
from cukern._dtypes import float_name, promote_floats

_checking_values: ContextVar[bool] = ContextVar("checking_values", default=True)


@contextmanager
def checks(enabled: bool) -> Iterator[None]:
    """Turns the range check of lengths and indices on or off, for this thread, inside a `with` block.

    For an array on a GPU the check reads it back, and so waits for the stream. With checks off, a value out of
    range still touches no memory out of bounds, but the rows that depend on it come out as NaN.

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


def finite_number(name: str, value: Any) -> float:
    is_real = isinstance(value, numbers.Real) or (isinstance(value, np.generic) and float_name(value.dtype))
    if isinstance(value, bool) or not is_real:
        raise TypeError(f"{name} must be a real number, got {_summary(value)}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {_summary(value)}")
    return int(value)


def float_operands(device: int | None, **operands: Any) -> list[Array]:
    """The operands as arrays of one float dtype. Lists take the dtype and place of the arrays beside them."""
    dtypes = []
    for name, x in operands.items():
        if is_array(x):
            if not float_name(x.dtype):
                raise TypeError(f"{name} has dtype {x.dtype}; it must be float16, bfloat16, float32 or float64")
            dtypes.append(x.dtype)
    dtype = promote_floats(*dtypes) if dtypes else np.dtype(np.float64)
    return [
        cast(x, dtype) if is_array(x) else move(_from_python(name, x).astype(dtype), device)
        for name, x in operands.items()
    ]


def lengths(name: str, x: Any, device: int | None, *, count: int, limit: int, limit_name: str) -> Array:
    """`x` as an integer array on `device`, of shape (count,) or (), with values from 0 to `limit`."""
    from_python = not is_array(x)
    if from_python:
        x = _from_python(name, x)
        x = x if x.size else x.astype(np.int64)
    if x.dtype.kind not in "iu":
        raise TypeError(f"{name} has dtype {x.dtype}; it must hold integers")
    if x.shape not in ((), (count,)):
        raise ValueError(f"{name} has shape {x.shape}; it must be ({count},), one for each sequence, or a scalar")
    # A stream that is being captured into a graph cannot be read back from.
    capturing = device is not None and runtime.is_capturing(device)
    if capturing and from_python:
        raise TypeError(f"{name} must be an array on the GPU while a CUDA graph is being captured")
    if _checking_values.get() and not capturing:
        values = asnumpy(x).reshape(-1)
        for i in np.flatnonzero((values < 0) | (values > limit))[:1]:
            where = f"{name}[{i}]" if x.ndim else name
            raise ValueError(f"{where} is {values[i]}; it must be from 0 to {limit}, {limit_name}")
    return move(x, device) if from_python else x


def _from_python(name: str, x: Any) -> Array:
    try:
        array = np.asarray(x)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} cannot be made an array: {error}") from None
    if array.dtype.kind not in "biuf" and not float_name(array.dtype):
        raise TypeError(f"{name} must be an array or a list of real numbers, got {_summary(x)}")
    return array


def _summary(value: Any) -> str:
    if is_array(value):
        return f"an array of shape {value.shape}"
    text = repr(value)
    return text if len(text) <= 40 else f"a {type(value).__name__}"
