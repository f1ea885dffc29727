"""Runs a function of arrays on tensors: by a launch plan on a GPU, and on NumPy's views of them on the CPU.

A plan reads the tensors' addresses, takes its memory from torch's allocator, and launches on torch's current stream.
CuPy's arrays appear only as placeholders, while the plan is being made.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

from cukern._base import DType, call_log, ml_dtypes
from cukern._cuda import CHUNK_BYTES
from cukern._cuda.plan_builder import MISS, Builder, Library
from cukern._cuda.runtime import LEGACY_STREAM
from cukern._dispatch import Array, Shape, checks, plans

Tensor: TypeAlias = Any  # torch is optional, so its types cannot be named
Tensors: TypeAlias = Sequence[Any]  # an optional one may be None
# It takes the GPU's index or None, an array or None for each tensor, and the scalars. It returns a list of new arrays.
Body: TypeAlias = Callable[..., list[Array]]


def gpu_of(x: Tensor) -> int | None:
    return x.get_device() if x.is_cuda else None


def describe(tensors: Tensors) -> list[Any]:
    """What a plan needs to know of each tensor, for its signature."""
    return [x if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % CHUNK_BYTES) for x in tensors]


def run_if_planned(key: Any, tensors: Tensors) -> list[Tensor] | None:
    """The results of the plan for `key`. None if it has yet to be made, or ck.explain needs to see it being made."""
    plan, _ = plans.cache.get(key, plans.NO_PLAN)
    if plan is None or call_log.listener() is not None:
        return None
    if (results := plan(*tensors)) is MISS:
        results = plans.run(key, tensors, lambda _: plans.NO_PLAN)
    return None if results is MISS else results


def run(body: Body, tensors: Tensors, scalars: Sequence[Any], signature: Any = None) -> list[Tensor]:
    """The results of `body` as tensors. A caller that has a signature which determines all three may pass it."""
    key = signature or (body, *scalars, *describe(tensors))
    if results := run_if_planned(key, tensors):
        return results
    if call_log.listener() is not None:
        key = object(), key  # ck.explain learns of a call's launches while they are being planned.
    with checks.checks(False):  # checking the offsets would make every layer wait for the GPU
        if (device := gpu_of(tensors[0])) is None:
            return [_from_numpy(x) for x in body(None, *map(_to_numpy, tensors), *scalars)]
        library, call = TensorLibrary(tensors[0].device), partial(_on_placeholders, body, tensors, scalars)
        results = plans.run(key, tensors, lambda key: plans.build(key, device, library, call))
    assert results is not MISS, "attention on arrays that are on a GPU always has a plan"
    return results  # type: ignore[no-any-return]


def _on_placeholders(body: Body, tensors: Tensors, scalars: Sequence[Any], builder: Builder) -> list[Array]:
    device, arrays = tensors[0].device, list[Array]()
    for x in tensors:
        if x is None:
            builder.late_argument()  # the plan takes the None and ignores it, so that no call has to leave it out
            arrays.append(None)
        elif x.device != device:
            raise ValueError(f"a tensor is on {x.device} but q is on {device}; they must be on one device")
        else:
            strides = tuple(stride * x.itemsize for stride in x.stride())
            arrays.append(builder.argument(tuple(x.shape), _numpy_dtype(x.dtype), strides, x.data_ptr()))
    return body(builder.device, *arrays, *scalars)


class TensorLibrary(Library):
    """How a plan reads and allocates tensors. Its scratch memory is untyped storages."""

    array_address = memory_address = "{}.data_ptr()"
    # Even outside a capture, memory may come from a graph's pool, which torch.compile expects to be left empty.
    can_keep_memory = False

    def __init__(self, device: Any) -> None:
        self._device = device

    def stream_getter(self, device: int) -> Callable[[], int]:
        """To torch, 0 is the legacy stream. Other libraries may take it for the per-thread one."""
        current_stream = torch._C._cuda_getCurrentRawStream  # torch.cuda.current_stream would build an object
        return lambda: current_stream(device) or LEGACY_STREAM

    def memory_maker(self, size: int) -> Callable[[], Any]:
        return partial(torch.UntypedStorage, size, device=self._device)

    def array_maker(self, like: Any) -> Callable[[], Any]:
        dtype = _torch_dtype(like.dtype)
        return partial(torch.empty_strided, like.shape, _element_strides(like), dtype=dtype, device=self._device)

    def view_maker(self, like: Any, offset: int) -> Callable[[Any], Any]:
        """The tensor shares the storage without being a view, which autograd would not let a caller change."""
        new_tensor = partial(torch.empty, 0, dtype=_torch_dtype(like.dtype), device=self._device)
        layout = offset // like.itemsize, like.shape, _element_strides(like)
        return lambda owner: new_tensor().set_(owner.untyped_storage() if torch.is_tensor(owner) else owner, *layout)


def _element_strides(x: Array) -> Shape:
    return tuple(stride // x.itemsize for stride in x.strides)


def _numpy_dtype(dtype: Any) -> DType:
    return np.dtype(ml_dtypes().bfloat16 if dtype == torch.bfloat16 else str(dtype).removeprefix("torch."))


def _torch_dtype(dtype: DType) -> Any:
    return getattr(torch, dtype.name)


def _to_numpy(x: Tensor | None) -> Array:
    if x is None:
        return None
    # Tensor.numpy would forbid resizing the storage from then on, and NumPy's DLPack has no bfloat16.
    bits = np.from_dlpack(x.detach().view(torch.int16 if x.dtype == torch.bfloat16 else x.dtype))
    return bits.view(_numpy_dtype(x.dtype))


def _from_numpy(x: Array) -> Tensor:
    """A copy in torch's own memory, with its axes in the same order there."""
    return torch.from_numpy(x.copy("K").view(f"i{x.itemsize}")).view(_torch_dtype(x.dtype)).clone()
