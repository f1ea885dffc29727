"""A mock H100, which compiles and runs nothing, and records what it is asked to do.

    with dry_hopper.activate() as gpu:
        q = gpu.cupy.empty((8, 4096, 32, 128), ck.bfloat16)
        (launch, result) = gpu.record(lambda: ck.attention(q, q, q))

It tests the host code of the wgmma kernels, which the emulator cannot run. It is the emulator's fakes, over memory that
reads as zeros and costs nothing until it is written, so its tests take the marker `emulator` too.
"""

import bisect
import ctypes
import enum
import itertools
import mmap
import struct
import threading
import weakref
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

from cukern._cuda import counters, params, runtime
from cukern._dispatch import plans, value_checks
from tests import emulator
from tests.emulator import fake_cublas, fake_cupy, fake_driver, fake_streams, native

_PROPERTIES = {"name": b"a mock H100", "major": 9, "l2CacheSize": 50 * 2**20, "totalGlobalMem": 80 * 2**30}
_ARENA_BYTES, _GAP_BYTES, _MAP_NORESERVE = 2**42, 2**20, 0x4000
_SUCCESS, _INVALID_VALUE = 0, fake_streams.Driver.CUresult.CUDA_ERROR_INVALID_VALUE


class Event(NamedTuple):
    """A kernel's launch, a "memset", a "cublas" call, or an array in the "result"."""

    name: str
    options: dict
    data: bytes  # Params, or else the addresses that it takes, with every address set to zero
    addresses: dict  # by offset in `data`, such as "input 2 (4096 bytes) + 128"


@dataclass
class _Allocation:
    start: int
    size: int
    label: str
    memory: weakref.ref


class DryHopper:
    """Addresses are never reused, so each names one allocation for good.

    An "input" was allocated outside `record`, and is "stale" after `restart`. An allocation of the recorded call is
    "new", and one of an earlier call is "kept"; these are numbered by first use.
    """

    cupy = fake_cupy

    def __init__(self):
        self._arena = mmap.mmap(-1, _ARENA_BYTES, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        self._end = np.frombuffer(self._arena, np.uint8).ctypes.data + _GAP_BYTES
        self._allocations, self._events, self._numbers, self._inputs = [], None, {}, itertools.count()

    def restart(self):
        """Numbers inputs from 0 again, so that the same call on new arrays should leave the same record."""
        self._relabel("input", "stale")
        self._inputs = itertools.count()

    def record(self, call):
        """The events of `call()`, which compare equal whatever addresses the arrays have."""
        self._events, self._numbers = [], {}
        try:
            self._log_result(call())
            return self._events
        finally:
            self._events = None
            self._relabel("new", "kept")

    def allocate(self, size):
        owner = native.unmapped(self._end, size).base
        owner.arena = self._arena
        label = f"input {next(self._inputs)}" if self._events is None else "new"
        self._allocations.append(_Allocation(self._end, size, label, weakref.ref(owner)))
        self._end += size + -size % 512 + _GAP_BYTES
        return np.asarray(owner)

    def log(self, name, options, data):
        if self._events is not None:
            words = np.frombuffer(data := bytearray(data), np.uint64, len(data) // 8)
            found = {8 * i: label for i, word in enumerate(words.tolist()) if word and (label := self._describe(word))}
            words[[offset // 8 for offset in found]] = 0
            self._events.append(Event(name, options, bytes(data), found))
        return _SUCCESS

    def _log_result(self, x):
        if isinstance(x, fake_cupy.ndarray):
            self.log("result", {"dtype": str(x.dtype), "shape": x.shape, "strides": x.strides}, _words(x.data.ptr))
        elif isinstance(x, tuple | list | dict):
            for item in x.values() if isinstance(x, dict) else x:
                self._log_result(item)

    def _describe(self, address):
        index = bisect.bisect(self._allocations, address + _GAP_BYTES // 2, key=lambda x: x.start) - 1
        if index < 0 or address >= self._end:
            return None
        found = self._allocations[index]
        label = found.label
        if label in ("new", "kept"):
            label += f" {self._numbers.setdefault(index, len(self._numbers))}"
        return f"{'' if found.memory() else 'freed '}{label} ({found.size} bytes) + {address - found.start}"

    def _relabel(self, old, new):
        for allocation in self._allocations:
            if allocation.label.startswith(old):
                allocation.label = new


class _Kernel:
    max_threads, static_shared_bytes = 1024, 0

    def __init__(self, name, files, macros):
        self.name, self.macros = name, macros
        self.params_bytes = params.struct(next(iter(files)), macros=macros).size

    def run(self, *_, **__):
        pass


def _words(*addresses):
    return struct.pack(f"<{len(addresses)}Q", *addresses)


class _TensorMap:
    """Its bytes are the arguments that it was encoded from, the address first."""

    def __init__(self, _ptr):
        self.getPtr = lambda: _ptr


def _encode(kind, rank, address, sizes, strides, box, element_strides, *modes):
    sizes_fit = all(0 < size <= 2**32 for size in sizes) and all(0 < size <= 256 for size in box)
    if not address or address % 16 or not sizes_fit or any(x % 16 or not 0 <= x < 2**40 for x in strides):
        return _INVALID_VALUE, None
    data = struct.pack("<8Q14I8x", address, *sizes, *strides, *box, *element_strides, kind, rank, *modes)
    buffer = ctypes.create_string_buffer(data)
    return _SUCCESS, SimpleNamespace(getPtr=lambda: ctypes.addressof(buffer))


def _replace_address(tensor_map, address):
    if not address or address % 16 or tensor_map.getPtr() % 64:
        return (_INVALID_VALUE,)
    ctypes.c_uint64.from_address(tensor_map.getPtr()).value = address
    return (_SUCCESS,)


_TENSOR_MAPS = {
    "CUtensorMap": _TensorMap,
    "cuTensorMapEncodeTiled": _encode,
    "cuTensorMapReplaceAddress": _replace_address,
    "cuuint32_t": int,
    "cuuint64_t": int,
    "CUtensorMapDataType": enum.IntEnum("DataType", [f"CU_TENSOR_MAP_DATA_TYPE_UINT{x}" for x in (8, 16)], start=0),
    "CUtensorMapInterleave": enum.IntEnum("Interleave", {"CU_TENSOR_MAP_INTERLEAVE_NONE": 0}),
    "CUtensorMapSwizzle": enum.IntEnum("Swizzle", {"CU_TENSOR_MAP_SWIZZLE_128B": 3}),
    "CUtensorMapL2promotion": enum.IntEnum("L2promotion", {"CU_TENSOR_MAP_L2_PROMOTION_L2_128B": 2}),
    "CUtensorMapFloatOOBfill": enum.IntEnum("FloatOOBfill", {"CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE": 0}),
}


@contextmanager
def activate():
    """Yields a `DryHopper`. What cukern caches of a GPU is set aside meanwhile, so the emulator may be used as well."""
    gpu, check_launch = DryHopper(), fake_driver.cuLaunchKernelEx

    def launch(config, function, arguments, extra):
        kernel, attributes = function.kernel, {x.id: x.value for x in config.attrs[: config.numAttrs]}
        kinds = fake_driver.CUlaunchAttributeID
        cluster = attributes.get(kinds.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
        options = {
            "variant": kernel.macros,
            "blocks": config.gridDimX,
            "threads": config.blockDimX,
            "cluster": cluster.clusterDim.x if cluster else 1,
            "shared_bytes": config.sharedMemBytes,
            "pdl": kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION in attributes,
            "cooperative": kinds.CU_LAUNCH_ATTRIBUTE_COOPERATIVE in attributes,
            "stream": config.hStream,
        }
        data = ctypes.string_at(ctypes.c_void_p.from_address(arguments).value, kernel.params_bytes)
        gpu.log(kernel.name, options, data)
        return check_launch(config, function, arguments, extra)

    def memset(address, value, size, stream):
        gpu.log("memset", {"value": value, "bytes": size, "stream": stream}, _words(address))

    def zeros(shape, dtype=float):
        x = fake_cupy.empty(shape, dtype)
        memset(x.data.ptr, 0, x.nbytes, fake_streams.current().ptr)
        return x

    def gemm(*arguments):
        handle, transa, transb, m, n, k, alpha, *rest = map(fake_cublas.received, arguments)
        a, b, beta, c, (batches, compute, _) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
        options = {"transposes": (transa, transb), "sizes": (batches, m, n, k), "a": a[1:], "b": b[1:], "c": c[1:]}
        options["factors"] = [fake_cublas.SCALARS[compute].from_address(x).value for x in (alpha, beta)]
        options["stream"] = fake_cublas.streams.get(handle, 0)
        return gpu.log("cublas", options, _words(a[0], b[0], c[0]))

    with emulator.activate(), pytest.MonkeyPatch.context() as patch:
        for name, value in _TENSOR_MAPS.items():
            patch.setattr(fake_driver, name, value, raising=False)
        for owner, name, value in [
            (native, "allocate", gpu.allocate),
            (native, "borrow", lambda address, size, what: native.unmapped(address, size)),
            (fake_cupy, "ARCH", "sm_90a"),
            (fake_cupy, "PROPERTIES", fake_cupy.PROPERTIES | _PROPERTIES),
            (fake_cupy, "CompiledKernel", _Kernel),
            (fake_cupy, "zeros", zeros),
            (fake_cupy.cuda.runtime, "memsetAsync", memset),
            (fake_driver, "multiprocessors", 132),
            (fake_driver, "cuLaunchKernelEx", launch),
            (fake_cublas, "cublasGemmStridedBatchedEx_64", gemm),
            (runtime, "gpu", cache(runtime.gpu.__wrapped__)),
            (plans, "cache", type(plans.cache)()),
            (counters, "_counter_of_stream", cache(counters._counter_of_stream.__wrapped__)),
            (value_checks, "_flags", threading.local()),
        ]:
            patch.setattr(owner, name, value)
        yield gpu
