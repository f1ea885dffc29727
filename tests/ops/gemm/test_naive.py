"""The naive kernel on many tiny matrices of floats. As in test_hopper.py, every sum is exact."""

import numpy as np

import cukern as ck
from tests.helpers.support import BF16, F16, each, same, small
from tests.ops.gemm.test_hopper import exact


@each("dtype", [F16, BF16])
@each("sides", [(4, 4, 4), (1, 1, 32), (3, 7, 5), (16, 32, 1)])
def test_views_with_broadcast_batches_need_no_copy(device, dtype, sides):
    m, n, k = sides
    a, b = small(0, dtype, (3, 50, m, k)), small(1, dtype, (50, n, k))
    report = ck.explain(ck.matmul, device.put(a)[..., ::-1], device.put(b).swapaxes(-1, -2))
    same(report.result, exact(a[..., ::-1], b.swapaxes(-1, -2)), dtype)
    assert report.kernels == ["gemm_naive"]


def test_the_sum_is_rounded_once(device):
    a, b = np.ones((200, 1, 17), BF16), np.ones((200, 17, 1), BF16)
    a[..., 0] = 256  # In bfloat16, adding 1 to this changes nothing.
    same(ck.matmul(device.put(a), device.put(b)), np.full((200, 1, 1), 272), BF16)
