"""Finds the memory that a CUDA graph may touch, whichever library recorded its nodes."""

import ctypes
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from cukern._cuda import libraries
from cukern._cuda.libraries import checked

_BUFFER_POINTER, _BUFFER_SIZE = 1, 2  # CU_LAUNCH_PARAM_*


def can_be_found() -> bool:
    """Whether the driver tells the sizes of a kernel's arguments."""
    return hasattr(libraries.driver(), "cuFuncGetParamInfo") and (libraries.driver_version() or (12, 4)) >= (12, 4)


def nodes(graph: Any) -> list[Any]:
    get = libraries.driver().cuGraphGetNodes
    count = checked(get(graph, 0))[1]
    return list(checked(get(graph, count))[0]) if count else []


def addresses(graph: Any) -> Any:
    """Every aligned 64-bit word of the nodes' arguments, sorted. Each pointer is among them, a tensor map's too."""
    pieces = (piece + bytes(-len(piece) % 8) for piece in _arguments(graph, {}))
    return np.unique(np.frombuffer(b"".join(pieces), np.uint64))


def _arguments(graph: Any, sizes: dict[int, list[int]]) -> Iterator[bytes]:
    cu = libraries.driver()
    for node in nodes(graph):
        kind = checked(cu.cuGraphNodeGetType(node)).name.removeprefix("CU_GRAPH_NODE_TYPE_")
        if kind == "KERNEL":
            yield from _kernel_arguments(checked(cu.cuGraphKernelNodeGetParams(node)), sizes)
        elif kind == "MEMSET":
            yield _word(checked(cu.cuGraphMemsetNodeGetParams(node)).dst)
        elif kind == "MEMCPY":
            copy = checked(cu.cuGraphMemcpyNodeGetParams(node))
            if cu.CUmemorytype.CU_MEMORYTYPE_HOST in (copy.srcMemoryType, copy.dstMemoryType):
                raise RuntimeError(
                    "f copies between the host and the GPU, which ck.capture cannot replay; "
                    "pass GPU arrays in, and return what is to be read"
                )
            yield _word(copy.srcDevice) + _word(copy.dstDevice)
        elif kind == "GRAPH":
            yield from _arguments(checked(cu.cuGraphChildGraphNodeGetGraph(node)), sizes)


def _word(pointer: Any) -> bytes:
    return int(pointer).to_bytes(8, "little")


def _kernel_arguments(params: Any, sizes: dict[int, list[int]]) -> Iterator[bytes]:
    if params.kernelParams:
        if (handle := int(params.func) or int(params.kern)) not in sizes:
            sizes[handle] = list(_argument_sizes(params))
        pointers = (ctypes.c_void_p * len(sizes[handle])).from_address(int(params.kernelParams))
        yield from map(ctypes.string_at, pointers, sizes[handle])
    elif params.extra:  # pairs of a key and a value, up to a key of 0
        words, options = ctypes.cast(int(params.extra), ctypes.POINTER(ctypes.c_size_t)), {}
        for i in itertools.takewhile(words.__getitem__, itertools.count(0, 2)):
            options[words[i]] = words[i + 1]
        yield ctypes.string_at(options[_BUFFER_POINTER], ctypes.c_size_t.from_address(options[_BUFFER_SIZE]).value)


def _argument_sizes(params: Any) -> Iterator[int]:
    cu = libraries.driver()
    ask, handle = (cu.cuFuncGetParamInfo, params.func) if int(params.func) else (cu.cuKernelGetParamInfo, params.kern)
    for index in itertools.count():
        if (answer := ask(handle, index))[0] == cu.CUresult.CUDA_ERROR_INVALID_VALUE:  # past the last
            return
        yield checked(answer)[1]
