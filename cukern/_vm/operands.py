"""Arrays as the VM sees them: views with a format, each of which starts at an index of a tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from cukern._base import DType, dtypes
from cukern._dispatch import Array, checks, placement
from cukern._vm import isa
from cukern._vm.isa import Format

AXES = 4
_INDEX = isa.STRUCTS["LoadStoreIndex"]
_INDEX_FIELDS = [f"index{axis}" for axis in range(AXES)]
_INDEX_LIMITS = [int(np.iinfo(_INDEX[name]).max) for name in _INDEX_FIELDS]
MAX_TENSORS = 1 << 8 * _INDEX["tensor_id"].itemsize
_FLOAT8_NAMES = {"e5m2": "float8_e5m2", "e4m3": "float8_e4m3fn"}
_FORMATS = {_FLOAT8_NAMES.get(each.name, each.name): each for each in Format}


@dataclass(frozen=True)
class Float8:
    array: Array
    format: str

    def __getitem__(self, key: Any) -> "Float8":
        part = self.array[key]
        if isinstance(part, np.generic):  # NumPy returns a scalar copy here, where CuPy returns a view
            part = self.array[(*np.index_exp[key], ...)]
        return Float8(part, self.format)


def float8(x: Any, format: str) -> Float8:
    """Tags a uint8 array as holding float8 numbers, for `Program.copy` and `Program.zero`. The tag can be sliced.

    `format` is "e5m2" or "e4m3", which are ml_dtypes' float8_e5m2 and float8_e4m3fn. NumPy arrays of those dtypes
    need no tag; CuPy has no such dtypes.

    >>> codes, program = np.zeros(2, np.uint8), ck.vm.Program()
    >>> program.copy(ck.vm.float8(codes, "e4m3"), [1.0, 448.0])
    >>> program.run()
    >>> codes
    array([ 56, 126], dtype=uint8)
    """
    if not isinstance(format, str) or format not in _FLOAT8_NAMES:
        raise ValueError(f'format must be "e5m2" or "e4m3", got {format!r}')
    x = checks.constant("x", placement.adopt("x", x))
    if not placement.is_array(x) or x.dtype != np.uint8:
        raise TypeError(f"x must be an array of dtype uint8, got {getattr(x, 'dtype', type(x).__name__)}")
    return Float8(x, format)


def _numpy_dtype(format: Any) -> DType:
    name = _FLOAT8_NAMES.get(format.name, format.name)
    return np.dtype(getattr(dtypes.ml_dtypes(), name) if name.startswith(("bfloat", "float8")) else name)


def is_integer(format: Any) -> bool:
    return format in (Format.int8, Format.int32)


class View(NamedTuple):
    """A strided view of memory within `array`'s allocation, with the format of its elements."""

    array: Array
    format: Any
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def itemsize(self) -> int:
        return int(self.array.itemsize)

    @property
    def footprint(self) -> Array:
        return placement.stand_in(self.address, self.shape, self.strides, self.itemsize)

    @property
    def overlaps_itself(self) -> bool:
        """Whether two elements share memory.

        If two do, they can be shifted together until both have index 0 on the axes before the first where they differ,
        and one has index 0 on that axis too. So one test for each axis is enough.
        """
        whole = self.footprint
        return any(np.shares_memory((x := whole[(0,) * axis])[:1], x[1:]) for axis in range(whole.ndim))


def view_of(x: Array, format: Any = None) -> View:
    return View(x, _FORMATS[x.dtype.name] if format is None else format, placement.address(x), x.shape, x.strides)


def adopt(name: str, x: Any, *, is_written: bool = False) -> View:
    """A program reads its arrays when it runs, so nothing here may make a copy."""
    format = None
    if isinstance(x, Float8):
        x, format = x.array, Format[x.format]
    if isinstance(x, np.ndarray) and not x.dtype.isnative:
        raise TypeError(f"{name} is not in this machine's byte order")
    x = checks.constant(name, placement.adopt(name, x))
    if not placement.is_array(x):
        hint = "; for a view of one element, write x[i, ...]" if isinstance(x, np.generic) else ""
        raise TypeError(f"{name} must be an array, got a {type(x).__name__}{hint}")
    if format is None and (format := _FORMATS.get(x.dtype.name)) is None:
        raise TypeError(
            f"{name} has dtype {x.dtype}; it must be float32, bfloat16, float16, int8, int32, or uint8 tagged by "
            "ck.vm.float8"
        )
    if is_written:
        checks.writable(name, x.view(np.uint8) if x.itemsize == 1 else x)
    view = view_of(x, format)
    strides = [stride for size, stride in zip(x.shape, x.strides, strict=True) if size > 1]
    if x.size and math.gcd(view.address, *strides) % x.itemsize:  # a misaligned access would end the CUDA context
        raise ValueError(f"{name} is not aligned to its elements of {x.itemsize} bytes")
    if is_written and x.size and view.overlaps_itself:
        raise ValueError(f"{name} has elements that share memory; it cannot be written")
    return view


class Tensor(NamedTuple):
    gpu: int
    allocation: tuple[int, int]  # the end matters, since slices of another library's array may start together
    address: int
    strides: tuple[int, ...]


def locate(view: View) -> tuple[Tensor, dict[str, int]]:
    """The tensor of a view of at most four axes, and the index at which the view starts.

    Views of one allocation with the same strides share a tensor, and differ in their indices.
    """
    padding = AXES - len(view.shape)
    shape, strides = (1,) * padding + view.shape, [0] * padding + list(view.strides)
    free = [axis for axis, size in enumerate(shape) if size == 1]
    for axis in free:
        strides[axis] = 0
    if free and view.itemsize not in strides:
        strides[free[-1]] = view.itemsize  # so that an index can reach any element
    allocation = placement.allocation(view.array)
    rest, index = view.address - allocation[0], [0] * AXES
    for axis in sorted(range(AXES), key=lambda axis: -strides[axis]):
        if strides[axis] > 0 and rest > 0:
            index[axis] = min(rest // strides[axis], _INDEX_LIMITS[axis])
            rest -= index[axis] * strides[axis]
    tensor = Tensor(placement.location(view.array) or 0, allocation, allocation[0] + rest, tuple(strides))
    return tensor, dict(zip(_INDEX_FIELDS, index, strict=True))


class HostMemory:
    """Resolves the interpreter's operands to NumPy views. The caller keeps the tensors' arrays alive."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors, spans = tensors, (tensor.allocation for tensor in tensors)
        self._bytes = [placement.stand_in(low, (high - low,), (1,), 1, writable=True) for low, high in spans]

    def flat(self, operand: Any, *shape: int) -> Array:
        """The contiguous array of that shape that starts at a Flat."""
        rest = {"gpu_id": self._tensors[operand.tensor_id].gpu, "index0": 0, "index1": 0, "index2": 0}
        return self.view(SimpleNamespace(**vars(operand), **rest), math.prod(shape)).reshape(shape)

    def view(self, operand: Any, *shape: int) -> Array:
        """The view of that shape from the operand's index on. It must lie within the tensor's allocation."""
        tensor, dtype = self._tensors[operand.tensor_id], _numpy_dtype(operand.dtype)
        if operand.gpu_id != tensor.gpu:
            raise ValueError(f"an operand names GPU {operand.gpu_id}, which is not mapped")
        if 0 in shape:
            return np.empty(shape, dtype)
        index = operand.index0, operand.index1, operand.index2, operand.index3
        offset = tensor.address - tensor.allocation[0] + sum(map(int.__mul__, index, tensor.strides))
        strides, memory = tensor.strides[AXES - len(shape) :], self._bytes[operand.tensor_id]
        reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        low, high = (offset + sum(end(reach, 0) for reach in reaches) for end in (min, max))
        if low < 0 or high + dtype.itemsize > len(memory):
            raise ValueError(f"t{operand.tensor_id} from {list(index)} on, with shape {shape}, is out of bounds")
        return np.ndarray(shape, dtype, memory, offset, strides)
