"""Hopper's backward pass for wide heads, in which dQ comes from a stored dS."""

import itertools

import numpy as np
import pytest

import cukern as ck
from cukern._ops.attention.hopper import stored_ds
from cukern._ops.attention.problem import Options, Problem
from tests.emulator import dry_hopper
from tests.helpers.support import BF16, F16, F32
from tests.ops.attention import oracle
from tests.ops.attention.gpu import on_hopper

DQ_KERNEL = "attention_hopper_backward_dq"


@pytest.mark.parametrize("window", list(itertools.product([None, 0, 64, 200], [None, 0, 1, 130])))
@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 1), (700, 700), (130, 900), (900, 130), (1024, 1024)])
def test_each_key_tile_has_room_for_the_panels_that_its_window_reaches(q_len, kv_len, window):
    q, k = np.empty((1, q_len, 1, 0)), np.empty((1, kv_len, 1, 0))
    layout = stored_ds.layout(Problem(q, k, k, Options(1.0, None, *window, return_lse=True)))
    from_end = oracle.visible(1, q_len, kv_len, False, window, None)[0, 0, ::-1, ::-1]
    rooms = []
    for tile, key in enumerate(range(0, kv_len, stored_ds.PANEL_KEYS)):
        rooms.append(2 * tile + 2 + layout.right_tiles if tile < layout.growing_tiles else layout.most_panels)
        seen = np.flatnonzero(from_end[:, key : key + stored_ds.PANEL_KEYS].any(1)) // stored_ds.PANEL_QUERIES
        places = seen - max(2 * tile - layout.left_tiles, 0)
        assert ((places >= 0) & (places < rooms[-1])).all()
    assert sum(rooms) == layout.head_panels


@on_hopper
@pytest.mark.parametrize(
    ("dtype", "dims", "q_len", "kv_len", "chunk", "options"),
    [
        (BF16, (256, 256), 300, 400, (3, 2), {}),
        (BF16, (256, 256), 385, 385, (2, 2), {"causal": True}),
        (BF16, (200, 64), 400, 130, (1, 1), {"causal": True}),
        (BF16, (256, 256), 70, 600, (1, 2), {"window": (65, 0)}),
        (BF16, (192, 128), 450, 500, (1, 1), {"window": (130, 70), "softcap": 5.0}),
        (F16, (136, 192), 70, 140, (2, 2), {"causal": True}),
        (F16, (256, 256), 1, 129, (3, 2), {}),
    ],
)
def test_every_chunk_and_window(path, monkeypatch, dtype, dims, q_len, kv_len, chunk, options):
    monkeypatch.setattr(stored_ds, "choose_chunk", lambda problem: stored_ds.Chunk(*chunk))
    q, k, v = oracle.normal(0, dtype, (3, q_len, 4, dims[0]), *((3, kv_len, 2, dim) for dim in dims))
    dout, dlse = oracle.cotangents(1, q, v)
    if dtype == F16:  # so small that dS is stored with a scale
        dout, dlse = dout * F16.type(2**-9), dlse * F32.type(2**-9)
    inputs = list(map(path.put, (q, k, v)))
    out, lse = ck.attention(*inputs, **options, return_lse=True)
    report = ck.explain(ck.attention_backward, path.put(dout), *inputs, out, lse, dlse=path.put(dlse), **options)
    assert DQ_KERNEL in report.kernels
    oracle.check_gradients(report.result, q, k, v, out, dout, dlse, **options)


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("shape", "options", "is_stored"),
    [
        ((4, 4096, 8, 256), {}, True),
        ((1, 16384, 8, 192), {"causal": True}, True),
        ((1, 2**17, 2, 256), {"window": (1000, 0)}, True),
        ((1, 2**17, 2, 256), {"causal": True}, False),
        ((4, 4096, 8, 256), {"dropout": 0.1, "seed": 0}, False),
        ((4, 4096, 8, 128), {}, False),
    ],
)
def test_ds_is_stored_only_within_a_multiple_of_the_inputs_size(monkeypatch, shape, options, is_stored):
    sizes, allocate = [], stored_ds.allocate

    def noting(problem, chunk):
        sizes.append((ds := allocate(problem, chunk)).nbytes)
        return ds

    monkeypatch.setattr(stored_ds, "allocate", noting)
    with dry_hopper.activate() as gpu:
        q, lse = gpu.cupy.empty(shape, BF16), gpu.cupy.empty((shape[0], shape[2], shape[1]), F32)
        report = ck.explain(ck.attention_backward, q, q, q, q, q, lse, **options)
    assert (DQ_KERNEL in report.kernels) == is_stored
    assert sum(sizes) <= 12 * q.nbytes
