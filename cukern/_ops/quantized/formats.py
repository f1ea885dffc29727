"""The formats of quantised values."""

from typing import Any, NamedTuple

import numpy as np

from cukern._base import INT8, UINT8, DType, ml_dtypes
from cukern._dispatch import checks

Block = tuple[int, int]  # the rows and columns that share a scale


class Format(NamedTuple):
    storage: DType
    largest: float  # what the largest magnitude of a block becomes
    per_byte: int = 1
    zero: int = 0  # the code of 0, unless the array has zero points of its own


FORMATS = {
    "e4m3": Format(UINT8, 448),
    "e5m2": Format(UINT8, 57344),
    "int8": Format(INT8, 127),
    "int4": Format(UINT8, 7, per_byte=2, zero=8),
}
FLOAT8_NAMES = "e4m3", "e5m2"


def float8_dtype(format: str) -> DType:
    return np.dtype(ml_dtypes().float8_e4m3fn if format == "e4m3" else ml_dtypes().float8_e5m2)  # type: ignore[no-any-return]


def checked_block(block: Any, format: str, columns: int) -> Block:
    if block is None:
        return 1, 128 if format == "int4" else max(columns, 1)
    sizes = checks.integers("block", block)
    if len(sizes) != 2 or min(sizes) < 1:
        raise ValueError(f"block is {block}; it must be two positive sizes, (rows, columns)")
    return sizes[0], sizes[1]
