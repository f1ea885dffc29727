"""The dtypes that cukern knows, and how they combine."""

from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

bfloat16 = ml_dtypes.bfloat16

# Looked up, not computed: bfloat16's kind is "V", and `dtype.name` takes microseconds.
FLOAT_NAMES: dict[DType, str] = {
    np.dtype(np.float16): "float16",
    np.dtype(bfloat16): "bfloat16",
    np.dtype(np.float32): "float32",
    np.dtype(np.float64): "float64",
}
_FLOAT32 = np.dtype(np.float32)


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
