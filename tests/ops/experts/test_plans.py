"""Each path of the experts' operators has a launch plan, and reads nothing back. They run on a mock H100."""

import numpy as np
import pytest

import cukern as ck
from cukern._base import performance
from cukern._dispatch import plans
from tests.emulator import dry_hopper
from tests.helpers.support import BF16, F32, F64, each, with_gradients

pytestmark = pytest.mark.emulator


def grouped(rows, groups, n, k, dtype=BF16):
    layouts = [((rows, n), dtype), ((rows, k), dtype), ((groups, n, k), dtype), ((groups + 1,), np.int64)]
    return ck.grouped_linear, layouts


def mixture(tokens, hidden=768, dtype=BF16):
    rows, routing = [((tokens, 2048), dtype)] * 2, [((tokens, 8), np.int64), ((tokens, 8), F32)]
    return ck.moe, [*rows, *routing, ((128, 2 * hidden, 2048), dtype), ((128, 2048, hidden), dtype)]


def mlp(rows):
    shapes = (rows, 768), (rows, 768), (3072, 768), (3072, 768), (768, 3072)
    return ck.swiglu_mlp, [(shape, BF16) for shape in shapes]


# A function with the shapes and dtypes of dy and its arguments, a launch that shows the path, and one that it avoids.
CASES = {
    "grouped": (grouped(8192, 16, 1024, 512), "gemm_hopper", "grouped_gemm_mma"),
    "unaligned": (grouped(8192, 16, 1001, 777), "gemm_hopper", "grouped_gemm_mma"),
    "float32": (grouped(8192, 16, 1024, 512, F32), "grouped_gemm_mma", "gemm_hopper"),
    "float64": (grouped(300, 16, 100, 50, F64), "grouped_gemm_float64", "gemm_hopper"),
    "split-K": (grouped(2**17, 2, 128, 128), "grouped_gemm_mma", "grouped_gemm_thin"),
    "fused experts": (mixture(16384), "sort_entries", "moe_swiglu_backward"),
    "odd experts": (mixture(1000, hidden=100), "moe_swiglu_backward", "grouped_gemm_thin"),
    "decoding": (mixture(4), "grouped_gemm_thin", "sort_entries"),
    "fused SwiGLU": (mlp(8192), "gemm_hopper", "gemm_thin"),
    "composed SwiGLU": (mlp(3), "gemm_thin", "cublas"),
}


@each("name", CASES)
def test_a_replay_on_new_arrays_launches_what_the_steps_do(name):
    (function, layouts), expected, avoided = CASES[name]
    both = with_gradients(function)
    with dry_hopper.activate() as gpu, ck.checks(False):

        def record(call):
            gpu.restart()
            arrays = [gpu.cupy.empty(*each) for each in layouts]
            return gpu.record(lambda: call(*arrays))

        record(both)  # which allocates the stream's tile counter
        first = record(both)
        assert first == record(lambda *arrays: ck.explain(both, *arrays).result)
        names = [event.name for event in first]
        assert expected in names
        assert avoided not in names
        assert all(plan for plan, _ in plans.cache.values())


@pytest.mark.parametrize(
    ("dtypes", "message"), [((F64, F64), "grouped product in float64"), ((F32, BF16), "weights is bfloat16 but x is")]
)
@pytest.mark.filterwarnings("error")
def test_a_large_call_on_a_slow_path_warns(monkeypatch, dtypes, message):
    monkeypatch.setattr(performance, "_reported", set())
    with dry_hopper.activate() as gpu, ck.checks(False):
        x, weights = gpu.cupy.empty((4096, 1024), dtypes[0]), gpu.cupy.empty((8, 1024, 1024), dtypes[1])
        offsets = gpu.cupy.empty(9, np.int32)
        with pytest.raises(ck.PerformanceWarning, match=message):
            ck.grouped_linear(x, weights, offsets)
        ck.grouped_linear(x[:50, :64], weights[:, :64, :64], offsets)
