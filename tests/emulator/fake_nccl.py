"""Stands in for cupy.cuda.nccl between emulated ranks of mpirun. Like NCCL, it waits for a lost rank until aborted."""

import time

import ml_dtypes
import numpy as np

from tests.emulator import native

_DTYPES = [*map(np.dtype, ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ml_dtypes.bfloat16])]


class NcclError(RuntimeError):
    pass


def get_unique_id():
    return b"unique"


_grouped = []  # the communicator and request of each send and receive since groupStart


def groupStart():
    assert not _grouped


def groupEnd():
    while _grouped:
        comm, request = _grouped.pop()
        comm._finish([request])


def _bytes(address, count, code):
    return native.borrow(address, count * _DTYPES[code].itemsize, "a buffer of NCCL")


class NcclCommunicator:
    def __init__(self, size, key, rank):
        from mpi4py import MPI

        assert key == get_unique_id()
        self._size, self._rank, self._world, self._is_closed = size, rank, MPI.COMM_WORLD, False

    def abort(self):
        self._is_closed = True

    destroy = abort

    def check_async_error(self):
        assert not self._is_closed

    def send(self, address, count, code, peer, stream):
        _grouped.append((self, self._world.Isend(_bytes(address, count, code), peer)))

    def recv(self, address, count, code, peer, stream):
        _grouped.append((self, self._world.Irecv(_bytes(address, count, code), peer)))

    def broadcast(self, source, target, count, code, root, stream):
        _bytes(target, count, code)[:] = self._all(source, count, code)[root]

    def allGather(self, source, target, count, code, stream):
        _bytes(target, count * self._size, code)[:] = self._all(source, count, code).ravel()

    def reduce(self, source, target, count, code, op, root, stream):
        total = self._sum(source, count, code, op)
        if self._rank == root:
            _bytes(target, count, code)[:] = total

    def allReduce(self, source, target, count, code, op, stream):
        _bytes(target, count, code)[:] = self._sum(source, count, code, op)

    def reduceScatter(self, source, target, count, code, op, stream):
        total = self._sum(source, count * self._size, code, op)
        _bytes(target, count, code)[:] = total.reshape(self._size, -1)[self._rank]

    def _sum(self, source, count, code, op):
        assert op == 0
        return self._all(source, count, code).view(_DTYPES[code]).sum(0, _DTYPES[code]).view(np.uint8)

    def _all(self, source, count, code):
        own = _bytes(source, count, code)
        parts, ranks = np.empty((self._size, own.size), np.uint8), range(self._size)
        self._finish([self._world.Irecv(parts[i], i) for i in ranks] + [self._world.Isend(own, i) for i in ranks])
        return parts

    def _finish(self, requests):
        while not all(request.Test() for request in requests):
            if self._is_closed:
                _abandoned.append(requests)
                raise NcclError("aborted")
            time.sleep(1e-4)


_abandoned = []  # MPI may still write to their buffers
