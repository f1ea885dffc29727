"""Devices, streams and memory, by way of CuPy."""

import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from cukern._base import DType
from cukern._cuda import compiler, libraries, plan_builder

_TARGETS = {"sm_80": (8, 0), "sm_86": (8, 6), "sm_89": (8, 9)}  # what CUKERN_TARGET may name


@dataclass(frozen=True, eq=False)
class Gpu:
    index: int
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    l2_bytes: int
    memory_bytes: int
    shared_bytes: int  # the most that a block can have
    runs_ptx: bool = False  # under CUKERN_TARGET, where `capability` and `shared_bytes` are an older GPU's

    @property
    def has_clusters(self) -> bool:
        return self.capability >= (9, 0)

    @property
    def arch(self) -> str:
        return compiler.arch_name(10 * self.capability[0] + self.capability[1])

    @property
    def build_arch(self) -> str:
        return self.arch.replace("sm_", "compute_") if self.runs_ptx else self.arch


def shared_bytes_of(arch: int) -> int:
    """The most shared memory that a block can have on an architecture, such as 86 for sm_86."""
    return 1024 * (163 if arch in (80, 87) else 227 if 90 <= arch < 120 else 99)


@cache
def target() -> str:
    """CUKERN_TARGET, or "". It is read once, since plans and loaded kernels follow from it."""
    return os.environ.get("CUKERN_TARGET", "")


def _as_target(real: Gpu, name: str) -> Gpu:
    if name not in _TARGETS:
        raise ValueError(f"CUKERN_TARGET is {name!r}; it must be one of {', '.join(_TARGETS)}, or unset")
    capability, shared_bytes = _TARGETS[name], shared_bytes_of(compiler.arch_number(name))
    if capability > real.capability:
        raise ValueError(f"CUKERN_TARGET is {name}, but {real.name} is {real.arch}; it can only name an older GPU")
    if capability == real.capability:
        return real
    return replace(
        real,
        name=f"{real.name} under CUKERN_TARGET={name}",
        capability=capability,
        shared_bytes=min(shared_bytes, real.shared_bytes),
        runs_ptx=True,
    )


@cache
def gpu(index: int) -> Gpu:
    facts = libraries.cupy().cuda.runtime.getDeviceProperties(index)
    real = Gpu(
        index,
        name=facts["name"].decode(),
        capability=(facts["major"], facts["minor"]),
        multiprocessors=facts["multiProcessorCount"],
        l2_bytes=facts["l2CacheSize"],
        memory_bytes=facts["totalGlobalMem"],
        shared_bytes=facts["sharedMemPerBlockOptin"],
    )
    return _as_target(real, target()) if target() else real


def gpus() -> list[Gpu]:
    return [gpu(index) for index in range(libraries.cupy().cuda.runtime.getDeviceCount())]


def current_gpu() -> Gpu:
    return gpu(libraries.cupy().cuda.runtime.getDevice())


class on_device:  # a class, because a generator would cost a tenth of a small call
    """Makes a GPU current inside a `with` block."""

    __slots__ = ("_index", "_previous")

    def __init__(self, index: int) -> None:
        self._index = index

    def __enter__(self) -> None:
        cuda = libraries.cupy().cuda.runtime
        self._previous = cuda.getDevice()
        cuda.setDevice(self._index)  # even if it is current: this gives a new thread the context that the driver needs

    def __exit__(self, *_: object) -> None:
        if self._previous != self._index:
            libraries.cupy().cuda.runtime.setDevice(self._previous)


def make_current(index: int) -> None:
    libraries.cupy().cuda.runtime.setDevice(index)


# The two default streams. Handle 0 is either, depending on the library that gets it and on how that is set up.
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2


def current_stream() -> int:
    plan_builder.refuse()
    return libraries.cupy().cuda.get_current_stream().ptr  # type: ignore[no-any-return]


def portable_stream() -> int:
    """A handle that keeps the order of the current stream in any library and any thread."""
    stream = current_stream()
    return stream if stream > PER_THREAD_STREAM else LEGACY_STREAM


def new_stream() -> Any:
    """A stream of the current GPU that does not wait for the default one."""
    return libraries.cupy().cuda.Stream(non_blocking=True)


def mark(device: int) -> Any:
    """An event that follows the work queued so far on that GPU's current stream."""
    plan_builder.refuse()
    with on_device(device):
        return libraries.cupy().cuda.get_current_stream().record()


def wait_for(marks: Iterable[Any]) -> None:
    """Makes the current stream wait for events, of any GPU. The host goes on."""
    stream = libraries.cupy().cuda.get_current_stream()
    for event in marks:
        stream.wait_event(event)


def synchronize(device: int) -> None:
    with on_device(device):
        libraries.cupy().cuda.runtime.deviceSynchronize()


def synchronize_stream(handle: int) -> None:
    libraries.cupy().cuda.runtime.streamSynchronize(handle)


def is_capturing(device: int) -> bool:
    plan_builder.refuse()
    stream = libraries.cupy().cuda.get_current_stream(device)
    return stream.ptr not in (0, LEGACY_STREAM) and stream.is_capturing()


def array_type() -> Any:
    """cupy.ndarray, or () while CuPy is not imported and so nobody holds such an array."""
    return getattr(sys.modules.get("cupy"), "ndarray", ())


def is_device_array(x: object) -> bool:
    return isinstance(x, array_type())


def empty(shape: tuple[int, ...], dtype: DType) -> Any:
    builder = plan_builder.current()
    return builder.empty(shape, dtype) if builder else libraries.cupy().ndarray(shape, dtype)


def _refuse_in_graph(device: int, what: str, advice: str) -> None:
    if is_capturing(device):
        raise RuntimeError(f"{what} while a CUDA graph is being captured, as by ck.capture; {advice}")


def upload(x: Any, device: int) -> Any:
    _refuse_in_graph(device, "a list or host array cannot be uploaded", "move it to the GPU beforehand")
    with on_device(device):
        return libraries.cupy().asarray(x)


def download(x: Any) -> Any:
    _refuse_in_graph(x.data.device_id, "an array cannot be read back", "return it, and read it afterwards")
    with on_device(x.data.device_id):
        return x.get()


def download_after(x: Any, event: Any) -> Any:
    """Copies on a stream of its own, so that the work queued after the event runs on."""
    with on_device(x.data.device_id), new_stream():
        wait_for([event])
        return x.get()


def copy_from_peer(x: Any) -> Any:
    """A copy on the current GPU, made on its current stream, of a contiguous array on any GPU."""
    copy = empty(x.shape, x.dtype)
    copy.data.copy_from_device_async(x.data, x.nbytes, libraries.cupy().cuda.get_current_stream())
    return copy


def foreign_memory(owner: object, device: int, address: int, size: int) -> Any:
    """Another library's memory, which keeps `owner` alive."""
    cuda = libraries.cupy().cuda
    return cuda.MemoryPointer(cuda.UnownedMemory(address, size, owner, device), 0)


def array_over(memory: Any, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...]) -> Any:
    return libraries.cupy().ndarray(shape, dtype, memory, strides)
