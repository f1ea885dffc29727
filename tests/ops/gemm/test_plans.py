"""Each path of the GEMM has a launch plan, which does what the same call does step by step. They run on a mock H100."""

import numpy as np
import pytest

import cukern as ck
from cukern._dispatch import plans
from cukern._ops.gemm import hopper
from cukern._ops.gemm.into import gemm_accumulate, gemm_into
from tests.emulator import dry_hopper
from tests.helpers.support import BF16, F32, each, with_gradients

pytestmark = pytest.mark.emulator

LINEAR, MATMUL, MLP = map(with_gradients, (ck.linear, ck.matmul, ck.gelu_mlp))


def layer(m, n, k, dtype=BF16):
    return [((m, n), dtype), ((m, k), dtype), ((n, k), dtype), ((n,), dtype)]


def mlp(rows, width):
    shapes = (2, rows, width), (2, rows, width), (4 * width, width), (4 * width,), (width, 4 * width), (width,)
    return [(shape, BF16) for shape in shapes]


def two_shares(a, b, out):
    hopper.gemm_shares(a, b, 0, [(256, out[256:]), (0, out[:256])])


# A function, the shapes and dtypes of its arguments, and a launch that shows the path.
CASES = {
    "hopper": (LINEAR, layer(4096, 3072, 768), "gemm_hopper"),
    "unaligned": (LINEAR, layer(4096, 1001, 77), "map_elements"),
    "thin": (LINEAR, layer(4, 512, 512), "gemm_thin"),
    "split-K": (LINEAR, layer(120, 136, 30000), "gemm_sum_splits"),
    "stream-K": (LINEAR, layer(3072, 768, 32768), "gemm_sum_splits"),
    "cuBLAS": (LINEAR, layer(64, 48, 32, F32), "cublas"),
    "long K": (LINEAR, layer(8, 8, 2**20 + 8), "cublas"),
    "batched": (MATMUL, [((2, 3, 64, 40), BF16), ((2, 1, 64, 32), BF16), ((3, 32, 40), BF16)], "gemm_hopper"),
    "cluster split-K": (LINEAR, layer(100, 1000, 4096), "gemm_hopper"),
    "small matrices": (ck.matmul, [((5000, 16, 16), BF16)] * 2, "cublas"),
    "tiny matrices": (ck.matmul, [((5000, 4, 4), BF16)] * 2, "gemm_naive"),
    "dot product": (ck.matmul, [((2**20 + 5000,), BF16)] * 2, "cublas"),
    "integers": (ck.matmul, [((3, 5, 4), np.int16), ((4,), np.int16)], "gemm_naive"),
    "fused GELU": (MLP, mlp(4096, 768), "gemm_hopper"),
    "composed GELU": (MLP, mlp(3, 64), "gemm_thin"),
    "into": (gemm_into, [((4096, 3072), BF16), ((4096, 768), BF16), ((768, 3072), BF16)], "gemm_hopper"),
    "accumulate": (
        lambda *arrays: gemm_accumulate(*arrays, first=False),
        [((9000, 768), F32), ((9000, 512), BF16), ((512, 768), BF16)],
        "gemm_hopper",
    ),
    "small total": (
        lambda *arrays: gemm_accumulate(*arrays, first=True),
        [((600, 77), F32), ((600, 9001), BF16), ((9001, 77), BF16)],
        "gemm_sum_splits",
    ),
    "shares": (two_shares, [((512, 64), BF16), ((64, 256), BF16), ((512, 256), BF16)], "gemm_hopper"),
}


@each("name", CASES)
def test_a_replay_on_new_arrays_launches_what_the_steps_do(name):
    function, layouts, expected = CASES[name]
    with dry_hopper.activate() as gpu:

        def record(call):
            gpu.restart()
            arrays = [gpu.cupy.empty(*each) for each in layouts]
            return gpu.record(lambda: call(*arrays))

        first, count = record(function), len(plans.cache)
        assert record(function) == first == record(lambda *arrays: ck.explain(function, *arrays).result)
        assert expected in [event.name for event in first]
        assert len(plans.cache) == count > 0
        assert all(plan for plan, _ in plans.cache.values())


@pytest.mark.parametrize(("name", "in_cluster"), [("cluster split-K", True), ("small total", False)])
def test_a_cluster_splits_k_only_for_a_rounded_result(name, in_cluster):
    function, layouts, _ = CASES[name]
    with dry_hopper.activate() as gpu:
        events = gpu.record(lambda: function(*(gpu.cupy.empty(*each) for each in layouts)))
    first = next(event for event in events if event.name == "gemm_hopper")
    assert first.options["variant"]["CK_CLUSTER_SPLITS_K"] == in_cluster


@each("name", ["hopper", "cuBLAS", "fused GELU", "composed GELU"])
def test_a_layer_is_one_operator_and_so_is_its_backward_pass(name):
    function, layouts, _ = CASES[name]
    with dry_hopper.activate() as gpu:
        report = ck.explain(function, *(gpu.cupy.empty(*each) for each in layouts))
    forward = "gelu_mlp" if function is MLP else "matmul"
    assert [call.op for call in report.calls] == [forward, f"{forward}_backward"]
