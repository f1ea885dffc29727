"""Streams, and their capture into graphs. Work is over when its call returns, unless it is being captured.

Only launches and the driver's copies are captured. The fake arrays' own arithmetic always runs at once.
"""

import ctypes
import enum
import itertools
import threading
from types import SimpleNamespace

from tests.emulator import native

_SUCCESS = 0
_handles = itertools.count(3)  # 0 to 2 are default streams
_captures = {}  # by stream: the nodes so far
_functions = [None]  # by handle: the name, and the size of the one argument
_thread = threading.local()


class Stream:
    def __init__(self, non_blocking=False, ptr=None):
        self.ptr = next(_handles) if ptr is None else ptr

    @classmethod
    def from_external(cls, stream):
        return cls(ptr=stream.__cuda_stream__()[1])

    def use(self):
        _thread.stream = self

    def __enter__(self):
        vars(_thread).setdefault("outer", []).append(current())
        self.use()
        return self

    def __exit__(self, *_):
        _thread.outer.pop().use()

    def is_capturing(self):
        return self.ptr in _captures

    def record(self):
        return SimpleNamespace(done=True, synchronize=lambda: None)

    def wait_event(self, event):
        assert event.done

    def synchronize(self):
        pass


Stream.null = Stream(ptr=0)


def current(device_id=-1):
    return getattr(_thread, "stream", Stream.null)


def _function(name, size):
    if (name, size) not in _functions:
        _functions.append((name, size))
    return _functions.index((name, size))


def submit(stream, work, arguments, name=""):
    """Calls `work` with the address of a copy of the bytes `arguments`, now or whenever its graph is launched."""
    buffer = ctypes.create_string_buffer(arguments, len(arguments))
    node = SimpleNamespace(run=lambda: work(ctypes.addressof(buffer)), function=_function(name, len(arguments)))
    node.pointers = ctypes.c_void_p(ctypes.addressof(buffer))
    _captures[stream].append(node) if stream in _captures else node.run()
    return (_SUCCESS,)


class Driver:
    """The part of cuda.bindings.driver that has to do with graphs. Every node passes for a kernel."""

    CUresult = enum.IntEnum("CUresult", {"CUDA_ERROR_INVALID_VALUE": 1, "CUDA_ERROR_ILLEGAL_STATE": 401})
    CUmemorytype = enum.IntEnum("CUmemorytype", {"CU_MEMORYTYPE_DEVICE": 2})
    CUpointer_attribute = enum.IntEnum("CUpointer_attribute", {"CU_POINTER_ATTRIBUTE_MEMORY_TYPE": 2})
    CUstreamCaptureMode = enum.IntEnum("CUstreamCaptureMode", {"CU_STREAM_CAPTURE_MODE_RELAXED": 2})

    def cuStreamBeginCapture(self, stream, mode):
        assert stream not in (0, *_captures)
        _captures[stream] = []
        return (_SUCCESS,)

    def cuStreamEndCapture(self, stream):
        if stream not in _captures:
            return self.CUresult.CUDA_ERROR_ILLEGAL_STATE, None
        return _SUCCESS, _captures.pop(stream)

    def cuStreamGetCaptureInfo(self, stream):
        return _SUCCESS, 1, stream, _captures[stream], [], 0

    def cuGraphGetNodes(self, graph, count):
        return _SUCCESS, graph[:count], len(graph)

    def cuGraphNodeGetType(self, node):
        return _SUCCESS, SimpleNamespace(name="CU_GRAPH_NODE_TYPE_KERNEL")

    def cuGraphKernelNodeGetParams(self, node):
        return _SUCCESS, SimpleNamespace(func=node.function, kernelParams=ctypes.addressof(node.pointers))

    def cuFuncGetParamInfo(self, function, index):
        return (self.CUresult.CUDA_ERROR_INVALID_VALUE, None, None) if index else (_SUCCESS, 0, _functions[function][1])

    def cuFuncGetName(self, function):
        return _SUCCESS, _functions[function][0].encode()

    def cuPointerGetAttribute(self, attribute, address):
        if not native.is_allocated(address, 1):
            return self.CUresult.CUDA_ERROR_INVALID_VALUE, None
        return _SUCCESS, self.CUmemorytype.CU_MEMORYTYPE_DEVICE

    def cuGraphInstantiate(self, graph, flags):
        return _SUCCESS, list(graph)

    def cuGraphLaunch(self, executable, stream):
        for node in executable:
            node.run()
        return (_SUCCESS,)

    def cuGraphDestroy(self, graph):
        assert graph != [None], "a graph was destroyed twice"
        graph[:] = [None]

    cuGraphExecDestroy = cuGraphDestroy

    def cuStreamWriteValue64(self, stream, address, value, flags):
        assert stream not in _captures
        ctypes.c_uint64.from_address(address).value = value
        return (_SUCCESS,)

    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        def copy(_):
            native.borrow(target, size, "a copy's target")[:] = native.borrow(source, size, "a copy's source")

        return submit(stream, copy, bytes((ctypes.c_uint64 * 2)(target, source)))
