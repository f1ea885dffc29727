"""Stands in for nccl.bindings.nccl between emulated ranks of mpirun, and holds its caller to NCCL's rules.

Emulated streams finish their work at once, so a call is in progress until its data has arrived. Like NCCL, it waits for
a lost rank until it is aborted.
"""

import threading
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tests.emulator import fake_memory, native

_DTYPES = [*map(np.dtype, ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ml_dtypes.bfloat16])]
_SUCCESS, _REMOTE_ERROR, _IN_PROGRESS, _SUM, _AVERAGE, _TAG = 0, 6, 7, 0, 4, 7
_inside = threading.Lock()
_grouped = []  # holds an item between group_start and group_end
_abandoned = []  # MPI may still write to their buffers


class NCCLError(Exception):
    pass


class Config(SimpleNamespace):
    blocking = 1


class UniqueId(bytes):
    @classmethod
    def from_buffer(cls, key):
        return cls(key)


def get_unique_id():
    return UniqueId(b"unique")


def check_status(status):
    if status not in (_SUCCESS, _IN_PROGRESS):
        raise NCCLError(f"status {status}")


def comm_init_rank_config(size, key, rank, config):
    from mpi4py import MPI

    assert (key, config.blocking) == (get_unique_id(), 0)
    world, device = MPI.COMM_WORLD, fake_memory.get_device()
    return SimpleNamespace(size=size, rank=rank, world=world, device=device, requests=[], then=None, is_open=True)


@contextmanager
def _entered(comm):
    assert _inside.acquire(blocking=False), "two threads are inside NCCL"
    try:
        assert comm.is_open, "the communicator has ended"
        yield
    finally:
        _inside.release()


def _require_its_gpu(comm):
    assert fake_memory.get_device() == comm.device, "NCCL would make a context on this thread's GPU"


def comm_abort(comm):
    with _entered(comm):
        _require_its_gpu(comm)
        comm.is_open = False
        _abandoned.extend(comm.requests)


def comm_destroy(comm):
    assert not comm.requests, "a call is still in progress"
    comm_abort(comm)


def comm_get_async_error(comm):
    from mpi4py import MPI

    with _entered(comm):
        try:
            if not MPI.Request.Testall(comm.requests):
                return _IN_PROGRESS
        except MPI.Exception:  # the ranks' counts differ
            return _REMOTE_ERROR
        if comm.then:
            comm.then()
        comm.requests, comm.then = [], None
        return _SUCCESS


def group_start():
    _grouped.append(None)


def group_end():
    _grouped.pop()


def _bytes(address, count, code):
    return native.borrow(address, count * _DTYPES[code].itemsize, "a buffer of NCCL")


def _start(comm, sends, receives, then=None):
    """`sends` and `receives` hold arrays by rank."""
    with _entered(comm):
        _require_its_gpu(comm)
        assert _grouped or not comm.requests, "the call before is still in progress"
        comm.requests += [comm.world.Irecv(x, rank, _TAG) for rank, x in receives.items()]
        comm.requests += [comm.world.Isend(x.copy(), rank, _TAG) for rank, x in sends.items()]
        comm.then = then


def _gather(comm, own, receivers, use):
    """The ranks in `receivers` call `use` with every rank's bytes, stacked."""
    parts, receives = np.empty((comm.size, own.size), np.uint8), comm.rank in receivers
    incoming = dict(enumerate(parts)) if receives else {}
    _start(comm, dict.fromkeys(receivers, own), incoming, partial(use, parts) if receives else None)


def _reduced(parts, code, op):
    dtype = _DTYPES[code]
    assert op in (_SUM, _AVERAGE)
    terms = parts.view(dtype) if op == _SUM else parts.view(dtype) * dtype.type(1 / len(parts))
    return terms.sum(0, dtype).view(np.uint8)


def send(address, count, code, peer, comm, stream):
    _start(comm, {peer: _bytes(address, count, code)}, {})


def recv(address, count, code, peer, comm, stream):
    _start(comm, {}, {peer: _bytes(address, count, code)})


def broadcast(source, target, count, code, root, comm, stream):
    sends = dict.fromkeys(range(comm.size), _bytes(source, count, code)) if comm.rank == root else {}
    _start(comm, sends, {root: _bytes(target, count, code)})


def all_gather(source, target, count, code, comm, stream):
    out = _bytes(target, count * comm.size, code)
    _gather(comm, _bytes(source, count, code), range(comm.size), lambda parts: np.copyto(out, parts.ravel()))


def reduce(source, target, count, code, op, root, comm, stream, receivers=None):
    def use(parts):
        _bytes(target, count, code)[:] = _reduced(parts, code, op)

    _gather(comm, _bytes(source, count, code), receivers or [root], use)


def all_reduce(source, target, count, code, op, comm, stream):
    reduce(source, target, count, code, op, None, comm, stream, range(comm.size))


def reduce_scatter(source, target, count, code, op, comm, stream):
    def use(parts):
        _bytes(target, count, code)[:] = _reduced(parts, code, op).reshape(comm.size, -1)[comm.rank]

    _gather(comm, _bytes(source, count * comm.size, code), range(comm.size), use)
