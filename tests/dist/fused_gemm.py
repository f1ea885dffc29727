"""What the tests of matmul_reduce_scatter share: inputs whose sum is known to the bit, and a way to fuse anywhere."""

import functools
from types import SimpleNamespace

import numpy as np

import cukern as ck
from cukern._cuda import peers, runtime
from cukern._dist import matmul
from tests.helpers.support import small, wide, working_dtype


def operands(seed, dtype, m, n, ks):
    """For each rank. Their products are exact in float32."""
    return [(small((seed, rank, 0), dtype, (m, k)), small((seed, rank, 1), dtype, (k, n))) for rank, k in enumerate(ks)]


def expected_shares(pairs, axis):
    dtype = pairs[0][0].dtype
    terms = [(wide(a) @ wide(b)).astype(dtype).astype(working_dtype(dtype)) for a, b in pairs]
    return np.array_split(functools.reduce(np.add, terms).astype(dtype), len(pairs), axis)


def _plain_shares(a, b, axis, shares):
    """Holds its caller to the terms of hopper.gemm_shares."""
    product = ck.matmul(a, b)
    for start, x in shares:
        assert x.size
        assert (start % 8, x.data.ptr % 16, x.strides[0] % 16, x.strides[1]) == (0, 0, 0, 2)
        stop = start + x.shape[axis]
        x[...] = product[:, start:stop] if axis else product[start:stop]


def make_fusing(device, monkeypatch):
    """The device, on which calls are now fused. Off Hopper another GEMM fills the slots; all else is the real thing."""
    if runtime.current_gpu().capability != (9, 0):
        takes_all = dict.fromkeys(["unsupported_reason", "unsupported_in_any_dtype"], lambda *_: None)
        monkeypatch.setattr(matmul, "hopper", SimpleNamespace(**takes_all, gemm_shares=_plain_shares))
    if device.is_emulated:
        monkeypatch.setattr(peers, "PAGE_BYTES", 16)  # puts the guard right behind the last slot
        monkeypatch.setattr(peers, "allocate", lambda size: runtime.empty((size,), np.uint8).data)
    return device
