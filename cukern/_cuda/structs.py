"""C structs as Python sees them. Every kernel takes one, so each argument has a declared width."""

import struct
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Scalar:
    c_name: str | None  # None where C++ has several types for it
    code: str  # as in the struct module
    alignment: int


I32 = Scalar("int", "i", 4)
U32 = Scalar("unsigned", "I", 4)
I64 = Scalar("long long", "q", 8)
F32 = Scalar("float", "f", 4)
F64 = Scalar("double", "d", 8)
POINTER = Scalar(None, "Q", 8)
TENSOR_MAP = Scalar(None, "128s", 64)


class Struct:
    """Fields in C's order and with C's padding. The tests hold each kernel's to its C++ declaration."""

    def __init__(self, **fields: "Scalar | Struct") -> None:
        self.fields = fields
        self.alignment: int = max(kind.alignment for kind in fields.values())
        self.offsets: dict[str, int] = {}
        layout = "<"
        for name, kind in fields.items():
            layout += "x" * (-struct.calcsize(layout) % kind.alignment)
            self.offsets[name] = struct.calcsize(layout)
            layout += kind.code
        self._packer = struct.Struct(layout + "x" * (-struct.calcsize(layout) % self.alignment))
        self._names = tuple(fields)
        self.size = self._packer.size
        self.code: str = f"{self.size}s"

    def pack(self, **values: Any) -> bytes:
        """Takes every field in order, a nested struct already packed. A value that does not fit raises."""
        if tuple(values) != self._names:
            raise TypeError(f"expected the fields {self._names}, got {tuple(values)}")
        return self._packer.pack(*values.values())


DIVISOR = Struct(value=U32, multiplier=U32, shift=U32)
INDEX_ARRAY = Struct(data=POINTER, stride=I64, item_size=I32, is_signed=I32)
_NO_INDEX_ARRAY = bytes(INDEX_ARRAY.size)


def divisor(value: int) -> bytes:
    """For core/divisor.cuh. The true multiplier has 33 bits; the device adds the top one back."""
    shift = (value - 1).bit_length()
    return DIVISOR.pack(value=value, multiplier=(1 << 32 + shift) // value + 1 - (1 << 32), shift=shift)


def index_array(x: Any) -> bytes:
    """For core/index_array.cuh: a 1-D integer array, a 0-D one that serves for every index, or None."""
    if x is None:
        return _NO_INDEX_ARRAY
    stride = x.strides[0] if x.ndim else 0
    return INDEX_ARRAY.pack(data=x.data.ptr, stride=stride, item_size=x.itemsize, is_signed=x.dtype.kind == "i")


def pointer(x: Any) -> int:
    return 0 if x is None else int(x.data.ptr)
