"""ck.PerformanceWarning. The thresholds are lowered, so that calls which the emulator can run count as large."""

import warnings
from functools import partial

import numpy as np
import pytest

import cukern as ck
from cukern._base import performance
from cukern._dispatch import plans

pytestmark = pytest.mark.filterwarnings("error::cukern.PerformanceWarning")
BF16, F32 = ck.bfloat16, np.float32


@pytest.fixture(autouse=True)
def _fresh_process(monkeypatch):
    monkeypatch.setattr(performance, "_reported", set())
    monkeypatch.setattr(performance, "LARGE_MULTIPLY_ADDS", 16**3)
    monkeypatch.setattr(performance, "LARGE_ELEMENTS", 32**2)
    monkeypatch.setattr(plans, "cache", type(plans.cache)())


def ones(place, dtype, *shape):
    return place.put(np.ones(shape, dtype))


# For each message, a call and its arguments' dtypes and shapes. The calls are large if n is 16, and small if it is 8.
CLIFFS = {
    "b is bfloat16 but a is float32.*cast a to bfloat16": (ck.matmul, lambda n: [(F32, n, n), (BF16, n, n)]),
    "a is float16 but b is bfloat16": (ck.matmul, lambda n: [(np.float16, n, n), (BF16, n, n)]),
    "weight is bfloat16 but x is float32": (ck.linear, lambda n: [(F32, 2 * n), (BF16, 2 * n, 2 * n)]),
    "but bias is float32.*cast bias": (ck.linear, lambda n: [(BF16, n, n), (BF16, n, n), (F32, n)]),
    "up_weight is bfloat16": (ck.gelu_mlp, lambda n: [(F32, n, n), *[(BF16, n, n), (BF16, n)] * 2]),
    "copies weight to float32": (ck.linear_cross_entropy, lambda n: [(F32, n, n), (BF16, n, n), (np.int32, n)]),
    "matmul of int32.*float32": (ck.matmul, lambda n: [(np.int32, n, n)] * 2),
    "attention in float64.*bfloat16": (ck.attention, lambda n: [(np.float64, n, 1, 8)] * 3),
    "head size 20.*pad": (ck.attention, lambda n: [(F32, n, 1, 20)] * 3),
    "head size 264.*smaller heads": (ck.attention, lambda n: [(BF16, n // 4, 1, 264)] * 3),
    "unless scale.*pass scale=1": (partial(ck.attention, scale=-1), lambda n: [(BF16, n, 1, 8)] * 3),
    "attention_decode.*the same one": (ck.attention_decode, lambda n: [(F32, 1, 1, 8), *[(BF16, 8 * n, 1, 8)] * 2]),
    "attention_decode.*pad the heads": (ck.attention_decode, lambda n: [(BF16, 1, 1, 9), *[(BF16, 8 * n, 1, 9)] * 2]),
}


@pytest.mark.parametrize("message", CLIFFS)
def test_only_a_large_call_on_a_gpu_warns_and_only_once(device, message):
    function, specs = CLIFFS[message]
    function(*(np.ones(shape, dtype) for dtype, *shape in specs(16)))
    function(*(ones(device, *spec) for spec in specs(8)))
    arguments = [ones(device, *spec) for spec in specs(16)]
    with pytest.warns(ck.PerformanceWarning, match=message) as caught:
        function(*arguments)
    assert [each.filename for each in caught] == [__file__]
    plans.cache.clear()
    function(*arguments)


def test_as_an_error_every_call_raises_and_later_calls_work(device):
    a, b = ones(device, F32, 16, 16), ones(device, BF16, 16, 16)
    for call in (ck.matmul, ck.matmul, ck.grad(lambda a, b: ck.sum(a @ b))):
        with pytest.raises(ck.PerformanceWarning):
            call(a, b)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert (ck.asnumpy(ck.matmul(a, b)) == 16).all()


def test_operands_of_one_dtype_and_a_narrow_bias_give_no_warning(device):
    x, weight = ones(device, BF16, 32, 32), ones(device, BF16, 32, 32)
    ck.grad(ck.linear_cross_entropy, argnums=(0, 1))(x, weight, ones(device, np.int32, 32))
    ck.linear(ones(device, F32, 32, 32), ones(device, F32, 32, 32), ones(device, BF16, 32))
    assert not performance._reported


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_attention_on_the_tensor_cores_gives_no_warning(device, dtype):
    q = ones(device, dtype, 32, 1, 8)
    ck.grad(lambda q: ck.attention(q, q, q).sum())(q)
    assert not performance._reported
