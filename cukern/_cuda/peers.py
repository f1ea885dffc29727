"""Memory that other GPUs, other processes or the host can reach."""

import contextlib
import socket
import weakref
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from cukern._cuda import libraries, runtime

# The driver packs smaller allocations into such pages, and an IPC handle would expose their neighbours.
PAGE_BYTES = 2 * 2**20
_PEER_ACCESS_ALREADY_ENABLED = 704


@cache
def host() -> str:
    """Equal only for processes on one machine. Containers on different ones may share a name."""
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()} {Path('/proc/sys/kernel/random/boot_id').read_text().strip()}"
    return socket.gethostname()


def allocate(size: int) -> Any:
    """Memory on the current GPU from outside any pool, which is what IPC can share."""
    cupy = libraries.cupy()
    try:
        return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)
    except cupy.cuda.runtime.CUDARuntimeError:
        cupy.get_default_memory_pool().free_all_blocks()
        return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)


def reach(memory: Any, device: int) -> Any:
    """Memory of this process, as the current GPU, `device`, may use it."""
    if memory.device_id == device:
        return memory
    cuda = libraries.cupy().cuda.runtime
    if not cuda.deviceCanAccessPeer(device, memory.device_id):
        raise RuntimeError(f"GPU {device} has no peer access to GPU {memory.device_id}")
    try:
        cuda.deviceEnablePeerAccess(memory.device_id)
    except cuda.CUDARuntimeError as error:
        if error.status != _PEER_ACCESS_ALREADY_ENABLED:
            raise
    return runtime.foreign_memory(memory, device, memory.ptr, memory.mem.size)


def export(memory: Any) -> bytes:
    """A handle for another process on this host."""
    return bytes(libraries.cupy().cuda.runtime.ipcGetMemHandle(memory.ptr))


class _Mapping:
    def __init__(self, handle: bytes, device: int) -> None:
        self.address = libraries.cupy().cuda.runtime.ipcOpenMemHandle(handle)
        weakref.finalize(self, _unmap, self.address, device).atexit = False


def _unmap(address: int, device: int) -> None:
    with runtime.on_device(device):
        libraries.cupy().cuda.runtime.ipcCloseMemHandle(address)


def open_exported(handle: bytes, size: int, device: int) -> Any:
    """Another process's memory, mapped for the current GPU, `device`, until the result is dropped."""
    mapping = _Mapping(handle, device)
    return runtime.foreign_memory(mapping, device, mapping.address, size)


def host_words(count: int) -> Any:
    """A NumPy array of uint64, 0 at first, which a GPU can read and write at the same address."""
    words = np.frombuffer(libraries.cupy().cuda.alloc_pinned_memory(8 * count), np.uint64, count)
    words[:] = 0
    return words


class TransferCounter:
    """Counts the transfers that a GPU has finished.

    The streams write to host memory, so reading the count needs no call of CUDA. An event's query could block for as
    long as another thread is inside the driver, waiting for the very transfer that hangs.
    """

    _SLOTS = 4096  # one for each transfer in turn, since those on different streams may finish out of order

    def __init__(self) -> None:
        self._slots, self._write = host_words(self._SLOTS), libraries.driver().cuStreamWriteValue64
        self._address, self._finished = self._slots.ctypes.data, 0

    def note(self, number: int) -> None:
        """The transfer of this number, from 1, is finished when the current stream's work so far is."""
        libraries.checked(self._write(runtime.portable_stream(), self._address + number % self._SLOTS * 8, number, 0))

    def finished(self) -> int:
        while self._slots[(self._finished + 1) % self._SLOTS] > self._finished:
            self._finished += 1
        return self._finished
