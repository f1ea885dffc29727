"""Both tensor-parallel operators between processes, with their gradients: checked, unchecked and captured."""

import functools

import numpy as np
import pytest

import cukern as ck
from cukern import dist
from cukern._cuda import peers, runtime
from tests.dist import ranks
from tests.dist.fused_gemm import expected_shares, operands
from tests.dist.launch import all_gpus, mpirun
from tests.helpers.support import BF16, F32, bits, each, normal, same, small, wide, with_gradients
from tests.ops import formulas

pytestmark = pytest.mark.mpi


def in_every_mode(group, call, *arguments):
    """Yields the results of each."""
    yield call(*arguments)
    replay = ck.capture(call)
    with ck.checks(False):
        results = [call(*arguments), replay(*arguments), replay(*arguments)]
    group.synchronize()
    yield from results


def gemm_shares(place, way):
    group, put = ranks.start(place)
    if way == "apart":
        peers.host = lambda: f"host {group.rank}"
    # The ranks' K differ, and the shares are even and uneven. The sums are exact, so NCCL's order does not show.
    for dtype, m, n, axis in [(BF16, 16 * group.size, 24, 0), (BF16, 19, 21, 1), (F32, 8, 8 * group.size, 1)]:
        pairs = [(np.sign(a), np.sign(b)) for a, b in operands(m, dtype, m, n, range(3, 3 + group.size))]
        (a, b), dy = pairs[group.rank], small(1, dtype, (m, n))
        call = functools.partial(dist.matmul_reduce_scatter, group=group, axis=axis)
        own_dy = np.array_split(dy, group.size, axis)[group.rank]
        for y, da, db in in_every_mode(group, with_gradients(call), put(own_dy), put(a), put(b)):
            same(y, expected_shares(pairs, axis)[group.rank])
            same(da, wide(dy) @ wide(b).T, dtype)
            same(db, wide(a).T @ wide(dy), dtype)
        report = str(ck.explain(call, put(a), put(b)))
        can_fuse = way == "together" and dtype == BF16 and runtime.current_gpu().capability == (9, 0)
        assert ("fused" if can_fuse else "NCCL moves the arrays") in report, report
    print("done")


@each("way", ["together", "apart"])
def test_matmul_reduce_scatter(device, way):
    """Ranks on one host fuse it on Hopper, and those on several leave it to NCCL."""
    assert set(mpirun(gemm_shares, all_gpus(), ranks.place_of(device), way, timeout=120).printed) == {"done\n"}


def sharded_losses(place):
    group, put = ranks.start(place)
    targets, dy = np.array([36, 0, -100, 17]), np.array(2, F32)
    for dtype, columns in [(F32, 37), (BF16, 48), (BF16, 100)]:  # in the last, whole shards are padding
        padded = np.full((4, columns), np.nan, dtype)
        padded[:, :37] = logits = normal(0, dtype, (4, 37))
        call = functools.partial(dist.vocab_parallel_cross_entropy, group=group, vocab_size=37, label_smoothing=0.1)
        shard = put(np.array_split(padded, group.size, 1)[group.rank])
        for loss, gradient in in_every_mode(group, with_gradients(call), put(dy), shard, put(targets)):
            assert len(set(group._exchange("the loss", bits(loss)))) == 1
            whole = ck.asnumpy(dist.all_gather(gradient, group, axis=1))
            formulas.check_cross_entropy([ck.asnumpy(loss), whole[:, :37]], dy, logits, targets, label_smoothing=0.1)
            assert not whole[:, 37:].any()
    print("done")


def test_vocab_parallel_cross_entropy(device):
    assert set(mpirun(sharded_losses, all_gpus(), ranks.place_of(device), timeout=120).printed) == {"done\n"}
