"""TMA descriptors for sm90/tma.cuh, over (batch, row, head, column) arrays of 16-bit elements."""

import ctypes
from functools import lru_cache
from typing import Any

from cukern._cuda import libraries

_SLAB_COLUMNS = 64


def is_addressable(x: Any) -> bool:
    return x.data.ptr % 16 == 0 and has_addressable_strides(x.shape, x.strides)


@lru_cache(maxsize=1024)
def has_addressable_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    outer = zip(shape[:3], strides[:3], strict=True)
    return strides[3] == 2 and all(size == 1 or (0 <= step < 2**40 and step % 16 == 0) for size, step in outer)


# A map holds nothing but these numbers, so it stays right when the memory is freed and used again.
@lru_cache(maxsize=4096)
def encode(address: int, shape: tuple[int, ...], strides: tuple[int, ...], box_rows: int) -> bytes:
    cu = libraries.driver()
    row_head_batch = (1, 2, 0)
    encoded = libraries.checked(
        cu.cuTensorMapEncodeTiled(
            cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            4,
            address,
            [cu.cuuint64_t(shape[axis]) for axis in (3, *row_head_batch)],
            # An axis of one element may have any stride, and TMA takes only some.
            [cu.cuuint64_t(strides[axis] if shape[axis] > 1 else 16) for axis in row_head_batch],
            [cu.cuuint32_t(size) for size in (_SLAB_COLUMNS, box_rows, 1, 1)],
            [cu.cuuint32_t(1)] * 4,
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), 128)
