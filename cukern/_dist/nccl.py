"""Device arrays between processes, by NCCL on the current stream.

NCCL's kernels never go into a CUDA graph. NCCL would need every rank to record, and to replay, at the same calls, which
ranks with batches of different shapes do not. An abort would wait until the graph had been freed. And over a network
such a graph has host nodes, so its launch blocks once about seven are in flight.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from cukern._base import DType, call_log, device_name
from cukern._cuda import graphs, runtime
from cukern._dispatch import Array, Shape
from cukern._dist.communicator import Communicator
from cukern._dist.mpi_link import MpiLink
from cukern._dist.transport import Transport, deliver_by_copies, resized
from cukern._ops import memory
from cukern._ops.elementwise import engine
from cukern._ops.join import join

# The values of ncclDataType_t and ncclRedOp_t. NCCL cannot sum bool or 16-bit integers.
_NAMES = "int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "bfloat16"
_TYPES: dict[str | None, int] = {name: code for code, name in enumerate(_NAMES)}
_BYTE, _SUM, _AVERAGE = _TYPES["uint8"], 0, 4


class Nccl(Transport):
    """NCCL is loaded and started by the first transfer."""

    def __init__(self, link: MpiLink, device: int) -> None:
        swap = partial(link.transfer, self._swap)
        super().__init__(link.rank, link.size, device, partial(deliver_by_copies, link.rank, device, swap))
        self._link = link
        self._communicator: Communicator | None = None

    def _connected(self) -> Communicator:
        if not self._communicator:
            self._communicator = Communicator(self._link)
            self._communicator.connect()
        call_log.note("the ranks are processes, so NCCL moves the arrays")
        return self._communicator

    def close(self, abort: bool) -> None:
        if self._communicator:
            self._communicator.close(abort)

    def _swap(self, sends: dict[int, Array], receives: dict[int, Array]) -> None:
        nccl = (communicator := self._connected()).nccl

        def calls(handle: Any, stream: int) -> None:
            nccl.group_start()
            try:
                for peer in self.ranks:
                    for call, x in ((nccl.send, sends.get(peer)), (nccl.recv, receives.get(peer))):
                        if x is not None and x.size:
                            call(x.data.ptr, x.nbytes, _BYTE, peer, handle, stream)
            finally:
                nccl.group_end()

        communicator.enqueue(calls, sends, receives)

    def broadcast(self, x: Array, shape: Shape, dtype: DType, root: int) -> Array:
        out = runtime.empty(shape, dtype)
        return self._call("broadcast", x if self.rank == root else out, out, out.nbytes, _BYTE, root)

    def all_gather(self, x: Array, axis: int, sizes: Sequence[int]) -> Array:
        if len(set(sizes)) > 1:
            return super().all_gather(x, axis, sizes)
        stacked = self._call("all_gather", x, runtime.empty((len(sizes), *x.shape), x.dtype), x.nbytes, _BYTE)
        if math.prod(x.shape[:axis]) == 1:
            return stacked.reshape(resized(x.shape, axis, sum(sizes)))
        return join(self.device, axis, *stacked)

    def reduce(self, x: Array, root: int) -> Array:
        if (code := _TYPES.get(device_name(x.dtype))) is None:
            return super().reduce(x, root)
        out = runtime.empty(x.shape if self.rank == root else (), x.dtype)  # NCCL writes only on the root
        self._call("reduce", x, out, x.size, code, _SUM, root)
        return out if self.rank == root else None

    def all_reduce(self, x: Array) -> Array:
        if (code := _TYPES.get(device_name(x.dtype))) is None:
            return super().all_reduce(x)
        return self._call("all_reduce", x, runtime.empty(x.shape, x.dtype), x.size, code, _SUM)

    def average(self, x: Array) -> None:
        # NCCL multiplies each term by 1 / size in the terms' dtype. In bfloat16, 1 / 3 would bias the mean by 0.2%.
        is_biased = x.itemsize == 2 and len(self.ranks).bit_count() > 1
        if is_biased:
            engine.apply("divide", x, float(len(self.ranks)), out=x)
        self._call("all_reduce", x, x, x.size, _TYPES[device_name(x.dtype)], _SUM if is_biased else _AVERAGE)

    def reduce_scatter(self, x: Array, axis: int, sizes: Sequence[int]) -> Array:
        if (code := _TYPES.get(device_name(x.dtype))) is None or len(set(sizes)) > 1 or not x.size:
            return super().reduce_scatter(x, axis, sizes)
        out = runtime.empty(resized(x.shape, axis, sizes[0]), x.dtype)
        by_rank = memory.contiguous(x).reshape(math.prod(x.shape[:axis]), len(sizes), -1).transpose(1, 0, 2)
        return self._call("reduce_scatter", by_rank, out, out.size, code, _SUM)

    def _call(self, name: str, x: Array, out: Array, count: int, *options: int) -> Array:
        if count:
            graphs.outside(self._link.transfer, self._enqueue, name, memory.contiguous(x), out, count, *options)
        return out

    def _enqueue(self, name: str, x: Array, out: Array, *options: int) -> None:
        communicator = self._connected()
        communicator.enqueue(partial(getattr(communicator.nccl, name), x.data.ptr, out.data.ptr, *options), x, out)
