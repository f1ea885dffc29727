"""Stands in for the module cupy: what cukern calls, and a little more for the tests."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from cukern._cuda.compiler import Cubin
from tests.emulator import fake_driver, fake_memory, fake_streams, native
from tests.emulator.fake_array import ndarray, on_device, upload
from tests.emulator.native import CompiledKernel

__version__ = "emulated"
ARCH = "sm_100a"
devices = 1

PROPERTIES = {
    "name": b"the emulator",
    "major": 10,  # it has clusters, and is not Hopper
    "minor": 0,
    "maxThreadsPerMultiProcessor": 2048,
    "l2CacheSize": 2**20,
    "totalGlobalMem": 2**32,
    "sharedMemPerBlock": fake_driver.DEFAULT_SHARED_BYTES,
    "sharedMemPerBlockOptin": fake_driver.OPT_IN_SHARED_BYTES,
    "sharedMemPerMultiprocessor": fake_driver.OPT_IN_SHARED_BYTES + 1024,
}


def _check_device(index):
    if not 0 <= index < devices:
        raise RuntimeError("cudaErrorInvalidDevice: invalid device ordinal")


def _set_device(index):
    _check_device(index)
    fake_memory.set_device(index)


def _device_properties(index):
    _check_device(index)
    return PROPERTIES | {"multiProcessorCount": fake_driver.multiprocessors}


def _memset(address, value, size, stream):
    def fill(_):
        native.borrow(address, size, "a memset's target")[:] = value

    fake_streams.submit(stream, fill, address.to_bytes(8, "little"))


cuda = SimpleNamespace(
    alloc=lambda size: fake_memory.get_allocator()(size),
    alloc_pinned_memory=bytearray,
    Event=lambda **_: SimpleNamespace(record=lambda: None, synchronize=lambda: None),
    PinnedMemory=fake_memory.PinnedMemory,
    runtime=SimpleNamespace(
        getDevice=fake_memory.get_device,
        setDevice=_set_device,
        getDeviceCount=lambda: devices,
        getDeviceProperties=_device_properties,
        memsetAsync=_memset,
        deviceSynchronize=lambda: None,
        streamSynchronize=lambda stream: None,
    ),
    Stream=fake_streams.Stream,
    get_current_stream=fake_streams.current,
    MemoryPointer=fake_memory.MemoryPointer,
    memory=fake_memory,
    UnownedMemory=fake_memory.UnownedMemory,
    get_allocator=fake_memory.get_allocator,
    using_allocator=fake_memory.using_allocator,
)

lib = SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=on_device(np.lib.stride_tricks.as_strided)))
zeros, ones, full, arange = map(on_device, (np.zeros, np.ones, np.full, np.arange))
zeros_like, ones_like, broadcast_to = map(on_device, (np.zeros_like, np.ones_like, np.broadcast_to))
ascontiguousarray = on_device(np.ascontiguousarray)


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def asarray(x, dtype=None):
    if isinstance(x, ndarray):
        return x if dtype is None else x.astype(dtype, copy=False)
    return upload(np.asarray(x, dtype))


def from_dlpack(x):
    """Like CuPy's, it ignores the flag for read-only memory."""
    capsule = x.__dlpack__(stream=fake_streams.current().ptr or 1, max_version=(1, 0), copy=None)
    host = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
    low, high = np.lib.array_utils.byte_bounds(host)
    memory = cuda.MemoryPointer(cuda.UnownedMemory(low, high - low, host, 0), host.ctypes.data - low)
    return ndarray(host.shape, host.dtype, memory, host.strides)


def asnumpy(x):
    return x.get() if isinstance(x, ndarray) else np.asarray(x)


def cubin(files, macros):
    """Holds only the source. g++ runs in get_function, which is the first to know the entry point's name."""
    return Cubin(json.dumps([dict(files), dict(macros)]).encode(), log="")


class RawModule:
    def __init__(self, *, path):
        self._files, self._macros = json.loads(Path(path).read_bytes())

    def get_function(self, name):
        return _RawKernel(fake_driver.load(CompiledKernel(name, self._files, self._macros)))


class _RawKernel:
    def __init__(self, handle):
        self.kernel = SimpleNamespace(ptr=handle)
        self._function = fake_driver.CUfunction(handle)

    @property
    def max_dynamic_shared_size_bytes(self):
        return self._function.max_dynamic_shared_bytes

    @max_dynamic_shared_size_bytes.setter
    def max_dynamic_shared_size_bytes(self, value):
        attribute = fake_driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        fake_driver.cuFuncSetAttribute(self._function, attribute, value)
