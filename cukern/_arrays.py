"""Where a call runs, as decided by its arrays."""

import sys
from typing import Any, TypeAlias

import numpy as np

from cukern._cuda import runtime
from cukern._dtypes import DType, ml_dtypes

Array: TypeAlias = Any  # a NumPy or CuPy array; CuPy is optional, so its type cannot be named

_DLPACK_CPU, _DLPACK_CUDA, _DLPACK_PINNED, _DLPACK_MANAGED = 1, 2, 3, 13


def is_array(x: object) -> bool:
    return isinstance(x, np.ndarray) or runtime.is_device_array(x)


def device_of(x: Any) -> int | None:
    """The GPU that holds an array of any library. None for the host, and for what is no array."""
    if isinstance(x, type) or not hasattr(x, "__dlpack_device__"):
        return None
    kind, index = x.__dlpack_device__()
    return int(index) if kind in (_DLPACK_CUDA, _DLPACK_MANAGED) else None


def adopt(name: str, x: Any) -> Any:
    """Another library's array as a NumPy or CuPy array over the same memory. Anything else as it is."""
    if x is None or runtime.is_device_array(x):
        return x
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; pass {name}.filled(...)")
    if isinstance(x, np.ndarray):
        return np.asarray(x, x.dtype if x.dtype.isnative else x.dtype.newbyteorder())
    if not hasattr(x, "__dlpack_device__") or isinstance(x, np.generic):
        if hasattr(x, "__cuda_array_interface__"):
            raise TypeError(f"{name} is a GPU array that does not support DLPack; pass cupy.asarray({name})")
        return x
    if getattr(x, "requires_grad", False):
        raise ValueError(
            f"{name} requires grad, and this call would drop its gradient; "
            f"pass {name}.detach(), or use cukern.torch for autograd"
        )
    if (device := device_of(x)) is not None:
        return runtime.from_dlpack(x, device)
    kind = x.__dlpack_device__()[0]
    if kind in (_DLPACK_CPU, _DLPACK_PINNED):
        return _adopt_from_host(x)
    raise TypeError(f"{name} is on a device of DLPack type {int(kind)}; it must be on the host or a CUDA GPU")


def _adopt_from_host(x: Any) -> Array:
    # NumPy's DLPack has no bfloat16. JAX hands it over by __array__; torch has to be asked for the bits.
    torch = sys.modules.get("torch")
    if torch and x.dtype is torch.bfloat16:
        return np.from_dlpack(x.view(torch.int16)).view(ml_dtypes().bfloat16)
    return np.asarray(x) if hasattr(x, "__array__") else np.from_dlpack(x)


def place(**arguments: Any) -> tuple[int | None, list[Any]]:
    """The device of a call (None for the host) and its adopted arguments. Scalars and lists have no say."""
    adopted = []
    first_name, device = "", None
    for name, x in arguments.items():
        x = adopt(name, x)
        adopted.append(x)
        if not is_array(x):
            continue
        here = None if isinstance(x, np.ndarray) else x.data.device_id
        if not first_name:
            first_name, device = name, here
        elif here != device:
            error = TypeError if here is None or device is None else ValueError
            raise error(
                f"{name} is on {describe(here)} but {first_name} is on {describe(device)}; all arrays of a call "
                "must be in one place (cupy.asarray moves one to the current GPU, ck.asnumpy to the host)"
            )
    return device, adopted


def describe(device: int | None) -> str:
    return "the host" if device is None else f"GPU {device}"


def move(x: Array, device: int | None) -> Array:
    """A host array on `device`."""
    return x if device is None else runtime.upload(x, device)


def cast(x: Array, dtype: DType) -> Array:
    if x.dtype == dtype:
        return x
    return x.astype(dtype) if isinstance(x, np.ndarray) else runtime.convert(x, dtype)


def asnumpy(x: Any) -> Array:
    """`x` as a NumPy array. An array on a GPU is copied, once the current stream has finished its work.

    >>> ck.asnumpy([1.0, 2.0])
    array([1., 2.])
    """
    x = adopt("x", x)
    return runtime.download(x) if runtime.is_device_array(x) else np.asarray(x)
