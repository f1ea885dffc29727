"""The dtypes that cukern knows, and how they combine."""

from functools import cache
from typing import Any

import numpy as np

DType = np.dtype[Any]

FLOAT_NAMES = ("float16", "bfloat16", "float32", "float64")
_FLOAT32 = np.dtype(np.float32)


def ml_dtypes() -> Any:
    """Imported on first use, because that can take over a second."""
    import ml_dtypes

    return ml_dtypes


@cache  # `dtype.name` takes microseconds
def float_name(dtype: DType) -> str | None:
    """One of FLOAT_NAMES, or None for any other dtype. `dtype.kind` would not tell: bfloat16's is "V"."""
    return dtype.name if dtype.name in FLOAT_NAMES else None


def promote_floats(*dtypes: DType) -> DType:
    """The widest of the float dtypes. Neither 16-bit type holds the other, so together they give float32."""
    widest = dtypes[0]
    for dtype in dtypes[1:]:
        if dtype != widest:
            widest = max(widest, dtype, _FLOAT32, key=lambda each: each.itemsize)
    return widest


def compute_dtype(dtype: DType) -> DType:
    """The dtype in which arithmetic on a float dtype is done."""
    return _FLOAT32 if dtype.itemsize == 2 else dtype
