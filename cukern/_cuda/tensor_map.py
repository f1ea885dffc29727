"""TMA descriptors for sm90/tma.cuh, over (batch, row, head, column) arrays of 8-bit or 16-bit elements."""

import ctypes
import threading
from typing import Any

from cukern._cuda import libraries

_SLAB_ROW_BYTES = 128


def is_addressable(x: Any) -> bool:
    return x.data.ptr % 16 == 0 and has_addressable_strides(x.shape, x.strides, x.itemsize)


def has_addressable_strides(shape: tuple[int, ...], strides: tuple[int, ...], item_size: int = 2) -> bool:
    outer = zip(shape[:3], strides[:3], strict=True)
    return strides[3] == item_size and all(size == 1 or (0 <= step < 2**40 and step % 16 == 0) for size, step in outer)


def encode(address: int, shape: tuple[int, ...], strides: tuple[int, ...], box_rows: int) -> bytes:
    cu = libraries.driver()
    row_head_batch, item_size = (1, 2, 0), 1 if strides[3] == 1 else 2
    encoded = libraries.checked(
        cu.cuTensorMapEncodeTiled(
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * item_size}"),
            4,
            address,
            [cu.cuuint64_t(shape[axis]) for axis in (3, *row_head_batch)],
            # An axis of one element may have any stride, and TMA takes only some.
            [cu.cuuint64_t(strides[axis] if shape[axis] > 1 else 16) for axis in row_head_batch],
            [cu.cuuint32_t(size) for size in (_SLAB_ROW_BYTES // item_size, box_rows, 1, 1)],
            [cu.cuuint32_t(1)] * 4,
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), 128)


class Movable:
    """The tensor map of one layout, at any address. Moving a map takes a fraction of the time of encoding it."""

    def __init__(self, shape: tuple[int, ...], strides: tuple[int, ...], box_rows: int) -> None:
        self._layout, self._lock, self._address = (shape, strides, box_rows), threading.Lock(), 0
        room = (ctypes.c_char * (128 + 64))()
        self._bytes = (ctypes.c_char * 128).from_buffer(room, -ctypes.addressof(room) % 64)
        self._map = libraries.driver().CUtensorMap(_ptr=ctypes.addressof(self._bytes))
        self._replace = libraries.driver().cuTensorMapReplaceAddress

    def at(self, address: int) -> bytes:
        with self._lock:
            if address != self._address:
                # If this is interrupted, the next call encodes afresh.
                is_encoded, self._address = self._address, 0
                if not is_encoded:
                    self._bytes.raw = encode(address, *self._layout)
                elif (status := self._replace(self._map, address))[0]:
                    libraries.checked(status)
                self._address = address
            return self._bytes.raw
