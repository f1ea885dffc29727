"""What needs no GPU and no other part of cukern: dtypes, trees, the tape, the log behind explain, and safe writes."""

from cukern._base.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOAT_NAMES,
    HALF_NAMES,
    INT8,
    INT32,
    INT64,
    UINT8,
    UINT32,
    UINT64,
    DType,
    compute_dtype,
    device_name,
    float_name,
    ml_dtypes,
    unsigned_name,
)
from cukern._base.tape import Pullback, Traced, untraced
from cukern._base.trees import Tree

__all__ = ["DType", "Pullback", "Traced", "Tree", "untraced"]
__all__ += ["BOOL", "INT8", "INT32", "INT64", "UINT8", "UINT32", "UINT64"]
__all__ += ["FLOAT16", "FLOAT32", "FLOAT64", "FLOAT_NAMES", "HALF_NAMES"]
__all__ += ["compute_dtype", "device_name", "float_name", "ml_dtypes", "unsigned_name"]
