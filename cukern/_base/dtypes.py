"""The dtypes that cukern knows, and how they combine."""

from functools import cache
from typing import Any

import numpy as np

DType = np.dtype[Any]

HALF_NAMES = ("float16", "bfloat16")
FLOAT_NAMES = (*HALF_NAMES, "float32", "float64")
INTEGER_NAMES = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
BOOL = np.dtype(np.bool_)
INT8, INT32, INT64 = np.dtype(np.int8), np.dtype(np.int32), np.dtype(np.int64)
UINT8, UINT32, UINT64 = np.dtype(np.uint8), np.dtype(np.uint32), np.dtype(np.uint64)
FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)


def ml_dtypes() -> Any:
    """Imported on first use, because that can take over a second."""
    import ml_dtypes

    return ml_dtypes


def finfo(dtype: DType) -> Any:
    """`np.finfo`, which also takes bfloat16."""
    return (ml_dtypes() if dtype.name == "bfloat16" else np).finfo(dtype)


@cache  # `dtype.name` takes microseconds
def float_name(dtype: DType) -> str | None:
    """One of FLOAT_NAMES, or None for any other dtype. `dtype.kind` would not tell: bfloat16's is "V"."""
    return dtype.name if dtype.name in FLOAT_NAMES else None


@cache
def device_name(dtype: DType) -> str | None:
    """The name of the type in core/dtypes.cuh, or None for a dtype that cukern does not have."""
    if dtype.kind == "b":
        return "boolean"
    return dtype.name if dtype.isnative and dtype.name in FLOAT_NAMES + INTEGER_NAMES else None


def unsigned_name(dtype: DType) -> str:
    """The device type for integer or bool sums and products, whose bits do not depend on signedness."""
    return "boolean" if dtype == BOOL else f"uint{8 * dtype.itemsize}"


@cache
def promote(*dtypes: DType) -> DType:
    """NumPy's result type, with bfloat16 treated like float16. Mixing those two gives float32, which holds both."""
    bfloat16s = [dtype for dtype in dtypes if float_name(dtype) == "bfloat16"]
    result = np.result_type(*(FLOAT16 if dtype in bfloat16s else dtype for dtype in dtypes))
    if bfloat16s and result == FLOAT16:
        return FLOAT32 if FLOAT16 in dtypes else bfloat16s[0]
    return result


def promote_weak(dtype: DType, scalar: float) -> DType:
    """A Python scalar changes a dtype only if it is of a higher kind, in the order bool, integer, float."""
    if isinstance(scalar, float):
        return dtype if float_name(dtype) else FLOAT64
    return INT64 if dtype == BOOL and not isinstance(scalar, bool) else dtype


def to_float(dtype: DType) -> DType:
    """The dtype that NumPy's float functions, such as exp, return for this input dtype."""
    return dtype if float_name(dtype) else promote(dtype, FLOAT16)


def is_same_kind(source: DType, target: DType) -> bool:
    """Whether NumPy's "same_kind" rule allows the cast."""
    return bool(float_name(target)) or (not float_name(source) and bool(np.can_cast(source, target, "same_kind")))


def compute_dtype(dtype: DType) -> DType:
    """The dtype in which arithmetic on a dtype is done."""
    return FLOAT32 if dtype.itemsize == 2 and float_name(dtype) else dtype
