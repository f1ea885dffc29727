"""Where a call runs, as decided by its arrays."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from cukern._base import DType, Traced, ml_dtypes
from cukern._base.bundle import Bundle
from cukern._base.symbolic import Symbolic
from cukern._cuda import dlpack, libraries, runtime, steps, support

Array: TypeAlias = Any  # a NumPy or CuPy array; CuPy is optional, so its type cannot be named
Shape = tuple[int, ...]

_DLPACK_CPU, _DLPACK_CUDA, _DLPACK_PINNED, _DLPACK_MANAGED = 1, 2, 3, 13
_ARRAY_TYPES = np.ndarray | Traced | Symbolic  # besides CuPy's; building the union takes longer than testing it


def is_array(x: object) -> bool:
    return isinstance(x, _ARRAY_TYPES) or runtime.is_device_array(x)


def device_of(x: Any) -> int | None:
    """The GPU that holds an array of any library. None for the host, and for what is no array."""
    if isinstance(x, Traced):
        x = x.value
    if isinstance(x, type) or not hasattr(x, "__dlpack_device__"):
        return None
    kind, index = x.__dlpack_device__()
    return int(index) if kind in (_DLPACK_CUDA, _DLPACK_MANAGED) else None


def adopt(name: str, x: Any) -> Any:
    """Another library's array as a NumPy or CuPy array over the same memory. Anything else as it is."""
    if x is None or runtime.is_device_array(x):
        return x
    if isinstance(x, Traced):
        x.check_is_live(name)
        return x
    if isinstance(x, Symbolic):
        x.refuse_as_data()
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; pass {name}.filled(...)")
    if isinstance(x, np.ndarray):
        if x.dtype.isnative:
            return np.asarray(x)
        swapped = np.asarray(x, x.dtype.newbyteorder())
        swapped.flags.writeable = False  # a write to this copy would be lost
        return swapped
    if not hasattr(x, "__dlpack_device__") or isinstance(x, np.generic):
        if isinstance(x, Bundle):
            x._refuse_as_array(name)
        if hasattr(x, "__cuda_array_interface__"):
            raise TypeError(f"{name} is a GPU array that does not support DLPack; pass cupy.asarray({name})")
        return x
    if getattr(x, "requires_grad", False):
        raise ValueError(
            f"{name} requires grad, and this call would drop its gradient; "
            f"pass {name}.detach(), or use cukern.torch for autograd"
        )
    if (device := device_of(x)) is not None:
        return dlpack.adopt(x, device)
    kind = x.__dlpack_device__()[0]
    if kind in (_DLPACK_CPU, _DLPACK_PINNED):
        return _adopt_from_host(x)
    raise TypeError(f"{name} is on a device of DLPack type {int(kind)}; it must be on the host or a CUDA GPU")


def _adopt_from_host(x: Any) -> Array:
    # NumPy's DLPack has no bfloat16. JAX hands it over by __array__; torch has to be asked for the bits.
    torch = sys.modules.get("torch")
    if torch and isinstance(x, torch.Tensor) and x.dtype is torch.bfloat16:
        return np.from_dlpack(x.view(torch.int16)).view(ml_dtypes().bfloat16)
    return np.asarray(x) if hasattr(x, "__array__") else np.from_dlpack(x)


def place(**arguments: Any) -> tuple[int | None, list[Any]]:
    """The device of a call (None for the host) and its adopted arguments. Scalars and lists have no say."""
    adopted = []
    first_name, device = "", None
    for name, x in arguments.items():
        x = adopt(name, x)
        adopted.append(x)
        if x is None or not is_array(x):
            continue
        here = location(x)
        if not first_name:
            first_name, device = name, here
        elif here != device:
            error = TypeError if here is None or device is None else ValueError
            raise error(
                f"{name} is on {describe(here)} but {first_name} is on {describe(device)}; all arrays of a call "
                "must be in one place (cupy.asarray moves one to the current GPU, ck.asnumpy to the host)"
            )
    return device, adopted


def location(x: Array) -> int | None:
    """The device of an adopted array."""
    if isinstance(x, Traced):
        x = x.value
    return None if isinstance(x, np.ndarray) else x.data.device_id


def is_read_only(x: Array) -> bool:
    return not x.flags.writeable if isinstance(x, np.ndarray) else dlpack.is_read_only(x)


def describe(device: int | None) -> str:
    return "the host" if device is None else f"GPU {device}"


def named_device(device: Any) -> int | None:
    """For a call with no array to follow: "cpu", "cuda" for the current GPU, or None for that GPU if there is one."""
    if device not in ("cpu", "cuda", None):
        raise ValueError(f"device must be 'cpu', 'cuda' or None, got {device!r}")
    if device is None:
        return support.default_device()
    return None if device == "cpu" else runtime.current_gpu().index


def memory_bytes(device: int | None) -> int:
    """All of a device's memory. The host would grant more than it has, and kill the process once that was used."""
    if device is not None:
        return runtime.gpu(device).memory_bytes
    if not hasattr(os, "sysconf"):  # Windows does not overcommit, so it needs no limit.
        return 2**63
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def move(x: Array, device: int | None) -> Array:
    """A host array on `device`."""
    return x if device is None else runtime.upload(x, device)


def empty(shape: tuple[int, ...], dtype: DType, device: int | None) -> Array:
    if device is None:
        return np.empty(shape, dtype)
    with runtime.on_device(device):
        return runtime.empty(shape, dtype)


def _library(x: Array) -> Any:
    return np if isinstance(x, np.ndarray) else libraries.cupy()


def broadcast_to(x: Array, shape: tuple[int, ...]) -> Array:
    return x if x.shape == shape else _library(x).broadcast_to(x, shape)


def as_strided(x: Array, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    return _library(x).lib.stride_tricks.as_strided(x, shape, strides)


def address(x: Array) -> int:
    return int(x.ctypes.data if isinstance(x, np.ndarray) else x.data.ptr)


def reach(x: Array) -> tuple[int, int]:
    """The offsets, from its first element, of the array's lowest byte and of the byte just past its highest."""
    if x.size == 0 or x.flags.c_contiguous:
        return 0, x.nbytes
    low = high = 0
    for size, stride in zip(x.shape, x.strides, strict=True):
        low, high = low + min(stride, 0) * (size - 1), high + max(stride, 0) * (size - 1)
    return low, high + x.itemsize


def byte_range(x: Array) -> tuple[int, int]:
    (low, high), start = reach(x), address(x)
    return start + low, start + high


def overlaps(arrays: Sequence[Array]) -> list[tuple[int, int]]:
    """All pairs of positions whose byte ranges meet, the earlier position first."""
    return steps.ask(_overlaps, list(map(reach, arrays)), list(map(address, arrays)))


def _overlaps(reaches: Sequence[tuple[int, int]], *starts: int) -> list[tuple[int, int]]:
    ranges = [(at + low, at + high, i) for i, (at, (low, high)) in enumerate(zip(starts, reaches, strict=True))]
    pairs: list[tuple[int, int]] = []
    open_ranges: list[tuple[int, int]] = []
    furthest = 0
    for low, high, position in sorted(ranges):
        if low == high:
            continue
        if low >= furthest:
            open_ranges, furthest = [(high, position)], high
            continue
        open_ranges, furthest = [(end, other) for end, other in open_ranges if end > low], max(furthest, high)
        pairs += [(min(position, other), max(position, other)) for _, other in open_ranges]
        open_ranges.append((high, position))
    return sorted(pairs)


def allocation(x: Array) -> tuple[int, int]:
    """The byte range of the memory that `x` is a view of."""
    if not isinstance(x, np.ndarray):
        return x.data.mem.ptr, x.data.mem.ptr + x.data.mem.size
    while isinstance(x.base, np.ndarray):
        x = x.base
    return byte_range(x)


def stand_in(
    at: int, shape: tuple[int, ...], strides: tuple[int, ...], item_size: int, writable: bool = False
) -> Array:
    """A NumPy array over those addresses, which does not keep them alive. If they are a GPU's it must not be read."""
    at = at or 1  # an empty GPU array's address is 0, which some versions of NumPy take for no array at all
    interface = {"data": (at, not writable), "shape": shape, "strides": strides, "typestr": f"u{item_size}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def share_memory(a: Array, b: Array) -> bool:
    """Whether two arrays have a byte in common. Unlike `overlaps`, it tells interleaved views apart."""
    return steps.ask(_share_memory, [(x.shape, x.strides, x.itemsize) for x in (a, b)], [address(a), address(b)])


def _share_memory(layouts: Sequence[tuple[Shape, Shape, int]], a: int, b: int) -> bool:
    return np.shares_memory(stand_in(a, *layouts[0]), stand_in(b, *layouts[1]))


def have_same_address(a: Array, b: Array) -> bool:
    return steps.ask(_are_equal, None, [address(a), address(b)])


def _are_equal(_: None, a: int, b: int) -> bool:
    return a == b


def asnumpy(x: Any) -> Array:
    """`x` as a NumPy array. An array on a GPU is copied, once the current stream has finished its work.

    >>> ck.asnumpy([1.0, 2.0])
    array([1., 2.])
    """
    x = adopt("x", x)  # np.asarray refuses a traced array
    return runtime.download(x) if runtime.is_device_array(x) else np.asarray(x)


def asnumpy_later(x: Array) -> Callable[[], Array]:
    """A function that gives a contiguous `x` on the host. It waits only for the work that has been queued by now."""
    if not runtime.is_device_array(x):
        return lambda: x
    return partial(runtime.download_after, x, runtime.mark(x.data.device_id))
